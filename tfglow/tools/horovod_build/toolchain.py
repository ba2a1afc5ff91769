"""Finding what Horovod is built with: a compiler, MPI, and for GPUs the CUDA toolkit and NCCL."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfglow.errors import UsageError
from tfglow.system import host

CUDA_MAJOR = 12  # what TensorFlow's wheels use
OLDEST_GPU = 60  # likewise, as a compute capability
OLDEST_CMAKE = (3, 25)
BYTES_PER_JOB = 2 * 2**30
MPI_FIX = (
    "Load your cluster's MPI module, or install one:\n"
    "  Debian, Ubuntu: sudo apt-get install openmpi-bin libopenmpi-dev\n"
    "  Fedora, RHEL:   sudo dnf install openmpi-devel && module load mpi\n"
    "  without root:   conda install -c conda-forge openmpi"
)


class Mpi(NamedTuple):
    wrapper: Path
    compiler: str  # what the wrapper calls
    library: Path  # with links resolved, so its name holds its version


class Cuda(NamedTuple):
    nvcc: Path
    version: str
    architectures: str
    nccl_include: Path
    nccl_library: Path


def output_of(*command: str | Path) -> str:
    """Return what a quick command prints, or "" if it cannot run or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["c++"]


def own_cpp_library() -> Path | None:
    """Return the libstdc++ of a compiler that brings its own, as conda's and a module's do."""
    path = Path(output_of(*_compiler(), "-print-file-name=libstdc++.so.6").strip())
    if not path.is_absolute() or str(path.resolve()).startswith(("/lib", "/usr/lib")):
        return None
    return path.resolve()


def require_compiler() -> None:
    missing = [tool for tool in (_compiler()[0], "make") if not shutil.which(tool)]
    if missing:
        raise UsageError(
            f"building Horovod needs {' and '.join(missing)}, which the PATH lacks",
            fix="Load a compiler module, or run: sudo apt-get install g++ make",
        )


def require_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        fix = f"Run: sudo apt-get install python{sysconfig.get_python_version()}-dev"
        raise UsageError("compiling mpi4py for this MPI needs Python's headers", fix=fix)


def find_cmake() -> str | None:
    """Return the CMake on the PATH, unless it is too old."""
    version = re.search(r"version (\d+)\.(\d+)", output_of("cmake", "--version"))
    return shutil.which("cmake") if version and tuple(map(int, version.groups())) >= OLDEST_CMAKE else None


def find_mpi() -> Mpi | None:
    """Return the MPI of $MPICC, else that of the `mpiexec` on the PATH."""
    launcher = shutil.which("mpiexec")
    beside_launcher = launcher and shutil.which("mpicc", path=Path(launcher).parent)
    name = os.environ.get("MPICC") or beside_launcher or shutil.which("mpicc")
    if not name:
        return None
    wrapper = shutil.which(name)
    words = shlex.split(output_of(wrapper, "-show")) if wrapper else []
    if not wrapper or not words:
        raise UsageError(f"`{name} -show` does not work, so it is no MPI compiler wrapper", fix=MPI_FIX)
    library = _linked_mpi_library(words)
    return Mpi(Path(wrapper).absolute(), words[0], library) if library else None


def _linked_mpi_library(words: list[str]) -> Path | None:
    folders = [Path(word[2:]) for word in words if word.startswith("-L")]
    for name in (f"lib{word[2:]}.so" for word in words if word.startswith("-lmpi")):
        by_default = Path(output_of("cc", f"-print-file-name={name}").strip())
        for path in (*(folder / name for folder in folders), by_default):
            if path.is_absolute() and path.exists():
                return path.resolve()
    return None


def find_cuda() -> Cuda:
    """Return a toolkit of TensorFlow's major version. The machine need not have a GPU."""
    others = {}
    for nvcc in _nvcc_candidates():
        release = re.search(r"release (\d+)\.\d+", output_of(nvcc, "--version"))
        if release and int(release[1]) == CUDA_MAJOR:
            return Cuda(nvcc, release[0], _architectures(nvcc), *_find_nccl(nvcc.parent.parent))
        if release:
            others[nvcc.resolve()] = f"{nvcc} is {release[0]}"
    raise UsageError(
        f"the GPU build needs nvcc from CUDA {CUDA_MAJOR}, which TensorFlow uses",
        *(others.values() or ["found no nvcc in $CUDA_HOME, on the PATH or in /usr/local/cuda*"]),
        fix="Load a CUDA module, or set CUDA_HOME to a toolkit. This installs one without root:\n"
        f"  conda create -p ~/cuda -c conda-forge cuda-version={CUDA_MAJOR} cuda-nvcc-impl\n"
        "  export CUDA_HOME=~/cuda",
    )


def _nvcc_candidates() -> Iterator[Path]:
    for variable in ("HOROVOD_CUDA_HOME", "CUDA_HOME"):
        if os.environ.get(variable):
            yield Path(os.environ[variable]).absolute() / "bin" / "nvcc"
    on_path = shutil.which("nvcc")
    if on_path:
        yield Path(on_path).absolute()
    yield from sorted(Path("/usr/local").glob("cuda*/bin/nvcc"), reverse=True)


def _architectures(nvcc: Path) -> str:
    """Return the chosen compute capabilities, or all: a login node does not show the job's GPUs."""
    known = sorted(set(re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))), key=int)
    chosen = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", "").replace(" ", "")
    if chosen and not set(chosen.split(",")) <= set(known):
        fix = f"Unset it, or give some of those that {nvcc} knows: {','.join(known)}"
        raise UsageError(f"HOROVOD_BUILD_CUDA_CC_LIST={chosen} is no list of compute capabilities", fix=fix)
    return chosen or ",".join(number for number in known if int(number) >= OLDEST_GPU)


def _find_nccl(cuda_home: Path) -> tuple[Path, Path]:
    """Return NCCL's include folder and library. TensorFlow's own comes first: a process loads only one."""
    from_wheels = [folder / "nccl" for folder in host.nvidia_wheel_folders()]
    chosen = os.environ.get("HOROVOD_NCCL_HOME")
    homes = [Path(chosen).absolute()] if chosen else [*from_wheels, cuda_home, Path("/usr")]
    for home in homes:
        for folder in ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH')}"):
            if (home / "include/nccl.h").is_file() and (home / folder / "libnccl.so.2").is_file():
                return home / "include", home / folder / "libnccl.so.2"
    raise UsageError(
        "the GPU build needs NCCL",
        f"found no include/nccl.h with a libnccl.so.2 in {', '.join(map(str, homes))}",
        fix="Run `pip install 'tensorflow[and-cuda]'`, or set HOROVOD_NCCL_HOME.",
    )


def parallel_jobs() -> int:
    """Return how many compilers to run. Horovod's default of eight exhausts a small machine's memory."""
    return max(1, min(host.usable_cores(), host.free_host_memory() // BYTES_PER_JOB, 8))
