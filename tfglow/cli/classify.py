"""Write each picture's class, by Bayes' rule."""

import numpy as np

from tfglow.cli import _options as options
from tfglow.inference.classes import class_shares, classify
from tfglow.inference.outputs import as_text, as_word, counted, write_table
from tfglow.inference.reader import PictureFiles, Reader
from tfglow.ranges import number
from tfglow.system.files import check_output_file, strict_json
from tfglow.system.progress import tell


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    options.add_whole_fit(parser)
    options.add_file_output(parser, "the classes and their probabilities, as NAME.csv")
    text = "how common each class is, in their order (default: all alike)"
    parser.add_argument("--prior", type=number(0), nargs="+", metavar="X", help=text)
    options.add_whole(parser, "--seed", least=0, default=0, help="decides the dequantisation noise")
    options.add_shared(parser, "--draws", "--json")


def run(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    files = PictureFiles.find(args.pictures)
    glow = options.load_model(args)
    shares = class_shares(glow, args.prior)
    reader = Reader(glow, options.chosen_fit(args, glow), for_scores=True)
    frames = reader.frames(files, "classifying")
    indices, probabilities = classify(glow, frames, reader.fit, shares, args.seed, args.draws)
    paths = [files.paths[index] for index in indices]
    names = glow.class_names
    labels = [int(row.argmax()) if np.isfinite(row).all() else None for row in probabilities]
    failed = labels.count(None)
    if failed:
        tell(f"The model overflows on {counted(failed)}: they get no class, and count as wrong.")
    rows = (
        [as_text(path), *(("", "") if label is None else (as_word(names[label]), label)), *row.tolist()]
        for path, label, row in zip(paths, labels, probabilities.astype(np.float64).round(6), strict=True)
    )
    write_table(args.out, ["file", "class", "label", *(f"p({name})" for name in names)], rows)
    # A picture in a folder that is named after a class tells how good the answers are.
    # One that could not be read or classified counts as wrong.
    answers = {path: names[label] for path, label in zip(paths, labels, strict=True) if label is not None}
    right = [answers.get(path) == path.parent.name for path in files.paths if path.parent.name in names]
    accuracy = float(np.mean(right)) if right else None
    if args.json:
        counts = {"n_images": len(paths), "n_skipped": len(files) - len(paths), "n_not_finite": failed}
        print(strict_json(counts | {"n_in_class_folders": len(right), "accuracy": accuracy}))
    elif right:
        print(f"{accuracy:.1%} of the {counted(len(right))} in a class's folder get that class")
    tell(f"Wrote the classes of {counted(len(paths))} to {args.out}.")
