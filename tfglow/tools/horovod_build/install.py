"""Installing mpi4py and Horovod with pip: keep what works, or else build a wheel and cache it."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from tfglow.engine.runtime import cache_dir
from tfglow.errors import UsageError
from tfglow.system.files import atomic_file, os_errors
from tfglow.system.progress import Progress, tell
from tfglow.tools.horovod_build import source, toolchain
from tfglow.tools.horovod_build.probe import Installed, load_in_child
from tfglow.tools.horovod_build.toolchain import Cuda, Mpi

MPI4PY = "mpi4py>=4.1,<5"
BUILD_TOOLS = ("setuptools>=70.1,<80", "packaging")
UNUSED_SOURCE = "warning: --source has no effect, since Horovod is built already. Add --force to compile."
OTHER_MPI = "If LD_LIBRARY_PATH names another MPI, take that out."
SHOWN_LINES = 12
MAKE_PERCENT = re.compile(r"\s*\[ *(\d+)%\]")
ERROR_LINE = re.compile(r"\berror\b[: ]|^ERROR|Could NOT find|Killed|No space left", re.IGNORECASE)


class Pip:
    """Runs this environment's pip, and so uses its package index. A failure quotes the log."""

    def __init__(self, log: Path) -> None:
        self.log = log
        log.write_text("")
        if find_spec("pip") is None:  # as in an environment made by uv
            self._run("adding pip to this environment", ["ensurepip"], {})

    def __call__(self, doing: str, *args: str | Path, env: Mapping[str, str] | None = None) -> None:
        self._run(doing, ["pip", "--no-input", "--disable-pip-version-check", *map(str, args)], env or {})

    def _run(self, doing: str, module: list[str], env: Mapping[str, str]) -> None:
        tell(doing)
        lines, percent, started = [], 0, time.monotonic()
        with (
            self.log.open("a", buffering=1, encoding="utf-8") as log,
            Progress(doing, 100, "%") as progress,
            subprocess.Popen(
                [sys.executable, "-P", "-m", *module],
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process,
        ):
            for line in process.stdout or ():
                log.write(line)
                lines.append(line.strip())
                made = MAKE_PERCENT.match(line)
                if made and int(made[1]) > percent:
                    progress.advance(int(made[1]) - percent, f"{time.monotonic() - started:.0f} s so far")
                    percent = int(made[1])
        if process.returncode:
            errors = [line for line in lines if ERROR_LINE.search(line)]  # the first are nearest the cause
            shown = [line[:300] for line in errors[:SHOWN_LINES] or lines[-SHOWN_LINES:]]
            raise UsageError(f"{doing} failed", *shown, fix=f"The whole log is in {self.log}.")


def inspect(package: str, mpi: Mpi | None, gpu: bool = False) -> Installed:
    """Return what is installed, with a `problem` if it does not load or does not fit `mpi` and `gpu`."""
    found = load_in_child(package)
    if not found.problem and mpi and str(mpi.library) not in found.mpi_libraries:
        found.problem = f"it loads {', '.join(found.mpi_libraries)}, but {mpi.wrapper} links {mpi.library}"
    if not found.problem and gpu and not found.has_nccl:
        found.problem = "it was built without NCCL"
    return found


def check(gpu: bool) -> Installed:
    """Return the installed Horovod. Raise unless it and mpi4py load, and use the MPI on the PATH."""
    mpi = toolchain.find_mpi()
    fix = "Run: tfglow install-horovod --gpu" if gpu else "Run: tfglow install-horovod"
    _require("mpi4py", inspect("mpi4py", mpi), fix)
    return _require("Horovod", inspect("horovod", mpi, gpu), fix)


def install(gpu: bool, force: bool = False, archive: Path | None = None) -> Installed:
    """Make Horovod work. `force` compiles it even if it works or is cached; `archive` is its source."""
    mpi = toolchain.find_mpi()
    horovod = Installed("--force was given") if force else inspect("horovod", mpi, gpu)
    mpi4py = inspect("mpi4py", mpi)
    if archive and not horovod.problem:
        tell(UNUSED_SOURCE)
    if not horovod.problem and not mpi4py.problem:
        return horovod
    if mpi is None:
        raise UsageError("found no MPI with its headers and its `mpicc` on the PATH", fix=toolchain.MPI_FIX)
    cuda = toolchain.find_cuda() if gpu and horovod.problem else None
    with _locked_cache() as cache:
        pip = Pip(cache / "build.log")
        if mpi4py.problem:
            _install_mpi4py(pip, mpi)
        if not horovod.problem:
            return horovod
        tell(f"Horovod: {horovod.problem}")
        folder = cache / wheel_key(mpi, cuda)
        if force or not any(folder.glob("*.whl")):
            toolchain.require_compiler()
            with tempfile.TemporaryDirectory(prefix="tfglow-build-") as work:
                built = _build_horovod(pip, Path(work), archive or _fetch(pip, cache), mpi, cuda)
                with os_errors(UsageError, "write to", folder), atomic_file(folder / built.name) as file:
                    file.write(built.read_bytes())
        elif archive:
            tell(UNUSED_SOURCE)
        wheel = max(folder.glob("*.whl"))
        # Another build of the same version must be replaced, but what it depends on must not.
        pip(f"installing {wheel}", "install", "--force-reinstall", "--no-deps", wheel)
        pip("installing what it needs", "install", wheel)
    return _require("the new Horovod", inspect("horovod", mpi, gpu), f"Rebuild it with --force. {OTHER_MPI}")


def _require(name: str, found: Installed, fix: str) -> Installed:
    if found.problem:
        raise UsageError(f"{name} cannot be used", found.problem, fix=fix)
    return found


@contextmanager
def _locked_cache() -> Iterator[Path]:
    cache = cache_dir().absolute() / "horovod"
    lock = FileLock(cache / "lock")
    with os_errors(UsageError, "write to", cache, fix="Set TFGLOW_CACHE to a folder that you can write."):
        cache.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            tell(f"waiting for another build in {cache}")
            held = lock.acquire()
    with held:
        yield cache


def wheel_key(mpi: Mpi, cuda: Cuda | None) -> str:
    """Return a folder name that differs whenever a wheel built earlier would not fit."""
    system = sysconfig.get_config_var("SOABI"), platform.libc_ver(), toolchain.own_cpp_library()
    gpu = cuda and (cuda.version, cuda.architectures, _nccl_search_path(cuda))
    digest = hashlib.sha256(repr((*system, mpi.library, source.FIXUPS, gpu)).encode()).hexdigest()
    return f"{_tensorflow_release()}-{'nccl' if cuda else 'cpu'}-{sys.implementation.cache_tag}-{digest[:12]}"


def _tensorflow_release() -> str:
    for name in ("tensorflow", "tensorflow-cpu", "tf-nightly"):
        for distribution in metadata.distributions(name=name):
            return f"{name}-{distribution.version}"
    raise UsageError("TensorFlow is not installed", fix="Run: pip install tensorflow")


def _install_mpi4py(pip: Pip, mpi: Mpi) -> None:
    """Install the published wheel, and compile mpi4py if that wheel loads another MPI."""
    pip("installing mpi4py", "install", MPI4PY)
    problem = inspect("mpi4py", mpi).problem
    if not problem:
        return
    tell(f"mpi4py: {problem}")
    toolchain.require_compiler()
    toolchain.require_python_headers()
    # Optimising its one huge file takes minutes, and only small messages go through it.
    env = {"MPICC": str(mpi.wrapper), "CFLAGS": "-O0 -g0", "LDFLAGS": f"-Wl,-rpath,{mpi.library.parent}"}
    if not shutil.which(mpi.compiler):  # conda's wrappers name a compiler that may not be installed
        env |= {"OMPI_CC": "cc", "MPICH_CC": "cc"}
    options = ("--force-reinstall", "--no-binary", "mpi4py", "--no-cache-dir", "--no-deps")
    pip("compiling mpi4py", "install", *options, f"mpi4py=={metadata.version('mpi4py')}", env=env)
    _require("the new mpi4py", inspect("mpi4py", mpi), OTHER_MPI)


def _fetch(pip: Pip, cache: Path) -> Path:
    archive = cache / source.ARCHIVE
    if not source.is_genuine(archive):
        archive.unlink(missing_ok=True)
        wanted = cache / "source.txt"
        wanted.write_text(f"horovod=={source.VERSION} --hash=sha256:{source.SHA256}\n")
        # pip refuses to mix hashes with a user's constraints that have none.
        options = ("--no-deps", "--no-binary", "horovod", "--use-pep517", "-r", wanted, "-d", cache)
        pip("downloading Horovod's source", "download", *options, env={"PIP_CONSTRAINT": os.devnull})
    return archive


def _build_horovod(pip: Pip, work: Path, archive: Path, mpi: Mpi, cuda: Cuda | None) -> Path:
    tree = source.unpack(archive, work)
    tools = work / "tools"  # apart from the user's environment, whose setuptools may be too new
    cmake = toolchain.find_cmake()
    wanted = (*BUILD_TOOLS, *([] if cmake else ["cmake"]))
    pip("fetching build tools", "install", "--target", tools, *wanted, env={"PIP_CONSTRAINT": os.devnull})
    env = _build_switches(cuda) | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tools), os.environ.get("PYTHONPATH")])),
        "HOROVOD_CMAKE": cmake or str(tools / "bin" / "cmake"),
        "HOROVOD_CMAKE_OPTIONS": "\n".join(
            f"-D{name}={value}" for name, value in _cmake_options(mpi, cuda).items()
        ),
        "MAKEFLAGS": os.environ.get("MAKEFLAGS") or f"-j{toolchain.parallel_jobs()}",
    }
    options = ("--verbose", "--no-build-isolation", "--no-deps", "--no-cache-dir", "-w", work)
    pip("compiling Horovod", "wheel", *options, tree, env=env)
    return next(work.glob("*.whl"))


def _build_switches(cuda: Cuda | None) -> dict[str, str]:
    switches = {f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI")}
    switches |= {f"HOROVOD_WITHOUT_{part}": "1" for part in ("PYTORCH", "MXNET", "GLOO", "NVTX")}
    switches["HOROVOD_BUILD_ARCH_FLAGS"] = " "  # not this processor's: the wheel may run on other hosts
    if toolchain.own_cpp_library():  # TensorFlow will have loaded the system's, which may be too old
        switches["LDFLAGS"] = f"{os.environ.get('LDFLAGS', '')} -static-libstdc++"
    switches["HOROVOD_GPU_OPERATIONS"] = "NCCL" if cuda else ""
    if cuda:
        switches["HOROVOD_CUDA_HOME"] = str(cuda.nvcc.parent.parent)
        switches["HOROVOD_BUILD_CUDA_CC_LIST"] = cuda.architectures
    return switches


def _cmake_options(mpi: Mpi, cuda: Cuda | None) -> dict[str, object]:
    search_path = [str(mpi.library.parent), *([_nccl_search_path(cuda)] if cuda else [])]
    options: dict[str, object] = {
        "MPI_CXX_COMPILER": mpi.wrapper,
        "MPI_CXX_SKIP_MPICXX": "ON",
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": ";".join(reversed(search_path)),
    }
    if cuda:
        return options | {"NCCL_INCLUDE_DIR": cuda.nccl_include, "NCCL_LIBRARY": cuda.nccl_library}
    # Horovod would otherwise try out any nvcc that it finds, and stop if that one does not work.
    return options | {"CMAKE_CUDA_COMPILER": "NOTFOUND", "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit": "ON"}


def _nccl_search_path(cuda: Cuda) -> str:
    """Return NCCL's folder: relative if it is beside Horovod, so that the wheel fits other environments."""
    packages, folder = Path(sysconfig.get_path("purelib")), cuda.nccl_library.parent
    return f"$ORIGIN/../../{folder.relative_to(packages)}" if folder.is_relative_to(packages) else str(folder)
