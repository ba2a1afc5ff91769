"""A job that ends on a fault saves first, and a fault beside training does not end it."""

import shutil
import sys

import pytest

from tests.checkpoints.jobs import Live, arrays, last_logged, newest, records, step_of
from tests.checkpoints.support import assert_same_arrays
from tests.data_loaders.shards import write_shards
from tests.support import TINY, run_python

# Runs train.py with one method failing at its nth call.
FAILING = """
import itertools, sys
from tfglow.engine import runtime
from tfglow import train
runtime.start_tensorflow()
from tfglow.training import learner, step
def fail(owner, name, nth, error):
    sound, calls = getattr(owner, name), itertools.count(1)
    def method(*args, **options):
        if next(calls) == nth:
            raise error
        return sound(*args, **options)
    setattr(owner, name, method)
{}
train.main(sys.argv[1:])
"""


@pytest.mark.mpi
def test_rank_0_saves_when_only_another_rank_loses_its_shards(tmp_path):
    mine = write_shards(tmp_path / "data-0")
    theirs, logdir = shutil.copytree(mine, tmp_path / "data-1"), tmp_path / "run"
    flags = [*TINY, "--problem", "custom"]
    second = [":", "-n", 1, sys.executable, "train.py", *flags, "--data_dir", theirs, "--logdir", logdir]
    with Live(logdir, *flags, "--data_dir", mine, *second, ranks=1) as job:
        job.until_step(3)
        for shard in theirs.glob("train/*.tfrecords"):
            shard.write_bytes(b"")
        assert job.status() == 2, job.output
        assert f"step {last_logged(logdir)} is saved" in job.output and "rank 1" in job.output
    assert step_of(newest(logdir)) == last_logged(logdir)


def test_a_validation_that_failed_is_made_up_for_and_failed_samples_cost_nothing(tmp_path):
    flags = [*TINY, "--epochs_full_valid", 1, "--max_steps", 12, "--deterministic", "--logdir"]
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    no_samples = "import tfglow.training.samples as s; fail(s, 'sample_cells', 1, s.UsageError('no room'))"
    result = run_python("-c", FAILING.format(no_samples), *flags, whole)
    assert result.returncode == 0 and "warning: no samples were drawn: no room" in result.output, (
        result.output
    )

    result = run_python("-c", FAILING.format("fail(train.Validation, '_losses', 1, OSError())"), *flags, cut)
    assert result.returncode == 1 and "step 10 is saved" in result.output, result.output
    assert run_python("-c", FAILING.format(""), *flags, cut).returncode == 0  # with the same kernels
    assert_same_arrays(arrays(newest(cut)), arrays(newest(whole)))
    assert records(cut, "test.txt") == records(whole, "test.txt")


def test_a_stop_signal_cuts_a_validation_short_and_the_next_job_makes_up_for_it(tmp_path):
    stop = """
import signal
losses = train.Validation._losses
train.Validation._losses = lambda *args: (signal.raise_signal(signal.SIGUSR1), losses(*args))[1]"""
    flags = [*TINY, "--valid_steps", 2, "--max_steps", 3, "--logdir", tmp_path]
    result = run_python("-c", FAILING.format(stop), *flags)
    assert result.returncode == 75 and "step 2 is saved" in result.output, result.output
    assert records(tmp_path, "test.txt") == []
    assert run_python("-c", FAILING.format(""), *flags).returncode == 0
    assert [line["step"] for line in records(tmp_path, "test.txt")] == [2, 3]


def test_weights_that_are_half_updated_are_not_saved(tmp_path):
    fault = """
build = step.Step.__init__
def build_faulty(self, *args):
    build(self, *args)
    trace = self.update_program.trace
    fail(self, "update_program", 3, MemoryError())
    self.update_program.trace = trace
step.Step.__init__ = build_faulty"""
    result = run_python("-c", FAILING.format(fault), *TINY, "--logdir", tmp_path)
    assert result.returncode == 2 and "out of memory" in result.output, result.output
    assert not list(tmp_path.glob("checkpoints/step-*"))
