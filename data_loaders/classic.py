"""MNIST, Fashion-MNIST and CIFAR-10, which are held in memory."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfglow.config import Settings, Size
from tfglow.data_loaders import augment, cache, originals, tfds
from tfglow.data_loaders.dataset import SPLITS, Augmentation, Source
from tfglow.data_loaders.originals import Arrays
from tfglow.data_loaders.turns import in_turns
from tfglow.errors import DataError, UsageError
from tfglow.images import pad, read_picture, require_grey_or_colour
from tfglow.team import Phase, Team

SIDE, MNIST_SIDE = 32, 28
CLASS_NAMES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
        "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ),
    "cifar10": ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
}  # fmt: skip
_AUGMENTATIONS: dict[tuple[str, int], Augmentation] = {
    ("mnist", 1): augment.shift,
    ("mnist", 2): augment.shift,
    ("cifar10", 1): augment.shift,
    ("cifar10", 2): augment.distort,
}


@dataclass(frozen=True)
class ArraySplit:
    name: str
    images: np.ndarray
    labels: np.ndarray
    side: int

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = self.images[indices]
        if images.shape[1] != self.side:
            images = pad(images, self.side, self.side)
        return images, self.labels[indices]

    def attributes(self, indices: np.ndarray) -> None:
        return None

    def locate(self, index: int) -> str:
        return f"{self.name} image {index}"


def check(settings: Settings) -> dict[str, object]:
    if max(size := settings.size or ()) > SIDE:
        raise UsageError(
            f"{settings.problem} is smaller than --image_size {size}", fix=f"The most is {SIDE}."
        )
    require_grey_or_colour(settings.channels)
    return {}  # ranks may get the data from different files; its content is compared once it is open


def open_source(settings: Settings, team: Team) -> Source:
    problem, size = settings.problem, settings.size or Size(SIDE, SIDE)
    with team.phase(Phase.DOWNLOADING, problem):
        arrays = in_turns(team, lambda: _load(settings, team))
    side = MNIST_SIDE if problem != "cifar10" and size == (MNIST_SIDE, MNIST_SIDE) else SIDE
    return Source(
        problem,
        {s: ArraySplit(f"{problem} {s}", arrays[f"{s}_images"], arrays[f"{s}_labels"], side) for s in SPLITS},
        image_shape=(*size, settings.channels or 3),
        fingerprint=str(arrays["fingerprint"]),
        n_classes=len(CLASS_NAMES[problem]),
        class_names=CLASS_NAMES[problem],
        augment=_AUGMENTATIONS.get((problem, settings.dal)),
    )


def _load(settings: Settings, team: Team) -> Arrays:
    problem = settings.problem
    if paths := originals.find(problem, settings.data_dir):
        return _cached(paths, cache.signature(paths), lambda: originals.read(problem, paths))
    prepared = tfds.prepare(problem, settings.data_dir, team)
    return _cached(prepared.files, prepared.signature(), lambda: _decode(prepared, team))


def _cached(key: object, signature: str, read: Callable[[], Arrays]) -> Arrays:
    place = cache.entry("arrays", key)
    if (arrays := cache.load_arrays(place, signature)) is None:
        arrays = read()
        arrays["fingerprint"] = np.array(cache.digest(*(arrays[key] for key in originals.KEYS)))
        cache.save_arrays(place, signature, arrays)
    return arrays


def _decode(prepared: tfds.Prepared, team: Team) -> Arrays:
    shape = (SIDE, SIDE, 3) if prepared.name == "cifar10" else (MNIST_SIDE, MNIST_SIDE, 1)
    arrays: Arrays = {}
    for split, theirs in zip(SPLITS, ("train", "test"), strict=True):
        if not (count := prepared.counts.get(theirs, 0)):
            raise DataError(f"the prepared {prepared.name} has no {theirs} split", fix="Delete its folder.")
        images = arrays[f"{split}_images"] = np.empty((count, *shape), np.uint8)
        labels = arrays[f"{split}_labels"] = np.empty(count, np.int64)
        for (picture, label), index in zip(
            prepared.examples(theirs), _first_places(theirs, count), strict=False
        ):
            images[index], labels[index] = read_picture(picture, shape, name=f"{theirs} image {index}"), label
            team.progress()
    return arrays


def _first_places(split: str, count: int) -> list[int]:
    """Where each stored example stood in the authors' files.

    TFDS sorts examples by a salted MD5 of that place. Undoing it makes every copy of a dataset the same
    data, so a run can move between them, and "the first 2,000 test images" means what it does elsewhere.
    """
    return sorted(
        range(count), key=lambda i: hashlib.md5(f"{split}{i}".encode(), usedforsecurity=False).digest()
    )
