"""Stands in for the NVIDIA driver, behind pynvml's own functions, structures and errors."""

from types import SimpleNamespace

import pynvml

from tfglow.system import host

GIB = 2**30


def card(
    number,
    mode=pynvml.NVML_COMPUTEMODE_DEFAULT,
    processes=(),
    uuid=None,
    error=None,
    memory=80 * GIB,
    mig=None,
):
    """`processes` are (pid, bytes) pairs; None, there or for `memory`, is a card that does not tell.

    `error` is what opening it gives. `mig` puts it in MIG mode, with an instance or None in each slot.
    """
    uuid = uuid or f"GPU-{number}{number}5a1f0c-7d2e-4b3a-9c8d-0e1f2a3b4c5d"
    return SimpleNamespace(uuid=uuid, mode=mode, processes=processes, error=error, memory=memory, mig=mig)


def install(set_attribute, cards, error=None):
    instances = [each for parent in cards for each in parent.mig or () if each]

    def init():
        if error:
            raise pynvml.NVMLError(error)

    def opened(handle):
        if handle is None or handle.error:
            raise pynvml.NVMLError(handle.error if handle else pynvml.NVML_ERROR_NOT_FOUND)
        return handle

    def running(handle):
        if handle.processes is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in handle.processes]

    def memory(handle):
        if handle.mig is not None:  # as in a container
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        if handle.memory is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        used = sum(size or 0 for _, size in handle.processes or ())
        return pynvml.c_nvmlMemory_t(total=handle.memory, free=handle.memory - used, used=used)

    by_uuid = {each.uuid: each for each in (*cards, *instances)}
    for name, function in {
        "Init": init,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: opened(cards[index]),
        "DeviceGetHandleByUUID": lambda uuid: opened(by_uuid.get(uuid)),
        "DeviceGetUUID": lambda handle: handle.uuid,
        "DeviceGetName": lambda handle: "NVIDIA A100-SXM4-80GB",
        "DeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "SystemGetDriverVersion": lambda: "575.57.08",
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeMode": lambda handle: handle.mode,
        "DeviceGetComputeRunningProcesses": running,
        "DeviceGetMigMode": lambda handle: [int(handle.mig is not None)] * 2,
        "DeviceGetMaxMigDeviceCount": lambda handle: len(handle.mig),
        "DeviceGetMigDeviceHandleByIndex": lambda handle, slot: opened(handle.mig[slot]),
    }.items():
        set_attribute(pynvml, f"nvml{name}", function)


def seen(setting):
    """Return the survey of a process whose CUDA_VISIBLE_DEVICES is `setting`."""
    return host.survey_gpus({} if setting is None else {"CUDA_VISIBLE_DEVICES": setting})
