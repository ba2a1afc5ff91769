"""Write a model as weights, a SavedModel or a 2018 checkpoint."""

from tfglow.checkpoints import read_model
from tfglow.cli import _options as options
from tfglow.inference.exporting import WRITERS, checked_target
from tfglow.system.progress import tell


def add_arguments(parser: options.Parser) -> None:
    options.add_shared(parser, "model", "--ema")
    options.add_path(parser, "out", "OUT", "a file for weights, else a folder")
    text = "weights: for sharing (the default); savedmodel: for plain TensorFlow; openai: as in 2018"
    parser.add_argument("--format", choices=list(WRITERS), default="weights", help=text)
    options.add_shared(parser, "--overwrite")


def run(args: options.Args) -> None:
    path = checked_target(args.out, args.format, args.overwrite)
    stored = read_model(args.model, ema=args.ema)
    WRITERS[args.format](path, stored)
    height, width, channels = stored.settings.model_config().image_shape
    if args.format == "openai" and (height != width or channels != 3):
        tell("warning: tfglow opens this, but the 2018 program builds only square, three-channel models")
    weights = "averaged weights" if stored.averaged else "weights"
    tell(f"Wrote {path}: the {weights} of step {stored.step}.")
