"""The probe, and how a job ends when an allreduce fails."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.cluster.jobs import FAULTY_TFGLOW, NCCL
from tests.support import mpiexec
from tfglow.cluster.collectives import PROBES, SMALL_GROUP

WITH_NCCL = {"NCCL_LIBRARY": str(NCCL) if NCCL.exists() else None, "NCCL_DEBUG": None}


def shares(probe, size):
    sent = []
    for rank in range(size):
        probe.run(
            lambda tensors, name: sent.append([each.numpy() for each in tensors]) or tensors, rank, size
        )
    return sent


@pytest.mark.parametrize("size", [2, 3, 256])
@pytest.mark.parametrize("probe", [each for each in PROBES if each.lengths == SMALL_GROUP], ids=str)
def test_the_probes_sums_are_exact_and_need_every_rank(tf, probe, size):
    def wrong(sent):
        sums = [np.add.accumulate(parts)[-1] for parts in zip(*sent, strict=True)]  # in their own type
        return probe.run(lambda tensors, name: sums, 0, size)

    sent = shares(probe, size)
    assert {part.dtype.name for part in sent[0]} == {probe.dtype} and len(sent[0]) > 1
    assert wrong(sent) == 0 and wrong(sent[:-1]) > 0
    assert "install-horovod --gpu --force" in probe.failure(1, uses_nccl=True).fix


@pytest.mark.mpi
def test_a_sum_that_fails_in_a_step_ends_the_job_with_nccls_warning(job):
    job.start(*mpiexec(2), *FAULTY_TFGLOW, "failing_step", "train", *job.tiny(), env=WITH_NCCL)
    output = job.ends(3, "an allreduce failed", "Mismatched ALLREDUCE tensor shapes")
    assert output.count("NCCL's last warning on rank 1") == NCCL.exists()
    assert output.count("NCCL's last warning") == NCCL.exists()
    assert "an allreduce failed" in job.diagnosis()


@pytest.mark.mpi
def test_doctor_finds_wrong_sums_in_a_group_and_keeps_nccls_log(job):
    doctor = ("doctor", "--json", "--startup_timeout", 200)
    env = WITH_NCCL | {"TMPDIR": str(job.folder)}
    job.start(*mpiexec(2), *FAULTY_TFGLOW, "wrong_float16_groups", *doctor, env=env).ends(3, errors=0)
    checks = {check["check"]: check for check in json.loads(job.stdout)["checks"]}
    assert "wrong sums: 501 of 508 float16 in 3 tensors" in checks["allreduce"]["detail"]
    if NCCL.exists():
        log = Path(re.sub("^kept in ", "", checks["NCCL log"]["detail"]))
        assert "NCCL WARN Bootstrap" in log.read_text()
    else:
        assert not list(job.folder.glob("tfglow-nccl-*"))
