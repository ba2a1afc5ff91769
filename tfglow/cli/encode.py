"""Turn pictures into latents."""

from tfglow.cli import _options as options
from tfglow.images.pictures import FITS
from tfglow.images.tiles import TILE
from tfglow.inference.flow import in_enough_precision
from tfglow.inference.framing import EXACT
from tfglow.inference.latent_files import write_latents
from tfglow.inference.pictures import PictureFiles
from tfglow.system.files import check_output_file
from tfglow.system.progress import tell


def add_arguments(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_shared(parser, "pictures")
    text = (
        "for pictures of another size than the model's: crop or pad, and resize; or tile, at their own scale"
    )
    parser.add_argument("--fit", choices=(*FITS, TILE), help=f"{text} (default for a model of patches)")
    options.add_file_output(parser, "the latents, as NAME.npz")
    options.add_label(parser, "the pictures' class, for a conditional model")


def run(args: options.Args) -> None:
    check_output_file(args.out, args.overwrite)
    files = PictureFiles.find(args.pictures, args.fit or EXACT)
    glow = options.load_model(args)
    label = options.chosen_label(args, glow, required=True)
    count, dtype = in_enough_precision(
        lambda dtype: (write_latents(glow, files, label, args.out, dtype), dtype)
    )
    tell(f"Wrote the {dtype.__name__} latents of {options.counted(count)} to {args.out}; all decode exactly.")
