"""Recognising the launcher, and starting MPI."""

import sys

import pytest

from tests.support import mpiexec
from tfglow.cluster.mpi import HYDRA, OPEN_MPI, PMIX, SRUN, find_placement

STEP = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("env", "launcher", "rank", "size"),
    [
        ({}, "", 0, 1),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, "", 0, 1),
        (STEP | {"SLURM_PTY_PORT": "4000"}, "", 0, 1),
        (STEP | {"PMIX_RANK": "5"}, SRUN, 5, 8),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "8"}, SRUN, 5, 8),
        (STEP | {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "9"}, OPEN_MPI, 9, 16),
        (STEP | {"PMI_RANK": "9", "PMI_SIZE": "16", "MPI_LOCALNRANKS": "2"}, HYDRA, 9, 16),
        ({"PMIX_RANK": "3"}, PMIX, 3, 0),
        ({"OMPI_COMM_WORLD_SIZE": "", "PMI_SIZE": "many"}, "", 0, 1),
        ({"OMPI_COMM_WORLD_SIZE": str(10**12)}, "", 0, 1),
    ],
)
def test_launchers_are_told_apart(env, launcher, rank, size):
    found = find_placement(env)
    assert (found.launcher, found.rank, found.size) == (launcher, rank, size)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("setting", "call", "words"),
    [
        ("thread_level='single'", "pass", 'runs with the thread level "single"'),
        ("initialize=False", "MPI.Init_thread(MPI.THREAD_FUNNELED)", 'thread level "funneled"'),
        ("initialize=True", "MPI.Finalize()", "the script has already ended MPI"),
    ],
)
def test_a_script_that_spoils_mpi_is_named_as_the_cause(job, setting, call, words):
    script = f"import sys, mpi4py; mpi4py.rc({setting}); from mpi4py import MPI; {call}"
    script += "; from tfglow.train import main; main(sys.argv[1:])"
    assert "built" not in job.start(*mpiexec(2), sys.executable, "-c", script, *job.tiny()).ends(2, words)
