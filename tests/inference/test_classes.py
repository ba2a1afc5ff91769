"""Class names and `classify`, on a model with every option beside the 2018 one."""

import csv
import io
import json
from base64 import b64decode, b64encode

import numpy as np
import pytest

import tfglow
from tests.inference.models import command, make_model, pixels, random_images, write_folder
from tfglow.checkpoints.arrays import read_metadata
from tfglow.demo.actions import Actions
from tfglow.errors import UsageError
from tfglow.inference import Attributes

NAMES = ("=dark", "Été 2", "Été 10")


def pictures(labels, seed=0):
    """Noise with a brightness for each class."""
    return random_images(len(labels), (4, 4, 1), seed, high=60) + np.uint8(80 * labels)[:, None, None, None]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    options = dict(recipe="modern", flow_coupling=2, network="residual", ycond=True, condition="couplings")
    glow, labels = (
        tfglow.create((4, 4, 1), width=8, depth=2, n_levels=1, n_y=3, **options),
        np.arange(300) % 3,
    )
    glow.fit(pictures(labels), [NAMES[label] for label in labels], max_steps=200)
    glow.save(path := tmp_path_factory.mktemp("classes") / "model.safetensors")
    return glow, path


def test_names_are_kept_and_stand_for_their_numbers(fitted):
    glow, path = fitted
    assert glow.class_names == tfglow.load(path).class_names == NAMES
    np.testing.assert_array_equal(glow.sample(2, labels=["été_10", "=dark"]), glow.sample(2, labels=[2, 0]))
    assert glow.sample(8, labels="=dark").mean() + 100 < glow.sample(8, labels="Été 10").mean()
    with pytest.raises(UsageError, match=r"no class Été 1\n.*Did you mean Été 10"):
        glow.sample(1, labels="Été 1")
    assert Actions(glow).setup()["classes"] == NAMES


def test_classify_is_bayes_rule(fitted):
    glow, labels = fitted[0], np.arange(12) % 3
    images = pictures(labels, seed=1)
    assert glow.classify(images).argmax(1).tolist() == labels.tolist()
    between = images[:1] + np.uint8(40)
    joint = np.array([1, 2, 7]) * [2 ** (-16 * float(glow.bits_per_dim(between, n)[0])) for n in range(3)]
    np.testing.assert_allclose(glow.classify(between, prior=[1, 2, 7])[0], joint / joint.sum(), atol=1e-6)
    with pytest.raises(UsageError, match="each of the 3 classes"):
        glow.classify(images, prior=[1, 1])


def test_the_commands_take_and_give_names(fitted, here, capsys):
    images = pictures(np.array([0, 2, 2]), seed=2)
    write_folder(here / "in", images, ["=dark/a.png", "Été 10/b.png", "Été 2/c.png"])
    command("classify", fitted[1], "in", "--out", "classes.csv", "--json")
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(2 / 3)
    rows = list(csv.DictReader((here / "classes.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["class"], row["label"]) for row in rows] == [("'=dark", "0"), *[("Été 10", "2")] * 2]
    assert float(rows[0]["p(=dark)"]) > 0.9

    command("encode", fitted[1], "in/Été 10", "--label", "Été 10", "--out", "z.npz")
    command("decode", fitted[1], "z.npz", "--out", "back")
    np.testing.assert_array_equal(pixels(here / "back/b.png"), images[1])
    command("score", fitted[1], "in", "--class", "=dark", "--out", "scores.csv")
    command("info", fitted[1])
    assert "3 (=dark, Été 2, Été 10)" in capsys.readouterr().out


def test_a_blend_takes_each_pictures_own_class(fitted, here, capsys):
    glow, images = fitted[0], pictures(np.array([2, 1]), seed=3)
    frames = glow.interpolate(images, 3)
    np.testing.assert_array_equal(frames, glow.interpolate(images, 3, labels=["Été 10", "Été 2"]))
    np.testing.assert_array_equal(frames[::4], images)
    assert (np.diff(frames.mean(axis=(1, 2, 3))) < 0).all()
    as_one = glow.interpolate(images, 1, labels=2)[1]
    [z] = glow.encode(images, 2)
    np.testing.assert_allclose(as_one, glow.decode([z.mean(0, keepdims=True)], 2)[0], atol=1)
    assert (as_one != glow.interpolate(images, 1, labels=0)[1]).any()

    write_folder(here, images)
    command("interpolate", fitted[1], "0.png", "1.png", "--steps", 3, "--out", "likely.png")
    assert "0.png is taken as its most likely class, Été 10" in capsys.readouterr().err
    np.testing.assert_allclose(pixels("likely.png"), np.hstack(frames), atol=1)
    command("interpolate", fitted[1], "0.png", "1.png", "--steps", 1, "--label", 2, "--out", "given.png")
    np.testing.assert_allclose(pixels("given.png")[:, 4:8], as_one, atol=1)

    actions = Actions(glow)
    a, b = (
        actions.upload(name, b64encode((here / name).read_bytes()))["source"] for name in ("0.png", "1.png")
    )
    assert "as class Été 10" in actions.reconstruct(a)["figures"]
    shown = pixels(io.BytesIO(b64decode(actions.mix(a, b, 0.5)["picture"].partition(",")[2])))
    np.testing.assert_allclose(shown[::64, ::64], frames[2], atol=1)


def test_a_class_that_only_moves_the_prior_changes_no_blend(conditional):
    images = random_images(2, low=100, high=156)
    np.testing.assert_array_equal(conditional.interpolate(images, 4, 7), conditional.interpolate(images, 4))


def test_a_direction_is_found_and_used_under_a_named_class(fitted, here):
    glow, images = fitted[0], pictures(np.array([2, 2]), seed=4)
    write_folder(here, images)
    flags = ["--with", "1.png", "--without", "0.png", "--name", "second", "--out", "a.npz"]
    with pytest.raises(UsageError, match="Give --class"):
        command("attributes", fitted[1], *flags)
    command("attributes", fitted[1], *flags, "--class", "Été 10")
    rows = glow.flatten(glow.encode(images, 2))
    np.testing.assert_allclose(Attributes.load("a.npz").directions[0], rows[1] - rows[0], atol=1e-3)
    command("manipulate", fitted[1], "0.png", "--attributes", "a.npz", "--set", "second=1", "--out", "out")
    np.testing.assert_array_equal(pixels("out/0.png"), images[1])
    np.testing.assert_array_equal(glow.manipulate(images[:1], "a.npz", {"second": 1}), images[1:])


def test_any_pixels_come_back_and_hot_samples_are_finite(fitted, recwarn):
    glow, images = fitted[0], random_images(8, (4, 4, 1))
    images[0], images[1] = 0, 255
    np.testing.assert_array_equal(glow.decode(glow.encode(images, 1), 1), images)
    assert glow.sample(64, temperature=100).std() > 50
    assert not recwarn


def test_a_pixel_is_encoded_where_the_learned_noise_puts_it(fitted):
    glow, images = fitted[0], pictures(np.arange(3))
    width = 2.0**-glow.config.n_bits
    x = glow.module.dequantization.forward(images, np.full(images.shape, width / 2, "f"))[0].numpy()
    places = ((x + 0.5) % width).clip(width / 16, width * 15 / 16)
    assert np.abs(places / width - 0.5).max() > 0.01
    usual, given = (glow.flatten(glow.encode(images, 1, noise)) for noise in (None, places))
    np.testing.assert_allclose(usual, given, atol=1e-3)


def test_exports_hold_the_options_or_refuse(fitted, here, tf):
    glow, path = fitted
    assert json.loads(read_metadata(path)["tfglow"])["version"] == 3
    with pytest.raises(UsageError, match=r"2018 program cannot run this model\n.*--logit 1e-06"):
        glow.export("old", "openai")
    glow.export("served", "savedmodel")
    served, images, labels = tf.saved_model.load("served"), pictures(np.arange(3)), tf.range(3)
    z = served.signatures["encode"](images=images, labels=labels)["z"]
    np.testing.assert_array_equal(served.signatures["decode"](z=z, labels=labels)["images"], images)
    np.testing.assert_allclose(z, glow.flatten(glow.encode(images, [0, 1, 2])), atol=1e-3)
    bits = served.signatures["bits_per_dim"](images=images, seed=0, labels=labels)["bits_per_dim"]
    np.testing.assert_allclose(bits, glow.bits_per_dim(images, [0, 1, 2]), atol=0.2)


@pytest.mark.quick
def test_a_model_without_the_options_keeps_version_1_and_its_problems_names(tmp_path, glow):
    path = make_model(tmp_path / "old.safetensors", problem="cifar10", ycond=True, n_y=11)
    assert json.loads(read_metadata(path)["tfglow"])["version"] == 1
    assert tfglow.load(path).class_names[-2:] == ("truck", "10")
    with pytest.raises(UsageError, match="no classes"):
        glow.classify(random_images(1))
