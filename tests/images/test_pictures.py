import io
import os
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from tests.data_loaders.helpers import refusal
from tests.data_loaders.shards import photographs
from tests.support import run_python
from tfglow.errors import DataError
from tfglow.images.finding import walk_pictures
from tfglow.images.pictures import grid, read_picture, write_picture
from tfglow.images.resizing import resize

SHAPE = (32, 48, 3)


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(photographs(1, (8, 12, 3))[0]).resize((48, 32), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def distance(picture, expected):
    return np.abs(read_picture(picture, SHAPE).astype(int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "RGB") for kind in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "TGA")),
        *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")),
        *(
            ("JPEG", "CMYK"),
            ("JPEG", "L"),
            ("TIFF", "CMYK"),
            ("TIFF", "YCbCr"),
            ("TIFF", "LAB"),
            ("GIF", "P"),
        ),
    ],
)
def test_formats_and_modes_look_the_same(photo, kind, mode):
    image = photo.convert(mode)
    assert distance(saved(image, kind, quality=98) if kind != "TIFF" else saved(image, kind), image) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize(
    ("tag", "turn"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (7, "TRANSVERSE")]
)
def test_the_orientation_tag_is_obeyed(photo, kind, tag, turn):
    read_picture(saved(photo), SHAPE)  # registers HEIF
    exif = Image.Exif()
    exif[0x0112] = tag
    assert distance(saved(photo.transpose(Image.Transpose[turn]), kind, exif=exif.tobytes()), photo) < 6


@pytest.mark.parametrize(
    ("kind", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("PPM", "<i4", 65535),
        ("TIFF", "<f4", 1),
        ("TIFF", "<f4", 255),
    ],
)
def test_deep_grey_is_scaled_not_clipped(photo, kind, dtype, white):
    grey = photo.convert("L")
    assert distance(saved(Image.fromarray((np.asarray(grey) * (white / 255)).astype(dtype)), kind), grey) == 0


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.mark.parametrize(("dtype", "white"), [("f2", 1), ("f4", 1), (">f4", 255), ("f8", 1), ("u4", 65535)])
def test_tiffs_of_any_number_type_are_read(photo, dtype, white):
    grey = photo.convert("L")
    colour, flat = ((np.asarray(image) * (white / 255)).astype(dtype) for image in (photo, grey))
    opaque = np.dstack([colour, np.full_like(flat, white)])
    assert distance(tiff(flat), grey) == 0
    for data in (
        tiff(colour, photometric="rgb"),
        tiff(opaque, photometric="rgb", compression="zlib"),
        tiff(colour.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        tiff(colour[::-1, ::-1], photometric="rgb", extratags=[(0x0112, "H", 1, 3)]),
    ):
        assert distance(data, photo) == 0


@pytest.mark.quick
def test_png_metadata_cannot_cost_the_picture(photo):
    long, short = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    long.add_itxt("XML:com.adobe.xmp", "x" * 20_000_000, zip=True)
    short.add_text("Comment", "sound")
    assert distance(saved(photo, pnginfo=long), photo) == 0
    assert distance(saved(photo, pnginfo=short).replace(b"sound", b"wrong"), photo) == 0
    assert distance(saved(photo, icc_profile=bytes(2_000_000)), photo) == 0
    assert distance(saved(photo)[:-12], photo) == 0
    assert "truncated" in refusal(read_picture, saved(photo, pnginfo=long)[:-100], SHAPE)


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_its_pixels_but_not_its_end_marker(photo, options):
    data = saved(photo, "JPEG", quality=95, **options)
    for cut in (1, 2):
        np.testing.assert_array_equal(read_picture(data[:-cut], SHAPE), read_picture(data, SHAPE))
    for cut in range(6, 60):
        assert "truncated" in refusal(read_picture, data[:-cut], SHAPE)


@pytest.mark.quick
def test_what_cannot_be_read_is_called_unsupported(photo):
    bands = tiff(np.zeros((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig")
    twelve_bits = saved(photo, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    for data in (bands, twelve_bits, b"\xff\nJPEG XL", b"v/1\x01OpenEXR", b"<?xml?>\n<svg/>"):
        message = refusal(read_picture, data, SHAPE)
        assert "unsupported" in message and "save it as PNG" in message


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_changed_pictures_are_read_or_refused_cleanly(photo):
    chance, read = np.random.default_rng(0), 0
    samples = [saved(photo, kind) for kind in ("PNG", "JPEG", "TIFF", "BMP", "GIF")]
    for sample in [*samples, tiff(np.asarray(photo) / 255, photometric="rgb")] * 40:
        data = bytearray(sample[: chance.choice([100, len(sample), len(sample)])])
        data[chance.integers(min(len(data), 250))] = chance.integers(256)
        try:
            assert read_picture(bytes(data), SHAPE).shape == SHAPE
            read += 1
        except DataError as error:
            assert "cannot be read" in str(error)
    assert 20 < read < 220


@pytest.mark.quick
def test_sizes_that_no_memory_holds_are_refused(photo):
    assert "not enough memory" in refusal(read_picture, photo, (10**7, 10**7, 3))
    assert "not enough memory" in refusal(grid, np.zeros((1, 8, 8, 3), np.uint8), 10**13)


@pytest.mark.quick
def test_transparency_is_shown_on_white():
    half = Image.new("RGBA", (2, 2), (0, 0, 200, 128))
    assert read_picture(saved(half), (1, 1, 3)).ravel().tolist() == [127, 127, 227]
    for mode in ("P", "L", "I;16"):
        assert read_picture(saved(Image.new(mode, (2, 2)), transparency=0), (1, 1, 1)).item() == 255


@pytest.mark.quick
def test_a_colour_profile_is_applied_and_a_damaged_one_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    red = Image.new("RGB", (2, 2), (255, 0, 0))
    assert read_picture(saved(red, icc_profile=swapped), (1, 1, 3)).ravel() == pytest.approx(
        [0, 0, 255], abs=2
    )
    assert read_picture(saved(red, icc_profile=b"junk"), (1, 1, 3)).ravel().tolist() == [255, 0, 0]


@pytest.mark.quick
def test_an_animation_gives_its_first_frame():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    animation = saved(frames[0], "GIF", save_all=True, append_images=frames[1:])
    assert read_picture(animation, (1, 1, 3)).ravel().tolist() == [255, 0, 0]


@pytest.mark.quick
def test_crop_keeps_the_centre_and_pad_keeps_all():
    stripes = Image.fromarray(np.repeat([[10, 20, 30, 40]], 2, axis=0).astype(np.uint8))
    assert read_picture(stripes, (2, 2, 1))[..., 0].tolist() == [[20, 30]] * 2
    assert read_picture(stripes, (3, 2, 1), "pad")[..., 0].tolist() == [[0, 0], [15, 35], [0, 0]]


@pytest.mark.parametrize("size", [(96, 96), (64, 32), (7, 300)])
def test_resizing_is_tensorflows_area_method(tf, size):
    image = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    np.testing.assert_allclose(resize(image, *size), tf.image.resize(image, size, "area"), atol=0.52)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(16_001, 16_001), (60_000, 60_000), (1, 20_000_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    png = bytearray(saved(Image.new("1", (1, 1))))
    png[16:24] = struct.pack(">2I", *size)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    assert "limit of 256,000,000 pixels" in refusal(read_picture, bytes(png), SHAPE)


def test_a_photograph_of_200_million_pixels_is_read():
    Image.new("L", (16320, 12240), 90).save(file := io.BytesIO(), "JPEG")
    assert (read_picture(file.getvalue(), SHAPE) == 90).all()


def test_broken_files_are_named(photo, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(saved(photo, "JPEG")[:-200])
    (tmp_path / "program.jpg").write_bytes(saved(photo, "EPS"))
    (tmp_path / "empty.png").touch()
    os.mkfifo(tmp_path / "pipe.png")
    for name in ("cut.jpg", "program.jpg", "empty.png", "pipe.png", "absent.png"):
        assert f"{name} cannot be read" in refusal(read_picture, tmp_path / name, SHAPE)


@pytest.mark.quick
def test_listing_finds_pictures_and_ignores_litter(tmp_path):
    wanted = ["A.JPG", "b/no_extension", "b/猫 1.Png", "é.jpeg"]
    litter = [
        ".DS_Store",
        "._A.JPG",
        "Thumbs.db",
        "__MACOSX/b/x.png",
        "b/@eaDir/x.jpg",
        ".git/x.png",
        "notes.txt",
    ]
    for name in wanted + litter:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(saved(Image.new("L", (1, 1))))
    (tmp_path / "README").write_text("words")
    (tmp_path / "b/circle").symlink_to(tmp_path)
    assert sorted(walk_pictures(tmp_path)) == [tmp_path / name for name in wanted]


@pytest.mark.quick
@pytest.mark.parametrize("name", ["b.heic", "b.jpg", "b"])
def test_without_its_extra_a_heic_ends_a_conversion(photo, tmp_path, name):
    read_picture(saved(photo), SHAPE)  # registers HEIF
    (tmp_path / "in").mkdir()
    for file, kind in (("a.png", "PNG"), (name, "HEIF"), ("c.bmp", "BMP")):
        (tmp_path / "in" / file).write_bytes(saved(photo, kind))
    program = "import sys; sys.modules['pillow_heif'] = None; from tfglow.cli import main; sys.exit(main())"
    flags = ["--image_size", 8, "--workers", 1]
    result = run_python("-c", program, "convert", tmp_path / "in", tmp_path / "out", *flags)
    assert result.returncode == 2 and not (tmp_path / "out").exists()
    assert f"{name} is a HEIC" in result.stderr and "tfglow[heic]" in result.stderr


@pytest.mark.quick
def test_a_grid_is_written_and_read_back(tmp_path):
    write_picture(tmp_path / "grid.PNG", grid(np.arange(1, 6, dtype=np.uint8).reshape(5, 1, 1, 1), 3))
    assert read_picture(tmp_path / "grid.PNG", (2, 3, 1))[..., 0].tolist() == [[1, 2, 3], [4, 5, 0]]
    assert os.listdir(tmp_path) == ["grid.PNG"]
    assert ".png" in refusal(write_picture, tmp_path / "grid.txt", np.zeros((1, 1, 3), np.uint8))
