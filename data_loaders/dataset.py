"""What the loaders are asked for, what they return, and the batches that training reads from it."""

import math
import os
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from tfglow.communicator import Communicator
from tfglow.config import Settings, Size
from tfglow.data_loaders import augment, order
from tfglow.errors import DataError, UsageError
from tfglow.host import require_memory
from tfglow.images import Shape, fit_images
from tfglow.problems import Problem, get_problem
from tfglow.units import PICTURES, SAMPLED_VALUES, Units, ValueSurvey

SPLITS = ("train", "validation")
NO_PATCHES = "warning: --augment crop has no effect: the images are no larger than --image_size"
SURVEYED = 256  # images whose values are looked at
DRAWS = 9  # random numbers for each image: two place a crop, the rest augment it


@dataclass(frozen=True)
class DataSettings:
    """The settings that the loaders need; see `Settings`."""

    problem: Problem
    category: str
    data_dir: str
    size: Size | None
    channels: int
    n_y: int
    ycond: bool
    pmap: int
    trained_on: str | None  # see `open_data`
    patches: bool = False  # --augment crop
    value_range: str = ""
    read_as: str = "auto"

    @classmethod
    def of(cls, settings: Settings, trained_on: str | None = None) -> Self:
        plain = ("category", "data_dir", "size", "channels", "n_y", "ycond", "pmap", "value_range", "read_as")
        values = {name: getattr(settings, name) for name in plain}
        patches = "crop" in settings.augment
        return cls(get_problem(settings.problem), trained_on=trained_on, patches=patches, **values)


def data_homes(data_dir: str) -> list[Path]:
    """Return the folders in which to look for data: --data_dir, or else $TFGLOW_DATA and ./data."""
    chosen = [data_dir] if data_dir else [os.environ.get("TFGLOW_DATA"), "data"]
    return [Path(os.path.abspath(os.path.expanduser(place))) for place in chosen if place]


def warn_if_elsewhere(found: Path, data_dir: str, comm: Communicator) -> None:
    """Say so if --data_dir was given, and the data was found outside it."""
    if data_dir and not found.is_relative_to(data_homes(data_dir)[0]):
        comm.say(f"warning: --data_dir {data_dir} does not hold the data: using the copy in {found.parent}")


class Batch(NamedTuple):
    """Images with their labels and their dequantisation noise."""

    images: np.ndarray  # [N,H,W,C], in the data's own type
    labels: np.ndarray  # int32 [N]
    noise: np.ndarray  # float32 [N,H,W,C], in [0, 2^-bits)


class Split(Protocol):
    """Stored images, read by number from any thread."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return images and labels. `corners`, `[N,2]` in `[0,1)`, place random crops, if there are any."""

    def attributes(self, indices: np.ndarray) -> np.ndarray | None:
        """Return bool `[N,A]`, or None if the data has no attributes."""

    def locate(self, index: int) -> str:
        """Return where a user finds this image."""


def typical_shape(shapes: Iterable[Shape]) -> Shape:
    """Return the median height and width of some images, and the most channels that any has."""
    heights, widths, channels = zip(*shapes, strict=True)
    return statistics.median_low(heights), statistics.median_low(widths), max(channels)


@dataclass(frozen=True)
class Source:
    """Opened data, as a loader returns it."""

    name: str
    splits: Mapping[str, Split]
    image_shape: Shape
    fingerprint: str
    n_classes: int = 0
    class_names: tuple[str, ...] = ()
    attribute_names: tuple[str, ...] = ()
    units: Units = PICTURES
    extremes: tuple[float, ...] = ()  # the least and the greatest value, where they are known


class Dataset:
    """The training stream and the validation set. Every method is safe from any thread."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._seed, self._n_bits = source, settings.seed, settings.n_bits_x
        self._augmentations = get_problem(settings.problem).augmentations[: settings.dal]
        self._has_patches = "crop" in settings.augment
        self._turns = {"flip", "rotate90"}.intersection(settings.augment.split(","))
        self.image_shape = source.image_shape
        self.units = settings.for_values(source.units).units
        self.fingerprint = source.fingerprint
        self.class_names = source.class_names
        self.attribute_names = source.attribute_names
        self.n_classes = settings.n_y or source.n_classes
        self.n_train = self.split_size("train")
        stored = self.split_size("validation")
        self.n_validation = stored if settings.n_test < 0 else min(stored, settings.n_test)

    def describe(self) -> str:
        """Return one line with the data's name, counts and shape."""
        shape = "x".join(map(str, self.image_shape))
        classes = f", {self.n_classes:,} classes" if self.n_classes > 1 else ""
        values = "" if self.units == PICTURES else f", {self.units} at {self._n_bits} bits"
        counts = f"{self.n_train:,} training and {self.n_validation:,} validation images"
        return f"{self._source.name}: {counts} of {shape}{values}{classes}"

    def value_losses(self) -> list[str]:
        """Return a sentence for each way in which the model's levels lose values, as some images show."""
        if self.units == PICTURES:
            return []
        count = min(self.n_train, SURVEYED, max(1, 4 * SAMPLED_VALUES // math.prod(self.image_shape)))
        corners = order.uniform_at(range(count), 2, 0, order.Stream.DRAWS)
        images, _ = self._source.splits["train"].read(np.arange(count) * self.n_train // count, corners)
        survey = ValueSurvey(count, self.units)
        for image in images:
            survey.add(image)
        survey.least, survey.most = self._source.extremes or (survey.least, survey.most)
        return survey.losses(self.units, self._n_bits)

    def train_batch(self, positions: range) -> Batch:
        """Return these positions of the endless, shuffled, augmented stream."""
        self._require_memory(positions)
        indices = order.records_at(positions, self.n_train, self._seed)
        return self._batch("train", indices, positions, augmented=True)

    def validation_batch(self, indices: range) -> Batch:
        """Return these validation images."""
        return self.split_batch("validation", indices)

    def calibration_batch(self, count: int) -> Batch:
        """Return up to `count` validation images; with --augment crop, several patches of each if need be."""
        stored = self.split_size("validation")
        count = count if self._has_patches else min(count, stored)
        return self._batch("validation", np.arange(count) * stored // count, range(count), augmented=False)

    def split_batch(self, split: str, indices: range) -> Batch:
        """Return images in their stored order, not augmented."""
        numbers = self._checked(split, indices)
        self._require_memory(indices)
        return self._batch(split, numbers, indices, augmented=False)

    def split_size(self, split: str) -> int:
        """Return the number of images in `train` or `validation`."""
        if split not in SPLITS:
            raise UsageError(f"there is no split {split!r}", fix=f"Use {' or '.join(SPLITS)}.")
        return len(self._source.splits[split])

    def split_attributes(self, split: str, indices: range) -> np.ndarray | None:
        """Return bool `[N,A]` in the order of `attribute_names`, or None if the records have none."""
        found = self._source.splits[split].attributes(self._checked(split, indices))
        return None if found is None else found[:, : len(self.attribute_names) or None]

    def _checked(self, split: str, indices: range) -> np.ndarray:
        size = self.split_size(split)
        if indices.step != 1 or (indices and not 0 <= indices.start < indices.stop <= size):
            raise IndexError(f"{indices} is not a run of the {size} {split} images")
        return np.arange(indices.start, indices.stop)

    def _require_memory(self, positions: range) -> None:
        count = positions.stop - positions.start
        needed = count * (7 * math.prod(self.image_shape) + 16 * DRAWS)  # pixels, noise and random bits
        if needed > 2**30:  # asking at every step would cost time
            require_memory(needed, f"a batch of {count:,} images", "Use a smaller batch.")

    def _batch(self, name: str, indices: np.ndarray, positions: range, augmented: bool) -> Batch:
        split, number = self._source.splits[name], SPLITS.index(name)
        noise = order.noise_at(positions, self.image_shape, self._n_bits, self._seed, number)
        if not positions:
            return Batch(np.empty(noise.shape, self.units.dtype), np.empty(0, np.int32), noise)
        draws = order.uniform_at(positions, DRAWS, self._seed, order.Stream.DRAWS, number)
        images, labels = split.read(indices, draws[:, :2])
        self._check_labels(split, indices, labels)
        if augmented and self._augmentations:
            images = getattr(augment, self._augmentations[-1])(images, draws[:, 2:])
        images = self.units.clip(fit_images(images, self.image_shape))
        if augmented and self._turns:
            images = self._turned(images, positions)
        return Batch(images, labels.astype(np.int32), noise)

    def _turned(self, images: np.ndarray, positions: range) -> np.ndarray:
        """Return the images flipped and rotated, as --augment asks."""
        mirror, angle = order.uniform_at(positions, 2, self._seed, order.Stream.TURNS).T
        if "flip" in self._turns:
            images = augment.flip(images, mirror)
        if "rotate90" in self._turns:
            images = augment.rotate90(images, angle)
        return images

    def _check_labels(self, split: Split, indices: np.ndarray, labels: np.ndarray) -> None:
        wrong = np.flatnonzero((labels < 0) | (labels >= self.n_classes))
        if self.n_classes and wrong.size:
            label = int(labels[wrong[0]])
            more = f"Give --n_y {label + 1} or more, or correct" if label > 0 else "Correct"
            raise DataError(
                f"the label {label} is outside the {self.n_classes} classes (0 to {self.n_classes - 1})",
                split.locate(int(indices[wrong[0]])),
                fix=f"{more} the label.",
            )
