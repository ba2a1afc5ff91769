"""TensorFlow on a GPU: opening the chosen one, its memory, and why it cannot be used."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from tfglow.cluster.devices import FIX_DRIVER, USE_THE_CPU, Device
from tfglow.cluster.watchdog.client import module_command
from tfglow.engine.runtime import start_tensorflow
from tfglow.errors import UsageError
from tfglow.system import host
from tfglow.system.host import Gpu

# TensorFlow's wheels are built with CUDA 12.5. They hold machine code up to compute capability 8.9, and PTX
# for 9.0, which only a driver as new as that CUDA can compile. Their LLVM aborts on some later cards.
FIRST_AS_PTX, NEWEST_KNOWN, DRIVER_FOR_PTX = (9, 0), (9, 0), 555
# What TensorFlow logs when it gives a GPU up. It goes on without TensorRT's libnvinfer.
NOT_LOADED = re.compile(r"Could not load dynamic library '(?!libnvinfer)(\S+)'; dlerror: ([^;\n]*)")
OTHER_REASONS = re.compile(
    r"(?:failed call to cuInit|Ignoring visible gpu|This TensorFlow was built|LLVM ERROR).*"
)
FULL = re.compile(r"OUT_OF_MEMORY|out of memory|OOM when")
INSTALL_CUDA = "Run: pip install 'tensorflow[and-cuda]'."
FREE_A_GPU = "End the processes that `nvidia-smi` lists on it, or choose another with CUDA_VISIBLE_DEVICES."
NEWER_BUILD = "Use a TensorFlow that was built for this card, such as NVIDIA's: see docs/install.md#gpus."

_usable: set[str] = set()  # the GPUs on which this process has computed


def open_device(device: Device) -> None:
    """Make the rank's GPU the only one that TensorFlow uses, and try it."""
    import tensorflow as tf

    physical = tf.config.list_physical_devices("GPU")
    if device.gpu is None:
        if physical and not host.gpus_are_hidden():
            raise UsageError(
                "TensorFlow sees a GPU that NVML does not, so it cannot be given to a rank",
                fix=f"Use an NVIDIA GPU that `nvidia-smi -L` lists. {USE_THE_CPU}",
            )
        if physical:  # CUDA started before they were hidden
            _show_only([], is_default=False)
        return
    position = device.visible.index(device.gpu)
    if position >= len(physical):
        raise why_unusable(device.gpu) or _unusable(device.gpu, [f"it sees {len(physical)} GPUs"])
    _show_only(
        [physical[position]], is_default=tf.config.get_visible_devices("GPU")[:1] == [physical[position]]
    )
    require_usable(device.gpu)


def require_default_gpu() -> None:
    """Raise unless TensorFlow can compute on the GPU that a loaded model uses: the job's, or the first."""
    if _usable:
        return
    for gpu in host.survey_gpus().visible[:1]:
        require_usable(gpu)


def require_usable(gpu: Gpu) -> None:
    """Raise unless TensorFlow can compute on `gpu`, which is its default device."""
    import tensorflow as tf

    # On such a card TensorFlow may abort the process, so a child tries first.
    refusal = why_unusable(gpu) if gpu.capability > NEWEST_KNOWN else None
    if refusal:
        raise refusal
    try:
        opened = tf.config.list_logical_devices("GPU")  # it lists, and then skips, a card that is too old
        if opened:
            try_kernels()
    except (tf.errors.OpError, RuntimeError) as error:
        raise explain(gpu, str(error)) from error
    if not opened:
        raise why_unusable(gpu) or _unusable(gpu, ["it skips this GPU"])
    _usable.add(gpu.uuid)


def try_kernels() -> None:
    """Run a kernel of each origin: built by nvcc, by MLIR beforehand and on the spot, cuBLAS's and XLA's."""
    import tensorflow as tf

    from tfglow.engine.graphs import Program

    matrix = tf.ones([2, 2])
    tf.reduce_sum(tf.cast(tf.exp(matrix @ matrix), tf.float64)).numpy()
    Program(lambda values: tf.math.log(values + 1), xla=True)(matrix).numpy()


def _show_only(gpus: list[Any], is_default: bool) -> None:
    """Hide the other GPUs. Once a script has used TensorFlow, only its default device can be had."""
    import tensorflow as tf

    try:
        tf.config.set_visible_devices(gpus, "GPU")
    except RuntimeError:
        if not is_default:
            raise UsageError(
                "this process has already started TensorFlow on another device",
                fix="Train before anything else uses the model or TensorFlow, or set CUDA_VISIBLE_DEVICES.",
            ) from None


def free_memory() -> int:
    """Return the bytes that TensorFlow may still allocate on its first GPU."""
    import tensorflow as tf

    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # nothing newer tells the allocator's limit
        limit = next(each.memory_limit_bytes for each in session.list_devices() if each.device_type == "GPU")
    return limit - tf.config.experimental.get_memory_info("GPU:0")["current"]


def why_unusable(gpu: Gpu, seconds: float | None = None) -> UsageError | None:
    """Return why TensorFlow cannot use `gpu`, or None. It logs that only once, so a child process tries."""
    env = os.environ | {
        "CUDA_VISIBLE_DEVICES": gpu.uuid,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "dso_loader=1",
    }
    command, env = module_command(env, "tfglow.cluster.cuda")
    child = subprocess.run(
        command,
        env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds,
    )  # fmt: skip
    return explain(gpu, child.stderr or f"status {child.returncode}") if child.returncode else None


def explain(gpu: Gpu, log: str) -> UsageError:
    """Return the error for a log in which TensorFlow fails to use `gpu`."""
    libraries = dict(NOT_LOADED.findall(log))
    reasons = [f"{name} cannot be loaded: {why.removeprefix(f'{name}: ')}" for name, why in libraries.items()]
    reasons = reasons or OTHER_REASONS.findall(log) or log.strip().splitlines()[-1:]
    # The file that is not found may be one that the library needs.
    absent = [why.partition(":")[0] for why in libraries.values() if "cannot open" in why]
    folders = _folders_in_wheels(absent)
    if "libcuda.so.1" in libraries:
        fix = "That is the driver's own. A container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility."
    elif folders:
        fix = f"pip installed it where TensorFlow does not look. Add to LD_LIBRARY_PATH: {':'.join(folders)}"
    elif libraries or "built without CUDA" in log:
        fix = INSTALL_CUDA
    elif FULL.search(log):
        reasons = [f"it is full: {gpu.free_memory / host.GIB:.1f} GiB are free", *gpu.processes]
        fix = FREE_A_GPU
    elif gpu.capability >= FIRST_AS_PTX and 0 < int(gpu.driver.partition(".")[0] or 0) < DRIVER_FOR_PTX:
        reasons.insert(
            0, f"the NVIDIA driver {gpu.driver} is too old to load TensorFlow's kernels for this card"
        )
        fix = f"Install driver R{DRIVER_FOR_PTX} or later, or NVIDIA's package cuda-compat-12-5 or later."
    elif gpu.capability > NEWEST_KNOWN:
        major, minor = gpu.capability
        reasons.insert(0, f"its compute capability, {major}.{minor}, is newer than this build of TensorFlow")
        fix = NEWER_BUILD
    elif re.search("ptxas|libdevice", log):
        fix = INSTALL_CUDA
    else:
        fix = FIX_DRIVER
    return _unusable(gpu, reasons, fix)


def _folders_in_wheels(libraries: Sequence[str]) -> list[str]:
    """Return the folders of NVIDIA's wheels that hold these libraries; none unless they hold all."""
    homes = host.nvidia_wheel_folders()
    copies = [[path for home in homes for path in home.glob(f"*/lib/{name}")] for name in libraries]
    return list(dict.fromkeys(str(paths[0].parent) for paths in copies)) if all(copies) else []


def _unusable(gpu: Gpu, reasons: Sequence[str], fix: str = "Run `tfglow doctor` on that host.") -> UsageError:
    return UsageError(f"TensorFlow cannot use the GPU ({gpu.name})", *reasons, fix=f"{fix}\n{USE_THE_CPU}")


def _try_as_a_child() -> None:
    start_tensorflow(verbose=True)
    import tensorflow as tf

    if not tf.test.is_built_with_cuda():
        raise SystemExit("This TensorFlow was built without CUDA")
    with tf.device(tf.config.list_logical_devices("GPU")[0]):
        try_kernels()


if __name__ == "__main__":
    _try_as_a_child()
