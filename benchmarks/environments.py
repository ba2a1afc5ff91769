"""Virtual environments for what the benchmarks run beside tfglow: JAX, and normflows and timm on PyTorch.

`python environments.py NAME` makes one, and prints its Python.
"""

import subprocess
import sys
from pathlib import Path

from tfglow.engine.runtime import cache_dir


def python_with(name: str) -> Path:
    """The Python of an environment, in tfglow's cache, that has the packages of `requirements-NAME.txt`."""
    folder, requirements = cache_dir() / name, Path(__file__).with_name(f"requirements-{name}.txt")
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([python, *pip, "--requirement", requirements], stdout=sys.stderr, check=True)
    return python


if __name__ == "__main__":
    print(python_with(sys.argv[1]))
