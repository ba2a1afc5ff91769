"""Starting MPI, and refusing a launcher that does not belong to the library."""

import ctypes
import importlib.util
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfglow.cluster.placement import HYDRA, SRUN, Placement
from tfglow.errors import ClusterError, UsageError

INSTALL_HOROVOD = "Run `tfglow install-horovod` in this environment, or run one process with no launcher."
MATCH_THEM = (
    "Use the mpiexec of that library, or run `tfglow install-horovod` with this one first on the PATH."
)


def load(placement: Placement, need_horovod: bool = True) -> Any:
    """The module `mpi4py.MPI`, not yet started."""
    needed = ("horovod", "mpi4py") if need_horovod else ("mpi4py",)
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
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
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def loaded_libraries() -> list[str]:
    """The MPI libraries in this process."""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        return sorted(set(re.findall(r"(/.*/libmpi(?:ch)?\.so[.\d]*)$", maps, re.MULTILINE)))
    return []


def start(mpi: Any, placement: Placement) -> Any:
    """Join the other ranks, and return their communicator."""
    if not mpi.Is_initialized():
        # Through ctypes, since mpi4py would hold the GIL while it waits, and no thread could end the wait.
        provided = ctypes.c_int()
        ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(provided))
    comm = mpi.COMM_WORLD
    comm.Set_errhandler(mpi.ERRORS_RETURN)
    if comm.size != placement.size and (placement.size or comm.rank != placement.rank):
        raise foreign_launcher(mpi, placement)
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise ClusterError(
            f"{library(mpi)} does not allow calls from several threads",
            fix="Use an MPI that was built with MPI_THREAD_MULTIPLE.",
        )
    return comm


def foreign_launcher(mpi: Any, placement: Placement) -> UsageError:
    fix = MATCH_THEM
    if placement.launcher == SRUN:
        fix = "Use `srun --mpi=pmix` (`--mpi=pmi2` for MPICH; see `srun --mpi=list`), or use mpiexec."
    return UsageError(
        f"the launcher does not match the MPI library, {library(mpi)}",
        f"{placement.launcher} started {placement.size or 'several'} ranks "
        f"({placement.rank_variable} is set), but each would take itself for rank 0 of 1 and train alone.",
        fix=fix,
    )
