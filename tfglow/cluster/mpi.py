"""Which launcher started this process, and starting the MPI library that must belong to it."""

import ctypes
import importlib.util
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tfglow.errors import UsageError
from tfglow.system import host

OPEN_MPI, HYDRA, SRUN, PMIX = "Open MPI's mpiexec", "MPICH's mpiexec", "srun", "a PMIx launcher"
INSTALL_HOROVOD = "Run `tfglow install-horovod` in this environment, or run one process with no launcher."
SAME_MPI = "Use the mpiexec of that library, or run `tfglow install-horovod` with this one first on the PATH."


@dataclass(frozen=True)
class Placement:
    """What the launcher's variables say about this process. Known before MPI starts."""

    launcher: str = ""
    rank_variable: str = ""
    rank: int = 0
    size: int = 1  # 0: the launcher does not say
    local_size: int = 1  # 0: the launcher does not say

    @property
    def alone(self) -> bool:
        return self.size == 1

    @property
    def may_span_hosts(self) -> bool:
        return not self.size or self.local_size != self.size


def find_placement(env: Mapping[str, str] = os.environ) -> Placement:
    """Read the launcher's variables. The innermost wins: under Slurm, srun starts mpiexec's daemons."""

    def number(name: str) -> int:
        digits = re.match(r"\d{1,6}\b", env.get(name, ""))  # anything else is from no launcher
        return int(digits[0]) if digits else 0

    def placed(launcher: str, rank_variable: str, size: int, local_size: int) -> Placement:
        return Placement(launcher, rank_variable, number(rank_variable), size, local_size)

    size = number("OMPI_COMM_WORLD_SIZE")
    if size:
        return placed(OPEN_MPI, "OMPI_COMM_WORLD_RANK", size, number("OMPI_COMM_WORLD_LOCAL_SIZE"))
    size, tasks = number("PMI_SIZE"), number("SLURM_STEP_NUM_TASKS")
    if size and ("MPI_LOCALNRANKS" in env or not tasks):
        return placed(HYDRA, "PMI_RANK", size, number("MPI_LOCALNRANKS"))
    # A batch script has SLURM_NTASKS but no step, and `srun --pty bash` gives a terminal to one task only.
    if tasks and "SLURM_PTY_PORT" not in env:
        return placed(SRUN, "SLURM_PROCID", tasks, tasks if number("SLURM_STEP_NUM_NODES") == 1 else 0)
    if "PMIX_RANK" in env and not tasks:
        return placed(PMIX, "PMIX_RANK", 0, 0)
    return Placement()


def host_name() -> str:
    """Return this host's name. Under srun it is the node's, which Slurm's commands take."""
    if find_placement().launcher == SRUN:
        return os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    return socket.gethostname()


def launcher_process(placement: Placement) -> psutil.Process | None:
    """Return the launcher or its daemon on this host: the nearest ancestor that is no part of the rank."""
    if not placement.launcher:
        return None
    for ancestor in psutil.Process().parents():
        try:
            if placement.rank_variable not in ancestor.environ():
                return ancestor
        except psutil.AccessDenied:  # Slurm's daemon is root's
            return ancestor
        except psutil.Error:
            break
    return None


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def load(placement: Placement) -> Any:
    """Return the module `mpi4py.MPI`, without starting MPI."""
    missing = [name for name in ("horovod", "mpi4py") if importlib.util.find_spec(name) is None]
    if missing:
        raise UsageError(
            f"{placement.launcher} started several ranks, and they cannot work together without Horovod",
            f"not installed: {', '.join(missing)}",
            fix=INSTALL_HOROVOD,
        )
    try:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError("mpi4py cannot load an MPI library", str(error), fix=INSTALL_HOROVOD) from error
    wired = any(name.startswith("PMI") for name in os.environ)
    mismatched = placement.launcher == HYDRA and MPI.get_vendor()[0] == "Open MPI"
    if mismatched or (placement.launcher == SRUN and not wired):
        raise foreign_launcher(MPI, placement)  # now, since starting could abort the process
    return MPI


def library(mpi: Any) -> str:
    """Return the name and version of the MPI library."""
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def loaded_libraries(name: str = "libmpi(?:ch)?") -> list[str]:
    """Return the paths of the libraries in this process whose names match `name`."""
    maps = host.read_kernel_file(Path("/proc/self/maps"))
    return sorted(set(re.findall(rf"(/.*/{name}\.so[.\d]*)$", maps, re.MULTILINE)))


def start(mpi: Any, placement: Placement) -> Any:
    """Join the other ranks, and return their communicator."""
    if mpi.Is_finalized():
        raise UsageError("the script has already ended MPI", fix="Remove its call of MPI.Finalize().")
    if not mpi.Is_initialized():
        # Through ctypes, since mpi4py would hold the GIL while it waits, and no thread could end the wait.
        provided = ctypes.c_int()
        ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(provided))
    comm = mpi.COMM_WORLD
    comm.Set_errhandler(mpi.ERRORS_RETURN)
    if comm.size != placement.size and (placement.size or comm.rank != placement.rank):
        raise foreign_launcher(mpi, placement)
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        level = ("single", "funneled", "serialized")[mpi.Query_thread()]
        raise UsageError(
            f'{library(mpi)} runs with the thread level "{level}", and Horovod needs "multiple"',
            fix="If your script sets mpi4py.rc.thread_level or mpi4py.rc.threads (or their MPI4PY_RC_ "
            "variables), or calls MPI.Init(), remove that. If not, use an MPI that allows threads.",
        )
    return comm


def foreign_launcher(mpi: Any, placement: Placement) -> UsageError:
    fix = SAME_MPI
    if placement.launcher == SRUN:
        fix = "Use `srun --mpi=pmix` (`--mpi=pmi2` for MPICH; see `srun --mpi=list`), or use mpiexec."
    return UsageError(
        f"the launcher does not match the MPI library, {library(mpi)}",
        f"{placement.launcher} started {placement.size or 'several'} ranks "
        f"({placement.rank_variable} is set), but each would take itself for rank 0 of 1 and train alone.",
        fix=fix,
    )
