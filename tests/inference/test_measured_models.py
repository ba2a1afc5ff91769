"""Models of measured data take and give its own type and units."""

import csv
import json

import numpy as np
import pytest
import tifffile

import tfglow
from tests.inference.models import command, make_model, pixels, random_images
from tests.support import run_train
from tfglow import tfops
from tfglow.config.units import Units
from tfglow.demo.actions import Actions
from tfglow.errors import DataError, UsageError

RANDOM = np.random.default_rng(0)
SLICES = RANDOM.integers(-1000, 3001, (12, 8, 8)).astype(np.int16)


@pytest.mark.quick
@pytest.mark.parametrize("n_bits", [3, 12, 16])
@pytest.mark.parametrize(
    "units",
    [
        Units("uint16", 0, 65535),
        Units("int16", -1000, 3000),
        Units("float32", 0, 1e-3),
        Units("float64", 1e9, 1e9 + 1),
    ],
)
def test_the_graph_and_numpy_agree_on_the_levels(units, n_bits, tf):
    values = np.linspace(units.low, units.high, 70_001).astype(units.dtype)
    x = tfops.dequantize(values, np.float32(2.0**-n_bits / 2), n_bits, units).numpy()
    np.testing.assert_array_equal((x + 0.5) * 2**n_bits - 0.5, units.levels(values, n_bits))
    back = tfops.quantize(x, n_bits, units).numpy()
    np.testing.assert_array_equal(back, units.rounded(values, n_bits))
    assert back.dtype == values.dtype and np.abs(back - values.astype(float)).max() < units.step(n_bits)


def test_a_stack_of_ct_slices_from_training_to_samples(here, capsys, tf):
    tifffile.imwrite("ct.tif", SLICES)
    flags = [
        "ct.tif",
        "--width",
        8,
        "--depth",
        1,
        "--n_levels",
        1,
        "--value_range",
        "-1000,3000",
        "--max_steps",
    ]
    result = run_train(*flags, 3, cwd=here)
    assert result.returncode == 0 and "int16 from -1000 to 3000 at 12 bits" in result.stderr, result.output
    assert pixels(next((here / "logs").glob("*sample_7.png"))).dtype == np.uint8
    assert json.loads((here / "logs/checkpoints/best/checkpoint.json").read_text())["version"] == 3

    command("encode", "logs", "ct.tif", "--out", "z.npz")
    command("decode", "logs", "z.npz", "--out", "back")
    np.testing.assert_array_equal(tifffile.imread("back/ct-11.tif"), SLICES[11], strict=True)
    command("sample", "logs", "-n", 4, "--out", "samples.png", "--zoom", 2)
    glow = tfglow.load("logs")
    np.testing.assert_array_equal(tifffile.imread("samples.tif"), glow.sample(4)[..., 0], strict=True)
    assert pixels("samples.png").shape == (32, 32, 1)

    tifffile.imwrite("back/metal.tif", SLICES[0] + np.int16(9000))
    capsys.readouterr()
    command("score", "logs", "back", "--out", "scores.csv")
    assert "it is uint8, and the model takes int16" in capsys.readouterr().err
    assert glow.evaluate(data_dir="ct.tif").n_bits == 12

    actions = Actions(glow)
    assert "identical pixels" in actions.reconstruct(actions.setup()["a"]["source"])["figures"]
    with pytest.raises(UsageError, match="--value_type int16"):
        glow.export("old", "openai")
    glow.export("served", "savedmodel")
    served = tf.saved_model.load("served").signatures
    decoded = served["decode"](z=served["encode"](images=SLICES[..., None])["z"])["images"]
    np.testing.assert_array_equal(decoded.numpy()[..., 0], SLICES, strict=True)
    metal = SLICES[:1, ..., None] + np.int16(9000)
    bits = served["bits_per_dim"](images=metal, seed=0)["bits_per_dim"]
    np.testing.assert_allclose(bits, glow.bits_per_dim(metal), rtol=1e-3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the range"):
        served["encode"](images=metal)


def test_floats_of_five_channels_are_fitted_and_come_back_within_a_bin(here):
    images = (1e-3 * RANDOM.random((20, 4, 4, 5))).astype(np.float32)
    glow = tfglow.create((4, 4, 5), width=8, depth=1, n_levels=1)
    glow.fit(images, max_steps=2)
    assert glow.config.units == Units("float32", images.min(), images.max()) and glow.config.n_bits == 16
    back = glow.decode(glow.encode(images))
    assert back.dtype == np.float32 and np.abs(back - images).max() < 1e-3 / 2**16
    with pytest.raises(UsageError, match="outside the model's range"):
        glow.fit(images + 1, max_steps=1)
    with pytest.raises(UsageError, match="not finite"):
        glow.encode(images * np.nan)
    glow.save("model.safetensors")
    command("sample", "model.safetensors", "-n", 3, "--out", "samples.tif")
    np.testing.assert_array_equal(glow.read_pictures("samples.tif"), glow.sample(3), strict=True)


def test_all_16_bits_come_back(tmp_path):
    glow = tfglow.load(make_model(tmp_path / "model", n_bits_x=16))
    images = RANDOM.integers(0, 2**16, (4, 8, 8, 3)).astype(np.uint16)
    images[0, 0, :2, 0] = 0, 65535
    np.testing.assert_array_equal(glow.decode(glow.encode(images)), images, strict=True)


def test_a_model_of_pictures_takes_a_deep_file_only_if_its_white_is_known(glow, here, capsys):
    values = RANDOM.integers(0, 4096, (8, 8, 3)).astype(np.uint16)
    tifffile.imwrite("16.tif", values * 16)
    np.testing.assert_allclose(glow.read_pictures("16.tif")[0], values / 16, atol=1.5)
    assert "1 of the pictures at 8 bits" in capsys.readouterr().err
    for name, deep in {"12.tif": values, "float.tif": values.astype(np.float32) / 1e6}.items():
        tifffile.imwrite(name, deep, photometric="rgb")
        with pytest.raises(DataError, match="the model takes 8-bit pictures"):
            glow.read_pictures(name)


def test_the_channels_of_an_imagej_file_all_reach_the_model(glow, here):
    [image] = random_images(1)
    tifffile.imwrite("cells.tif", np.moveaxis(image, -1, 0), imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(glow.read_pictures("cells.tif")[0], image)


@pytest.fixture(scope="module")
def thermal(tmp_path_factory):
    """A model of floats from 0 to 1."""
    flags = dict(value_type="float32", value_range="0,1", n_bits_x=12, channels=1, problem="custom")
    return make_model(tmp_path_factory.mktemp("thermal") / "model", **flags)


def with_spot(value):
    image = np.random.default_rng(1).uniform(0.4, 0.6, (8, 8, 1)).astype(np.float32)
    image[2:4, 2:4] = value
    return image


def test_a_hot_spot_beyond_the_range_is_scored_with_its_own_values(thermal, here, capsys):
    spots = {"a": 1.0, "b": 3.0, "c": 9.0, "d": -9.0, "e": 1e30, "f": np.nan}
    for folder in ("in", "normal"):
        (here / folder).mkdir()
    for name, value in spots.items():
        tifffile.imwrite(f"in/{name}.tif", with_spot(value)[..., 0])
    for index in range(8):
        tifffile.imwrite(f"normal/{index}.tif", RANDOM.uniform(0.4, 0.6, (8, 8)).astype(np.float32))
    command("score", thermal, "in", "--out", "scores.csv", "--normal", "normal", "--json")

    rows = list(csv.DictReader((here / "scores.csv").read_text().splitlines()))
    bits, anomaly = ([float(row[name]) for row in rows] for name in ("bits_per_dim", "anomaly"))
    assert bits[0] + 1 < bits[1] < bits[2] < bits[4] == bits[5] == np.inf and bits[3] > bits[1]
    assert anomaly[0] < anomaly[1] < anomaly[2] < anomaly[4] == anomaly[5]
    figures = json.loads(capsys.readouterr().out)
    assert (figures["bits_per_dim"], figures["n_images"], figures["n_not_finite"]) == (None, 6, 2)

    glow, noise = tfglow.load(thermal), np.zeros((1, 8, 8, 1), np.float32)
    x = np.floor(with_spot(3.0)[None] * 4096) / 4096 - 0.5
    expected = 12 - glow.module.log_prob(x).numpy() / (64 * np.log(2))
    np.testing.assert_allclose(glow.bits_per_dim(with_spot(3.0)[None], noise=noise), expected, rtol=1e-5)


def test_values_that_cannot_come_back_are_refused_by_name(thermal, here):
    (here / "in").mkdir()
    for name, value in {"mild": 1.0, "hot": 3.0}.items():
        tifffile.imwrite(f"in/{name}.tif", with_spot(value)[..., 0])
    for name, *flags in (["encode"], ["interpolate"], ["restore", "--noise", 0.01, "--steps", 2]):
        with pytest.raises(UsageError, match=r"(?s)in/hot.tif has values outside.*--value_range 0,3"):
            command(name, thermal, "in", *flags, "--out", name)
    assert not (here / "encode").exists()

    glow, hole = tfglow.load(thermal), np.eye(8, dtype=bool)[::-1]
    filled = glow.restore(with_spot(3.0)[None], mask=hole, steps=2)[0]
    np.testing.assert_array_equal(filled[~hole], with_spot(3.0)[~hole])
    with pytest.raises(UsageError, match="float32 cannot hold"):
        glow.bits_per_dim(np.full((1, 8, 8, 1), 1e300))
