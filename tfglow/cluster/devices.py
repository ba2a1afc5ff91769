"""Which device each rank gets. A job that was given GPUs never gets the CPU unless it asks for it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfglow.cluster.agreement import Failure, name_ranks
from tfglow.cluster.group import ProcessGroup
from tfglow.errors import ClusterError, TfglowError, UsageError
from tfglow.system import host
from tfglow.system.host import GIB, Gpu, GpuSurvey

CHOICES = ("auto", "gpu", "cpu")
EXCLUSIVE_MODES, PROHIBITED_MODE = (1, 3), 2  # nvmlComputeMode_t
USE_THE_CPU = "To use the CPU instead, pass --device cpu."
FIX_GPU = "See what nvidia-smi says, and look for Xid in `dmesg`."
FIX_DRIVER = "See what nvidia-smi says. After a driver's update, reboot."
REACH_THE_DRIVER = "Install the NVIDIA driver; give Docker --gpus all, or Apptainer --nv."
SHOW_PEERS = (
    "Under Slurm, ask for --gpus-per-node, not --gpus-per-task or --gpu-bind; "
    "elsewhere, give a host's ranks the same CUDA_VISIBLE_DEVICES."
)


class Device(NamedTuple):
    """A rank's GPU, or None for the CPU."""

    gpu: Gpu | None
    visible: Sequence[Gpu] = ()  # all that CUDA will show the rank, in its order
    peers_hidden: bool = False  # another rank on this host has a GPU that is not among them


def choose(world: ProcessGroup, wanted: str) -> Device:
    """Give every rank a GPU of its own, or every rank the CPU. All ranks call it, before CUDA starts."""
    if wanted not in CHOICES:
        raise UsageError(f"{wanted!r} is not a device", fix=f"Use one of {', '.join(CHOICES)}.")
    if wanted == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that not even a broken driver is touched
        return Device(None)
    mine = host.survey_gpus()
    world.together(lambda: require_given_gpus(mine, wanted))
    everyone = world.allgather(mine)
    assigned = world.together(lambda: assign(everyone, world.hosts))
    world.warn(f"{'; '.join(mine.faults)}. {FIX_GPU}" if mine.faults else "")
    gpu = assigned[world.rank]
    world.warn(world.together(lambda: check_usable(gpu) if gpu else ""))
    if gpu is None:
        return Device(None)
    # CUDA shows a process one MIG instance at most, and its numbers may or may not count a lost GPU.
    visible = [gpu] if gpu.is_mig else [each for each in mine.visible if not each.is_mig]
    if mine.faults or any(each.is_mig for each in mine.visible):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(each.uuid for each in visible)
    peers = {peer.uuid for rank, peer in enumerate(assigned) if peer and rank in world.local_ranks}
    hidden = not gpu.is_mig and not peers <= {each.uuid for each in visible}
    warning = f"the ranks of a host cannot see each other's GPUs, so NCCL's transfers may fail. {SHOW_PEERS}"
    world.warn(warning if hidden else "")
    return Device(gpu, visible, hidden)


def require_given_gpus(
    found: GpuSurvey, wanted: str, env: Mapping[str, str] = os.environ, root: Path = Path("/")
) -> None:
    """Raise if no GPU works, although this process was given one or `--device gpu` demands one."""
    if found.visible:
        return
    setting = f"CUDA_VISIBLE_DEVICES={env.get('CUDA_VISIBLE_DEVICES')}"
    if host.gpus_are_hidden(env):
        if wanted == "gpu":
            raise UsageError(f"--device gpu needs a GPU, and {setting} hides all", fix="Unset that variable.")
        return
    if found.faults:
        raise ClusterError("no GPU works", *found.faults, fix=f"{FIX_GPU} {USE_THE_CPU}")
    demand = _demand_for_a_gpu(wanted, env)
    if found.driver_error:
        if demand or host.pci_cards(host.NVIDIA_GPU, root):
            summary = f"the NVIDIA driver does not answer: {found.driver_error}"
            raise ClusterError(summary, fix=f"{FIX_DRIVER} {USE_THE_CPU}")
    elif not found.has_driver:
        if any(os.access(node, os.R_OK | os.W_OK) for node in root.glob("dev/nvidia[0-9]*")):
            demand = demand or "this host has a GPU"
        if demand:
            summary = f"{demand}, but the NVIDIA driver's libnvidia-ml.so.1 cannot be loaded"
            raise UsageError(summary, fix=f"{REACH_THE_DRIVER} {USE_THE_CPU}")
    elif "CUDA_VISIBLE_DEVICES" in env:
        fix = f"Use the numbers or UUIDs that `nvidia-smi -L` lists on this host. {USE_THE_CPU}"
        raise UsageError(f"{setting} names no GPU that this process may use", fix=fix)
    elif demand:
        fix = f"See what `nvidia-smi -L` lists, and ask your scheduler for a GPU. {USE_THE_CPU}"
        raise UsageError(f"{demand}, but the NVIDIA driver shows this process none", fix=fix)


def _demand_for_a_gpu(wanted: str, env: Mapping[str, str]) -> str:
    if wanted == "gpu":
        return "--device gpu needs a GPU"
    if env.get("SLURM_STEP_GPUS") or env.get("SLURM_GPUS_ON_NODE", "0") != "0":
        return "Slurm gave this job a GPU"
    return ""


def assign(surveys: Sequence[GpuSurvey], hosts: Mapping[int, str]) -> list[Gpu | None]:
    """Return a GPU for each rank, or None for all. By UUID: a scheduler may show a rank only its own."""
    visible = [each.visible for each in surveys]
    if not any(visible):
        return [None] * len(visible)
    owners: dict[str, int] = {}

    def match(rank: int, tried: set[str]) -> bool:
        """Give the rank a free GPU, or one whose owner can move to another: bipartite matching."""
        for gpu in sorted(visible[rank], key=lambda gpu: gpu.uuid in owners):
            if gpu.uuid not in tried:
                tried.add(gpu.uuid)
                if gpu.uuid not in owners or match(owners[gpu.uuid], tried):
                    owners[gpu.uuid] = rank
                    return True
        return False

    left_out = [rank for rank in range(len(visible)) if not match(rank, set())]
    if left_out:
        raise _too_few(left_out, surveys, hosts)
    return [next(gpu for gpu in seen if owners.get(gpu.uuid) == rank) for rank, seen in enumerate(visible)]


def _too_few(left_out: Sequence[int], surveys: Sequence[GpuSurvey], hosts: Mapping[int, str]) -> TfglowError:
    summary = f"there are more ranks than GPUs: none is left for {name_ranks(left_out, hosts)}"
    lines = []
    for name in dict.fromkeys(hosts[rank] for rank in left_out):
        ranks = [rank for rank in hosts if hosts[rank] == name]
        there = {gpu.uuid: str(gpu) for rank in ranks for gpu in surveys[rank].visible}
        lines.append(f"{name} has {len(ranks)} ranks, and they see {', '.join(there.values()) or 'no GPU'}")
    faults = [f"on {hosts[rank]}, {fault}" for rank in left_out for fault in surveys[rank].faults]
    if faults:
        error = ClusterError(summary, *lines, *dict.fromkeys(faults), fix=FIX_GPU)
        return Failure.of(error)._replace(at_fault=left_out).error()
    return UsageError(summary, *lines, fix=f"Start one rank for each GPU. {USE_THE_CPU}")


def check_usable(gpu: Gpu) -> str:
    """Raise if no CUDA context can be made on `gpu`. Return a warning if it is shared."""
    others = ", ".join(gpu.processes)
    if gpu.compute_mode == PROHIBITED_MODE:
        raise UsageError(
            f"{gpu} is in the compute mode Prohibited",
            fix=f"Leave it out of CUDA_VISIBLE_DEVICES, or ask for: nvidia-smi -i {gpu.index} -c DEFAULT",
        )
    if gpu.under_mps:
        return f"{gpu} is shared through MPS, where NCCL can hang. If it does, stop MPS."
    if others and gpu.compute_mode in EXCLUSIVE_MODES:
        raise ClusterError(
            f"{gpu} is in exclusive compute mode, and held by {others}",
            fix="End that process, or leave this GPU out of CUDA_VISIBLE_DEVICES.",
        )
    if others:
        return (
            f"{gpu} is also used by {others}, and has {gpu.free_memory / GIB:.1f} GiB free. "
            "End what an earlier job left behind, or choose other GPUs with CUDA_VISIBLE_DEVICES."
        )
    return ""
