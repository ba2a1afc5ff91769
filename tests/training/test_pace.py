"""A slow rank or link is named once, and equal ranks never."""

import itertools
import re
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

from tests.support import ROOT, read_lines
from tests.training.test_audit import train
from tfglow.system.host import Gpu
from tfglow.training import pace
from tfglow.training.learner import StepTimes

USUAL = pace.Block(whole=0.3, own=0.2, data=0.0, summing=0.01, queued=0.0, images=8)


def warnings(blocks, count=4, gpu=None, sum_seconds=0.0, float16=False):
    """Return what rank 0 says of `count` blocks, each of which `blocks(number)` gives for all ranks."""
    said, given = [], map(blocks, range(count))
    world = SimpleNamespace(
        rank=0,
        size=len(blocks(0)),
        hosts={0: "a", 1: "b"},
        allgather=lambda mine: next(given) if isinstance(mine, pace.Block) else [mine],
        phase=lambda *_: nullcontext(),
        warn=said.append,
        say=said.append,
    )
    learner = SimpleNamespace(
        images=8,
        collectives=SimpleNamespace(gpu=gpu),
        plan=SimpleNamespace(float16=float16, overlap=True),
        count_weights=lambda: 5e6,
        time_a_sum=lambda: sum_seconds,
    )
    watch = pace.Pace(learner, world)
    for _ in range(count * pace.BLOCK_STEPS):
        watch.add(StepTimes(1, 0, 0, 0))
    return said


@pytest.mark.quick
@pytest.mark.parametrize(
    ("slow", "count", "words"),
    [
        (dict(own=0.26), 4, "1.30 times the median (260 ms against 200 ms). Its compute is slow"),
        (dict(own=0.26), 30, "Its compute is slow"),
        (dict(own=0.4, data=0.25), 4, "Its data is slow"),
        (dict(own=0.4, queued=0.2), 11, "cores that other programs use"),
        (dict(own=0.4, queued=0.2), 9, None),
        (dict(own=0.26), 3, None),
        (dict(own=0.24), 30, None),
        (dict(own=0.4, images=16), 30, None),
    ],
)
def test_a_rank_that_stays_slow_is_named_once(slow, count, words):
    said = warnings(lambda _: [USUAL._replace(**slow), USUAL], count)
    assert [words in line for line in said] == ([True] if words else [])


@pytest.mark.quick
def test_ranks_that_take_turns_at_being_slow_are_not_named():
    def blocks(number):
        return np.roll([0.5, 0.2, 0.2], number // 3)

    assert warnings(lambda number: [USUAL._replace(own=own) for own in blocks(number)], 100) == []


@pytest.mark.quick
def test_a_throttled_gpu_says_why(monkeypatch):
    reasons = pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwPowerCap
    for name in "Init", "Shutdown", "DeviceGetHandleByUUID":
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", {("GPU-3",): reasons}.get)
    [line] = warnings(lambda _: [USUAL._replace(own=0.3), USUAL], gpu=Gpu(3, "GPU-3", "A100", 0, 0))
    assert "GPU 3 (A100)" in line and line.endswith("held back by its power cap.")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("sum_seconds", "float16", "words"),
    [
        (0.2, False, "20.0 MB at 100.0 MB/s. --gradient_compression float16"),
        (0.2, True, "A larger --global_batch"),
        (0.01, False, None),
    ],
)
def test_the_link_is_named_if_a_sum_alone_explains_the_wait(monkeypatch, sum_seconds, float16, words):
    monkeypatch.setattr(pace, "_seconds_queued", lambda: 0)
    said = warnings(lambda _: [USUAL._replace(summing=0.15)] * 2, 20, None, sum_seconds, float16)
    assert [words in line for line in said] == ([True] if words else [])


@pytest.mark.quick
def test_a_sum_that_waited_for_a_core_says_nothing_of_the_link(monkeypatch):
    monkeypatch.setattr(pace, "_seconds_queued", itertools.count(step=100).__next__)
    assert warnings(lambda _: [USUAL._replace(summing=0.15)] * 2, 20, sum_seconds=0.2) == []


@pytest.mark.mpi
def test_a_slow_rank_on_real_ranks(tmp_path):
    flags = ["--depth", 3, "--max_steps", 100, "--n_train", 8000, "--log_steps", 10]
    result = train(tmp_path, *flags, ranks=2, set_off="50:slow-1")
    assert result.returncode == 0, result.output
    [line] = [line for line in result.stderr.splitlines() if " slow" in line]
    assert re.match(r"warning: rank 1 on \S+: slow on its CPU.*Its compute is slow", line)
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["slowest_rank"], len(last["compute_seconds"])) == (1, 2)
    assert last["slowest_ratio"] > 1.25 and last["slowest_host"] in line


@pytest.mark.mpi
def test_a_slow_link_between_real_ranks(tmp_path):
    library = tmp_path / "slow_link.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "benchmarks/slow_link.c"], check=True)
    env = dict(OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self", OMPI_MCA_btl_tcp_if_include="lo")
    env |= dict(LD_PRELOAD=str(library), IGNORE_CROWDING="1")
    flags = ["--width", 200, "--max_steps", 55, "--n_train", 8000]
    result = train(tmp_path, *flags, ranks=2, set_off="1:link-0", **env)
    assert result.returncode == 0, result.output
    [line] = [line for line in result.stderr.splitlines() if " slow" in line]
    assert re.match(r"warning: the link .* is slow.* at [\d.]+ MB/s. --gradient_compression float16", line)
