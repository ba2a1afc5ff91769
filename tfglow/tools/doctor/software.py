"""Checks of one host's software and settings. None of them needs the other ranks."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from tfglow.cluster import defaults, mpi, network
from tfglow.cluster.job import versions
from tfglow.errors import TfglowError
from tfglow.system import host
from tfglow.tools import mpiexec
from tfglow.tools.doctor.findings import FAIL, PASS, UNKNOWN, WARN, Finding
from tfglow.tools.horovod_build.probe import load_in_child

INSTALL = "tfglow install-horovod"
DISPLAY_PORTS = range(6000, 6010)
# By name, never by prefix: people keep secrets under any prefix.
REPORTED_VARIABLES = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER HWLOC_COMPONENTS OMP_NUM_THREADS TF_NUM_INTRAOP_THREADS
    TF_NUM_INTEROP_THREADS TF_FORCE_GPU_ALLOW_GROWTH HOROVOD_CYCLE_TIME HOROVOD_FUSION_THRESHOLD
    HOROVOD_AUTOTUNE HOROVOD_HIERARCHICAL_ALLREDUCE NCCL_SOCKET_IFNAME NCCL_P2P_DISABLE NCCL_P2P_LEVEL
    NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_NET NCCL_DEBUG NCCL_ALGO NCCL_PROTO
    OMPI_MCA_btl OMPI_MCA_pml OMPI_MCA_mtl OMPI_MCA_btl_tcp_if_include OMPI_MCA_btl_tcp_if_exclude
    OMPI_MCA_oob_tcp_if_include OMPI_MCA_oob_tcp_if_exclude OMPI_MCA_btl_vader_single_copy_mechanism
    UCX_TLS UCX_NET_DEVICES FI_PROVIDER SLURM_MPI_TYPE SLURM_STEP_NUM_TASKS SLURM_STEP_NUM_NODES
    SLURM_STEP_GPUS SLURM_GPUS_PER_TASK SLURM_GPU_BIND NVIDIA_VISIBLE_DEVICES CUDA_MPS_PIPE_DIRECTORY
""".split()  # noqa: SIM905


def reported_environment() -> dict[str, str]:
    settings = defaults.users_settings()
    return {name: settings[name] for name in REPORTED_VARIABLES if name in settings}


def check_launcher(placement: mpi.Placement, seconds: float) -> Iterator[Finding]:
    """Check that the mpiexec on the PATH belongs to the MPI library. For a process alone."""
    try:
        found, library = mpiexec.identify(["mpiexec"], seconds), mpi.library(mpi.load(placement))
    except TfglowError as error:
        detail = error.details[0] if error.details else error.summary
        yield Finding("launcher", WARN, f"only one process can train: {detail}", error.fix)
        return
    if not found.family:
        yield Finding("launcher", UNKNOWN, f"{found}, with {library}", "Run: mpiexec -n 2 tfglow doctor")
    elif (found.family == mpiexec.OPEN_MPI) != library.startswith(mpiexec.OPEN_MPI):
        yield Finding("launcher", FAIL, f"{found} does not belong to the library, {library}", mpi.SAME_MPI)
    else:
        yield Finding("launcher", PASS, f"{found}, with the library {library}")


def check_horovod(device: str, seconds: float) -> Iterator[Finding]:
    """Check that Horovod loads. For a process alone, since ranks load it themselves."""
    found = load_in_child("horovod", seconds)
    if "horovod" not in versions():
        yield Finding("Horovod", WARN, "not installed, so only one process can train", INSTALL)
    elif found.problem:
        yield Finding("Horovod", FAIL, f"cannot be used: {' '.join(found.problem.split())}", INSTALL)
    else:
        yield judge_horovod(found.has_nccl, device != "cpu" and bool(host.survey_gpus().visible))


def judge_horovod(has_nccl: bool, has_gpu: bool) -> Finding:
    detail = "built with MPI and NCCL" if has_nccl else "built with MPI, without NCCL"
    if has_gpu and not has_nccl:
        slow = f"{detail}: gradients take a slow way through the host's memory"
        return Finding("Horovod", WARN, slow, f"{INSTALL} --gpu")
    return Finding("Horovod", PASS, detail)


def check_interfaces(
    found: Sequence[network.Interface], env: Mapping[str, str], remote: bool
) -> Iterator[Finding]:
    for warning in network.bad_settings(env, found):
        detail, _, fix = warning.partition(". ")
        yield Finding("interfaces", FAIL if remote else WARN, detail, fix)
    avoided = ", ".join(map(str, network.dead_ends(found)))
    detail = ", ".join(map(str, network.outward(found))) or "none leads to another host"
    if avoided:
        detail += f"; dead ends, avoided by default: {avoided}"
    yield Finding("interfaces", PASS, detail)


def check_shared_memory(folder: Path = host.SHARED_MEMORY) -> Iterator[Finding]:
    problem = host.shared_memory_problem(folder)
    if problem:
        yield Finding("/dev/shm", WARN, problem, host.MORE_SHARED_MEMORY)
    else:
        yield Finding("/dev/shm", PASS, f"{shutil.disk_usage(folder).free / host.GIB:.1f} GiB free")


def check_display_ports() -> Iterator[Finding]:
    listening = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
    held = {each.laddr.port: each.pid for each in listening if each.laddr.port in DISPLAY_PORTS}
    for port, pid in sorted(held.items()):
        holder = f"process {pid}" if pid else "another user's process"
        detail = f"port {port} is held by {holder}; a plain mpiexec can take it for an X display, and hang"
        fix = "export HWLOC_COMPONENTS=-gl, or use `tfglow launch`, or move it (tensorboard --port 8008)."
        yield Finding("display ports", WARN, detail, fix)
    if not held:
        yield Finding("display ports", PASS, "nothing listens on 6000-6009")
