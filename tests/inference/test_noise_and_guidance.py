"""Training with --noise and with dropped labels, and the samples of such models."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.inference.models import SMALL, command, make_model, pixels, random_images, write_folder
from tests.support import TINY, run_train
from tfglow.config.resolver import Origin, resolve, settings_of
from tfglow.data_loaders import open_data
from tfglow.engine.runner import Runner, standard_normal_rows
from tfglow.errors import UsageError
from tfglow.images.pictures import grid
from tfglow.system.communicator import SingleProcess
from tfglow.training.samples import sample_grids

CLASSES = dict(ycond=True, n_y=10, condition="couplings")


def stream(**flags):
    return open_data(settings_of(SMALL | flags))


@pytest.mark.quick
def test_a_position_has_its_own_noise_and_its_own_dropped_label():
    plain, noisy = stream(**CLASSES, label_dropout=0), stream(**CLASSES, noise=0.05)
    before, after = plain.train_batch(range(1000)), noisy.train_batch(range(1000))
    assert_array_equal(after.images, before.images)
    assert scipy.stats.kstest((after.noise - before.noise).ravel() / 0.05, "norm").pvalue > 0.01
    dropped = after.labels != before.labels
    assert dropped.mean() == pytest.approx(0.1, abs=0.03) and set(after.labels[dropped]) == {-1}
    for whole, part in zip(after, noisy.train_batch(range(333, 400)), strict=True):
        assert_array_equal(whole[333:400], part, strict=True)
    assert (stream(noise=0.05, seed=1).train_batch(range(1)).noise != after.noise[0]).mean() > 0.99
    held_out = noisy.validation_batch(range(100))
    assert held_out.labels.min() >= 0 and held_out.noise.std() == pytest.approx(0.05, rel=0.03)


@pytest.mark.quick
def test_only_new_models_whose_couplings_see_the_class_drop_labels():
    assert settings_of(CLASSES).label_dropout == 0.1 and settings_of({"ycond": True}).label_dropout == 0
    stored = tfglow.Settings.from_json(CLASSES).to_json()  # from before the flag
    for origin in (Origin.RUN, Origin.RESTORED):
        assert resolve({origin: stored, Origin.COMMAND_LINE: CLASSES}).settings.label_dropout == 0
    with pytest.raises(UsageError, match="needs --ycond"):
        settings_of({"label_dropout": 0.1})


@pytest.mark.quick
def test_noise_lifts_a_recipes_layers_that_need_values_in_their_bins_and_refuses_given_ones():
    settings = settings_of({"preset": "cifar10-modern", "noise": 0.02})
    assert (settings.logit, settings.dequantization, settings.format_version) == (0, "uniform", 3)
    with pytest.raises(UsageError, match="--logit 0 --dequantization uniform"):
        settings_of({"logit": 0.05, "noise": 0.02})


@pytest.fixture(scope="module")
def gaussian():
    """A model of pixels with a deviation of 0.1, of which 0.06 is noise. So denoising multiplies by 0.64."""
    glow = tfglow.create((8, 8, 3), width=8, depth=1, n_levels=1, noise=0.06)
    weights = glow.weights()
    weights["model/0/0/actnorm_scale/logs"] += np.log(10) / 3
    glow.module.assign_named(weights)
    return glow


def deviation(images):
    return np.std(images) / 256


def test_every_way_of_sampling_removes_the_noise_and_decoding_does_not(gaussian, here, tf):
    latents = gaussian.unflatten(standard_normal_rows([[index, 0] for index in range(64)], 192))
    noisy, samples = gaussian.decode(latents), gaussian.sample(64, temperature=1)
    assert deviation(noisy) == pytest.approx(0.1, rel=0.03)
    assert_allclose(samples - 127.5, 0.64 * (noisy - 127.5), atol=1)
    assert_allclose(gaussian.sample(64, 1, precision="bfloat16"), samples, atol=1)
    assert_array_equal(gaussian.decode(gaussian.encode(noisy)), noisy)

    [picture] = sample_grids(gaussian.runner, SingleProcess(), 8, seed=0, temperatures=[1.0]).pictures
    assert deviation(picture) == pytest.approx(0.064, rel=0.03)
    gaussian.export("served", "savedmodel")
    command("sample", "served", "--temperature", 1, "--out", "grid.png")
    assert_array_equal(pixels("grid.png"), grid(samples))
    served = tf.saved_model.load("served")
    drawn = served.signatures["sample"](n=64, temperature=1.0, seed=0)["images"]
    assert deviation(drawn) == pytest.approx(0.064, rel=0.03)
    assert_allclose(served.signatures["decode"](z=gaussian.flatten(latents))["images"], noisy, atol=1)

    grey = np.full((64, 8, 8, 3), 128, np.uint8)
    expected = 8 + np.log2(0.1 * np.sqrt(2 * np.pi)) + 0.36 / 2 / np.log(2)  # of the noise alone
    assert served.signatures["bits_per_dim"](images=grey, seed=0)["bits_per_dim"].numpy().mean() == (
        pytest.approx(expected, abs=0.02)
    )
    assert gaussian.bits_per_dim(grey).mean() == pytest.approx(expected, abs=0.08)
    with pytest.raises(UsageError, match=r"--noise 0\.06"):
        gaussian.export("old", "openai")


def test_every_figure_of_a_model_with_noise_says_that_it_is_not_comparable(here, capsys):
    flags = ["--noise", 0.05, "--recipe", "modern", "--ycond", "--condition", "couplings", "--max_steps", 3]
    result = run_train(*TINY, *flags, "--logdir", "run", cwd=here)
    assert result.returncode == 0, result.output
    shape = tfglow.load("run").image_shape
    command("info", "run")
    evaluation = tfglow.load("run").evaluate(n=8)
    print(evaluation)
    command(
        "score", "run", write_folder(here / "in", random_images(1, shape)), "--label", 0, "--out", "a.csv"
    )
    lines = [line for line in (result.output + capsys.readouterr().out).splitlines() if "bits/dim" in line]
    assert len(lines) >= 5 and all("(not comparable: --noise 0.05)" in line for line in lines), lines
    assert evaluation.figures()["comparable"] is False


def test_guidance_and_denoising_compile_as_for_a_gpu(here):
    flags = dict(noise=0.05, label_dropout=0.1, network="shortcut", scale_bound=2, n_levels=2)
    glow = tfglow.load(make_model("model", **CLASSES, **flags))
    inputs = standard_normal_rows([[index, 0] for index in range(4)], 192), np.arange(4), np.ones(4, "f")
    images, _ = Runner(glow.module, 4, xla=True, streams=1, flag="").run("sample", *inputs)
    assert_allclose(images, glow.sample(4, temperature=1, guidance=1), atol=1)


def test_a_stored_model_with_noise_gives_the_same_samples():
    formats = Path(__file__).parent / "formats"
    samples = tfglow.load(formats / "noise-v3.safetensors").sample(4, guidance=1)
    assert_allclose(grid(samples), pixels(formats / "noise-v3.png"), atol=1)


@pytest.mark.parametrize("label_dropout", [0.1, 0])
def test_guidance_extends_the_line_from_the_unconditional_prediction(label_dropout, here):
    """With one additive coupling, an image is affine in its network's output and in the prior's mean."""
    glow = tfglow.load(make_model("model", **CLASSES, label_dropout=label_dropout, depth=1, flow_coupling=0))
    weights = glow.weights()
    for name in weights:
        if "y_emb" in name:  # so that the network's input does not depend on the class
            weights[name][...] = 0
    weights["model/class_context/vectors"] *= 10
    glow.module.assign_named(weights)
    latents = glow.unflatten(0.3 * standard_normal_rows([[index, 0] for index in range(4)], 192))
    no_class = np.full((4, 10), 0 if label_dropout else 0.1, np.float32)
    c, u = (glow.module.inverse(latents, labels).numpy() for labels in (np.full(4, 2), no_class))
    expected = glow.module.dequantization.inverse(c + 3 * (c - u)).numpy()
    assert_allclose(glow.sample(4, 0.3, 2, guidance=3), expected, atol=1)
    assert np.abs(expected.astype(int) - glow.sample(4, 0.3, 2)).max() > 5


def test_guidance_sets_a_trained_models_classes_further_apart(glow, here):
    labels = np.arange(64) % 2
    images = random_images(64, (4, 4, 1), low=90, high=150) + np.uint8(20 * labels)[:, None, None, None]
    model = tfglow.create((4, 4, 1), width=8, depth=2, n_levels=1, ycond=True, n_y=2, label_dropout=0.2)
    trainer = tfglow.Trainer(model)
    for _ in range(150):
        trainer.step(images, labels, lr=0.01)
    model.save("model")
    command("sample", "model", "--guidance", 1, "--columns", 2, "--out", "grid.png")
    plain, guided = model.sample(64), model.sample(64, guidance=1)
    assert_array_equal(pixels("grid.png"), grid(guided, 2))
    gaps = [each[1::2].mean() - each[::2].mean() for each in (plain, guided)]
    assert gaps[0] > 10 and gaps[1] > 1.3 * gaps[0]
    with pytest.raises(UsageError, match="this model has none"):
        glow.sample(1, guidance=1)
