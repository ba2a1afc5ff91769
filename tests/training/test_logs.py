"""The text logs and TensorBoard's events, across jobs."""

import errno
import json
import math
import os
import resource

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.checkpoints.support import contents, job, kept
from tests.support import read_lines, run_python
from tfglow.training.logs import Profiler

GRID = np.arange(48, dtype="uint8").reshape(4, 4, 3)


def log(run, steps, value):
    for step in steps:
        record = {"step": step, "bits_x": np.float32(value), "bits_x_ema": value / 2}
        run.logs.step(record)
        run.logs.epoch(record)
        run.logs.validation(record)


def curve(board, tag="bits_per_dim/train"):
    return [(event.step, event.value) for event in board.Reload().Scalars(tag)]


@pytest.mark.quick
@pytest.mark.parametrize("torn", [b"", b'{"step": 5}', b'{"ste', bytes(30) + b"\n"])
def test_a_resumed_run_has_each_step_once(tmp_path, torn):
    with job(tmp_path) as run:
        log(run, [1, 2], 8)
        run.train(2)
        log(run, [3, 4], 8)
    for path in *tmp_path.glob("*.txt"), tmp_path / "metrics.jsonl", *tmp_path.glob("tensorboard/*"):
        path.write_bytes(path.read_bytes() + torn)
    with job(tmp_path) as run:
        log(run, [2, 3], 6)
    expected = [(1, 8), (2, 8), (3, 6)]
    assert [(line["step"], line["bits_x"]) for line in read_lines(tmp_path / "metrics.jsonl")] == expected
    for name in "train.txt", "test.txt":
        settings, *lines = read_lines(tmp_path / name)
        assert (settings["width"], settings["train_its"]) == (512, 782)
        assert [(line["step"], line["bits_x"]) for line in lines] == expected
    board = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    assert curve(board) == curve(board, "bits_per_dim/validation") == expected
    assert curve(board, "bits_per_dim/validation_averaged_weights") == [(1, 4), (2, 4), (3, 3)]


def test_logs_that_someone_has_edited_lose_nothing(tmp_path):
    with job(tmp_path) as run:
        log(run, [1], 8)
        run.train(1)
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_text(metrics.read_text().strip())
    (tmp_path / "test.txt").write_text("my notes")
    with job(tmp_path) as run:
        log(run, [2], 8)
    assert [line["step"] for line in read_lines(metrics)] == [1, 2]
    assert (tmp_path / "damaged-test.txt").read_text() == "my notes"


def test_a_running_tensorboard_forgets_the_steps_that_are_done_again(tmp_path):
    with job(tmp_path) as run:
        log(run, [1], 8)
        run.train(1)
        log(run, [2, 3], 8)
    board = EventAccumulator(str(tmp_path / "tensorboard"))
    assert len(curve(board)) == 3
    with job(tmp_path) as run:
        log(run, [2], 6)
    assert curve(board) == [(1, 8), (2, 6)]


def test_opening_a_run_changes_only_its_config(tmp_path):
    with job(tmp_path) as run:
        log(run, [1], 8)
        run.train(1)
    before = contents(tmp_path)
    with job(tmp_path):
        pass
    assert [name for name, data in contents(tmp_path).items() if data != before.get(name)] == ["config.json"]


@pytest.mark.quick
def test_what_is_not_finite_is_null(tmp_path):
    with job(tmp_path) as run:
        run.logs.step({"step": 1, "loss": np.float32("nan"), "grad_norm": math.inf})
        assert json.loads((tmp_path / "metrics.jsonl").read_text()) == {
            "step": 1,
            "loss": None,
            "grad_norm": None,
            "kind": "step",
        }


@pytest.mark.parametrize(("channels", "shown"), [(1, 1), (2, 1), (3, 3), (4, 3), (5, 3)])
def test_samples_go_to_files_and_to_tensorboard(tmp_path, channels, shown):
    grid = np.dstack([GRID, GRID])[..., :channels]
    with job(tmp_path) as run:
        run.logs.samples(30, 3, [grid * 0, grid], [0, 0.7])
        run.train(30)
    np.testing.assert_array_equal(Image.open(tmp_path / "epoch_3_sample_1.png"), GRID[..., :shown].squeeze())
    with job(tmp_path) as run:  # a finished run, started again
        run.logs.samples(30, 3, [grid * 0, grid], [0, 0.7])
    board = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    (event,) = board.Reload().Images("samples/temperature_0.70")
    (tmp_path / "shown.png").write_bytes(event.encoded_image_string)
    np.testing.assert_array_equal(Image.open(tmp_path / "shown.png"), GRID[..., :shown].squeeze())


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "train.txt", "test.txt", "tensorboard", "epoch_1_sample_0.png"]
)
def test_a_log_that_cannot_be_written_is_one_warning(tmp_path, capsys, name, from_the_start):
    def block():
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).touch() if name == "tensorboard" else (tmp_path / name).mkdir()

    with job(tmp_path) as run:
        run.train(1)
    if from_the_start:
        block()
    with job(tmp_path) as run:
        if not from_the_start:
            block()
        for step in 2, 3:
            log(run, [step], 8)
            run.logs.samples(step, 1, [GRID], [0.7])
            run.train(step)
    assert kept(tmp_path) == ["01", "02", "03"]
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert "cannot write" in warning and ("samples" if name.endswith(".png") else name) in warning
    for other in {"metrics.jsonl", "train.txt", "test.txt"} - {name}:
        assert read_lines(tmp_path / other)[-1]["step"] == 3
    if name != "tensorboard":
        assert curve(EventAccumulator(str(tmp_path / "tensorboard"))) == [(2, 8), (3, 8)]


def test_half_a_record_does_not_spoil_those_after_it(tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with job(tmp_path) as run:
        for step, log_file in (1, None), (2, "metrics.jsonl"), (3, "tensorboard/*"), (4, None):
            most = next(tmp_path.glob(log_file)).stat().st_size + 5 if log_file else limits[0]
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
            try:
                run.logs.step({"step": step, "bits_x": 8})
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1, 3, 4]
    assert curve(EventAccumulator(str(tmp_path / "tensorboard"))) == [(1, 8), (4, 8)]
    assert "metrics.jsonl: File too large" in capsys.readouterr().err


def test_a_log_that_cannot_be_flushed_costs_no_checkpoint(tmp_path, monkeypatch, capsys):
    def fail(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".txt"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with job(tmp_path) as run:
        monkeypatch.setattr(os, "fsync", fail)
        run.train(10)
    assert kept(tmp_path) == ["10"]
    assert "train.txt: Input/output error" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "warning"), [(4, "cannot record a profile"), (1, "recorded no step")])
def test_a_profile_that_is_not_made_is_a_warning(tmp_path, capsys, steps, warning):
    (tmp_path / "tensorboard").touch()
    profiler = Profiler(str(tmp_path), 1)
    for _ in range(steps):
        profiler.step_done()
    profiler.close()
    assert warning in capsys.readouterr().err


def test_events_do_not_need_the_tensorboard_package(tmp_path):
    program = (
        "import pathlib, sys; sys.modules['tensorboard'] = None; "
        "from tfglow.training.logs import EventWriter; "
        "EventWriter(pathlib.Path(sys.argv[1]), 0).scalars(1, {'a': 2})"
    )
    result = run_python("-c", program, tmp_path)
    assert result.returncode == 0, result.output
    assert curve(EventAccumulator(str(tmp_path)), "a") == [(1, 2)]
