"""Turn latents into pictures."""

import math

from tfglow.cli import _options as options
from tfglow.errors import UsageError
from tfglow.inference.latent_files import LatentFile, check_model
from tfglow.inference.outputs import named
from tfglow.inference.reader import stem
from tfglow.system.progress import warn_unused


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_path(parser, "latents", "LATENTS", "from `tfglow encode`, or a z.npy")
    options.add_picture_output(parser)
    options.add_label(parser, "decode as this class (default: the stored ones)")
    options.add_shared(parser, "--columns", "--any_model")


def run(args: options.Args) -> None:
    output = options.picture_output(args)
    latents = LatentFile(args.latents)
    if args.any_model and latents.model is None:
        warn_unused("--any_model", f"{args.latents} does not say which model made it")
    if len({tuple(size) for size in latents.sizes}) > 1 and not output.is_folder:
        raise UsageError(f"the pictures of {args.latents} differ in size", fix="Give a folder as --out.")
    glow = options.load_model(args)
    check_model(latents.model, latents.z.shape[1], glow, str(args.latents), args.any_model)
    choose = options.required_label if latents.labels is None else options.chosen_label
    names = [stem(name) for name in latents.names or ()]
    pictures = named(latents.decode(glow, choose(args.label, glow)), "decoding", len(latents), names)
    output.write(glow, pictures, len(latents), args.columns, max(latents.sizes, key=math.prod, default=()))
