"""Write each picture's class, by Bayes' rule."""

import numpy as np

from tfglow.cli import _options as options
from tfglow.files import check_output_file, strict_json
from tfglow.inference.pictures import PictureFiles
from tfglow.inference.scoring import as_text, as_word, write_table
from tfglow.progress import tell
from tfglow.ranges import number


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures", "--fit")
    options.add_file_output(parser, "the classes and their probabilities, as NAME.csv")
    text = "how common each class is, in their order (default: all alike)"
    parser.add_argument("--prior", type=number(0), nargs="+", metavar="X", help=text)
    options.add_whole(parser, "--seed", least=0, default=0, help="decides the dequantisation noise")
    options.add_shared(parser, "--draws", "--json")


def run(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    files = PictureFiles.find(args.pictures, args.fit)
    glow = options.load_model(args)
    paths, parts = [], []
    for indices, images in files.batches(glow.config, glow.batch_size, "classifying"):
        paths += [files.paths[index] for index in indices]
        parts.append(glow.classify(images, args.prior, args.seed, draws=args.draws))
    probabilities, names = np.concatenate(parts), glow.class_names
    labels = [int(row.argmax()) if np.isfinite(row).all() else None for row in probabilities]
    if failed := labels.count(None):
        tell(f"warning: the model overflows on {options.counted(failed)}, which get no class")
    rows = (
        [as_text(path), *(("", "") if label is None else (as_word(names[label]), label)), *row.tolist()]
        for path, label, row in zip(paths, labels, probabilities.astype(np.float64).round(6), strict=True)
    )
    write_table(args.out, ["file", "class", "label", *(f"p({name})" for name in names)], rows)
    # A picture in a folder that is named after a class tells how good the answers are.
    pairs = [(path.parent.name, label) for path, label in zip(paths, labels, strict=True)]
    right = [label is not None and names[label] == folder for folder, label in pairs if folder in names]
    accuracy = float(np.mean(right)) if right else None
    if args.json:
        counts = {"n_images": len(paths), "n_skipped": len(files) - len(paths), "n_not_finite": failed}
        print(strict_json(counts | {"n_in_class_folders": len(right), "accuracy": accuracy}))
    elif right:
        print(f"{accuracy:.1%} of the {options.counted(len(right))} in a class's folder get that class")
    tell(f"Wrote the classes of {options.counted(len(paths))} to {args.out}.")
