"""A rank that computes wrong numbers is named, and leaves no checkpoint."""

import json

import numpy as np
import pytest

from tests.checkpoints.jobs import newest, records, step_of
from tests.checkpoints.support import kept
from tests.support import ROOT, TINY, run_python
from tfglow.training.audit import BFLOAT16, FLOAT32, wrong_ranks

RIGHT = np.append(3.0, np.random.default_rng(0).normal(size=200))


def off(share):
    return RIGHT * np.append(1, 1 + share * np.random.default_rng(1).normal(size=200))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("results", "allowed", "wrong"),
    [
        ([RIGHT, off(1e-5), RIGHT], FLOAT32, []),
        ([RIGHT, off(0.03), RIGHT], FLOAT32, [1]),
        ([RIGHT, off(0.03), RIGHT], BFLOAT16, []),
        ([off(0.5), RIGHT, RIGHT, RIGHT], BFLOAT16, [0]),
        ([RIGHT, RIGHT, RIGHT * np.nan], FLOAT32, [2]),
        ([RIGHT * np.nan, RIGHT * np.inf], FLOAT32, []),  # that is divergence
        ([RIGHT, RIGHT * np.nan], FLOAT32, [0, 1]),
        ([RIGHT, off(0.03)], FLOAT32, [0, 1]),
        ([RIGHT, RIGHT, off(0.03), off(0.03)], FLOAT32, [0, 1, 2, 3]),
        ([RIGHT, RIGHT, np.append(3.01, RIGHT[1:])], FLOAT32, [2]),
    ],
)
def test_who_is_wrong(results, allowed, wrong):
    assert wrong_ranks(results, allowed) == wrong


def train(folder, *flags, ranks, set_off="", **env):
    env |= {"FAULTS": str(folder), "SET_OFF": set_off}
    program = ROOT / "tests/training/faulty_ranks.py"
    return run_python(program, *TINY, "--logdir", folder / "run", *flags, ranks=ranks, env=env)


@pytest.mark.mpi
def test_a_wrong_rank_is_named_and_neither_best_nor_the_final_model_is_its_work(tmp_path):
    logdir = tmp_path / "run"
    # The batch divides unevenly, so that the ranks' micro-batches differ.
    flags = ["--n_levels", 2, "--valid_steps", 4, "--max_steps", 12, "--lr", 0.01]
    result = train(tmp_path, *flags, ranks=3, set_off="9:wrong-1")
    assert (result.returncode, result.output.count("error:")) == (3, 1), result.output
    assert "error: rank 1 on " in result.output and "at step 12" in result.output, result.output
    assert "done:" not in result.output and str(logdir / "checkpoints/step-00000008") in result.output
    assert kept(logdir) == ["04", "08", "best"] and step_of(logdir / "checkpoints/best") == 8

    touched = records(logdir, "metrics.jsonl")
    (tmp_path / "wrong-1").unlink()
    result = train(tmp_path, *flags, ranks=2, set_off="10:nan-1")
    assert result.returncode == 3 and "diverged" not in result.output, result.output
    assert "error: rank 0, rank 1 on " in result.output and "at step 11" in result.output
    assert step_of(newest(logdir)) == 8
    assert records(logdir, "metrics.jsonl")[8]["loss"] == pytest.approx(touched[8]["loss"], rel=1e-5)
    assert json.loads((logdir / ".tfglow.time").read_text())["steps_repeated"] == 4


@pytest.mark.mpi
def test_what_a_fault_saved_without_an_audit_is_set_aside_if_the_next_one_fails(tmp_path):
    logdir = tmp_path / "run"
    result = train(tmp_path, "--checkpoint_steps", 4, ranks=2, set_off="5:wrong-1 7:crash-0")
    assert kept(logdir) == ["04", "07"], result.output
    (tmp_path / "crash-0").unlink()
    result = train(tmp_path, ranks=2)
    assert result.returncode == 3 and "step-00000004" in result.output, result.output
    assert kept(logdir) == ["04", "suspect-07"]

    (tmp_path / "wrong-1").unlink()
    result = train(tmp_path, "--checkpoint_steps", 0, "--audit_steps", 5, ranks=2, set_off="10:wrong-0")
    assert result.returncode == 3 and "at step 14" in result.output, result.output
