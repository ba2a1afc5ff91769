"""Deep, many-channel and many-page data keeps its values, or the loss is named."""

import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data_loaders.helpers import convert, custom, records_in, refusal, whole
from tests.support import ROOT
from tfglow.config.settings import Settings
from tfglow.config.units import Units, ValueSurvey
from tfglow.data_loaders import open_data
from tfglow.engine.runtime import cache_dir

pytestmark = pytest.mark.quick
RANDOM = np.random.default_rng(0)
TWELVE = RANDOM.integers(0, 4096, (6, 8, 8, 1)).astype(np.uint16)
CT = (TWELVE % 4001).astype(np.int16) - 1000
CT[0, 0, :2, 0] = -1000, 3000
FLOATS = (RANDOM.random((6, 8, 8, 1)) * np.arange(1, 7).reshape(6, 1, 1, 1) / 2).astype(np.float32)
BYTES = RANDOM.integers(0, 256, (6, 8, 8, 4), np.uint8)
BANDS = RANDOM.integers(0, 4096, (6, 8, 8, 13)).astype(np.uint16)


def each(suffix, write):
    def save(folder, images):
        for number, image in enumerate(images):
            write(folder / f"{number}{suffix}", image.squeeze())
        return folder

    return save


def one(name, write):
    return lambda folder, images: (write(folder / name, images), folder / name)[1]


def tiffs(**options):
    return each(".tif", lambda path, image: tifffile.imwrite(path, image, **options))


def pillow_stack(path, images):
    first, *rest = (Image.fromarray(image.squeeze()) for image in images)
    first.save(path, save_all=True, append_images=rest)


PNGS = each(".png", lambda path, image: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image))))
PGMS = each(
    ".pgm", lambda path, image: path.write_bytes(b"P5\n# a\n8 8\n4095\n" + image.astype(">u2").tobytes())
)
NPY = one("a.npy", np.save)
STACK = one("stack.tif", lambda path, images: tifffile.imwrite(path, images.squeeze()))
CASES = {
    "12-bit PNG": (TWELVE, PNGS),
    "16-bit colour PNG": (BANDS[..., :3], PNGS),
    "12-bit PGM": (TWELVE, PGMS),
    "LZW TIFF": (TWELVE, tiffs(compression="lzw")),
    "big-endian CT": (CT, tiffs(byteorder=">")),
    "float TIFF": (FLOATS, tiffs()),
    "13 bands": (BANDS, tiffs(photometric="minisblack", planarconfig="contig")),
    "stack": (TWELVE, STACK),
    "stack by Pillow": (TWELVE, one("stack.tif", pillow_stack)),
    "ImageJ hyperstack": (
        BANDS[..., :2],
        one("h.tif", lambda path, images: tifffile.imwrite(path, np.moveaxis(images, -1, 1), imagej=True)),
    ),
    "floats to 3": (FLOATS, NPY),
    "tiny floats": (FLOATS.astype(float) / 3e6, NPY),
    "four channels": (BYTES, NPY),
    "channels first": (BANDS, one("a.npy", lambda path, images: np.save(path, np.moveaxis(images, -1, 1)))),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def assert_holds(out, images):
    found = [record.image for record in records_in(out)]
    assert {(image.dtype, image.shape) for image in found} == {(images.dtype, images.shape[1:])}
    assert sorted(image.tobytes() for image in found) == sorted(image.tobytes() for image in images)


@pytest.mark.parametrize("case", CASES)
def test_the_shards_hold_the_values_and_one_range_for_all(folder, tmp_path, case):
    images, save = CASES[case]
    manifest = convert(save(folder, images), tmp_path / "out")
    assert_holds(tmp_path / "out", images)
    assert manifest["version"] == 2 and manifest["extremes"] == [images.min(), images.max()]
    wanted = {"u": [0, 255 if images.itemsize == 1 else 4095], "i": [-1000, 3095]}
    assert manifest["value_range"] == wanted.get(images.dtype.kind, manifest["extremes"])
    assert custom(tmp_path / "out").validation_batch(range(1)).images.tobytes() in images.tobytes()


def test_an_array_that_tifffile_stored_sideways_is_one_picture(folder):
    images = RANDOM.integers(0, 999, (2, 32, 32, 5)).astype(np.uint16)
    data = custom(tiffs()(folder, images))
    assert (data.image_shape, data.n_train) == ((32, 32, 5), 1)


def test_8_bit_pictures_in_any_container_keep_version_1(folder, tmp_path):
    grey = BYTES[..., :1]
    for name, source in dict(stack=STACK(tmp_path, grey), wide=PNGS(folder, grey * np.uint16(257))).items():
        assert convert(source, tmp_path / name, "--channels", 1)["version"] == 1
        assert_holds(tmp_path / name, grey)


def test_the_pages_of_a_stack_share_its_row_in_a_table(folder, tmp_path):
    for name in ("a", "b"):
        tifffile.imwrite(folder / f"{name}.tif", TWELVE[..., 0] + (name == "b") * np.uint16(5000))
    (tmp_path / "t.csv").write_text("file,class\na.tif,dim\nb.tif,lit\n")
    convert(folder, tmp_path / "out", "--labels", tmp_path / "t.csv")
    assert sorted((r.label, r.image.min() >= 5000) for r in records_in(tmp_path / "out")) == 6 * [
        (0, 0)
    ] + 6 * [(1, 1)]


@pytest.mark.parametrize(
    ("images", "save", "flags", "message"),
    [
        (
            CT,
            STACK,
            ["--value_range", "-1000,1000"],
            f"{np.sum(CT > 1000)} of the 384 values read lie outside",
        ),
        (CT, NPY, ["--value_range", "-1000,1000"], "--value_range -1000,3000 keeps them"),
        (FLOATS, NPY, ["--value_range", "0,1e5"], "99% of the values fall on only 2 of the 65,536 levels"),
        (
            TWELVE,
            PNGS,
            ["--read_as", "pictures"],
            "6 of the 6 files (0.png, 1.png, 2.png and 3 more) have more",
        ),
        (TWELVE, STACK, ["--read_as", "pictures"], "Leaving out 5 pages"),
        (FLOATS, NPY, ["--read_as", "pictures"], "6 images have more than 8 bits"),
        (BYTES, NPY, ["--channels", 3], "fourth channel as alpha, on white. --channels 4 keeps it"),
        (BYTES, tiffs(), [], "put on white. --channels 4 keeps it"),
        (
            np.where(FLOATS.max() == FLOATS, np.nan, FLOATS),
            tiffs(),
            [],
            "5.tif: 1 of its 64 values are not finite",
        ),
        (TWELVE.astype(np.int32) * 999, NPY, [], "every 64 values share one level"),
    ],
)
def test_a_loss_is_counted_and_its_remedy_named(folder, tmp_path, capsys, images, save, flags, message):
    convert(save(folder, images), tmp_path / "out", *flags)
    assert message in capsys.readouterr().err


def test_a_mixed_folder_goes_by_most_of_its_pictures(folder, tmp_path, capsys):
    each(".jpg", lambda path, image: Image.fromarray(image).save(path))(folder, BYTES[:3, ..., 0])
    PNGS(folder, TWELVE[:2])
    assert convert(folder, tmp_path / "few")["version"] == 1
    assert "2 of the 5 files" in capsys.readouterr().err
    PNGS(folder, TWELVE)
    convert(folder, tmp_path / "most")
    assert "0.jpg: it is damaged, or an 8-bit picture among uint16 data" in capsys.readouterr().err
    assert_holds(tmp_path / "most", TWELVE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--channels", 3], "has 13 channels, not --channels 3"),
        (["--read_as", "pictures", "--channels", 3], "has 13 channels"),
        (["--value_range", "5,1"], "not a range"),
        (["--value_range", "0,nan"], "not a range"),
        (["--value_range", "-1,0.5"], "whole numbers from 0 to 65535"),
    ],
)
def test_flags_that_do_not_suit_the_data_are_refused(folder, tmp_path, flags, message):
    assert message in refusal(convert, NPY(folder, BANDS), tmp_path / "out", *flags)


def test_training_names_what_its_own_flags_lose(folder, capsys):
    data = custom(NPY(folder, CT), "--value_range", "-1000,1000", "--n_bits_x", 8)
    said = capsys.readouterr().err
    assert (
        "--value_range -1000,3000 keeps them" in said
        and "every 8 values share one level; --n_bits_x 11" in said
    )
    assert data.train_batch(range(5)).images.max() == 1000


def test_a_run_on_the_8_bit_conversion_of_an_earlier_release_goes_on_with_it(folder, capsys):
    flags = dict(problem="custom", data_dir=str(PNGS(folder, TWELVE)), image_size=8, channels=3)
    earlier = open_data(Settings.from_json(flags | {"read_as": "pictures"}), trained_on="")
    assert whole(earlier).images.max() == 16
    shutil.rmtree(cache_dir())
    settings = Settings.from_json(flags)
    assert open_data(settings, trained_on=earlier.fingerprint).fingerprint == earlier.fingerprint
    assert "as it was when this model was trained" in capsys.readouterr().err
    assert "the model takes 8-bit pictures" in refusal(lambda: open_data(settings, trained_on="other data"))


def test_shards_of_version_2_still_open(tmp_path):
    root = shutil.copytree(ROOT / "tests/data_loaders/version_2", tmp_path / "shards")
    data = custom(root)
    assert data.units == Units("int16", -1000, 3095)
    assert data.validation_batch(range(1)).images.ravel().tolist() == [-1000, -1, 0, 3000]
    manifest = json.loads((root / "dataset.json").read_text())
    (root / "dataset.json").write_text(json.dumps(manifest | {"value_range": [1]}))
    assert "value_range or extremes is wrong" in refusal(custom, root)
    (root / "dataset.json").unlink()
    assert "Give --value_range" in refusal(custom, root)


def sorted_images(out):
    return sorted(record.image.tolist() for record in records_in(out))


@pytest.mark.parametrize("fill", [-9999, 1e20, -3.4e38])
@pytest.mark.parametrize("size", [8, 6])
def test_a_fill_value_does_not_decide_the_range(tmp_path, fill, size):
    images = FLOATS.copy()
    images[:, :3] = fill
    np.save(tmp_path / "a.npy", images)
    units = custom(tmp_path / "a.npy", "--image_size", size).units
    assert (units.low, units.high) == (FLOATS[:, 3:].min(), FLOATS[:, 3:].max())


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        (np.append(np.linspace(0, 1, 999), 1e6), (0, 1)),
        (np.append(np.linspace(0, 1, 999), 5), (0, 5)),  # a hot spot
        (np.append(np.linspace(0, 1, 996), [3, 9, 27, 81]), (0, 81)),  # a long tail
        (np.append(np.linspace(0, 1, 800), np.linspace(500, 501, 200)), (0, 501)),  # a channel of its own
        (np.append(np.arange(999), -(2**31)).astype(np.int32), (0, 1023)),
        (np.append(np.arange(999), 65535).astype(np.uint16), (0, 65535)),  # every integer has its level
    ],
)
def test_only_a_few_values_far_from_all_others_are_outliers(values, ends):
    survey = ValueSurvey(10)
    for image in values.reshape(10, -1):
        survey.add(image)
    assert survey.units(values.dtype.name) == Units(values.dtype.name, *ends)


def test_12_bit_files_among_8_bit_ones_share_one_full_scale(folder, tmp_path, capsys):
    for number, shade in enumerate([10, 20, 30]):
        Image.new("L", (8, 8), shade).save(folder / f"plain{number}.png")
    PNGS(folder, np.array([4095, 1000], np.uint16).repeat(64).reshape(2, 8, 8))
    convert(folder, tmp_path / "out")
    assert [image[0][0][0] for image in sorted_images(tmp_path / "out")] == [10, 20, 30, 62, 255]
    assert "0 is black and 4095 white" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True, "photometric": "minisblack"}])
def test_channels_that_are_pages_of_an_8_bit_tiff_are_all_kept(folder, tmp_path, kind):
    for number, image in enumerate(BYTES[..., :3]):
        tifffile.imwrite(
            folder / f"{number}.tif", np.moveaxis(image, -1, 0), metadata={"axes": "CYX"}, **kind
        )
    convert(folder, tmp_path / "out")
    assert sorted_images(tmp_path / "out") == sorted(BYTES[..., :3].tolist())


def write_ome(folder, images, file_of, companion=False):
    """Write `[Z, H, W, C]` as an OME-TIFF in several files. `file_of(z, c)` numbers each plane's file."""
    planes, entries = {}, []
    for z, c in np.ndindex(len(images), images.shape[3]):
        own = planes.setdefault(file_of(z, c), [])
        uuid = f'<UUID FileName="{file_of(z, c)}.ome.tif">urn:uuid:{file_of(z, c)}</UUID>'
        entries.append(
            f'<TiffData FirstZ="{z}" FirstC="{c}" IFD="{len(own)}" PlaneCount="1">{uuid}</TiffData>'
        )
        own.append(images[z, ..., c])
    sizes = f'SizeX="8" SizeY="8" SizeZ="{len(images)}" SizeC="{images.shape[3]}" SizeT="1"'
    pixels = f'<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="{images.dtype}" {sizes}>'
    layout = f'<Image ID="Image:0">{pixels}{"".join(entries)}</Pixels></Image>'
    schema = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    xml = f'<?xml version="1.0"?><OME xmlns="{schema}" UUID="urn:uuid:{{}}">{{}}</OME>'
    if companion:
        (folder / "set.companion.ome").write_text(xml.format("set", layout))
        layout = '<BinaryOnly MetadataFile="set.companion.ome" UUID="urn:uuid:set"/>'
    for number, own in planes.items():
        options = dict(description=xml.format(number, layout), metadata=None, photometric="minisblack")
        tifffile.imwrite(folder / f"{number}.ome.tif", np.stack(own), **options)
    return folder


@pytest.mark.parametrize("companion", [False, True])
@pytest.mark.parametrize(
    ("images", "file_of"),
    [
        (TWELVE[:5], lambda z, c: z),
        (BYTES[:5, ..., :1], lambda z, c: z),
        (BANDS[..., :2], lambda z, c: z // 2),
        (BANDS[..., :5], lambda z, c: c),
        (BYTES[:2, ..., :3], lambda z, c: 3 * z + c),
    ],
)
def test_an_ome_tiff_in_several_files_gives_each_picture_once(folder, tmp_path, images, file_of, companion):
    convert(write_ome(folder, images, file_of, companion), tmp_path / "out", "--channels", images.shape[3])
    assert sorted_images(tmp_path / "out") == sorted(images.tolist())


def test_the_files_of_an_ome_tiff_are_one_stack_in_an_archive_too(folder, tmp_path):
    archive = shutil.make_archive("a", "zip", write_ome(folder, TWELVE, lambda z, c: z))
    assert convert(archive, tmp_path / "out")["images"] == {"train": 4, "validation": 1, "spare": 1}
    assert sorted_images(tmp_path / "out") == sorted(TWELVE.tolist())


def test_an_ome_tiff_that_lacks_a_channels_file_is_refused(folder, tmp_path):
    (write_ome(folder, BANDS[..., :2], lambda z, c: c) / "1.ome.tif").unlink()
    assert "channels are in other files" in refusal(convert, folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("images", "suffix"), [(TWELVE, "jp2"), (TWELVE, "j2k"), (BANDS[..., :3], "jp2"), (CT // 2, "jp2")]
)
def test_a_12_bit_jpeg_2000_keeps_its_values(folder, tmp_path, images, suffix):
    for number, image in enumerate(images):
        data = imagecodecs.jpeg2k_encode(image.squeeze().copy(), codecformat=suffix, bitspersample=12)
        (folder / f"{number}.{suffix}").write_bytes(data)
    convert(folder, tmp_path / "out")
    assert sorted_images(tmp_path / "out") == sorted(images.tolist())


def test_a_12_bit_pgm_in_text_keeps_its_values(folder, tmp_path):
    for number, image in enumerate(TWELVE):
        (folder / f"{number}.pgm").write_text(f"P2\n8 8\n4095\n{' '.join(map(str, image.ravel()))}\n")
    convert(folder, tmp_path / "out")
    assert sorted_images(tmp_path / "out") == sorted(TWELVE.tolist())


def test_a_few_colour_files_among_deep_grey_ones_keep_their_colour(folder, tmp_path):
    PNGS(folder, [*TWELVE, BANDS[0, ..., :3]])
    convert(folder, tmp_path / "out")
    assert BANDS[0, ..., :3].tolist() in sorted_images(tmp_path / "out")
