"""Models of measured data take and give its own type and units."""

import json

import numpy as np
import pytest
import tifffile

import tfglow
from tests.inference.models import command, make_model, pixels
from tests.support import run_train
from tfglow import tfops
from tfglow.demo.actions import Actions
from tfglow.errors import UsageError
from tfglow.units import Units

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
    assert json.loads((here / "logs/checkpoints/best/checkpoint.json").read_text())["version"] == 2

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
    said = capsys.readouterr().err
    assert (
        "64 values in 1 of the pictures lie outside" in said
        and "it is uint8, and the model takes int16" in said
    )
    assert glow.evaluate(data_dir="ct.tif").n_bits == 12

    actions = Actions(glow)
    assert "identical pixels" in actions.reconstruct(actions.setup()["a"]["source"])["figures"]
    with pytest.raises(UsageError, match="--value_type int16"):
        glow.export("old", "openai")
    glow.export("served", "savedmodel")
    served = tf.saved_model.load("served").signatures
    decoded = served["decode"](z=served["encode"](images=SLICES[..., None])["z"])["images"]
    np.testing.assert_array_equal(decoded.numpy()[..., 0], SLICES, strict=True)


def test_floats_of_five_channels_are_fitted_and_come_back_within_a_bin(here):
    images = (1e-3 * RANDOM.random((20, 4, 4, 5))).astype(np.float32)
    glow = tfglow.create((4, 4, 5), width=8, depth=1, n_levels=1)
    glow.fit(images, max_steps=2)
    assert glow.config.units == Units("float32", images.min(), images.max()) and glow.config.n_bits == 16
    back = glow.decode(glow.encode(images))
    assert back.dtype == np.float32 and np.abs(back - images).max() < 1e-3 / 2**16
    with pytest.warns(UserWarning, match="80 of 80 values lie outside"):
        glow.bits_per_dim(images[:1] + 1)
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


def test_a_model_of_pictures_says_what_it_takes_from_deep_files(glow, here, capsys):
    tifffile.imwrite("deep.tif", SLICES[:5].astype(np.uint16))
    assert len(glow.read_pictures("deep.tif")) == 5
    assert "5 of the pictures have more than 8 bits" in capsys.readouterr().err
