"""Named arrays in a safetensors file, and their checksum."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from tfglow.errors import CheckpointError, UsageError
from tfglow.system.files import os_errors
from tfglow.system.host import require_memory

SYNC_BYTES = 128 * 2**20  # bounds the last fsync, during which no progress can be seen
_DTYPES = {"float64": "F64", "int64": "I64", "float32": "F32", "int32": "I32"}

Arrays = dict[str, np.ndarray]  # by 2018 name
OnProgress = Callable[[], None]  # called whenever a long read or write advances


class DamagedError(CheckpointError):
    """The bytes are not those that were written, so reading them again will not help."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(f"{path} is damaged: {fault}", fix="Use another checkpoint, or copy this one again.")

    def __reduce__(self) -> tuple[Any, ...]:  # errors are pickled on their way to the other ranks
        return CheckpointError, (self.summary,), self.__dict__


def checksum(arrays: Arrays, on_progress: OnProgress = lambda: None) -> str:
    """Return the SHA-256 of the names, types, shapes and values, whatever their layout in a file."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {','.join(map(str, array.shape))}\n".encode())
        digest.update(_bytes(array))
        on_progress()
    return digest.hexdigest()


def write_arrays(
    file: BinaryIO, arrays: Arrays, metadata: dict[str, str], on_progress: OnProgress = lambda: None
) -> None:
    """Write a safetensors file, one array at a time.

    The library's writer shows no progress, hides errno, and copies the arrays or makes the file private.
    """
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # keeps each one aligned
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        header[name] = dict(dtype=_DTYPES[array.dtype.name], shape=array.shape, data_offsets=[start, end])
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    unsynced = 0
    for name in names:
        unsynced += file.write(_bytes(arrays[name]))
        if unsynced >= SYNC_BYTES:
            os.fsync(file.fileno())
            unsynced = 0
        on_progress()


def read_arrays(path: Path, expected_checksum: str | None, on_progress: OnProgress) -> Arrays:
    arrays = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            arrays[name] = file.get_tensor(name)
            on_progress()
    if checksum(arrays, on_progress) != expected_checksum:
        raise DamagedError(path, "its checksum is wrong")
    return arrays


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a safetensors file. The library checks every size in its header against the file's length."""
    with os_errors(CheckpointError, "read", path):
        try:
            path.open("rb").close()  # the library reports a denied permission as a missing file
            require_memory(path.stat().st_size, f"the arrays in {path}", "Use a machine with more memory.")
            with safe_open(path, framework="np") as file:
                yield file
        except FileNotFoundError:
            raise DamagedError(path, "it is missing") from None
        except UsageError:
            raise
        except (SafetensorError, TypeError, AttributeError, ValueError) as error:  # NumPy may lack a type
            raise DamagedError(path, f"it is cut short, or is not a safetensors file ({error})") from None


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
