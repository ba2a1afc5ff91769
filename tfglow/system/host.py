"""Facts about this machine: the cores, memory and GPUs that this process may really use."""

import math
import os
import re
import resource
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tfglow.errors import UsageError

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
MIN_SHARED_MEMORY = 2**29
MORE_SHARED_MEMORY = (
    "Give Docker --shm-size=1g (or --ipc=host); on Kubernetes, mount a Memory emptyDir there."
)
NVIDIA_GPU, MELLANOX_INFINIBAND = ("0x10de", "0x03"), ("0x15b3", "0x0207")  # PCI vendor and class
MPS_SERVER, MPS_PIPE_DIRECTORY = "nvidia-cuda-mps-server", "/tmp/nvidia-mps"


def read_kernel_file(path: Path) -> str:
    """Return the text of a file in /proc or /sys, or "" if it cannot be read."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def kernel_id() -> str:
    """Return an id of the running kernel. Containers share it and its locks, but not its host name."""
    return read_kernel_file(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def identity() -> str:
    """Return a text that two processes share exactly when they share a kernel and a network."""
    with suppress(OSError):
        return f"{kernel_id()}-{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def processor() -> list[str]:
    """Return the processor's model and features, on which compiled code depends."""
    text = read_kernel_file(Path("/proc/cpuinfo"))
    return sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.MULTILINE)))


def seconds_since_launch() -> float:
    """Return the age of this process. psutil's can be a second out, as it rounds the time of the boot."""
    ticks = int(read_kernel_file(Path("/proc/self/stat")).rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def pci_cards(kind: tuple[str, str], root: Path = Path("/")) -> list[Path]:
    """Return the sysfs folders of the cards of this vendor and class. They need no driver."""
    vendor, device_class = kind
    return [
        card.resolve()
        for card in sorted((root / "sys/bus/pci/devices").glob("*"))
        if read_kernel_file(card / "vendor") == vendor
        and read_kernel_file(card / "class").startswith(device_class)
    ]


# Cores and memory


def allowed_cores(pid: int = 0) -> list[int]:
    return sorted(os.sched_getaffinity(pid))


def usable_cores() -> int:
    """Return the number of cores that this process can keep busy, given its affinity and its quota."""
    return core_share(allowed_cores(), [allowed_cores()])


def core_share(mine: Sequence[int], on_this_host: Sequence[Sequence[int]], root: Path = Path("/")) -> int:
    """Return this rank's number of cores, when each core is split among the ranks that may run on it."""
    users = Counter(core for cores in on_this_host for core in cores)
    share = sum(1 / users[core] for core in mine)
    return max(1, math.floor(min(share, core_quota(root) / len(on_this_host)) + 1e-6))


def core_quota(root: Path = Path("/")) -> float:
    """Return the number of cores that `docker --cpus` or Kubernetes allows."""
    quotas = [math.inf]
    for folder in _control_groups("cpu", root):
        with suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):
            quotas.append(_number(folder / "cpu.cfs_quota_us") / _number(folder / "cpu.cfs_period_us"))
    return min(quota for quota in quotas if quota > 0)


def free_host_memory(root: Path = Path("/")) -> int:
    """Return the bytes to be had without swapping, within the limits of a container, Slurm and ulimit."""
    free = [psutil.virtual_memory().available]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        free.append(address_space - psutil.Process().memory_info().vms)
    for folder in _control_groups("memory", root):
        for limit, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free.append(_number(folder / limit) - int(counters[held]))
    return max(0, min(free))


def require_memory(needed: int, what: str, fix: str) -> None:
    """Raise UsageError if `what` needs more bytes than this process can have."""
    if needed < 2**26:  # not worth the time that it takes to ask
        return
    free = free_host_memory()
    if needed > free:
        needed = min(needed, 2**80)  # so that it fits a float
        raise UsageError(
            f"there is not enough memory for {what}",
            f"at least {needed / GIB:,.1f} GiB are needed, and {free / GIB:,.1f} GiB are free",
            fix=fix,
        )


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory."""
    count = re.search(r"^oom_kill (\d+)", read_kernel_file(Path("/proc/vmstat")), re.MULTILINE)
    return int(count[1]) if count else 0


def shared_memory_problem(folder: Path = SHARED_MEMORY) -> str:
    """Return a warning if /dev/shm is too small for several ranks, or else ""."""
    free = shutil.disk_usage(folder).free if folder.is_dir() else math.inf
    if free < MIN_SHARED_MEMORY:
        return f"{folder} has only {free // 2**20} MiB free, and NCCL and MPI crash or hang when it fills"
    return ""


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in either version of cgroups."""
    for line in read_kernel_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _number(path: Path) -> int:
    return int(path.read_text())


# GPUs, as NVML shows them. Nothing here starts CUDA.


@dataclass(frozen=True)
class Gpu:
    """A whole card, or one MIG instance."""

    index: int
    uuid: str
    name: str
    total_memory: int  # 0 if NVML does not tell
    free_memory: int
    compute_mode: int = 0
    processes: tuple[str, ...] = ()
    under_mps: bool = False
    capability: tuple[int, ...] = (0, 0)  # its compute capability, or 0.0 if NVML does not tell
    driver: str = ""  # such as 535.183.01

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    def __str__(self) -> str:
        memory = f", {self.total_memory / GIB:.0f} GiB" if self.total_memory else ""
        return f"GPU {self.index} ({self.name}{memory})"


class GpuSurvey(NamedTuple):
    """What NVML says of the GPUs that CUDA_VISIBLE_DEVICES leaves to this process."""

    visible: Sequence[Gpu] = ()  # in CUDA's order
    faults: Sequence[str] = ()  # one for each GPU that would be visible, but cannot be used
    has_driver: bool = False  # NVML is installed
    driver_error: str = ""  # why it does not start


class _Card(NamedTuple):
    uuid: str
    gpus: Sequence[Gpu]
    fault: str = ""


def survey_gpus(env: Mapping[str, str] = os.environ) -> GpuSurvey:
    """Ask NVML for the GPUs that CUDA will show this process, and for their faults."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            cards = list(_cards(pynvml, env))
            if "CUDA_VISIBLE_DEVICES" in env:
                cards = list(_visible_cards(pynvml, cards, env))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return GpuSurvey()
        return GpuSurvey(has_driver=True, driver_error=str(error))
    faults = list(dict.fromkeys(card.fault for card in cards if card.fault))
    return GpuSurvey([gpu for card in cards for gpu in card.gpus], faults, has_driver=True)


def gpus_are_hidden(env: Mapping[str, str] = os.environ) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES is set to show no GPU. NoDevFiles is Slurm's way to say so."""
    setting = env.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and setting.strip().lower() in ("", "-1", "none", "nodevfiles")


def nvidia_wheel_folders() -> list[Path]:
    """Return the folders into which pip has installed NVIDIA's libraries."""
    wheels = find_spec("nvidia")
    return [Path(folder) for folder in wheels.submodule_search_locations or []] if wheels else []


def _cards(nvml: Any, env: Mapping[str, str]) -> Iterator[_Card]:
    """Yield the cards that CUDA numbers. NVML also counts those that this process may not open."""
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            yield _read_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index), index, env)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                yield _Card("", [], f"GPU {index} does not answer ({error})")


def _read_card(nvml: Any, handle: Any, index: int, env: Mapping[str, str]) -> _Card:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    mode, _ = _optional(nvml.nvmlDeviceGetMigMode, handle) or (nvml.NVML_DEVICE_MIG_DISABLE, None)
    if mode == nvml.NVML_DEVICE_MIG_DISABLE:
        return _Card(uuid, [_read_gpu(nvml, handle, index, env)])
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    instances = [_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    found = [_read_gpu(nvml, each, index, env) for each in instances if each is not None]
    return _Card(uuid, found, "" if found else f"GPU {index} is in MIG mode, with no instance in reach")


def _visible_cards(nvml: Any, cards: Sequence[_Card], env: Mapping[str, str]) -> Iterator[_Card]:
    """Select cards as CUDA does: by number, UUID prefix or MIG instance, up to the first bad item."""
    for position, item in enumerate(each.strip() for each in env["CUDA_VISIBLE_DEVICES"].split(",")):
        named: list[_Card] = []
        if item.startswith("MIG-"):
            handle = _optional(nvml.nvmlDeviceGetHandleByUUID, item)
            if handle is not None:
                named = [_Card(item, [_read_gpu(nvml, handle, position, env)])]
        elif item.startswith("GPU-"):
            lost = [card for card in cards if not card.uuid]  # any of which may be the one that is meant
            named = [card for card in cards if card.uuid.startswith(item)] or lost[:1]
        elif item.isdecimal():
            named = list(cards[int(item) : int(item) + 1])
        if len(named) != 1:
            return
        yield named[0]


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return the answer to a query, or None if the card or the container does not allow it."""
    import pynvml

    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _read_gpu(nvml: Any, handle: Any, index: int, env: Mapping[str, str]) -> Gpu:
    memory = _optional(nvml.nvmlDeviceGetMemoryInfo, handle)
    running = _optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    others = [_describe_process(each.pid, each.usedGpuMemory) for each in running if each.pid != os.getpid()]
    # CUDA finds MPS by this socket. A container cannot see the server's process, and it starts on demand.
    mps_control = Path(env.get("CUDA_MPS_PIPE_DIRECTORY", MPS_PIPE_DIRECTORY), "control")
    return Gpu(
        index,
        nvml.nvmlDeviceGetUUID(handle),
        nvml.nvmlDeviceGetName(handle),
        memory.total if memory else 0,
        memory.free if memory else 0,
        _optional(nvml.nvmlDeviceGetComputeMode, handle) or 0,
        tuple(others),
        under_mps=os.path.exists(mps_control) or any(MPS_SERVER in each for each in others),
        capability=tuple(_optional(nvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0)),
        driver=_optional(nvml.nvmlSystemGetDriverVersion) or "",
    )


def _describe_process(pid: int, memory: int | None) -> str:
    facts = []
    with suppress(psutil.Error):
        facts.append(psutil.Process(pid).name())
    if memory:
        facts.append(f"{memory / GIB:.1f} GiB")
    return f"process {pid}" + (f" ({', '.join(facts)})" if facts else "")
