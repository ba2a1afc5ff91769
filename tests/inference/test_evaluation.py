"""`tfglow evaluate` and `--inference`, alone and on several ranks."""

import dataclasses
import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfglow
from tests.data_loaders.shards import write_shards
from tests.inference.models import make_model, random_images, write_folder
from tests.support import TINY, run_tfglow, run_train
from tfglow.config.architecture import Size
from tfglow.config.settings import Settings
from tfglow.data_loaders import open_data
from tfglow.data_loaders.dataset import CHOICES
from tfglow.errors import DataError, UsageError
from tfglow.inference.evaluation import data_settings, write_inference_arrays
from tfglow.system.communicator import SingleProcess


def test_the_figure_is_the_mean_over_the_split_with_its_standard_error(conditional):
    batch = open_data(conditional.settings).validation_batch(range(256))
    bits = conditional.bits_per_dim(*batch)
    result = conditional.evaluate()
    assert result.bits_per_dim == pytest.approx(bits.mean(), abs=1e-5)
    assert result.standard_error == pytest.approx(bits.std(ddof=1) / 16, rel=1e-3)
    assert "bits/dim on 256 validation images of synthetic (5-bit, step 7, raw weights)" in str(result)
    assert conditional.evaluate(draws=4).bits_per_dim < result.bits_per_dim
    assert math.isnan(conditional.evaluate("train", n=1).standard_error)


@pytest.mark.quick
def test_only_a_conditional_model_holds_other_data_to_its_classes():
    plain = Settings(problem="custom", data_dir="mine", n_y=2, n_test=5)
    assert data_settings(plain) == dataclasses.replace(plain, n_test=-1)
    assert data_settings(plain, data_dir="other").n_y == 0
    assert data_settings(plain, "celeba").data_dir == ""
    assert data_settings(dataclasses.replace(plain, ycond=True), data_dir="other").n_y == 2


def test_other_pictures_are_the_ones_measured_and_all_of_them(here):
    images = random_images(23)
    write_folder(here / "mine", images)
    glow = tfglow.load(make_model("clothes", problem="fashion_mnist"))
    result = glow.evaluate(data_dir="mine")
    assert (result.problem, result.split, result.n_images) == ("custom", "all", 23)
    assert result.bits_per_dim == pytest.approx(glow.bits_per_dim(images).mean(), abs=2e-3)
    assert "on 23 images of custom" in str(result)
    with pytest.raises(UsageError, match="has no split 'test'"):
        glow.evaluate("test", data_dir="mine")
    with pytest.raises(DataError, match="holds neither fashion_mnist nor pictures"):
        glow.evaluate(data_dir="missing")


def test_a_test_set_is_measured_only_when_asked_for_and_then_whole(glow, here):
    images = random_images(47)
    write_folder(here / "parts" / "train" / "good", images[:40])
    write_folder(here / "parts" / "test" / "crack", images[40:])
    assert glow.evaluate(data_dir="parts").split == "validation"
    counts = {split: glow.evaluate(split, data_dir="parts").n_images for split in CHOICES}
    assert (counts["train"] + counts["validation"], counts["test"], counts["all"]) == (40, 7, 47)
    expected = glow.bits_per_dim(images[40:]).mean()
    assert glow.evaluate("test", data_dir="parts").bits_per_dim == pytest.approx(expected, abs=5e-3)


def test_a_conditional_model_matches_other_data_to_its_classes_by_name(conditional, here):
    images, labels = random_images(12), [3] * 6 + [7] * 6
    write_folder(here / "named", images, [f"{label}/{index}.png" for index, label in enumerate(labels)])
    result = conditional.evaluate(data_dir="named")
    dataset = open_data(data_settings(conditional.settings, data_dir="named"), trained_on="")
    batch = dataset.split_batch("all", range(12))
    expected = conditional.bits_per_dim(batch.images, np.array([3, 7])[batch.labels], batch.noise)
    assert result.bits_per_dim == pytest.approx(expected.mean(), abs=1e-4)
    assert abs(result.bits_per_dim - conditional.bits_per_dim(*batch).mean()) > 1e-3
    with pytest.raises(DataError, match="class"):
        conditional.evaluate(data_dir=write_folder(here / "flat", images))


def test_values_beyond_the_range_count_against_the_figure(here):
    glow = tfglow.load(
        make_model("floats", value_type="float32", value_range="0,1", n_bits_x=12, problem="custom")
    )
    images = np.random.default_rng(0).uniform(0, 3, (12, 8, 8, 3)).astype(np.float32)
    np.save("hot.npy", images)
    assert glow.evaluate(data_dir="hot.npy").bits_per_dim == pytest.approx(
        glow.bits_per_dim(images).mean(), rel=1e-3
    )


@pytest.mark.mpi
def test_three_ranks_give_the_figure_of_one(model, glow, tmp_path):
    data = write_shards(tmp_path, validation=13)  # four batches: two ranks run dry first
    flags = ["--problem", "custom", "--data_dir", data, "--batch_size", 4, "--draws", 2, "--json"]
    result = run_tfglow("evaluate", model, *flags, ranks=3)
    assert result.returncode == 0, result.output
    alone = glow.evaluate(problem="custom", data_dir=data, draws=2).figures()
    assert alone["n_images"] == 13
    assert json.loads(result.stdout) == pytest.approx(alone, abs=1e-6)


@pytest.mark.mpi
def test_missing_data_is_one_message(model, tmp_path):
    result = run_tfglow("evaluate", model, "--problem", "celeba", "--data_dir", tmp_path, ranks=2)
    assert result.returncode == 2
    assert result.output.count("error:") == 1 and "no shards" in result.output


def test_inference_writes_flat_latents_and_the_decoded_images(conditional_model, conditional, tmp_path):
    flags = dict(restore_path=str(conditional_model), logdir=str(tmp_path / "logs"), n_test=70)
    settings = dataclasses.replace(conditional.settings, **flags)
    dataset = open_data(settings)
    write_inference_arrays(settings, dataset, SingleProcess(), {})

    images, labels, _ = dataset.validation_batch(range(70))
    assert_array_equal(np.load(tmp_path / "logs" / "x.npy"), images & 0xF8, strict=True)
    z = np.load(tmp_path / "logs" / "z.npy")
    expected = conditional.flatten(conditional.encode(images, labels))
    assert (z.shape, z.dtype) == (expected.shape, expected.dtype)
    assert_allclose(z, expected, atol=1e-5)

    np.save(tmp_path / "logs" / "z.npy", 1)
    with pytest.raises(UsageError, match="--overwrite"):
        write_inference_arrays(settings, dataset, SingleProcess(), {})
    assert np.load(tmp_path / "logs" / "z.npy") == 1

    larger = dataclasses.replace(settings, image_size=Size(16, 16), overwrite=True)
    with pytest.raises(UsageError, match="--image_size 8x8"):
        write_inference_arrays(larger, open_data(larger), SingleProcess(), {})


@pytest.mark.mpi
def test_two_ranks_share_inference_and_fall_back_to_float64_together(glow, tmp_path):
    model = make_model(tmp_path / "ill", gate=-16)
    flags = ["--inference", "--restore_path", model, "--logdir", tmp_path / "logs", "--n_test", 150]
    result = run_train(*TINY, *flags, ranks=2)
    assert result.returncode == 0, result.output
    images = open_data(glow.settings).validation_batch(range(150)).images
    assert_array_equal(np.load(tmp_path / "logs" / "x.npy"), images)
    z = np.load(tmp_path / "logs" / "z.npy")
    assert (z.shape, z.dtype) == ((150, 192), np.float64)
