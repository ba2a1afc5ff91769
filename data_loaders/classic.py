"""Small datasets in the formats of MNIST and CIFAR-10, which are held in memory."""

import gzip
import hashlib
import io
import itertools
import math
import pickle
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tfglow.config.architecture import Size
from tfglow.config.problems import CIFAR_BATCHES, Loader, Problem
from tfglow.data_loaders import cache, held_out, tfds
from tfglow.data_loaders.convert.sources import MAX_MEMBER_BYTES, Archive, Content, reading
from tfglow.data_loaders.dataset import NO_PATCHES, SPARING_TEST, DataSettings, Source, data_homes
from tfglow.data_loaders.splits import ArraySplit
from tfglow.errors import DataError, UsageError
from tfglow.images.pictures import read_picture
from tfglow.images.resizing import Shape, require_grey_or_colour
from tfglow.system.communicator import Communicator, Phase, in_turns

SIDE = 32  # smaller images are padded to this, as in 2018
KEYS = ("train_images", "train_labels", "validation_images", "validation_labels")


def check(settings: DataSettings) -> dict[str, object]:
    if settings.size and max(settings.size) > SIDE:
        name = settings.problem.name
        raise UsageError(f"{name} is smaller than --image_size {settings.size}", fix=f"The most is {SIDE}.")
    require_grey_or_colour(settings.channels)
    return {}  # ranks may get the data from different files; its content is compared once it is open


def own_shape(settings: DataSettings, comm: Communicator) -> Shape:
    height, width, channels = settings.problem.stored_shape
    return height, width, channels


def open_source(settings: DataSettings, comm: Communicator) -> Source:
    problem, size = settings.problem, settings.size or Size(SIDE, SIDE)
    with comm.phase(Phase.DOWNLOADING, problem.name):
        arrays = in_turns(comm, lambda: _load(problem, _data_dir(settings, comm), comm))
    stored = problem.stored_shape[0]
    side = stored if size == (stored, stored) or (settings.patches and max(size) <= stored) else SIDE
    patch = size if settings.patches else None
    if patch == (side, side):
        comm.say(NO_PATCHES)
    train = ArraySplit("train", arrays["train_images"], arrays["train_labels"], side, patch)
    test = ArraySplit("test", arrays["validation_images"], arrays["validation_labels"], side, patch)
    splits, rule = {"train": train, "validation": test}, held_out.OWN
    if settings.spares_test:
        sides, rule = held_out.draw(held_out.keys_of(train.images), SPARING_TEST)
        splits = {name: train.subset(sides == name) for name in ("train", "validation")} | {"test": test}
    return Source(
        problem.name,
        splits,
        (*size, settings.channels or 3),
        str(arrays["fingerprint"]),
        problem.n_classes,
        problem.class_names,
        rule=rule,
        validates_on_test=not settings.spares_test,
        has_patches=settings.patches,
    )


def is_in(problem: Problem, data_dir: str) -> bool:
    """Return whether --data_dir holds the dataset: its own files, or a copy by tensorflow-datasets."""
    return bool(_find_files(problem, data_dir)) or tfds.is_in(problem.tfds_name, data_dir)


def _data_dir(settings: DataSettings, comm: Communicator) -> str:
    """Return --data_dir; or "" for a stored run that was trained on a copy outside it."""
    problem, data_dir = settings.problem, settings.data_dir
    if data_dir and settings.by_position and settings.trained_on and not is_in(problem, data_dir):
        elsewhere = _find_files(problem, "")
        if elsewhere:
            comm.say(
                f"{data_dir} does not hold {problem.name}: this run reads it from {elsewhere[0].parent}."
            )
            return ""
    return data_dir


def _load(problem: Problem, data_dir: str, comm: Communicator) -> cache.Arrays:
    """Return the arrays under KEYS, and their fingerprint. They are decoded once, and then cached."""
    paths = _find_files(problem, data_dir)
    if paths:
        read = _read_cifar if problem.loader is Loader.CIFAR else _read_mnist
        parts = read(paths, problem.stored_shape)
    else:
        prepared = tfds.prepare(problem.tfds_name, data_dir, comm)
        paths, parts = prepared.paths, _read_tfds(prepared, problem, comm)

    def decode() -> cache.Arrays:
        arrays = dict(zip(KEYS, parts, strict=True))
        return arrays | {"fingerprint": np.array(cache.digest(*arrays.values()))}

    return cache.load_or_make(cache.entry("arrays", paths), cache.signature(paths), decode)


def _find_files(problem: Problem, data_dir: str) -> list[Path]:
    """Return the dataset's own files, packed or not; none unless all are there."""
    homes = data_homes(data_dir)
    is_archive = data_dir and problem.loader is Loader.CIFAR and _is_file(homes[0])
    if is_archive and _is_cifar_archive(homes[0]):
        return homes
    folders = [home / name for home in homes for name in problem.folders]
    if data_dir:  # all MNISTs have the same file names, so loose files count only in a folder that was named
        folders.insert(0, homes[0])
    if problem.system_folder and not data_dir:
        folders.append(Path(problem.system_folder))
    choices = ([folder / name for name in names] for folder in folders for names in problem.file_sets)
    return next((paths for paths in choices if all(map(_is_file, paths))), [])


def _is_cifar_archive(path: Path) -> bool:
    """Return whether a file is named like CIFAR-10, or is a tar that starts like it."""
    if "cifar" in path.name.lower():
        return True
    with suppress(DataError):
        first = itertools.islice(Archive(path, is_tar=True).files(), 16)
        return any(PurePosixPath(name).stem in CIFAR_BATCHES for name, _ in first)
    return False


def _is_file(path: Path) -> bool:
    with reading(path):
        return path.is_file()


def _read_mnist(paths: list[Path], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    if paths[0].suffix == ".npz":  # as Keras keeps it
        with reading(paths[0]), np.load(paths[0]) as stored:
            arrays = [stored.get(name, np.empty(0)) for name in ("x_train", "y_train", "x_test", "y_test")]
    else:
        arrays = [_read_idx(path) for path in paths]
    for images, labels in (arrays[:2], arrays[2:]):
        with reading(paths[0].parent if len(paths) > 1 else paths[0]):
            if images.shape != (*labels.shape, *shape[:2]) or images.dtype != np.uint8 or not labels.size:
                raise ValueError(f"it has images {list(images.shape)} for labels {list(labels.shape)}")
        yield from (images[..., None], labels.astype(np.int64))


def _read_idx(path: Path) -> np.ndarray:
    with reading(path):
        data = _read_all(path)
        if data[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError("it is not an idx file of images or labels")
        start = 4 + 4 * data[3]
        shape = struct.unpack(f">{data[3]}I", data[4:start].ljust(start - 4, b"\xff"))
        if math.prod(shape) != len(data) - start:
            raise ValueError("its size disagrees with its header")
        return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _read_all(path: Path) -> bytes:
    """Return a file's bytes, unpacked if it is a gzip."""
    with path.open("rb") as file:
        is_packed = file.peek(2).startswith(b"\x1f\x8b")
        data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_MEMBER_BYTES + 1)
    if len(data) > MAX_MEMBER_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_MEMBER_BYTES:,} bytes")
    return data


def _read_cifar(paths: list[Path], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    batches: dict[str, np.ndarray] = {}
    for path in paths:
        loose = [(path.name, partial(_read_all, path))]
        with reading(path):
            for name, read in loose if len(paths) > 1 else Archive(path, is_tar=True).files():
                batch = PurePosixPath(name).name.removesuffix(".bin")
                if batch in CIFAR_BATCHES:
                    batches[batch] = _cifar_rows(name, read())
    lacking = [name for name in CIFAR_BATCHES if name not in batches]
    if lacking:
        raise DataError(f"{paths[0]} lacks {', '.join(lacking)}", fix="Copy or download it again.")
    for names in (CIFAR_BATCHES[:-1], CIFAR_BATCHES[-1:]):
        rows = np.concatenate([batches.pop(name) for name in names])
        yield np.ascontiguousarray(rows[:, 1:].reshape(-1, shape[2], *shape[:2]).transpose(0, 2, 3, 1))
        yield rows[:, 0].astype(np.int64)


def _cifar_rows(name: str, data: Content) -> np.ndarray:
    """Return a row for each image: its label, then 3,072 values, a colour at a time."""
    if not isinstance(data, bytes):
        raise ValueError(f"{name}: {data}")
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
    """An unpickler that can only build arrays. An ordinary one calls any function that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        array_builders = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        is_array = module.split(".")[0] == "numpy" and name in array_builders
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        if np.__version__ >= "2":
            module = module.replace("numpy.core", "numpy._core")
        return super().find_class(module, name)


def _read_tfds(prepared: tfds.Prepared, problem: Problem, comm: Communicator) -> Iterator[np.ndarray]:
    shape: Any = problem.stored_shape
    for split in ("train", "test"):
        if not prepared.counts.get(split):
            raise DataError(f"the prepared {prepared.name} has no {split} split", fix="Delete its folder.")
        images, labels = [], list[int]()
        for picture, label in prepared.examples(split):
            images.append(read_picture(picture, shape, name=f"{split} example {len(labels)}"))
            labels.append(label)
            comm.progress()
        order = np.argsort(_original_positions(split, len(images)))
        yield from (np.stack(images)[order], np.array(labels, np.int64)[order])


def _original_positions(split: str, count: int) -> list[int]:
    """Return where each stored example stood in the authors' files.

    TFDS sorts examples by a salted MD5 of that position. Undoing it makes every copy of a dataset the same
    data, so a run can move between them, and "the first 2,000 test images" means what it does elsewhere.
    """
    return sorted(
        range(count), key=lambda i: hashlib.md5(f"{split}{i}".encode(), usedforsecurity=False).digest()
    )
