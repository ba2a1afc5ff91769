"""Turn pictures into latents."""

from tfglow.cli import _options as options
from tfglow.images.resizing import FITS
from tfglow.images.tiles import TILE
from tfglow.inference.flow import in_enough_precision
from tfglow.inference.inputs import Precision
from tfglow.inference.latent_files import write_latents
from tfglow.inference.outputs import counted
from tfglow.inference.reader import PictureFiles, Reader
from tfglow.system.files import check_output_file
from tfglow.system.progress import tell


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    text = "for pictures of another size: crop or pad, and resize; or tile, at their own scale"
    parser.add_argument("--fit", choices=(*FITS, TILE), help=f"{text} (default for a model of patches)")
    options.add_file_output(parser, "the latents, as NAME.npz")
    options.add_label(parser, "the pictures' class, for a conditional model")


def run(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    files = PictureFiles.find(args.pictures)
    glow = options.load_model(args)
    label = options.required_label(args.label, glow)

    def write(dtype: Precision) -> tuple[int, Precision]:
        reader = Reader(glow, args.fit or TILE, exact=not args.fit)
        return write_latents(glow, reader, files, label, args.out, dtype), dtype

    count, dtype = in_enough_precision(write)
    tell(f"Wrote the {dtype.__name__} latents of {counted(count)} to {args.out}; all decode exactly.")
