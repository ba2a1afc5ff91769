"""Denoise pictures or fill their holes, with the model as the prior."""

from collections.abc import Iterator

import numpy as np

from tfglow.cli import _options as options
from tfglow.errors import DataError, UsageError
from tfglow.images import fit_images
from tfglow.inference import LoadedGlow
from tfglow.inference.detection import read_mask
from tfglow.inference.inputs import MAX_STEPS
from tfglow.inference.pictures import PictureFiles, PictureOutput, stem
from tfglow.inference.restoring import STEPS
from tfglow.ranges import number
from tfglow.tiles import TILE


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    options.add_fit_or_tile(parser, "tile for a model of patches, else crop")
    options.add_path(parser, "--out", "FOLDER", "gets the pictures, under their own names", required=True)
    options.add_shared(parser, "--overwrite")
    text = "the standard deviation of the noise to remove, in the data's units"
    parser.add_argument("--noise", type=number(0), default=0.0, metavar="SIGMA", help=text)
    options.add_path(
        parser, "--mask", "FILE", "a picture of their size, black except where they are to be filled"
    )
    options.add_whole(
        parser, "--steps", least=2, most=MAX_STEPS, default=STEPS, help="more take longer, and do better"
    )
    options.add_label(parser, "the pictures' class, for a conditional model")
    options.add_whole(parser, "--seed", least=0, default=0, help="decides the random steps")


def run(args: options.Args) -> None:
    if not args.noise and not args.mask:
        raise UsageError("there is nothing to restore", fix="Give --noise SIGMA, --mask FILE, or both.")
    options.require_apart("--out", args.out, args.pictures)
    output = PictureOutput(args.out, args.overwrite)
    if not output.is_folder:
        raise UsageError(f"--out {args.out} is the name of a file", fix="Give a folder.")
    mask = read_mask(args.mask) if args.mask else None
    if mask is not None and (mask.all() or not mask.any()):
        raise UsageError(
            f"--mask {args.mask} marks {'every' if mask.any() else 'no'} pixel",
            fix="Make the holes white, and the rest black.",
        )
    found = PictureFiles.find(args.pictures)
    glow = options.load_model(args)
    label = options.chosen_label(args, glow, required=True)
    fit = options.chosen_fit(args, glow, TILE if glow.knows_patches else "crop")
    files = PictureFiles(found.paths, fit, found.required, "--fit tile restores them at their own scale.")
    options.write_pictures(output, glow, _restored(glow, files, mask, label, args), len(files), None)


def _restored(
    glow: LoadedGlow, files: PictureFiles, mask: np.ndarray | None, label: int | None, args: options.Args
) -> Iterator[tuple[str, np.ndarray]]:
    names = files.short_names()
    for index, picture in files.whole(glow.config, "restoring"):
        holes, noise = mask, args.noise
        if mask is not None and mask.shape != picture.shape[:2]:
            one, other = (f"{each.shape[0]}x{each.shape[1]}" for each in (mask, picture))
            summary = f"--mask {args.mask} is {one}, and {files.paths[index]} is {other}"
            raise DataError(summary, fix="Give a mask of the pictures' size.")
        if files.fit != TILE:
            shrinking = (min if files.fit == "crop" else max)(
                np.divide(picture.shape[:2], glow.image_shape[:2])
            )
            noise /= max(1.0, shrinking)  # as each new pixel is a mean of old ones
            picture = fit_images(picture, glow.image_shape, files.fit)
            if mask is not None:
                holes = (
                    fit_images(mask[..., None].astype(np.float32), (*glow.image_shape[:2], 1), files.fit)[
                        ..., 0
                    ]
                    > 0
                )
        yield (
            stem(names[index]),
            glow.restore(picture[None], noise, holes, label, args.seed, steps=args.steps)[0],
        )
