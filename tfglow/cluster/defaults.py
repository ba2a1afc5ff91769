"""Every variable that tfglow sets for MPI, NCCL, Horovod and TensorFlow. The user's own always win."""

import math
import os
import platform
import re
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

from tfglow.cluster import network
from tfglow.cluster.network import MPI_EXCLUDE, MPI_INCLUDE, NCCL_INTERFACES, Interface
from tfglow.system import host

# Horovod's thread wakes this often, and spins until every other rank's has woken too. On a CPU it takes
# that time from the step; but a step's last allreduce waits half a cycle on average.
CPU_CYCLE_MILLISECONDS, MAX_CYCLE_MILLISECONDS = 8, 100
SECONDS_PER_WAKEUP = 0.0005
# hwloc's `gl` part tries X displays on ports 6000-6009, and waits for ever on a TensorBoard at 6006.
NO_DISPLAY_PROBE = {"HWLOC_COMPONENTS": "-gl"}


def for_mpi(found: Sequence[Interface], span_hosts: bool, env: Mapping[str, str]) -> dict[str, str]:
    wanted = NO_DISPLAY_PROBE | {"OMPI_MCA_mpi_yield_when_idle": "1"}
    if single_copy_may_be_denied():
        wanted["OMPI_MCA_btl_vader_single_copy_mechanism"] = "none"  # Open MPI 4
        wanted["OMPI_MCA_smsc"] = "^cma"  # Open MPI 5
    dead_ends = network.dead_end_names(found)
    if dead_ends and span_hosts and network.outward(found):
        # Any setting replaces NCCL's own order of preference, and its search for NCCL_COMM_ID's subnet.
        names = network.nccl_choice(found)
        if names and "NCCL_COMM_ID" not in env:
            wanted[NCCL_INTERFACES] = "=" + ",".join(names)
        if MPI_INCLUDE not in env:  # Open MPI refuses to have both
            wanted[MPI_EXCLUDE] = ",".join(["lo", *dead_ends])
    return wanted


def for_threads(cores: int, on_gpu: bool = False) -> dict[str, str]:
    # On a GPU one thread waits for a program to be launched, while another starts the allreduce.
    inter_op = 2 if on_gpu else min(cores, 2)
    return {
        "TF_NUM_INTRAOP_THREADS": str(cores),
        "TF_NUM_INTEROP_THREADS": str(inter_op),
        "OMP_NUM_THREADS": str(cores),
    }


def for_streams(streams: int, cores: int) -> dict[str, str]:
    """Return the variables for a rank that runs this many micro-batches at once."""
    wanted = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": str(streams)} if streams > 1 else {}
    return wanted | for_single_threaded_operations() if streams == cores else wanted


def for_single_threaded_operations() -> dict[str, str]:
    """Return the variables for oneDNN's kernels, which on one thread beat TensorFlow's own."""
    if platform.machine() != "x86_64":
        return {}
    # oneDNN's own allocator never gives memory back.
    return {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}


def for_cpu_steps(seconds: float) -> dict[str, str]:
    """Return the Horovod cycle time that costs a step of this length the least."""
    best = round(1000 * math.sqrt(2 * SECONDS_PER_WAKEUP * seconds))
    return {"HOROVOD_CYCLE_TIME": str(min(max(best, CPU_CYCLE_MILLISECONDS), MAX_CYCLE_MILLISECONDS))}


def for_horovod(on_gpu: bool, deterministic: bool) -> dict[str, str]:
    wanted = {"HOROVOD_STALL_CHECK_DISABLE": "1"}  # it takes a slow rank 0 for a hang; the watchdog does not
    if on_gpu:
        wanted["NCCL_DEBUG"] = "WARN"  # by default NCCL says nothing, even of a failed transfer
    else:
        wanted["HOROVOD_CYCLE_TIME"] = str(CPU_CYCLE_MILLISECONDS)
    if deterministic:
        # Which tensors share a buffer depends on timing, and a number's place in it decides the sum's order.
        wanted["HOROVOD_FUSION_THRESHOLD"] = "0"
    return wanted


def apply(wanted: Mapping[str, str], env: MutableMapping[str, str] = os.environ) -> dict[str, str]:
    """Set the variables that the user has not set, and return those."""
    chosen = users_settings(env)
    fresh = {name: value for name, value in wanted.items() if name not in chosen}
    env.update(fresh)
    return fresh


def users_settings(env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return what the user has set: in the environment, and in the files of Open MPI and NCCL."""
    home = Path(env.get("HOME", "/"))
    prefixes = [env.get("OPAL_PREFIX", sys.prefix), "/usr/local"]
    mpi_files = [Path(prefix, "etc/openmpi-mca-params.conf") for prefix in prefixes]
    mpi_files += [Path("/etc/openmpi/openmpi-mca-params.conf"), home / ".openmpi/mca-params.conf"]
    settings: dict[str, str] = {}
    for path in mpi_files:
        settings |= {f"OMPI_MCA_{name}": value for name, value in _assignments(path)}
    for path in (Path("/etc/nccl.conf"), Path(env.get("NCCL_CONF_FILE") or home / ".nccl.conf")):
        settings |= dict(_assignments(path))
    return settings | dict(env)


def _assignments(path: Path) -> list[tuple[str, str]]:
    with suppress(OSError):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        return re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*([^#\n]*?)[ \t]*(?:#.*)?$", text, re.MULTILINE)
    return []


def single_copy_may_be_denied(root: Path = Path("/")) -> bool:
    """Return whether reading another rank's memory may fail: in a container, or under strict ptrace."""
    contained = any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv", ".singularity.d"))
    filtered = re.search(r"^Seccomp:\s*2", host.read_kernel_file(root / "proc/self/status"), re.MULTILINE)
    ptrace_scope = host.read_kernel_file(root / "proc/sys/kernel/yama/ptrace_scope")
    return contained or bool(filtered) or ptrace_scope in ("2", "3")
