"""Write the bits/dim of each picture, and maps of what is strange in it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfglow.cli import _options as options
from tfglow.errors import UsageError
from tfglow.files import check_output_file, check_output_folder, strict_json
from tfglow.inference import LoadedGlow, Scores
from tfglow.inference.detection import find_masks
from tfglow.inference.inspection import Inspection, model_sized
from tfglow.inference.pictures import PictureFiles, pictures_at
from tfglow.inference.scoring import CHART_SUFFIXES, write_csv, write_histogram
from tfglow.progress import tell, warn_unused
from tfglow.ranges import number
from tfglow.tiles import TILE

FALSE_ALARMS = 0.05


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    options.add_fit_or_tile(parser, "crop; for maps by a model of patches, tile")
    options.add_file_output(parser, "the scores, as NAME.csv")
    options.add_path(parser, "--histogram", "FILE", "also draw them, in a colour for each folder")
    options.add_path(
        parser, "--maps", "FOLDER", "write each anomaly map as NAME.npy, and an overlay NAME.png"
    )
    limit = parser.add_mutually_exclusive_group()
    options.add_path(limit, "--normal", "PICTURES", "good pictures, which set the threshold", nargs="+")
    limit.add_argument("--threshold", type=number(1e-6), metavar="X", help="one that --normal gave earlier")
    text = f"the share of good pictures that may pass the threshold of --normal (default: {FALSE_ALARMS})"
    parser.add_argument("--false_alarms", type=number(0, 1), metavar="X", help=text)
    options.add_path(parser, "--masks", "FOLDER", "true masks, as in MVTec AD: report image and pixel AUROC")
    options.add_label(parser, "the pictures' class, for a conditional model")
    options.add_whole(parser, "--seed", least=0, default=0, help="decides the dequantisation noise")
    options.add_shared(parser, "--draws", "--json")


def run(args: options.Args) -> None:
    _check_outputs(args)
    if args.false_alarms is not None and not args.normal:
        warn_unused("--false_alarms", "it goes with --normal")
    found = [(place, path) for place in args.pictures for path in pictures_at(place)]
    paths = [path for _, path in found]
    masks = find_masks(args.masks, paths) if args.masks else None
    normal = PictureFiles.find(args.normal) if args.normal else None
    glow = options.load_model(args)
    label = options.chosen_label(args, glow, required=True)
    inspects = any([args.maps, args.normal, args.masks, args.threshold])
    fit = options.chosen_fit(args, glow, TILE if inspects and glow.knows_patches else "crop")
    unseen = "maps are 0 where a crop cuts them off; " if inspects and fit == "crop" else ""
    files = PictureFiles(paths, fit, frozenset(args.pictures), f"{unseen}--fit tile keeps their own scale.")

    inspection = Inspection(glow, label, fit, args.maps, masks) if inspects else None
    if inspection and normal:
        inspection.set_threshold(normal, FALSE_ALARMS if args.false_alarms is None else args.false_alarms)
    elif inspection:
        inspection.threshold = args.threshold
    indices, scores = _score(glow, files, label, args, inspection)

    scored, n_bits = [found[index] for index in indices], glow.config.n_bits
    write_csv(
        args.out, [path for _, path in scored], scores, n_bits, inspection.columns() if inspection else {}
    )
    if args.histogram:
        groups = ["files" if place == path else str(place) for place, path in scored]
        write_histogram(args.histogram, scores, groups, n_bits)
    _report(scores, len(files) - len(scored), n_bits, inspection.figures() if inspection else {}, args.json)
    tell(f"Wrote {' and '.join(str(path) for path in (args.out, args.histogram, args.maps) if path)}.")


def _check_outputs(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    if args.histogram:
        is_out = args.histogram.resolve() == args.out.resolve()
        if args.histogram.suffix.lower() not in CHART_SUFFIXES or is_out:
            fix = f"Give a file of its own, ending in {', '.join(CHART_SUFFIXES)}."
            raise UsageError(f"--histogram {args.histogram} cannot hold the chart", fix=fix)
        check_output_file(args.histogram, args.overwrite)
    if args.maps:
        inputs: Sequence[Path] = [*args.pictures, *(args.normal or ()), *filter(None, [args.masks])]
        options.require_apart("--maps", args.maps, inputs)
        check_output_folder(args.maps, args.overwrite)


def _score(
    glow: LoadedGlow,
    files: PictureFiles,
    label: int | None,
    args: options.Args,
    inspection: Inspection | None,
) -> tuple[list[int], Scores]:
    """Return the indices of the readable pictures, and their scores."""
    scored, parts = list[int](), []
    if inspection is None and files.fit != TILE:
        for indices, images in files.batches(glow.config, glow.batch_size, "scoring"):
            scored += indices
            parts.append(np.stack(glow.score(images, label, args.seed, draws=args.draws)))
    else:
        names = files.short_names()
        for index, picture in files.whole(glow.config, "scoring"):
            scored.append(index)
            tiles = model_sized(picture, glow, files.fit)
            each = [np.stack(glow.score(part, label, args.seed, draws=args.draws)) for part in tiles]
            parts.append(np.concatenate(each, axis=1).mean(axis=1, keepdims=True))
            if inspection:
                inspection.add(index, names[index], picture)
    return scored, Scores(*np.concatenate(parts, axis=1))


def _report(scores: Scores, n_skipped: int, n_bits: int, detection: dict[str, Any], as_json: bool) -> None:
    finite = np.isfinite(scores.bits_per_dim)
    count, n_not_finite = len(finite), int(np.count_nonzero(~finite))
    means = {
        name: float(values[finite].mean(dtype=np.float64)) if finite.any() else math.nan
        for name, values in scores._asdict().items()
    }
    if n_not_finite:
        tell(f"warning: the model overflows on {options.counted(n_not_finite)}, which the means leave out")
    if as_json:
        counts = {"n_images": count, "n_skipped": n_skipped, "n_not_finite": n_not_finite}
        print(strict_json(means | counts | {"n_bits": n_bits} | detection))
        return
    figures = f"{means['bits_per_dim']:.4f} bits/dim, {means['corrected']:.4f} corrected"
    print(f"mean of {options.counted(count - n_not_finite)} ({n_bits}-bit): {figures}")
    if "false_alarms" in detection:
        source = f"from {options.counted(detection['n_normal'], 'good picture')}"
        rate = f"expect {detection['false_alarms']:.1%} false alarms"
        print(f"threshold {detection['threshold']:.4f}, {source}: {rate}")
    if "threshold" in detection:
        print(f"above the threshold: {detection['n_anomalous']:,} of {options.counted(count)}")
    if "pixel_auroc" in detection:
        print(f"AUROC: {detection['image_auroc']:.3f} of pictures, {detection['pixel_auroc']:.3f} of pixels")
