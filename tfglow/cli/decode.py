"""Turn latents into pictures."""

import math

from tfglow.cli import _options as options
from tfglow.errors import UsageError
from tfglow.inference.latent_files import LatentFile, check_model
from tfglow.inference.pictures import named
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
    label = options.chosen_label(args, glow, required=latents.labels is None)
    pictures = named(latents.decode(glow, label), "decoding", len(latents), latents.names)
    height, width = max(latents.sizes, key=math.prod, default=glow.image_shape[:2])
    shape = height, width, glow.image_shape[2]
    options.write_pictures(output, glow, pictures, len(latents), args.columns, shape)
