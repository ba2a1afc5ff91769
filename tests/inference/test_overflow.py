"""No picture is written from values that overflowed, and no figure leaves them out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.inference.models import command, make_fragile_model, pixels, random_images, write_folder
from tfglow.engine.runner import Runner, standard_normal_rows
from tfglow.errors import UsageError
from tfglow.images.pictures import grid
from tfglow.inference import Attributes, OverflowWarning
from tfglow.inference.latent_files import describe_model
from tfglow.system.communicator import SingleProcess
from tfglow.training.samples import sample_grids

LATENTS = standard_normal_rows([[index, 0] for index in range(70)], 192)  # those of seed 0


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make_fragile_model(tmp_path_factory.mktemp("fragile") / "model")


@pytest.fixture(scope="module")
def fragile(path):
    return tfglow.load(path)


def plainly_decoded(glow, rows):
    """The images of the model's own inverse, and which of them are finite."""
    x = glow.module.inverse(glow.unflatten(rows))
    return glow.module.dequantization.inverse(x).numpy(), np.isfinite(x).all(axis=(1, 2, 3))


def warned(call):
    with pytest.warns(OverflowWarning) as caught:
        images = call()
    [warning] = caught
    return images, np.array(warning.message.scales)


def test_a_sample_that_overflows_is_drawn_cooler_and_the_others_stay(fragile, path):
    plain, is_finite = plainly_decoded(fragile, LATENTS)
    assert 2 < np.count_nonzero(~is_finite) < 20
    images, scales = warned(lambda: fragile.sample(70, temperature=1))
    assert_array_equal(scales == 1, is_finite)
    assert_allclose(images[is_finite], plain[is_finite], atol=1)
    cooler, is_finite_now = plainly_decoded(fragile, LATENTS * scales[:, None].astype("f"))
    assert is_finite_now.all() and scales.min() > 0.5
    assert_allclose(images, cooler, atol=1)

    count = np.flatnonzero(~is_finite)[0] + 1
    assert_array_equal(warned(lambda: tfglow.load(path, batch_size=3).sample(count, 1))[0], images[:count])
    decoded, same_scales = warned(lambda: fragile.decode(fragile.unflatten(LATENTS)))
    assert_array_equal(same_scales, scales)
    assert_allclose(decoded, images, atol=1)


def test_the_commands_name_the_pictures_that_overflowed(fragile, path, here, capsys):
    images, scales = warned(lambda: fragile.sample(70, temperature=1))
    names = ", ".join(f"{index:06d}" for index in np.flatnonzero(scales < 1))
    np.save("z.npy", LATENTS)
    for name, *flags in (["sample", "-n", 70, "--temperature", 1], ["decode", "z.npy"]):
        command(name, path, *flags, "--out", f"{name}.png")
        [line] = [line for line in capsys.readouterr().err.splitlines() if "overflow" in line]
        assert line.startswith(f"{np.count_nonzero(scales < 1)} pictures overflowed") and line.endswith(names)
        assert_allclose(pixels(f"{name}.png"), grid(images), atol=1)


def test_an_edit_that_overflows_is_named(fragile, path, here, capsys):
    image = fragile.sample(1, temperature=0.1)
    Attributes(("far",), np.full((1, 192), 3, "f"), np.ones((1, 2), int), describe_model(fragile)).save(
        "a.npz"
    )
    edited, scales = warned(lambda: fragile.manipulate(image, "a.npz", {"far": 1}))
    write_folder(here, image, ["me.png"])
    command("manipulate", path, "me.png", "--attributes", "a.npz", "--set", "far=1", "--out", "out")
    assert f"scaled by {scales[0]:g}: me\n" in capsys.readouterr().err
    assert_array_equal(pixels("out/me.png"), edited[0])


def test_what_overflows_at_every_scale_is_an_error_and_writes_nothing(path, here):
    with pytest.raises(UsageError, match=r"even with its latents scaled by 0\.1"):
        command("sample", path, "--temperature", 1000, "--out", "grid.png")
    assert not list(here.iterdir())


def test_the_grids_of_training_count_the_samples_that_overflowed(fragile):
    latents = standard_normal_rows([[0, place] for place in range(36)], 192)
    images, scales = warned(lambda: fragile.decode(fragile.unflatten(latents)))
    runner = Runner(fragile.module, 16, False, 1, "")
    grids = sample_grids(runner, SingleProcess(), 6, seed=0, temperatures=[0.2, 1.0])
    assert grids.overflows == [0, np.count_nonzero(scales < 1)]
    assert_allclose(grids.pictures[1], grid(images), atol=1)


def test_a_savedmodel_does_the_same(fragile, here, tf):
    images, scales = warned(lambda: fragile.decode(fragile.unflatten(LATENTS)))
    fragile.export("served", "savedmodel")
    served = tf.saved_model.load("served")
    result = served.signatures["decode"](z=LATENTS)
    assert_allclose(result["scales"], scales, rtol=1e-6)
    assert_allclose(result["images"], images, atol=1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="overflows"):
        served.signatures["sample"](n=2, temperature=1000.0, seed=0)


def test_a_likelihood_that_overflows_is_infinite_and_so_is_the_mean(model, here, capsys):
    glow = tfglow.load(model)
    weights = glow.weights()
    weights["model/0/0/actnorm_scale/logs"] += 40
    glow.module.assign_named(weights)
    glow.save("wild")
    images = random_images(2)
    assert (
        glow.bits_per_dim(images).tolist() == glow.score(images, draws=2).corrected.tolist() == [np.inf] * 2
    )
    command("score", "wild", write_folder(here / "in", images), "--out", "scores.csv")
    assert "mean of 2 pictures (8-bit): inf bits/dim" in capsys.readouterr().out
