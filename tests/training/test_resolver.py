"""Which value wins, and which folder a command means."""

from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.support import snapshot
from tfglow.config.flags import parse_flags
from tfglow.errors import CheckpointError, DataError
from tfglow.images.pictures import write_picture
from tfglow.system.communicator import SingleProcess
from tfglow.training.run import Run
from tfglow.training.stored_settings import find_stored

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(line):
    return find_stored(parse_flags(line.split()))


def train(line):
    """Leave a checkpoint where this command would, and return that folder."""
    settings = resolved(line).settings
    settings = settings.for_data((*(settings.size or (32, 32)), 3), 0)
    run = Run.open(settings, "data", SingleProcess())
    run.save(snapshot(10, settings))
    run.close()
    return settings.logdir


def pictures(folder):
    write_picture(Path(folder, "one.png"), np.zeros((8, 8, 3), np.uint8))


def test_each_origin_wins_over_the_ones_before_it_and_is_recorded():
    Path("a.toml").write_text("lr = 0.5\nwidth = 7")
    found = resolved("--preset fashion-mnist --config a.toml --width 9 --image_size -1")
    expected = {
        "beta1": (0.9, "default"),
        "image_size": (32, "problem"),
        "clip_norm": (5.0, "recipe"),
        "flow_coupling": (2, "preset"),
        "lr": (0.5, "config file"),
        "width": (9, "command line"),
    }
    assert {name: (found.values[name], found.origins[name]) for name in expected} == expected


@pytest.mark.parametrize("named", ["", "--problem cifar10", "--preset cifar10"])
def test_a_resumed_run_keeps_every_setting_but_those_given_now(named):
    first = f"{named} --logdir r --lr 0.0003 --keep_checkpoints 20 --global_batch 8 --deterministic"
    train(first)
    before = resolved(first).values
    again = resolved(f"{named} --logdir r --max_steps 200 --no-deterministic")
    assert again.values == before | {"max_steps": 200, "deterministic": False}
    assert (again.settings.lr, again.settings.keep_checkpoints) == (0.0003, 20)
    assert (again.origins["lr"], again.origins["max_steps"]) == ("stored run", "command line")


def test_flags_that_fit_only_the_stored_run_are_accepted():
    train("--logdir r --image_size 28 --n_levels 2 --ycond --n_y 3 --weight_y 0.1 --verbose")
    settings = resolved("--logdir r --image_size 28 --weight_y 0.1 --channels 0").settings
    assert (settings.n_levels, settings.ycond, settings.channels, settings.verbose) == (2, True, 3, False)


@pytest.mark.parametrize("other", ["--preset celeba256", "--problem celeba --n_levels 6", "--no-learntop"])
def test_another_experiment_in_a_runs_folder_is_refused(other):
    train("--preset cifar10 --logdir r")
    with pytest.raises(CheckpointError, match="holds a run with other settings"):
        resolved(f"{other} --logdir r")


def test_inference_means_the_runs_own_weights_not_those_that_it_started_from():
    train(f"--logdir tuned --restore_path {train('--logdir first')}")
    assert resolved("--logdir tuned --inference").settings.restore_path == ""
    assert resolved("--logdir tuned --inference --restore_path first").settings.restore_path == "first"


def test_commands_without_a_logdir_do_not_collide_and_each_resumes_itself():
    pictures("a/cats")
    pictures("b/cats")
    Path("logs/quickstart").mkdir(parents=True)
    folders = {
        "--preset cifar10": "./logs",
        "--problem celeba": "./logs/celeba",
        "": "./logs/cifar10",
        "a/cats": "./logs/cats",
        "b/cats": "./logs/cats-2",
    }
    assert {line: train(f"{line} --lr 0.5") for line in folders} == folders
    for line, folder in folders.items():
        assert (resolved(line).settings.logdir, resolved(line).settings.lr) == (folder, 0.5)


def test_a_run_in_logs_is_found_after_its_pictures_have_moved():
    pictures("here")
    train("here")
    Path("here").rename("there")
    assert resolved("there").settings.logdir == "./logs"


def test_a_data_dir_alone_names_the_data():
    pictures("mine")
    assert resolved("--data_dir mine").settings.problem == "custom"
    with pytest.raises(DataError, match="no such folder"):
        resolved("--data_dir mistyped")
