"""`tfglow launch --min_ranks` on real MPI, across hosts that are lost from outside."""

import json
import sys
from unittest.mock import ANY

import pytest

from tests.cluster.hosts import Hosts
from tests.cluster.jobs import DRIVER, wait_for
from tests.cluster.matrix import NO_HOSTS
from tests.support import ROOT, read_lines

A, B, C = "host-a", "host-b", "host-c"
CASES = []


def case(function):
    function.skip = NO_HOSTS
    CASES.append(function)
    return function


def launch(job, hosts, ranks, min_ranks, *program, on="login"):
    options = ("--min_ranks", min_ranks, "--restarts", 5, "--backoff", 0, "-x", f"FAULTS={job.folder}")
    return job.start(*hosts.launch(ranks, on), *options, "--", *program)


def driver(job, fault="none:endless"):
    return *DRIVER, job.logdir, 3, fault


def says(job, words):
    wait_for(lambda: words in job.output or job.process.poll() is not None)
    assert words in job.output, job.output


def trains_on(job, restart, *names):
    """Wait for a step of this restart, and check its hosts."""
    says(job, f"attempt {restart + 1} steps on")
    assert f"attempt {restart + 1} steps on {' '.join(names)}\n" in job.output, job.output


def stop(job, *words, errors):
    job.process.terminate()
    return job.ends(75, *words, errors=errors)


@case
def a_host_that_is_cut_off_is_left_out_and_comes_back(job):
    with Hosts(A, B, C) as hosts:
        trains_on(launch(job, hosts, 3, 2, *driver(job), on=A), 0, A, B, C)
        hosts.cut(B)
        trains_on(job, 1, A, C)
        assert wait_for(lambda: not hosts.processes(B)[2:])  # its rank has gone; Open MPI's daemon waits
        hosts.kill(B)
        hosts.restore(B)
        job.rank(1).kill()
        trains_on(job, 2, A, B, C)
        stop(job, "going on with 2 of 3 ranks", "host-b (10.77.0.2) cannot be reached", errors=2)


@case
def a_host_at_fault_twice_is_left_out_for_one_restart(job):
    with Hosts(A, B) as hosts:
        trains_on(launch(job, hosts, 2, 1, *driver(job)), 0, A, B)
        job.rank(1).kill()
        trains_on(job, 1, A, B)
        job.rank(1).suspend()
        trains_on(job, 2, A)
        job.rank(0).kill()
        trains_on(job, 3, A, B)
        stop(job, "host-b (10.77.0.2) was at fault 2 times; last, rank 1 on host-b froze", errors=2)


@case
def a_host_that_dies_while_the_job_starts_is_not_taken_for_a_stop(job):
    with Hosts(A, B) as hosts:
        says(launch(job, hosts, 2, 1, *driver(job, "1:start_slowly")), "starting slowly")
        hosts.kill(B)
        trains_on(job, 1, A)
        stop(job, "Connection refused", errors=ANY)


@case
def a_wrong_ranks_host_is_left_out_at_once_and_a_spare_takes_its_place(job):
    with Hosts(A, B, C) as hosts:
        trains_on(launch(job, hosts, 2, 2, *driver(job, "host-b:wrong")), 1, A, C)
        job.ends(0, "going on with 2 of 2 ranks", "host-b (10.77.0.2) was found faulty", errors=1)


@case
def below_min_ranks_the_job_ends_with_hosts_and_causes(job):
    with Hosts(A, B, C) as hosts:
        hosts.cut(C)
        launch(job, hosts, 3, 2, *driver(job, "host-b:wrong"))
        causes = "host-b (10.77.0.2) was found faulty: host-b is wrong", "10.77.0.3 cannot be reached"
        job.ends(3, "error: 1 of 3 ranks remain, and --min_ranks is 2", *causes, errors=2)


@case
def rank_0_is_not_moved_to_a_folder_that_is_not_shared(job):
    job.logdir.mkdir()
    with Hosts(A, B, unshared=job.logdir) as hosts:
        trains_on(launch(job, hosts, 2, 1, *driver(job)), 0, A, B)
        hosts.kill(A)
        output = job.ends(2, "in a folder that host-a does not share with host-b", errors=ANY)
        assert "attempt 2 steps" not in output
        launch(job, hosts, 2, 1, *driver(job)).ends(
            2, "host-b sees no run in", "10.77.0.1, which may hold one"
        )


@case
def training_keeps_its_batch_when_rank_0s_host_is_lost_before_any_checkpoint(job):
    flags = job.tiny("--global_batch", 0, "--n_batch_train", 4, "--hang_timeout", 10)
    with Hosts(A, B) as hosts:
        launch(job, hosts, 2, 1, *flags).after_steps()
        before = read_lines(job.logdir / "metrics.jsonl")[:3]
        hosts.kill(A)
        says(job, "starting at step 0")
        output = stop(job.after_steps(), "going on with 1 of 2 ranks", errors=ANY)
    assert "did not release" not in output  # the lock was taken with no wait
    assert json.loads((job.logdir / "config.json").read_text())["schedule"]["global_batch"] == 8
    after = read_lines(job.logdir / "metrics.jsonl")[:3]
    assert [each["bits_x"] for each in after] == pytest.approx([each["bits_x"] for each in before], abs=1e-4)


@case
def a_rank_that_trains_on_while_cut_off_is_locked_out_of_the_run(job):
    with Hosts(A, B) as hosts:
        launch(job, hosts, 1, 1, *job.tiny("--hang_timeout", 5, "--checkpoint_steps", 50)).after_steps(60)
        lingering = job.rank(0)
        hosts.cut(A)
        says(job, "rank 0 on host-a stopped answering `tfglow launch`")
        job.after_steps()  # which are the lingering rank's
        says(job, "resuming from")
        lingering.wait(60)
        job.after_steps(60)
        hosts.kill(A)
        stop(job, errors=1)
    steps = [record["step"] for record in read_lines(job.logdir / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1))
    assert not list(job.logdir.glob("diagnosis-*"))


@case
def training_goes_on_without_the_host_that_an_audit_finds_wrong(job):
    program = sys.executable, ROOT / "tests/training/faulty_ranks.py"
    with Hosts(A, B, C) as hosts:
        launch(job, hosts, 3, 2, *program, *job.tiny("--checkpoint_steps", 5)).after_steps(12)
        (job.folder / "wrong-2").touch()
        says(job, "resuming from")
        says(job.after_steps(), "host-c (10.77.0.3) was found faulty")
        stop(job, "error: rank 2 on host-c", "going on with 2 of 3 ranks", errors=1)
    assert [each["ranks"] for each in json.loads((job.logdir / "config.json").read_text())["jobs"]] == [3, 2]


@pytest.mark.mpi
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_lost_host(case, outcome_of):
    if case.skip:
        pytest.skip(case.skip)
    outcome_of(case)
