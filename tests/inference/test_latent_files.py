"""`tfglow encode` and `tfglow decode`, and the readers of latents and attribute files."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.inference.models import command, make_model, pixels, random_images, write_folder
from tests.support import GOLDEN
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import grid
from tfglow.inference import Attributes, RoundTripError
from tfglow.inference.latent_files import LatentFile, check_model, start_array, write_latents
from tfglow.inference.reader import PictureFiles, Reader

FORMATS = Path(__file__).parent / "formats"
IMAGES = random_images(5)


@pytest.fixture
def latents(glow, here):
    files = PictureFiles.find([write_folder(here / "in", IMAGES)])
    write_latents(glow, Reader(glow, "crop"), files, 0, here / "z.npz", np.float32)
    return dict(np.load("z.npz"))


def decoded(glow, path):
    file = LatentFile(Path(path))
    check_model(file.model, file.z.shape[1], glow, str(path), any_model=False)
    return np.concatenate([batch.images for batch in file.decode(glow)])


def test_a_folder_comes_back_identical_under_its_own_names(conditional_model, conditional, here, capsys):
    names = ["a.bmp", "a.png", "b.v2.png", "sub/é =1.png", "z.png"]
    write_folder(here / "in", IMAGES, names)
    for name in ("broken.jpg", "raw.cr2"):
        (here / "in" / name).write_text("not a picture")

    command("encode", conditional_model, "in", "--out", "z.npz", "--label", 3, "--batch_size", 2)
    command("decode", conditional_model, "z.npz", "--out", "out", "--batch_size", 3)

    messages = capsys.readouterr().err
    assert "broken.jpg cannot be read" in messages and "skipped 1 of 6" in messages
    assert "not pictures of a known kind: in/raw.cr2" in messages
    written = ["a.png", "a-2.png", "b.v2.png", "sub/é =1.png", "z.png"]
    assert_array_equal([pixels(here / "out" / name) for name in written], IMAGES & 0xF8)
    stored = np.load("z.npz")
    assert stored["names"].tolist() == names and stored["labels"].tolist() == [3] * 5
    assert_allclose(stored["z"], conditional.flatten(conditional.encode(IMAGES, 3)), atol=1e-5)


def test_a_version_1_file_still_decodes(here):
    case = GOLDEN / "conditional"
    command("decode", case, FORMATS / "latents-v1.npz", "--out", "grid.png", "--columns", 4)
    assert_array_equal(pixels("grid.png"), grid(np.load(case / "expected.npz")["x"], 4))


def test_ill_conditioning_gives_float64_or_a_refusal_by_name(here):
    write_folder(here / "in", IMAGES)
    command("encode", make_model("ill", gate=-16), "in", "--out", "z.npz")
    command("decode", "ill", "z.npz", "--out", "grid.png", "--columns", 5)
    assert np.load("z.npz")["z"].dtype == np.float64
    assert_array_equal(pixels("grid.png"), grid(IMAGES, 5))

    with pytest.raises(RoundTripError, match=r"in/0\.png"):
        command("encode", make_model("hopeless", gate=-45), "in", "--out", "none.npz")
    assert sorted(path.name for path in here.iterdir()) == ["grid.png", "hopeless", "ill", "in", "z.npz"]


def test_latents_of_other_weights_are_refused(latents):
    other = make_model("other", seed=1, averaged=True)
    with pytest.raises(DataError, match=r"(?s)another model.*plain.safetensors, step 7.*with --no-ema"):
        command("decode", other, "z.npz", "--out", "grid.png", "--ema")
    command("decode", other, "z.npz", "--out", "grid.png", "--any_model")
    with pytest.raises(DataError, match="another shape"):
        command("decode", make_model("two", n_levels=2), "z.npz", "--out", "two.png", "--any_model")


@pytest.mark.parametrize("change", [np.asarray, np.asfortranarray, np.float64, lambda z: z.astype(">f4")])
def test_a_file_that_numpy_saved_again_decodes(glow, latents, change):
    np.savez_compressed("again.npz", **latents | {"z": change(latents["z"])})
    np.save("bare.npy", change(latents["z"]))
    assert_array_equal(decoded(glow, "again.npz"), IMAGES)
    assert_array_equal(decoded(glow, "bare.npy"), IMAGES)


def test_names_in_a_file_cannot_leave_the_folder(model, latents, here):
    names = ["../up.png", str(here / "absolute.png"), "", "A.png", "a.png"]
    np.savez("odd.npz", **latents | {"names": np.array(names)})
    before = set(here.rglob("*.png"))
    command("decode", model, "odd.npz", "--out", "out")
    written = set(here.rglob("*.png")) - before
    assert len(written) == 5 and all(path.is_relative_to(here / "out") for path in written)


def test_files_that_are_not_latents_are_explained(glow, latents, here):
    whole, header = (here / "z.npz").read_bytes(), json.loads(str(latents["header"]))
    (here / "cut.npz").write_bytes(whole[:-100])
    (here / "flipped.npz").write_bytes(whole[:-500] + bytes([whole[-500] ^ 1]) + whole[-499:])
    (here / "empty.npz").touch()
    np.savez("foreign.npz", x=1)
    np.savez("newer.npz", **latents | {"header": json.dumps(header | {"version": 3})})
    np.savez("rows.npz", **latents | {"z": latents["z"][:2]})
    np.save("narrow.npy", latents["z"][:, :10])
    np.save("nan.npy", latents["z"] * np.float32([[1], [1], [1], [1], [np.nan]]))
    np.save("levels.npy", glow.unflatten(latents["z"])[0])
    (here / "twice.npy").write_bytes((here / "narrow.npy").read_bytes() * 2)
    expected = dict.fromkeys(["cut.npz", "empty.npz", "foreign.npz", "in/0.png"], "damaged") | {
        "flipped.npz": "Bad CRC",
        "missing.npz": "No such file",
        "newer.npz": "Upgrade",
        "rows.npz": "2 latents, 5 names",
        "narrow.npy": "10 values",
        "nan.npy": "row 4 of z holds NaN",
        "levels.npy": r"z is float32 \[5, 4, 4, 12\]",
        "twice.npy": "more than one array",
        FORMATS / "attributes-v1.npz": "holds attributes, not latents",
    }
    for path, message in expected.items():
        with pytest.raises(DataError, match=message):
            decoded(glow, path)


def test_the_latents_are_never_all_in_memory(here):
    glow = tfglow.load(make_model("large", image_size=64, depth=1), batch_size=2)
    [path] = write_folder(here / "in", random_images(1, glow.image_shape)).iterdir()
    glow.encode(glow.read_pictures(path))  # tracing is not counted
    tracemalloc.start()
    try:
        write_latents(glow, Reader(glow, "crop"), PictureFiles([path] * 120), 0, here / "z.npz", np.float32)
        assert sum(len(batch.images) for batch in LatentFile(here / "z.npz").decode(glow)) == 120
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (here / "z.npz").stat().st_size / 3


def test_a_named_picture_must_be_readable_and_a_class_given(conditional_model, here):
    (here / "broken.png").write_text("not a picture")
    with pytest.raises(UsageError, match="Give --label, from 0 to 9"):
        command("encode", conditional_model, "broken.png", "--out", "z.npz")
    with pytest.raises(DataError, match=r"broken\.png cannot be read"):
        command("encode", conditional_model, "broken.png", "--out", "z.npz", "--label", 0)
    with pytest.raises(DataError, match="none of the 1 pictures"):
        command("encode", conditional_model, ".", "--out", "z.npz", "--label", 0)


def read_latents(path):
    file = LatentFile(path)
    return [np.stack(list(file.z.rows())), file.names, file.labels, file.model]


def read_attributes(path):
    return list(vars(Attributes.load(path)).values())


READERS = {"latents-v1.npz": read_latents, "attributes-v1.npz": read_attributes}


def outcome(read, path):
    """The content, or None for a clear error. Reading may not allocate much."""
    tracemalloc.start()
    try:
        return read(path)
    except DataError as error:
        assert path.name in str(error) and error.fix
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**24


@pytest.mark.quick
@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("shape", [(10**10, 192), (10**10,), (-1, -192), (10**10, 0)])
def test_a_size_in_a_header_is_checked_against_the_file(name, shape, here):
    start_array(lie := io.BytesIO(), shape, np.float32)
    (here / "bare.npy").write_bytes(lie.getvalue() + bytes(768 if all(shape) else 0))
    assert outcome(read_latents, here / "bare.npy") is None
    with zipfile.ZipFile(FORMATS / name) as sound:
        for member in sound.namelist():
            with zipfile.ZipFile(name, "w") as changed:
                for each in sound.namelist():
                    changed.writestr(
                        each, lie.getvalue() + bytes(768) if each == member else sound.read(each)
                    )
            assert outcome(READERS[name], here / name) is None


@st.composite
def damaged(draw, data):
    """The bytes with some changed, cut out or repeated. Most of the structure lies near the two ends."""
    start = draw(st.integers(0, len(data) - 1) | st.integers(0, 200) | st.integers(-300, -1)) % len(data)
    end = start + draw(st.integers(1, 8) | st.integers(1, len(data)))
    changed = draw(st.binary(min_size=1, max_size=4))
    kinds = [data[:start] + changed + data[start + len(changed) :], data[:start] + data[end:]]
    return draw(st.sampled_from([*kinds, data[:end] + data[start:]]))


@pytest.mark.quick
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_archive_gives_its_true_content_or_a_clear_error(name, save, here):
    save(name, **np.load(FORMATS / name))
    true = READERS[name](here / name)

    @settings(max_examples=150)
    @given(damaged((here / name).read_bytes()))
    def check(data):
        (here / name).write_bytes(data)
        if (found := outcome(READERS[name], here / name)) is not None:
            np.testing.assert_equal(found, true)

    check()


@pytest.mark.quick
def test_a_damaged_bare_array_keeps_its_size_or_gives_a_clear_error(here):
    np.save("z.npy", np.ones((4, 48), np.float32))  # the format has no checksum

    @settings(max_examples=150)
    @given(damaged((here / "z.npy").read_bytes()))
    def check(data):
        (here / "z.npy").write_bytes(data)
        if (found := outcome(read_latents, here / "z.npy")) is not None:
            assert found[0].shape == (4, 48)

    check()
