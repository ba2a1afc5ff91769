"""XLA's settings: its `ptxas`, its products, and the cache that keeps its work from one start to the next.

XLA writes each cached file under a temporary name and then renames it, so ranks and jobs can share a folder.
It finds a program by its contents, so an edited model never gets a stale one.
"""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tfglow.system import host

Flags = dict[str, Path | str | None]

# cuBLAS applies a product's bias and ReLU as it writes the result. Triton's kernels leave that to another
# pass over memory, and tuning them takes most of a first start.
GPU_FLAGS: Flags = {"xla_gpu_enable_triton_gemm": "false"}
FIRST_RELEASE_WITH_A_CACHE = (2, 22)  # of TensorFlow, as tested. A flag that it does not know aborts it.
LEAST_FREE_BYTES = 2**30  # XLA fails a step if it cannot write its result
# These change the compiled code, and are no part of XLA's own keys.
VARIABLES = ("XLA_FLAGS", "TF_XLA_FLAGS", "NVIDIA_TF32_OVERRIDE", "TF_ENABLE_ONEDNN_OPTS")

cache_folder: Path | None = None  # of this process


def configure(caches: Path | None) -> None:
    """Set XLA's flags, before TensorFlow is imported.

    `caches` is the folder below which to keep its work. It is None in a user's own program, where only the
    choice of ptxas is made.
    """
    global cache_folder
    flags: Flags = {"xla_gpu_cuda_data_dir": _toolkit()}  # or XLA takes the host's ptxas, whatever its age
    if caches:
        flags |= GPU_FLAGS
    _put_first("XLA_FLAGS", flags)
    _put_first("TF_XLA_FLAGS", {})
    cache_folder = _usable_folder(caches) if caches else None
    if cache_folder:
        _put_first("XLA_FLAGS", flags | {"xla_gpu_per_fusion_autotune_cache_dir": cache_folder})
        _put_first("TF_XLA_FLAGS", {"tf_xla_persistent_cache_directory": cache_folder})


def as_text(flags: Flags) -> str:
    """Return the flags that have a value, quoted as XLA reads them from a variable."""
    quoted = {name: json.dumps(str(value), ensure_ascii=False) for name, value in flags.items() if value}
    return "".join(f"--{name}={value} " for name, value in quoted.items())


def empty_cache() -> None:
    """Delete this process's cached files, except those that another rank is still writing."""
    for path in cache_folder.rglob("*.pb") if cache_folder else []:
        with suppress(OSError):
            path.unlink()


def is_about_the_cache(message: str) -> bool:
    return cache_folder is not None and str(cache_folder) in message


def _toolkit() -> Path | None:
    """Return the folder of the ptxas that pip installed beside TensorFlow."""
    folders = (home / "cuda_nvcc" for home in host.nvidia_wheel_folders())
    return next((folder for folder in folders if (folder / "bin/ptxas").exists()), None)


def _usable_folder(caches: Path) -> Path | None:
    """Return the cache's folder for this software and hardware, or None if XLA could not use it."""
    from importlib import metadata

    names = (
        "tensorflow",
        "tensorflow-cpu",
        "nvidia-cuda-nvcc-cu12",
        "nvidia-cublas-cu12",
        "nvidia-cudnn-cu12",
    )
    versions = {name: each.version for name in names for each in metadata.distributions(name=name)}
    release = versions.get("tensorflow") or versions.get("tensorflow-cpu", "0.0")
    if tuple(map(int, release.split(".")[:2])) < FIRST_RELEASE_WITH_A_CACHE:
        return None
    gpus = [] if host.gpus_are_hidden() else host.survey_gpus().visible
    cards = sorted({(gpu.name, gpu.capability, gpu.driver) for gpu in gpus})
    key = repr([versions, cards, host.processor(), [os.environ.get(name) for name in VARIABLES]])
    folder = (caches / "xla" / hashlib.sha256(key.encode()).hexdigest()[:16]).absolute()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:  # only a write shows a full quota
            file.write(bytes(2**13))
        if shutil.disk_usage(folder).free >= LEAST_FREE_BYTES:
            return folder
    return None


def _put_first(variable: str, flags: Flags) -> None:
    """Put these flags before the user's, which therefore win, in place of any that a parent put there."""
    users = os.environ.get(variable, "").removeprefix(os.environ.get(f"TFGLOW_{variable}", ""))
    if users.strip() and not users.lstrip().startswith("-"):  # it names a file of flags
        return
    ours = as_text(flags)
    os.environ[f"TFGLOW_{variable}"], os.environ[variable] = ours, ours + users
