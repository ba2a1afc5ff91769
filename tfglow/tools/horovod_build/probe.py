"""Loading mpi4py or Horovod in a child process, without starting MPI, to see whether it works.

A bad build can crash, and the first MPI library that a process loads hides any other of that name.
"""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from tfglow.cluster.mpi import loaded_libraries
from tfglow.cluster.watchdog.client import module_command


@dataclass
class Installed:
    """What loading a package showed. Without a `problem`, it can be used as it is."""

    problem: str = ""
    version: str = ""
    has_nccl: bool = False
    mpi_libraries: list[str] = field(default_factory=list)


def load_in_child(package: str, seconds: float | None = None) -> Installed:
    if find_spec(package) is None:
        return Installed("it is not installed")
    command, env = module_command(os.environ, __name__, package)
    child = subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=seconds)
    if child.returncode:
        return Installed(f"loading it crashed (status {child.returncode}): {child.stderr.strip()[-300:]}")
    return Installed(**json.loads(child.stdout.splitlines()[-1]))


def _load_mpi4py() -> Installed:
    import mpi4py

    mpi4py.rc.initialize = False
    import_module("mpi4py.MPI")
    return Installed()


def _load_horovod() -> Installed:
    import horovod
    import tensorflow as tf
    from horovod.common.util import get_ext_suffix

    package = Path(horovod.__file__).parent
    library = package / "tensorflow" / f"mpi_lib{get_ext_suffix()}"
    hvd = import_module("horovod.tensorflow")
    ctypes.CDLL(str(library), mode=os.RTLD_NOW)  # a symbol that cannot be bound fails now, not in mid-run
    built_for = json.loads((package / "metadata.json").read_text())["tensorflow"]
    if built_for != tf.__version__:
        return Installed(f"it was built for TensorFlow {built_for}, not {tf.__version__}")
    problem = "" if hvd.mpi_built() else "it was built without MPI"
    return Installed(problem, horovod.__version__, bool(hvd.nccl_built()))


if __name__ == "__main__":
    try:
        found = _load_horovod() if sys.argv[1] == "horovod" else _load_mpi4py()
    except Exception as error:
        found = Installed(str(error) or type(error).__name__)
    found.mpi_libraries = loaded_libraries("libmpi[^/\n]*")
    print(json.dumps(vars(found)), flush=True)
    os._exit(0)  # Horovod's exit handler has nothing to stop
