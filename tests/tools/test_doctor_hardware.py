import os
import resource
import shutil
import socket
import struct
import subprocess

import pynvml
import pytest

from tests.cluster.nvml import GIB, card
from tfglow.system import host
from tfglow.tools.doctor import hardware, ranks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("mode", "shared", "result", "words"),
    [
        (pynvml.NVML_COMPUTEMODE_DEFAULT, False, "pass", "default compute mode"),
        (pynvml.NVML_COMPUTEMODE_DEFAULT, True, "warn", "30.0 GiB), and has 50.0 GiB free"),
        (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, False, "pass", "exclusive compute mode"),
        (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, True, "fail", f"held by process {os.getppid()}"),
        (pynvml.NVML_COMPUTEMODE_PROHIBITED, False, "fail", "Prohibited"),
    ],
)
def test_compute_modes_and_other_processes(driver, mode, shared, result, words):
    driver(card(0, mode, [(os.getpid(), None), *[(os.getppid(), 30 * GIB)] * shared]))
    (finding,) = hardware.check_gpus()
    assert (finding.result, bool(finding.fix)) == (result, result != "pass")
    assert "GPU 0 (NVIDIA A100" in finding.detail and words in finding.detail


def test_mps_is_a_warning_even_in_exclusive_mode(driver, tmp_path):
    with subprocess.Popen(
        [shutil.copy("/bin/cat", tmp_path / host.MPS_SERVER)], stdin=subprocess.PIPE
    ) as server:
        driver(card(0, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, [(server.pid, 2**25)]))
        (finding,) = hardware.check_gpus()
    assert finding.result == "warn" and "MPS" in finding.detail


def test_mps_is_found_by_its_socket_where_its_process_cannot_be_seen(driver, monkeypatch, tmp_path):
    driver(card(0, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, [(2**22 + 1, 2**25)]))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert [finding.result for finding in hardware.check_gpus()] == ["fail"]
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("control")
        (finding,) = hardware.check_gpus()
    assert finding.result == "warn" and "MPS" in finding.detail


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())


def two_gpus_under_a_switch(root, acs_control=0, readable=4096, iommu=None):
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 1 << 16 | 0x0001)  # error reporting, and then
    struct.pack_into("<IHH", space, 0x148, 1 << 16 | 0x000D, 0x005F, acs_control)  # ACS
    switch = root / "sys/devices/pci0000:00/0000:00:01.0"
    write(switch / "config", bytes(space[:readable]))
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    for gpu in (switch / "0000:01:00.0", switch / "0000:02:00.0"):
        write(gpu / "vendor", "0x10de")
        write(gpu / "class", "0x030200")
        (root / "sys/bus/pci/devices" / gpu.name).symlink_to(gpu)
        if iommu:
            write(gpu / "iommu_group/type", iommu)
    return root


@pytest.mark.parametrize(
    ("control", "readable", "result"),
    [(0, 4096, "pass"), (0x1D, 4096, "warn"), (0x1D, 64, "could not check")],
)
def test_acs(tmp_path, control, readable, result):
    (finding,) = hardware.check_acs(two_gpus_under_a_switch(tmp_path, control, readable))
    assert finding.result == result
    assert ("0000:00:01.0" in finding.detail) == (result == "warn")


@pytest.mark.parametrize(("kind", "result"), [(None, "pass"), ("identity", "pass"), ("DMA-FQ", "warn")])
def test_iommu(tmp_path, kind, result):
    assert [each.result for each in hardware.check_iommu(two_gpus_under_a_switch(tmp_path, iommu=kind))] == [
        result
    ]


@pytest.mark.parametrize(
    ("error", "result"),
    [(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "fail"), (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "warn")],
)
def test_cards_without_a_working_driver(driver, tmp_path, error, result):
    driver(error=error)
    assert not host.survey_gpus().visible
    assert [each.result for each in hardware.check_gpus(two_gpus_under_a_switch(tmp_path))] == [result]


@pytest.mark.parametrize(
    ("state", "device", "library", "env", "words"),
    [
        ("4: ACTIVE", True, True, {}, "mlx5_0:1 at 200 Gb/sec"),
        ("1: DOWN", True, True, {}, "sockets: no port is active (mlx5_0:1 is 1: DOWN)"),
        ("4: ACTIVE", False, True, {}, "sockets: /dev/infiniband"),
        ("4: ACTIVE", True, False, {}, "sockets: libibverbs"),
        ("4: ACTIVE", True, True, {"NCCL_IB_DISABLE": "1"}, "sockets: NCCL_IB_DISABLE"),
    ],
)
def test_infiniband(tmp_path, monkeypatch, state, device, library, env, words):
    write(tmp_path / "sys/class/infiniband/mlx5_0/ports/1/state", state)
    write(tmp_path / "sys/class/infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)")
    if device:
        write(tmp_path / "dev/infiniband/uverbs0", "")
    monkeypatch.setattr(hardware, "find_library", lambda name: library)
    link, memory = hardware.check_infiniband(tmp_path, env)
    assert words in link.detail and link.result == ("warn" if "sockets" in words else "pass")
    assert memory.check == "locked memory"


def test_locked_memory():
    assert hardware.check_locked_memory(resource.RLIM_INFINITY).result == "pass"
    assert "64 KiB" in hardware.check_locked_memory(65536).detail


def test_nccl_falling_back_to_sockets():
    log = "node-a:4242:4301 [0] NCCL INFO Using network {}\n"
    assert ranks.check_nccl_network(log.format("Socket"), has_infiniband=True).result == "warn"
    assert ranks.check_nccl_network(log.format("Socket"), has_infiniband=False).result == "pass"
    assert ranks.check_nccl_network(log.format("IB"), has_infiniband=True).result == "pass"
    assert ranks.check_nccl_network("", has_infiniband=True).result == "could not check"
