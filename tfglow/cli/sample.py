"""Draw pictures from a model."""

from tfglow.cli import _options as options
from tfglow.inference.flow import draw_samples
from tfglow.inference.inputs import MAX_SAMPLES, SAMPLING_PRECISIONS
from tfglow.inference.outputs import named
from tfglow.system.progress import warn_unused


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_picture_output(parser)
    options.add_whole(parser, "-n", "--n", least=1, most=MAX_SAMPLES, default=64, help="how many pictures")
    options.add_sampling(parser, temperature=0.7)
    options.add_label(parser, "the class of a conditional model (default: each in turn)")
    text = "inside the coupling networks; bfloat16 changes the pixels slightly (default: float32)"
    parser.add_argument("--precision", choices=SAMPLING_PRECISIONS, default="float32", help=text)
    options.add_shared(parser, "--columns")


def run(args: options.Args) -> None:
    output = options.picture_output(args)
    if args.seed and not args.temperature:
        warn_unused("--seed", "at temperature 0 nothing is random")
    if args.batch_size:
        warn_unused("--batch_size", "samples are drawn in batches of one size, to be reproducible")
        args.batch_size = None
    glow = options.load_model(args)
    label = options.chosen_label(args.label, glow)
    batches = draw_samples(glow, args.n, args.temperature, label, args.seed, args.precision, args.guidance)
    output.write(glow, named(batches, "sampling", args.n), args.n, args.columns)
