"""Find the latent directions of attributes."""

import dataclasses
from collections.abc import Sequence
from itertools import compress

import numpy as np

from tfglow.cli import _options as options
from tfglow.config.architecture import MAX_CLASSES
from tfglow.data_loaders import open_split
from tfglow.data_loaders.convert.tables import read_table
from tfglow.errors import DataError, UsageError, short_list
from tfglow.inference import Attributes, LoadedGlow
from tfglow.inference.editing import LabelledBatches, attribute_class, find_attributes
from tfglow.inference.evaluation import data_settings, first_n, rank_batches
from tfglow.inference.inputs import index_of
from tfglow.inference.outputs import counted
from tfglow.inference.reader import PictureFiles, Reader
from tfglow.system.communicator import SingleProcess
from tfglow.system.files import check_output_file, strict_json
from tfglow.system.progress import tell, warn_unused

# Flags that mean something only beside one of these
BELONGS_TO = {
    **dict.fromkeys(("without", "name"), ("with",)),
    **dict.fromkeys(("pictures", "column"), ("table",)),
    **dict.fromkeys(("problem", "data_dir", "category", "split", "n", "n_y"), ("labels", "attr")),
    "fit": ("with", "table"),
}

Source = tuple[Sequence[str], LabelledBatches]  # the attributes' names, and the images that have them


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_file_output(parser, "the directions, as NAME.npz")
    source = parser.add_mutually_exclusive_group(required=True)
    options.add_path(source, "--with", "PICTURES", "pictures that have it", nargs="+")
    options.add_path(source, "--table", "FILE", "file names, and a column for each attribute")
    source.add_argument("--labels", action="store_true", help="each class of a dataset against the others")
    source.add_argument("--attr", action="store_true", help="the attr field of a dataset's shards")
    options.add_path(parser, "--without", "PICTURES", "pictures that lack it", nargs="+")
    parser.add_argument("--name", help="what --with has (default: its folder's name)")
    options.add_path(parser, "--pictures", "FOLDER", "the table's (default: its own folder)")
    parser.add_argument("--column", metavar="NAME", help="take the classes in this column of the table")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these attributes")
    options.add_data(parser, usual_split="train")
    text = "the number of classes, where the data does not tell it"
    options.add_whole(parser, "--n_y", least=2, most=MAX_CLASSES, help=text)
    text = "the class under which pictures are encoded, here and in edits; for --condition couplings"
    parser.add_argument("--class", dest="label", metavar="N|NAME", help=text)
    options.add_shared(parser, "--fit", "--json")


def run(args: options.Args) -> None:
    _check_flags(args)
    check_output_file(args.out, args.overwrite)
    glow = options.load_model(args)
    label = attribute_class(glow, options.chosen_label(args.label, glow))
    read = _from_table if args.table else _from_folders if getattr(args, "with") else _from_dataset
    names, batches = read(args, glow)
    if args.only:
        columns = list(dict.fromkeys(index_of(name, names) for name in args.only))
        names = [names[column] for column in columns]
        batches = ((images, has[:, columns]) for images, has in batches)
    attributes = find_attributes(glow, names, batches, label)
    attributes.save(args.out, args.overwrite)
    missing = sorted(set(names) - set(attributes.names))
    if missing:
        tell(f"warning: left out, as all the pictures have them or none does: {short_list(missing, 40)}")
    _print(attributes, args.json)
    tell(f"Wrote {counted(len(attributes.names), 'attribute')} to {args.out}.")


def _check_flags(args: options.Args) -> None:
    given = vars(args) | {"fit": args.fit != "crop"}
    for flag, owners in BELONGS_TO.items():
        if given[flag] and not any(given[owner] for owner in owners):
            warn_unused(f"--{flag}", f"it goes with --{' or --'.join(owners)}")
    if given["with"] and not args.without:
        raise UsageError("--with needs pictures to compare with", fix="Add --without FOLDER.")


def _from_folders(args: options.Args, glow: LoadedGlow) -> Source:
    places = getattr(args, "with")
    having, lacking = PictureFiles.find(places), PictureFiles.find(args.without)
    files = PictureFiles([*having.paths, *lacking.paths], having.required | lacking.required)
    folder = places[0].resolve() if places[0].is_dir() else places[0].resolve().parent
    batches = Reader(glow, args.fit).batches(files, "encoding")
    labelled = ((batch.images, batch.owners[:, None] < len(having)) for batch in batches)
    return [args.name or folder.name], labelled


def _from_table(args: options.Args, glow: LoadedGlow) -> Source:
    """Take every yes/no column, or each class of --column."""
    found = PictureFiles.find([args.pictures or args.table.parent])
    table = read_table(args.table, found.paths)
    rows = table.rows_of(found.paths)
    unlisted = list(compress(found.paths, rows < 0))
    if unlisted:
        tell(f"warning: left out, as {table.path} has no row for them: {short_list(unlisted)}")
    absent = [table.files[row] for row in np.setdiff1d(range(len(table.files)), rows)]
    if absent:
        tell(f"warning: left out, as these rows have no picture: {short_list(absent)}")
    if rows.max() < 0:
        fix = "Point --pictures at the folder that the table describes."
        raise DataError(f"{table.path} names none of the {len(found):,} pictures", fix=fix)
    files = dataclasses.replace(found, paths=list(compress(found.paths, rows >= 0)))
    rows, batches = rows[rows >= 0], Reader(glow, args.fit).batches(files, "encoding")
    if args.column is None:
        names, has = table.attributes(args.only)
        return names, ((batch.images, has[rows[batch.owners]]) for batch in batches)
    names, classes = table.classes(args.column)
    used = np.unique(classes)
    labelled = ((batch.images, classes[rows[batch.owners], None] == used) for batch in batches)
    return [names[index] for index in used], labelled


def _from_dataset(args: options.Args, glow: LoadedGlow) -> Source:
    """Take each class against all the others, or the attr field of the records."""
    any_classes = dataclasses.replace(
        glow.settings, ycond=False, weight_y=0.0, condition="prior", label_dropout=0.0
    )
    settings = data_settings(any_classes, args.problem, args.data_dir, args.category)
    settings = dataclasses.replace(settings, n_y=args.n_y or settings.n_y)
    alone = SingleProcess()
    dataset, split = open_split(
        settings, alone, args.split, trained=glow.settings, trained_on=glow.data_fingerprint, usual="train"
    )
    if split != "all":
        tell(f"data: {dataset.describe()}")
    count = first_n(dataset, split, args.n, alone)
    batches = rank_batches(dataset, split, count, glow.batch_size, alone, "encoding")

    def attr(indices: range) -> np.ndarray:
        has = dataset.split_attributes(split, indices)
        if has is None:
            fix = "The published CelebA shards lack it too: use --table with the pictures."
            raise DataError(f"the records have no attr ({dataset.describe()})", fix=fix)
        return has

    if args.attr:
        names = _numbered(dataset.attribute_names, attr(range(1)).shape[1])
        return names, ((batch.images, attr(indices)) for indices, batch in batches)
    if dataset.n_classes < 2:
        fix = "Give --n_y, a folder with a subfolder for each class, or --with and --without."
        raise DataError(f"the data names no classes ({dataset.describe()})", fix=fix)
    labelled = ((batch.images, batch.labels[:, None] == np.arange(dataset.n_classes)) for _, batch in batches)
    return _numbered(dataset.class_names, dataset.n_classes), labelled


def _numbered(names: Sequence[str], count: int) -> list[str]:
    """Return `count` names, with numbers for those that are missing."""
    return [*names[:count], *map(str, range(len(names), count))]


def _print(attributes: Attributes, as_json: bool) -> None:
    lengths = np.linalg.norm(attributes.directions, axis=1).tolist()
    rows = list(zip(attributes.names, *attributes.counts.T.tolist(), lengths, strict=True))
    heads = ("name", "with", "without", "length")
    if as_json:
        print(strict_json({"attributes": [dict(zip(heads, row, strict=True)) for row in rows]}))
        return
    width = max(map(len, [heads[0], *attributes.names]))
    for name, n_with, n_without, length in [heads, *((*row[:3], f"{row[3]:.2f}") for row in rows)]:
        print(f"{name:<{width}}  {n_with:>8}  {n_without:>8}  {length:>8}")
