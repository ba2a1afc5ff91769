"""Images that are held in arrays: MNIST, CIFAR-10, and those that `glow.fit` is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tfglow.communicator import Communicator
from tfglow.config import Settings, Size
from tfglow.data_loaders import augment, cache
from tfglow.data_loaders.convert.layout import evenly_held_out
from tfglow.data_loaders.dataset import NO_PATCHES, SPLITS, Source
from tfglow.errors import DataError
from tfglow.images import pad
from tfglow.units import Units


@dataclass(frozen=True)
class ArraySplit:
    """A split in memory; see `dataset.Split`."""

    name: str
    images: np.ndarray
    labels: np.ndarray
    padded_side: int = 0  # the images are centred on black of this size
    patch: Size | None = None  # and then patches of this size are cut out

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = self.images[indices]
        if self.padded_side:
            images = pad(images, self.padded_side, self.padded_side)
        if self.patch:
            pairs = zip(images, corners, strict=True)
            images = np.stack([augment.patch(image, corner, *self.patch) for image, corner in pairs])
        return images, self.labels[indices]

    def attributes(self, indices: np.ndarray) -> None:
        return None

    def locate(self, index: int) -> str:
        return f"{self.name} image {index}"


@dataclass(frozen=True)
class ArrayData:
    """The splits that a caller gives in place of those which the settings name."""

    train: ArraySplit | None = None
    validation: ArraySplit | None = None
    class_names: tuple[str, ...] = ()

    def open(self, settings: Settings, comm: Communicator, stored: Callable[[], Source]) -> Source:
        """Return the `stored` data, if it is needed, with these splits in it. All ranks give the same."""
        if self.train is None and self.validation is None:
            return stored()
        size = settings.known_size
        patch = size if "crop" in settings.augment else None
        given = {name: replace(split, patch=patch) for name, split in self._splits(comm).items()}
        fingerprint = cache.digest(
            *(array for split in given.values() for array in (split.images, split.labels))
        )
        if len(set(comm.allgather(fingerprint))) > 1:
            fix = "Give every rank all the images, in the same order: each takes its own share of a batch."
            raise DataError("the ranks were given different images or labels", fix=fix)
        if self.train is None:
            source = stored()
            if (dtype := given["validation"].images.dtype) != source.units.dtype:
                summary = f"the validation images are {dtype}, and the data {source.units.dtype}"
                raise DataError(summary, fix="Give both in one type.")
            comm.say(
                f"warning: the data's own {len(source.splits['validation']):,} validation images are not used"
            )
            return replace(
                source, splits={**source.splits, **given}, fingerprint=source.fingerprint + fingerprint
            )
        if patch == self.train.images.shape[1:3]:
            comm.say(NO_PATCHES)
        n_classes = 1 + max(int(split.labels.max()) for split in given.values()) if settings.ycond else 0
        shape, names = (*size, settings.channels), self.class_names
        arrays = [split.images for split in given.values()]
        extremes = min(each.min().item() for each in arrays), max(each.max().item() for each in arrays)
        units = Units.covering(self.train.images.dtype.name, *extremes)
        return Source(
            "an array", given, shape, fingerprint, max(n_classes, len(names)), names, (), units, extremes
        )

    def _splits(self, comm: Communicator) -> dict[str, ArraySplit]:
        train = self.train
        if train is None or self.validation is not None:
            return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}
        kept, held = evenly_held_out(len(train))
        if not len(held):
            comm.say("There is only one image: it is used for validation too.")
            return {"train": train, "validation": train}
        comm.say(f"No validation images were given: holding out {len(held):,} of the {len(train):,}.")
        parts = {"train": kept, "validation": held}
        return {
            name: ArraySplit(name, train.images[rows], train.labels[rows]) for name, rows in parts.items()
        }
