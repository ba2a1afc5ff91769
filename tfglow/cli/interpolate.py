"""Blend two or more pictures."""

from collections.abc import Iterator

from tfglow.cli import _options as options
from tfglow.errors import UsageError
from tfglow.inference import editing
from tfglow.inference.inputs import MAX_STEPS
from tfglow.inference.outputs import DEFAULT_FPS, MAX_FPS, PictureOutput, named
from tfglow.inference.reader import PictureFiles, Reader
from tfglow.system.progress import tell, warn_unused


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures", "--fit")
    options.add_picture_output(parser)
    options.add_whole(
        parser, "--steps", least=0, most=MAX_STEPS, default=7, help="blends between two pictures"
    )
    parser.add_argument("--loop", action="store_true", help="go on from the last picture to the first")
    text = "the pictures' class, or repeated, each one's (default: the most likely)"
    parser.add_argument("--label", "--class", action="append", default=[], metavar="N|NAME", help=text)
    options.add_number(parser, "--fps", least=0.01, default=DEFAULT_FPS, help="a GIF's frames a second")


def run(args: options.Args) -> None:
    output = PictureOutput(args.out, args.overwrite, args.zoom, args.fps)
    if args.fps != DEFAULT_FPS and output.suffix != ".gif":
        warn_unused("--fps", f"{args.out} is not a GIF")
    elif args.fps > MAX_FPS:
        warn_unused(f"--fps above {MAX_FPS}", "browsers play no GIF faster")
    paths = list(PictureFiles.find(args.pictures).paths)
    if len(paths) < 2:
        raise UsageError(f"{paths[0]} is the only picture", fix="Give two or more.")
    if len(args.label) not in (0, 1, len(paths)):
        summary = f"there are {len(args.label)} classes for {len(paths):,} pictures"
        raise UsageError(summary, fix="Give --label once for all of them, or once for each.")
    glow = options.load_model(args)
    labels = [options.chosen_label(label, glow) for label in args.label or [None]]
    if args.loop:
        paths.append(paths[0])
    count = (len(paths) - 1) * (args.steps + 1) + 1

    def ends() -> Iterator[editing.Encoded]:
        for index, image in Reader(glow, args.fit).frames(PictureFiles(paths, frozenset(paths)), "encoding"):
            end = editing.encode_one(glow, image, labels[index % len(labels)], paths[index])
            if not args.label and glow.config.class_channels:
                tell(f"{paths[index]} is taken as its most likely class, {glow.class_names[end.label]}.")
            yield end

    frames = editing.interpolate(glow, ends(), args.steps)
    output.write(glow, named(frames, "blending", count), count, columns=count)
