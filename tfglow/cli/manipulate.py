"""Change the attributes of pictures."""

import argparse
from collections.abc import Iterator

import numpy as np

from tfglow.cli import _options as options
from tfglow.engine.overflow import Decoded
from tfglow.inference import editing
from tfglow.inference.faults import naming
from tfglow.inference.inputs import MAX_STEPS
from tfglow.inference.outputs import named
from tfglow.inference.reader import PictureFiles, Reader, stem
from tfglow.ranges import number


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures", "--fit")
    text = "from `tfglow attributes`; may be repeated"
    options.add_path(parser, "--attributes", "FILE", text, action="append", required=True)
    text = "1 is the way from without to with, -1 the way back; may be repeated"
    parser.add_argument("--set", type=_strength, action="append", required=True, metavar="NAME=X", help=text)
    options.add_whole(parser, "--steps", least=1, most=MAX_STEPS, default=1, help="steps up to that strength")
    options.add_picture_output(parser)
    options.add_shared(parser, "--any_model")


def run(args: options.Args) -> None:
    output = options.picture_output(args)
    files = PictureFiles.find(args.pictures)
    glow = options.load_model(args)
    attributes = options.read_attributes(args.attributes, glow, args.any_model)
    shift = np.sum([attributes.shift({name: strength}) for name, strength in args.set], axis=0)
    # A grid's row starts with the picture as it was.
    fractions = np.arange(1 if output.is_folder else 0, args.steps + 1) / args.steps
    steps = len(fractions)
    endings = [f"-{step + 1:0{len(str(steps))}d}" for step in range(steps)] if steps > 1 else [""]
    file_names, names = files.short_names(), list[str]()

    def edits() -> Iterator[Decoded]:
        for images, indices, _ in Reader(glow, args.fit).batches(files, "encoding"):
            names.extend(stem(file_names[index]) + ending for index in indices for ending in endings)
            with naming([files.paths[index] for index in indices]):
                rows = glow.flatten(glow.encode(images, attributes.label))
            yield from editing.shifted(glow, rows, attributes.label, shift, fractions)

    count = len(files) * steps
    output.write(glow, named(edits(), "editing", count, names), count, columns=steps)


def _strength(text: str) -> tuple[str, float]:
    name, _, strength = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=STRENGTH, such as smiling=0.8")
    return name, number()(strength)
