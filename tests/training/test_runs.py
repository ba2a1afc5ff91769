"""train.py from outside, alone and under mpiexec."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import tfglow
from tests.data_loaders.shards import write_shards
from tests.support import TINY, read_lines, run_tfglow, run_train
from tfglow.data_loaders import open_data

# Ten images a step divide among neither three ranks nor four, and their shares leave passes to fill.
SHARED = [
    *TINY, "--global_batch", "10", "--micro_batch", "2", "--max_steps", "10", "--lr", "0.02",
    "--flow_coupling", "1", "--ycond", "--weight_y", "0.1", "--learntop", "--flow_permutation", "3",
    "--image_size", "8x4", "--anchor_size", "4", "--channels", "1", "--n_batch_test", "6", "--n_test", "11",
    "--epochs_full_valid", "2",
]  # fmt: skip


def trained(folder, *flags, ranks=0):
    result = run_train(*flags, "--logdir", folder, ranks=ranks)
    assert result.returncode == 0, result.output
    return result


def column(folder, key, file="metrics.jsonl"):
    return [line[key] for line in read_lines(folder / file) if "step" in line]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, trained(folder, *SHARED)


@pytest.mark.quick
def test_the_runs_folder(alone):
    folder, _ = alone
    assert column(folder, "step") == list(range(1, 11))
    assert column(folder, "images") == list(range(10, 101, 10))
    assert column(folder, "lr")[:6] == pytest.approx([0, 0.005, 0.01, 0.015, 0.02, 0.02])
    header, *epochs = read_lines(folder / "train.txt")
    assert header["image_size"] == "8x4"
    assert [(line["epoch"], line["n_processed"], line["n_images"]) for line in epochs] == [
        (1, 80, 40),
        (2, 160, 80),
    ]
    assert epochs[1]["loss"] == pytest.approx(np.mean(column(folder, "loss")[4:8]))
    assert column(folder, "step", "test.txt") == [8, 10]
    assert Image.open(folder / "epoch_3_sample_7.png").size == (8, 16)
    assert len(list(folder.glob("epoch_*_sample_*.png"))) == 16
    assert {path.name for path in (folder / "checkpoints").iterdir()} >= {"best", "step-00000010"}


@pytest.mark.quick
def test_the_screen_has_the_result_and_no_noise(alone):
    folder, result = alone
    assert re.search(r"bits/dim on 11 of the [\d,]+ validation images \(8-bit\)", result.stdout)
    assert "Ctrl-C saves and stops" in result.stderr
    assert result.stdout.endswith(f"samples: {folder / 'epoch_3_sample_4.png'}\n")
    assert "no GPU" in result.stderr
    assert not any(noise in result.output for noise in ("WARNING", "I0000", "cuda", "oneDNN", "\r"))


@pytest.mark.parametrize(("ema", "key"), [(False, "bits_x"), (True, "bits_x_ema")])
def test_validation_is_the_mean_over_each_image_once(alone, ema, key):
    folder, _ = alone
    glow = tfglow.load(folder / "checkpoints" / "step-00000010", ema=ema)
    batch = open_data(glow.settings).validation_batch(range(11))
    assert column(folder, key, "test.txt")[-1] == pytest.approx(glow.bits_per_dim(*batch).mean(), abs=1e-5)
    assert column(folder, "n_examples", "test.txt") == [11, 11]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("ranks", "flags"), [(2, ["--xla", "1"]), (3, []), (4, ["--gradient_checkpointing", "1"])]
)
def test_any_number_of_ranks_gives_the_same_run(alone, tmp_path, ranks, flags):
    folder, _ = alone
    trained(tmp_path, *SHARED, *flags, ranks=ranks)
    for key, file in [("loss", "metrics.jsonl"), ("grad_norm", "metrics.jsonl"), ("bits_x_ema", "test.txt")]:
        assert column(tmp_path, key, file) == pytest.approx(column(folder, key, file), rel=1e-4)
    grids = [np.asarray(Image.open(each / "epoch_3_sample_7.png"), int) for each in (folder, tmp_path)]
    assert np.abs(grids[0] - grids[1]).max() <= 1


@pytest.mark.mpi
def test_adam2_takes_the_mean_of_each_ranks_squared_gradient(tmp_path):
    import tensorflow as tf
    from safetensors.numpy import load_file

    from tfglow.engine import weights

    # The first step's rate is 0, so the saved weights are those that gave the gradient.
    trained(tmp_path, *TINY, "--optimizer", "adam2", "--global_batch", "5", "--max_steps", "1", ranks=2)
    glow, squares = tfglow.load(tmp_path, ema=False), []
    for positions in (range(3), range(3, 5)):
        batch = open_data(glow.settings).train_batch(positions)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(glow.module.pixel_losses(batch.images, batch.noise).loss)
        squares.append(
            weights.unstack(tape.gradient(loss, glow.module.store.trained))["model/0/1/invconv/W"] ** 2
        )
    stored = load_file(tmp_path / "checkpoints" / "step-00000001" / "second_moment.safetensors")
    expected = (1 - glow.schedule.beta2(glow.settings)) * np.mean(squares, 0)
    np.testing.assert_allclose(stored["model/0/1/invconv/W"], expected, rtol=1e-3, atol=1e-6 * expected.max())


@pytest.mark.mpi
def test_the_2018_face_command_trains_on_photographs(tmp_path):
    shards = write_shards(tmp_path / "data", train=6, validation=2, shape=(256, 256, 3), photos=True)
    command = "--problem celeba --image_size 256 --n_level 6 --depth 1 --width 8 --flow_permutation 2 "
    command += "--flow_coupling 0 --seed 0 --learntop --lr 0.001 --n_bits_x 5 --epochs_warmup 0 --max_steps 8"
    trained(tmp_path / "run", *command.split(), "--data_dir", shards, "--sample_grid", "1", ranks=2)
    assert 0 < column(tmp_path / "run", "bits_x", "test.txt")[-1] < 5


@pytest.mark.mpi
def test_fewer_images_than_ranks_is_refused(tmp_path):
    result = run_train(*TINY, "--global_batch", "1", "--logdir", tmp_path, ranks=2)
    assert (result.returncode, result.output.count("error:")) == (2, 1)
    assert "--global_batch 2 or more" in result.output


def test_bench_reports_consistent_figures_and_a_profile(tmp_path):
    flags = [*TINY, "--steps", "3", "--json", "--profile_steps", "1", "--precision", "bfloat16"]
    result = run_tfglow("bench", *flags, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    assert result.returncode == 0, result.output
    figures = json.loads(result.stdout)
    assert figures["train_share"] == pytest.approx(figures["train_gflops"] / figures["matmul_gflops"])
    assert min(value for value in figures.values() if not isinstance(value, str)) > 0
    assert list(tmp_path.glob("tfglow-profile-*/**/*.xplane.pb"))
    assert not (tmp_path / "logs").exists()
