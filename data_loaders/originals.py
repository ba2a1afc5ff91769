"""MNIST, Fashion-MNIST and CIFAR-10 in the files that their authors publish."""

import gzip
import io
import math
import pickle
import struct
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tfglow.data_loaders.locations import data_homes
from tfglow.data_loaders.sources import reading

Arrays = dict[str, np.ndarray]
KEYS = ("train_images", "train_labels", "validation_images", "validation_labels")

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_IDX = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_SUBFOLDERS = {
    "mnist": ("mnist", "MNIST", "MNIST/raw"),
    "fashion_mnist": ("fashion_mnist", "fashion-mnist", "fashion", "FashionMNIST/raw"),
    "cifar10": ("", "cifar10", "cifar-10", "cifar-10-batches-bin", "cifar-10-batches-py"),
}


def find(problem: str, data_dir: str) -> list[Path]:
    """The dataset's own files, packed or not; none unless all are there."""
    homes = data_homes(data_dir)
    if data_dir and problem == "cifar10" and homes[0].is_file():
        return homes
    # Both MNISTs have the same file names, so loose files count only in a folder that was named.
    folders = [
        *(homes if data_dir else ()),
        *(home / name for home in homes for name in _SUBFOLDERS[problem]),
    ]
    if problem == "fashion_mnist" and not (data_dir and (homes[0] / problem).is_dir()):
        folders.append(DEBIAN_FASHION_MNIST)
    choices = ([folder / name for name in names] for folder in folders for names in _file_sets(problem))
    return next((paths for paths in choices if all(map(_is_file, paths))), [])


def read(problem: str, paths: list[Path]) -> Arrays:
    if problem == "cifar10":
        return dict(zip(KEYS, _read_cifar(paths), strict=True))
    if paths[0].suffix == ".npz":  # as Keras keeps it
        with reading(paths[0]), np.load(paths[0]) as stored:
            arrays = [stored.get(name, np.empty(0)) for name in ("x_train", "y_train", "x_test", "y_test")]
    else:
        arrays = [_read_idx(path) for path in paths]
    with reading(paths[0].parent if paths[1:] else paths[0]):
        for images, labels in (arrays[:2], arrays[2:]):
            if images.shape != (*labels.shape, 28, 28) or images.dtype != np.uint8 or not labels.size:
                raise ValueError(f"it has images {list(images.shape)} for labels {list(labels.shape)}")
    return {
        key: a[..., None] if "images" in key else a.astype(np.int64)
        for key, a in zip(KEYS, arrays, strict=True)
    }


def _file_sets(problem: str) -> list[list[str]]:
    if problem == "cifar10":
        unpacked = [[f"{name}{suffix}" for name in _CIFAR_BATCHES] for suffix in (".bin", "")]
        return [["cifar-10-binary.tar.gz"], ["cifar-10-python.tar.gz"], *unpacked]
    spellings = [[f"{name}.gz" for name in _IDX], list(_IDX), [name.replace("-idx", ".idx") for name in _IDX]]
    return [*spellings, [f"{problem}.npz"]]


def _is_file(path: Path) -> bool:
    with reading(path):
        return path.is_file()


def _read_idx(path: Path) -> np.ndarray:
    with reading(path):
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        if data[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError("it is not an idx file of images or labels")
        start = 4 + 4 * data[3]
        shape = struct.unpack(f">{data[3]}I", data[4:start].ljust(start - 4, b"\xff"))
        if math.prod(shape) != len(data) - start:
            raise ValueError("its size disagrees with its header")
        return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_cifar(paths: list[Path]) -> Iterator[np.ndarray]:
    batches: Arrays = {}
    for path in paths:
        with reading(path):
            files = _cifar_members(path) if len(paths) == 1 else [(path.name, path.read_bytes())]
            batches |= {name.removesuffix(".bin"): _cifar_rows(name, data) for name, data in files}
    with reading(paths[0]):
        if lacking := [name for name in _CIFAR_BATCHES if name not in batches]:
            raise ValueError(f"it lacks {', '.join(lacking)}")
    for names in (_CIFAR_BATCHES[:-1], _CIFAR_BATCHES[-1:]):
        rows = np.concatenate([batches.pop(name) for name in names])
        yield np.ascontiguousarray(rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        yield rows[:, 0].astype(np.int64)


def _cifar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name.removesuffix(".bin") in _CIFAR_BATCHES and (file := archive.extractfile(member)):
                yield name, file.read()


def _cifar_rows(name: str, data: bytes) -> np.ndarray:
    """Rows of a label and 3,072 values, a colour at a time."""
    if name.endswith(".bin"):
        if not data or len(data) % 3073:
            raise ValueError(f"{name} is truncated")
        return np.frombuffer(data, np.uint8).reshape(-1, 3073)
    try:
        batch = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        return np.column_stack([np.array(batch["labels"], np.uint8), batch["data"].reshape(-1, 3072)])
    except Exception as error:  # a damaged pickle raises anything
        raise ValueError(f"{name} is not a batch of CIFAR-10: {error}") from error


class _ArraysOnly(pickle.Unpickler):
    """A pickle can call any function. This one may only build arrays."""

    def find_class(self, module: str, name: str) -> Any:
        array_builders = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        is_array = module.split(".")[0] == "numpy" and name in array_builders
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        if np.__version__ >= "2":
            module = module.replace("numpy.core", "numpy._core")
        return super().find_class(module, name)
