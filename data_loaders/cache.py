"""The cache, which makes a second start fast. It lies outside the data's folder, and can be deleted."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from tfglow.engine.runtime import cache_dir
from tfglow.errors import DataError
from tfglow.system.files import atomic_file, os_errors, with_retries

VERSION = 1

Arrays = dict[str, np.ndarray]


def digest(*parts: object) -> str:
    """Return a short hash of arrays and plain values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(np.ascontiguousarray(part).data)
            part = part.shape
        hasher.update(json.dumps(part, sort_keys=True, default=str).encode())
    return hasher.hexdigest()[:24]


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Return what changes with a file. Tools can put the modification time back, but not the change time."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def signature(paths: Sequence[Path]) -> str:
    """Return a hash that changes when any of these files does."""
    with os_errors(DataError, "read", paths[0].parent, fix="Copy, download or prepare the data again."):
        return digest([(path.name, stamp(with_retries(path.stat))) for path in paths])


def entry(kind: str, *key: object) -> Path:
    """Return the place in the cache for this key."""
    return cache_dir() / kind / f"v{VERSION}-{digest(*key)}"


def load_arrays(place: Path, made_from: str) -> Arrays | None:
    """Return what `save_arrays` kept, or None if it is absent, damaged or made from something else."""
    with suppress(Exception), place.with_suffix(".npz").open("rb") as file, NpzFile(file) as stored:
        names = stored.files[1:]
        # NumPy believes an array's header before it sees the checksum.
        if not stored.zip.testzip() and stored["made_from"] == digest(made_from, names):  # type: ignore[union-attr]
            return {name: stored[name] for name in names}
    return None


def save_arrays(place: Path, made_from: str, arrays: Arrays) -> bool:
    """Store arrays, and return whether that worked. A full or read-only cache only costs time."""
    with suppress(OSError):
        with atomic_file(place.with_suffix(".npz"), durable=False) as file:
            np.savez(file, made_from=digest(made_from, list(arrays)), **arrays)  # type: ignore[arg-type]
        return True
    return False


def load_or_make(place: Path, made_from: str, make: Callable[[], Arrays]) -> Arrays:
    """Return the cached arrays, or else those of `make`, which are then cached."""
    arrays = load_arrays(place, made_from)
    if arrays is None:
        arrays = make()
        save_arrays(place, made_from, arrays)
    return arrays
