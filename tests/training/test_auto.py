"""The auto preset's choices, and runs that use them."""

import itertools
import json
import shlex

import numpy as np
import pytest

import tfglow
from tests.support import TINY, read_lines, run_train
from tfglow.checkpoints import read_model
from tfglow.config.flags import as_command_line, parse_flags
from tfglow.config.resolver import Origin, resolve, settings_of
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.images.pictures import write_picture
from tfglow.training import auto
from tfglow.training.cost import Devices

CPU, GPUS = Devices(1, 2, False), Devices(8, 4, True)


def choices(shape=(32, 32, 3), count=500, devices=CPU, **given):
    resolved = resolve({Origin.ARGUMENT: {"preset": "auto", "problem": "custom"} | given})
    resolved = resolved.add(Origin.AUTO, auto.choose_images(shape, resolved.settings, devices))
    task = auto.Task(count, count // 10, shape, False, share_at_the_ends=0.0)
    return auto.choose_training(resolved, task, devices).values_from(Origin.AUTO)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("own", "size"),
    [
        ((28, 28), "28"),
        ((128, 96), "128x96"),
        ((3000, 4000), "48x64"),
        ((218, 178), "64x48"),
        ((50, 75), "48x72"),
        ((3, 3), "2"),
    ],
)
def test_small_pictures_keep_their_size_and_large_ones_their_proportions(own, size):
    assert str(choices((*own, 3))["image_size"]) == size


@pytest.mark.quick
def test_every_choice_is_a_run_that_the_printed_flags_repeat():
    shapes = [(2, 2, 1), (28, 28, 1), (30, 500, 3), (128, 128, 3)]
    limits = [{}, {"max_minutes": 0.01}, {"max_minutes": 1e4}, {"max_steps": 1}, {"epochs": 3}]
    for shape, count, devices, limit in itertools.product(shapes, [1, 20, 10**6], [CPU, GPUS], limits):
        chosen = limit | choices(shape, count, devices, **limit)
        settings = parse_flags(shlex.split(as_command_line(chosen))).settings
        assert settings == Settings.from_json(chosen)
        schedule = Schedule.plan(settings, devices.ranks)
        assert schedule.global_batch >= devices.ranks and schedule.beta2(settings) > 0.95
        assert settings.warmup_steps < schedule.last_step(settings, count)


@pytest.mark.quick
def test_more_time_data_and_devices_buy_a_larger_model():
    def weights(**task):
        return Settings.from_json(choices(**task)).model_config().estimate_weights()

    assert weights(count=10**5, max_minutes=1) < weights(count=10**5, max_minutes=60)
    assert weights(count=50, max_minutes=600) < weights(count=10**5, max_minutes=600)
    assert weights(count=10**5) < weights(count=10**5, devices=GPUS)


@pytest.mark.quick
def test_a_given_flag_is_not_overruled():
    chosen = choices(width=24, n_batch_train=8, epochs_warmup=1, max_steps=50, augment="none")
    assert not chosen.keys() & {
        "width",
        "global_batch",
        "warmup_steps",
        "max_minutes",
        "max_passes",
        "augment",
    }


@pytest.mark.parametrize(("black_rows", "logit"), [(0, 0), (4, 1e-6)])
def test_only_data_with_much_black_or_white_gets_the_logit_and_learned_noise(black_rows, logit):
    images = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 1), np.uint8)
    images[:, :black_rows] = 0
    glow = tfglow.create((8, 8, 1))
    glow.fit(images, n_levels=1, n_batch_init=1, max_steps=1)
    assert glow.settings.logit == logit
    assert glow.settings.dequantization == ("variational" if logit else "uniform")


@pytest.mark.quick
def test_the_2018_recipe_gets_none_of_the_later_options():
    settings = Settings.from_json(choices(count=10**5, recipe="2018"))
    assert (settings.format_version, settings.optimizer, settings.conv_init) == (1, "adam", "rotations")


@pytest.mark.quick
def test_only_soap_gets_the_shortcut_and_the_splits():
    usual, with_adam = choices(), choices(optimizer="adam")
    assert (usual["optimizer"], usual["network"], usual["conv_init"]) == ("soap", "shortcut", "splits")
    assert "network" not in with_adam and "conv_init" not in with_adam
    recipe = settings_of(dict(recipe="modern", optimizer="adam"))
    assert (recipe.network, recipe.conv_init) == ("glow", "rotations")
    assert settings_of(dict(recipe="modern", optimizer="adam", network="shortcut")).network == "shortcut"


@pytest.mark.quick
def test_nothing_is_augmented_unasked():
    assert "augment" not in choices(count=20)
    assert choices(problem="cifar10")["dal"] == 0


@pytest.mark.quick
def test_a_run_that_must_repeat_ends_by_steps():
    chosen = choices(deterministic=True)
    assert chosen["max_minutes"] == 0 and chosen["max_steps"] > 100


def test_a_folder_alone_trains_until_validation_stops_improving(tmp_path):
    for number, grey in enumerate(np.random.default_rng(0).integers(0, 256, (20, 8, 8, 1), np.uint8)):
        write_picture(tmp_path / "my pictures" / f"{number}.png", grey.repeat(3, axis=2))
    flags = ["my pictures", "--valid_steps", 20, "--patience", 2]
    result = run_train(*flags, cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert "auto: --recipe modern --image_size 8 --channels 1 " in result.stderr
    assert "ended early" in result.stderr
    assert "2018 schedule" not in result.stderr and "days" not in result.stderr
    assert "  tfglow sample ./logs --out" in result.stdout
    validations = read_lines(tmp_path / "logs" / "test.txt")[1:]
    assert min(validations, key=lambda line: min(line["loss"], line["loss_ema"])) == validations[-3]
    assert read_model(tmp_path / "logs" / "checkpoints" / "best").step == validations[-3]["step"]

    again = run_train(*flags, cwd=tmp_path)
    assert again.returncode == 0 and f"done: {validations[-1]['step']} steps" in again.stdout, again.output


def test_minutes_are_counted_over_restarts_and_ranks_end_together(tmp_path):
    flags = [*TINY, "--log_steps", 1000, "--lr_schedule", "cosine", "--sample_steps", 2, "--logdir", tmp_path]
    assert run_train(*flags, "--max_steps", 3).returncode == 0
    assert {path.name for path in tmp_path.glob("*_0.png")} == {
        "epoch_1_step_2_sample_0.png",
        "epoch_1_sample_0.png",
    }

    def elapsed():
        newest = max(tmp_path.glob("checkpoints/step-*"))
        return json.loads((newest / "checkpoint.json").read_text())["extra"]["elapsed"]

    minutes = (elapsed() + 0.001) / 60
    result = run_train(*flags, "--max_minutes", minutes, "--max_steps", 0, ranks=2)
    assert result.returncode == 0 and "ended at --max_minutes" in result.stderr, result.output
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [3, 4]
    assert elapsed() >= 60 * minutes
