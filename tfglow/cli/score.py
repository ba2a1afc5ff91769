"""Write the bits/dim of each picture, and maps of what is strange in it."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfglow.cli import _options as options
from tfglow.config import Settings
from tfglow.errors import UsageError
from tfglow.inference import Scores, inspection, scoring
from tfglow.inference.outputs import as_text, counted, write_table
from tfglow.inference.reader import PictureFiles, Reader, pictures_at
from tfglow.ranges import number
from tfglow.system.files import check_output_file, check_output_folder, strict_json
from tfglow.system.progress import tell, warn_unused

FALSE_ALARMS = 0.05


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    options.add_whole_fit(parser)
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
    masks = inspection.find_masks(args.masks, paths) if args.masks else []
    files = PictureFiles(paths, frozenset(paths if masks else args.pictures))  # an AUROC must count them all
    normal = PictureFiles.find(args.normal or [])
    glow = options.load_model(args)
    label = options.required_label(args.label, glow)
    reader = Reader(glow, options.chosen_fit(args, glow), for_scores=True)

    figures: dict[str, Any] = {"threshold": args.threshold} if args.threshold else {}
    if normal:
        false_alarms = FALSE_ALARMS if args.false_alarms is None else args.false_alarms
        figures = inspection.threshold_from(glow, normal, label, reader.fit, false_alarms)._asdict()
    maps = None
    if args.maps or masks or figures:
        maps = inspection.Inspection(figures.get("threshold"), masks, args.maps)
    frames = maps.frames(glow, reader, files, label) if maps else reader.frames(files, "scoring")
    labels = np.full(len(files), label)
    indices, scores = scoring.score(glow, frames, reader.fit, labels, args.seed, args.draws)

    scored, n_bits = [found[index] for index in indices], glow.config.n_bits
    table: dict[str, list[Any]] = {"file": [as_text(path) for _, path in scored]}
    for name, values in scores._asdict().items():
        table[name] = values.astype(np.float64).round(6).tolist()
    table["n_bits"] = [n_bits] * len(scored)
    if maps:
        table |= maps.columns()
        figures |= maps.figures()
    write_table(args.out, list(table), zip(*table.values(), strict=True))
    if args.histogram:
        groups = ["files" if place == path else str(place) for place, path in scored]
        scoring.write_histogram(args.histogram, scores, groups, f"{glow.settings.bits_unit} ({n_bits}-bit)")
    _report(scores, len(files) - len(scored), glow.settings, figures, args.json)
    tell(f"Wrote {' and '.join(str(path) for path in (args.out, args.histogram, args.maps) if path)}.")


def _check_outputs(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    if args.histogram:
        is_out = args.histogram.resolve() == args.out.resolve()
        if args.histogram.suffix.lower() not in scoring.CHART_SUFFIXES or is_out:
            fix = f"Give a file of its own, ending in {', '.join(scoring.CHART_SUFFIXES)}."
            raise UsageError(f"--histogram {args.histogram} cannot hold the chart", fix=fix)
        check_output_file(args.histogram, args.overwrite)
        if not importlib.util.find_spec("matplotlib"):
            fix = "Install it with `pip install matplotlib`; tfglow's extra `plot` includes it."
            raise UsageError("--histogram needs matplotlib", fix=fix)
    if args.maps:
        inputs: Sequence[Path] = [*args.pictures, *(args.normal or ()), *filter(None, [args.masks])]
        options.require_apart("--maps", args.maps, inputs)
        check_output_folder(args.maps, args.overwrite)


def _report(
    scores: Scores, n_skipped: int, settings: Settings, detection: dict[str, Any], as_json: bool
) -> None:
    count, n_not_finite = len(scores.bits_per_dim), int(np.isinf(scores.bits_per_dim).sum())
    means = {name: float(values.mean(dtype=np.float64)) for name, values in scores._asdict().items()}
    if n_not_finite:
        tell(f"The model overflows on {counted(n_not_finite)}: their bits/dim count as infinite.")
    if as_json:
        counts = {"n_images": count, "n_skipped": n_skipped, "n_not_finite": n_not_finite}
        model = {"n_bits": settings.n_bits_x, "comparable": not settings.noise}
        print(strict_json(means | counts | model | detection))
        return
    figures = f"{means['bits_per_dim']:.4f} {settings.bits_unit}, {means['corrected']:.4f} corrected"
    print(f"mean of {counted(count)} ({settings.n_bits_x}-bit): {figures}")
    if "false_alarms" in detection:
        source = f"from {counted(detection['n_normal'], 'good picture')}"
        rate = f"expect {detection['false_alarms']:.1%} false alarms"
        print(f"threshold {detection['threshold']:.4f}, {source}: {rate}")
    if "threshold" in detection:
        print(f"above the threshold: {detection['n_anomalous']:,} of {counted(count)}")
    if "pixel_auroc" in detection:
        print(f"AUROC: {detection['image_auroc']:.3f} of pictures, {detection['pixel_auroc']:.3f} of pixels")
