"""Where a job starts in a folder, and what it refuses."""

import json
import math
import pickle
import shutil

import numpy as np
import pytest

from tests.checkpoints.support import assert_same_arrays, contents, flip_byte, job, kept, snapshot, trained
from tests.support import GOLDEN
from tfglow.checkpoints import read_model
from tfglow.errors import CheckpointError
from tfglow.system.communicator import SingleProcess

pytestmark = pytest.mark.quick


class FirstOfThree(SingleProcess):
    size = 3


class Relay(SingleProcess):
    """One of two ranks that run in turn: the second is sent what the first broadcast."""

    size = 2

    def __init__(self, rank, messages):
        self.rank, self.messages = rank, messages

    def broadcast(self, value):
        if self.rank:
            return pickle.loads(self.messages.pop(0))
        self.messages.append(pickle.dumps(value))
        return value


def test_the_other_ranks_get_all_arrays_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("tfglow.training.run.BROADCAST_BYTES", 1)
    source, messages = trained(tmp_path / "source", 10), []
    with job(source, comm=Relay(0, messages)):
        assert not any(b"model/a" in message and b"model/b" in message for message in messages)
    with job(tmp_path / "unseen", comm=Relay(1, messages)) as run:
        assert_same_arrays(run.resumed.arrays, snapshot(10).arrays)
    with job(tmp_path / "new", comm=Relay(0, messages), restore_path=str(source)):
        pass
    with job(tmp_path / "unseen", comm=Relay(1, messages), restore_path="unseen") as run:
        assert_same_arrays(run.initial_weights, snapshot(10).arrays["weights"])
    assert not messages and not (tmp_path / "unseen").exists()


def test_everything_comes_back(tmp_path):
    extra = {"sums": [0.1 + 0.2, -math.inf], "count": np.int64(3), "name": "é"}
    with job(tmp_path) as run:
        assert run.resumed is None
        run.train(7, extra=extra, best_loss=1 / 3, position=2**40)
    with job(tmp_path) as run:
        saved = run.resumed
    assert (saved.step, saved.position, saved.best_loss, saved.extra) == (7, 2**40, 1 / 3, extra)
    assert_same_arrays(saved.arrays, snapshot(7).arrays)


DAMAGE = {
    "a value": lambda folder: flip_byte(folder / "second_moment.safetensors", -20),
    "a name": lambda folder: flip_byte(folder / "weights.safetensors", 12),
    "cut short": lambda folder: (folder / "average.safetensors").write_bytes(b"\x10\0\0"),
    "empty": lambda folder: (folder / "weights.safetensors").write_bytes(b""),
    "no arrays": lambda folder: (folder / "first_moment.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "zeroed manifest": lambda folder: (folder / "checkpoint.json").write_bytes(bytes(99)),
    "a digit": lambda folder: (path := folder / "checkpoint.json").write_text(
        path.read_text().replace('"position": 1280', '"position": 1281')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(tmp_path, capsys, damage):
    DAMAGE[damage](trained(tmp_path, 10, 20) / "checkpoints/step-00000020")
    with job(tmp_path) as run:
        assert run.resumed.step == 10
        run.train(20)
    assert f"warning: {tmp_path}/checkpoints/step-00000020/" in capsys.readouterr().err
    assert kept(tmp_path) == ["10", "20", "damaged-20"]


def test_with_nothing_but_damage_the_run_does_not_start_over(tmp_path):
    DAMAGE["a value"](trained(tmp_path, 10) / "checkpoints/step-00000010")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"(?s)every checkpoint.*step-00000010"), job(tmp_path):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize("file", ["checkpoints/step-00000020/checkpoint.json", "config.json"])
def test_a_newer_format_is_refused_by_name(tmp_path, file):
    path = trained(tmp_path, 10, 20) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"newer format: tfglow-\w+ version 99"), job(tmp_path):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 9}, "--width: the run has 512, this job 9"),
        ({"seed": 1}, "--seed: the run has 0, this job 1"),
        ({"fingerprint": "other"}, "the run has data .*this job other"),
        ({"n_batch_train": 32}, "64 images a step, and --n_batch_train 32 would make it 32"),
        ({"global_batch": 65}, "Use --global_batch 64"),
    ],
)
def test_another_run_is_refused_with_the_difference(tmp_path, change, message):
    before = contents(trained(tmp_path, 10))
    with pytest.raises(CheckpointError, match=message), job(tmp_path, **change):
        pass
    assert contents(tmp_path) == before


def test_changes_that_are_allowed_are_recorded(tmp_path):
    trained(tmp_path, 10)
    trained(tmp_path, 20, lr=0.5, max_steps=99)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["settings"]["lr"] == 0.5
    assert [(entry["step"], entry["changed"]) for entry in config["jobs"]] == [
        (0, {}),
        (10, {"lr": [0.001, 0.5], "max_steps": [0, 99]}),
    ]


@pytest.mark.parametrize("flags", [{"n_batch_train": 6}, {"n_batch_train": 2}, {"global_batch": 6}])
def test_other_ranks_keep_the_schedule(tmp_path, flags):
    with job(tmp_path, n_batch_train=6) as first:
        first.train(10)
    with job(tmp_path, comm=FirstOfThree(), **flags) as second:
        assert second.schedule == first.schedule
        assert second.schedule.global_batch == 6


def test_restore_path_starts_a_run_but_does_not_restart_it(tmp_path):
    source = str(trained(tmp_path / "source", 50))
    with job(tmp_path / "new", restore_path=source) as run:
        assert run.resumed is None
        assert_same_arrays(run.initial_weights, snapshot(50).arrays["weights"])
        run.train(3)
    shutil.rmtree(source)
    with job(tmp_path / "new", restore_path=source) as run:
        assert (run.resumed.step, run.initial_weights) == (3, None)


def test_a_copy_of_one_checkpoint_is_enough_to_resume(tmp_path):
    source = trained(tmp_path / "source", 10) / "checkpoints/step-00000010"
    shutil.copytree(source, tmp_path / "new/checkpoints/step-00000010")
    with job(tmp_path / "new") as run:
        assert run.resumed.step == 10


HEADER = '{"format": "tfglow-run", "version": 1, '


@pytest.mark.parametrize(
    "text",
    ["{oops", "[" * 100_000, HEADER + '"settings": [1], "jobs": []}', HEADER + '"settings": {}, "jobs": 3}'],
    ids=lambda text: text[-12:],
)
def test_a_damaged_config_does_not_block_the_run(tmp_path, capsys, text):
    (trained(tmp_path, 10) / "config.json").write_text(text)
    with job(tmp_path) as run:
        assert run.resumed.step == 10
    assert (tmp_path / "damaged-config.json").read_text() == text
    assert "config.json is damaged; set aside" in capsys.readouterr().err


def test_keys_that_someone_added_to_the_config_are_kept_or_named(tmp_path, capsys):
    path = trained(tmp_path, 10) / "config.json"
    config = json.loads(path.read_text())
    config["note"], config["settings"]["learning_rate"] = "mine", 0.1
    path.write_text(json.dumps(config), encoding="utf-16")
    trained(tmp_path, 20)
    assert json.loads(path.read_text())["note"] == "mine"
    assert "unknown settings are left out: learning_rate" in capsys.readouterr().err


def test_a_run_from_2018_is_left_alone(tmp_path):
    shutil.copytree(GOLDEN / "reverse_affine", tmp_path / "logs", copy_function=shutil.copyfile)
    before = sorted((tmp_path / "logs").iterdir())
    with pytest.raises(CheckpointError, match=r"(?s)2018.*--restore_path"), job(tmp_path / "logs"):
        pass
    assert sorted((tmp_path / "logs").iterdir()) == before


@pytest.mark.parametrize("name", ["config.json", "train.txt", "metrics.jsonl", "epoch_1_sample_0.png"])
def test_files_that_a_run_would_replace_are_refused(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(CheckpointError, match=name), job(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_log_folder_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"cannot write in .*file"), job(tmp_path / "file"):
        pass


def test_without_a_checkpoint_flags_may_change_and_the_logs_are_kept(tmp_path):
    with job(tmp_path) as run:
        run.logs.step({"step": 1, "loss": 2.0})
    trained(tmp_path, 5, width=9)
    assert read_model(tmp_path).settings.width == 9
    assert (tmp_path / "metrics.jsonl").read_text() == ""
    assert json.loads((tmp_path / "earlier-attempt/metrics.jsonl").read_text())["loss"] == 2
