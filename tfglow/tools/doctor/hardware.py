"""Checks of the GPUs, the PCIe tree above them, and InfiniBand, from NVML and sysfs."""

import os
import re
import resource
import struct
from collections.abc import Iterator, Mapping, Sequence
from ctypes.util import find_library
from pathlib import Path

from tfglow.cluster import cuda, devices
from tfglow.errors import TfglowError
from tfglow.system import host
from tfglow.tools.doctor.findings import FAIL, PASS, UNKNOWN, WARN, Finding, failure_of

EXTENDED_CAPABILITIES, ACS_CAPABILITY, ACS_CONTROL_OFFSET = 0x100, 0x000D, 6
ACS_SOURCE_VALIDATION, ACS_REQUEST_REDIRECT, ACS_COMPLETION_REDIRECT = 0x1, 0x4, 0x8
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
NO_P2P = "If the first allreduce hangs, try NCCL_P2P_DISABLE=1."


def check_gpus(root: Path = Path("/"), device: str = "auto") -> Iterator[Finding]:
    """Check that training with this `--device` would not be refused, and that no GPU is lost."""
    if device == "cpu":
        yield Finding("GPUs", PASS, "not looked for, with --device cpu")
        return
    found = host.survey_gpus()
    try:
        devices.require_given_gpus(found, device, root=root)
    except TfglowError as error:
        yield failure_of("GPUs", error)
        return
    for fault in found.faults:
        yield Finding("GPUs", FAIL, fault, devices.FIX_GPU)
    if found.visible:
        yield from map(_check_gpu, found.visible)
    elif host.gpus_are_hidden():
        setting = os.environ["CUDA_VISIBLE_DEVICES"]
        yield Finding("GPUs", PASS, f"none is shown by CUDA_VISIBLE_DEVICES={setting}")
    elif found.driver_error:
        detail = f"the NVIDIA driver does not answer: {found.driver_error}"
        yield Finding("GPUs", WARN, detail, devices.FIX_DRIVER)
    elif host.pci_cards(host.NVIDIA_GPU, root) and not found.has_driver:
        detail = "this host has NVIDIA cards, but no driver is in reach"
        yield Finding("GPUs", WARN, detail, devices.REACH_THE_DRIVER)
    else:
        yield Finding("GPUs", PASS, "none; training will use the CPU")


def check_cuda(device: str, seconds: float) -> Iterator[Finding]:
    """Check that TensorFlow can compute on the GPU that training would take. For a process alone."""
    visible = [] if device == "cpu" else host.survey_gpus().visible
    if not visible:
        return
    error = cuda.why_unusable(visible[0], seconds)
    if error:
        yield failure_of("CUDA", error)
    else:
        yield Finding("CUDA", PASS, f"TensorFlow computes on {visible[0]}")


def _check_gpu(gpu: host.Gpu) -> Finding:
    try:
        warning = devices.check_usable(gpu)
    except TfglowError as error:
        return failure_of("GPUs", error)
    if warning:
        detail, _, fix = warning.partition(". ")
        return Finding("GPUs", WARN, detail, fix)
    mode = "exclusive" if gpu.compute_mode in devices.EXCLUSIVE_MODES else "default"
    return Finding("GPUs", PASS, f"{gpu}: {mode} compute mode, no MPS, no other process")


def check_acs(root: Path = Path("/")) -> Iterator[Finding]:
    cards = host.pci_cards(host.NVIDIA_GPU, root)
    if len(cards) < 2:
        yield Finding("ACS", PASS, "matters only between GPUs")
        return
    bridges = sorted({above for card in cards for above in card.parents if PCI_ADDRESS.fullmatch(above.name)})
    spaces = {bridge.name: (bridge / "config").read_bytes() for bridge in bridges}
    redirects = ACS_SOURCE_VALIDATION | ACS_REQUEST_REDIRECT | ACS_COMPLETION_REDIRECT
    enabled = [name for name, space in spaces.items() if _acs_control(space) & redirects]
    if enabled:
        fix = f"On bare metal, turn ACS off in the BIOS; a virtual machine needs it. {NO_P2P}"
        yield Finding("ACS", WARN, f"on at {', '.join(enabled)}: transfers between GPUs are diverted", fix)
    elif any(len(space) < EXTENDED_CAPABILITIES for space in spaces.values()):
        fix = "Run as root, or look for SrcValid+ in `sudo lspci -vvv | grep ACSCtl`."
        yield Finding("ACS", UNKNOWN, "only root may read the bridges' settings", fix)
    else:
        yield Finding("ACS", PASS, f"off at the {len(bridges)} bridges above the GPUs")


def _acs_control(space: bytes) -> int:
    """Return the ACS controls. A header has its id in the low 16 bits, the next offset in the top 12."""
    offset, seen = EXTENDED_CAPABILITIES, set()
    while EXTENDED_CAPABILITIES <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        (header,) = struct.unpack_from("<I", space, offset)
        if header & 0xFFFF == ACS_CAPABILITY:
            return struct.unpack_from("<H", space, offset + ACS_CONTROL_OFFSET)[0]
        offset = header >> 20 & 0xFFC
    return 0


def check_iommu(root: Path = Path("/")) -> Iterator[Finding]:
    cards = host.pci_cards(host.NVIDIA_GPU, root)
    if len(cards) < 2:
        yield Finding("IOMMU", PASS, "matters only between GPUs")
        return
    groups = [card / "iommu_group" for card in cards]
    kinds = {host.read_kernel_file(group / "type") for group in groups if group.exists()}
    if any(kind.startswith("DMA") for kind in kinds):
        fix = f"On bare metal, boot with iommu=pt or turn it off. {NO_P2P}"
        yield Finding("IOMMU", WARN, "it translates the GPUs' transfers, which can hang or corrupt them", fix)
    elif "" in kinds:
        yield Finding("IOMMU", UNKNOWN, "on, in an unknown mode", "See `dmesg | grep -i iommu`.")
    else:
        yield Finding("IOMMU", PASS, "it passes the GPUs' transfers through" if kinds else "off")


def check_infiniband(root: Path = Path("/"), env: Mapping[str, str] = os.environ) -> Iterator[Finding]:
    ports = sorted((root / "sys/class/infiniband").glob("*/ports/*"))
    active = [port for port in ports if host.read_kernel_file(port / "state").endswith(": ACTIVE")]
    if not ports and not host.pci_cards(host.MELLANOX_INFINIBAND, root):
        yield Finding("InfiniBand", PASS, "none; hosts talk over TCP")
        return
    obstacle = _infiniband_obstacle(root, env, ports, active)
    if obstacle:
        cause, fix = obstacle
        yield Finding("InfiniBand", WARN, f"present, but NCCL will fall back to sockets: {cause}", fix)
    else:
        yield Finding("InfiniBand", PASS, _list_ports(active, "at", "rate"))
    yield check_locked_memory(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])


def _list_ports(ports: Sequence[Path], word: str, attribute: str) -> str:
    values = {port: host.read_kernel_file(port / attribute) for port in ports}
    return ", ".join(f"{port.parents[1].name}:{port.name} {word} {value}" for port, value in values.items())


def _infiniband_obstacle(
    root: Path, env: Mapping[str, str], ports: list[Path], active: list[Path]
) -> tuple[str, str] | None:
    if not ports:
        return "its driver is not loaded", "Install rdma-core, and load mlx5_ib."
    if not active:
        states = _list_ports(ports, "is", "state")
        return f"no port is active ({states})", "Check the cable and the subnet manager with ibstat."
    if not any(os.access(node, os.R_OK | os.W_OK) for node in (root / "dev/infiniband").glob("uverbs*")):
        return "/dev/infiniband/uverbs* cannot be opened", "Give Docker --device /dev/infiniband."
    if env.get("NCCL_IB_DISABLE", "0") != "0" or env.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_IB_DISABLE or NCCL_NET tells it to", "Remove that setting."
    if not find_library("ibverbs"):
        return "libibverbs is missing", "apt-get install libibverbs1 ibverbs-providers"
    return None


def check_locked_memory(limit: int) -> Finding:
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", PASS, "unlimited")
    fix = "Set memlock to unlimited in /etc/security/limits.conf; give Docker --ulimit memlock=-1."
    detail = f"limited to {limit // 1024} KiB, and InfiniBand pins its buffers"
    return Finding("locked memory", WARN, detail, fix)
