"""Moving images through latent space: blends, and edits along the directions of attributes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tfglow.data_loaders.convert.arrays import stored_array
from tfglow.engine.overflow import Decoded
from tfglow.errors import DataError, UsageError, short_list
from tfglow.inference import classes, latent_files
from tfglow.inference.flow import Flow, decode_rows
from tfglow.inference.inputs import PathName, check_labels, check_path, check_switch, check_type, index_of
from tfglow.inference.pictures import output_file
from tfglow.ranges import check_number, check_whole
from tfglow.system.files import check_output_file
from tfglow.system.host import require_memory

LabelledBatches = Iterable[tuple[np.ndarray, np.ndarray]]  # images, and bool `[N, A]` attributes


class Encoded(NamedTuple):
    """The flat latents of one image, and the class under which they decode to it."""

    row: np.ndarray
    label: int


def class_matters(glow: Flow) -> bool:
    """Return whether blends and edits depend on the class.

    They do not if it only shifts and scales the top prior: straight lines then stay straight, so every
    class gives the same pictures.
    """
    return bool(glow.config.class_channels)


def blending_classes(glow: Flow, images: np.ndarray, labels: ArrayLike | None) -> np.ndarray:
    """Return the class under which to encode each image: the given one, or else its most likely one."""
    if labels is not None:
        return check_labels(labels, len(images), glow.config, glow.class_names)
    if class_matters(glow):
        return classes.likeliest(glow, images)
    return np.zeros(len(images), np.int32)


def attribute_class(glow: Flow, label: int | str | None) -> int:
    """Return the one class under which all images are encoded to find directions, and later to edit."""
    if label is not None:
        return int(check_labels(label, 1, glow.config, glow.class_names)[0])
    if class_matters(glow):
        raise UsageError(
            "this model's latents depend on the class, so a direction holds for one class",
            fix=f"Give --class, or label= in Python: one of {short_list(glow.class_names, 12)}.",
        )
    return 0


def to_rows(glow: Flow, images: np.ndarray, labels: ArrayLike) -> np.ndarray:
    """Return flat latents `[N, H*W*C]` that are known to decode to these images."""
    return glow.flatten(glow.encode(images, labels))


def to_ends(glow: Flow, images: np.ndarray, labels: np.ndarray) -> list[Encoded]:
    """Return the images as the ends of blends."""
    return list(map(Encoded, to_rows(glow, images, labels), labels.tolist()))


def blend(glow: Flow, start: Encoded, end: Encoded, fractions: np.ndarray) -> Decoded:
    """Return the images at these fractions of the straight line between two latents, and their classes."""
    fractions = fractions.astype(np.result_type(start.row, end.row))[:, None]
    rows = (1 - fractions) * start.row + fractions * end.row
    if start.label == end.label:
        return decode_rows(glow, rows, np.full(len(rows), start.label, np.int32))
    shares = np.zeros((len(rows), glow.config.n_classes), np.float32)
    shares[:, [start.label, end.label]] = np.hstack([1 - fractions, fractions])
    return decode_rows(glow, rows, shares)


def interpolate(glow: Flow, ends: Iterable[Encoded], steps: int) -> Iterator[Decoded]:
    """Yield batches of frames: each end's own image, and `steps` blends between each end and the next."""
    fractions = np.linspace(0, 1, steps + 2)
    for pair, (start, end) in enumerate(itertools.pairwise(ends)):
        for first in range(min(pair, 1), len(fractions), glow.batch_size):
            yield blend(glow, start, end, fractions[first : first + glow.batch_size])


def shifted(
    glow: Flow, rows: np.ndarray, label: int, shift: np.ndarray, fractions: np.ndarray
) -> Iterator[Decoded]:
    """Yield batches that hold, for each row in turn, the image of the row plus each fraction of `shift`."""
    count = len(rows) * len(fractions)
    for first in range(0, count, glow.batch_size):
        row, step = np.divmod(range(first, min(first + glow.batch_size, count)), len(fractions))
        moved = rows[row] + np.outer(fractions[step], shift).astype(rows.dtype)
        yield decode_rows(glow, moved, np.full(len(moved), label, np.int32))


@dataclass(frozen=True, eq=False)
class Attributes:
    """Named directions in the latent space of one model."""

    names: tuple[str, ...]
    directions: np.ndarray  # float32 [A, H*W*C], laid out as by `glow.flatten`
    counts: np.ndarray  # int64 [A, 2]: the pictures with and without each
    model: dict[str, Any]  # describes the model that found them

    def __post_init__(self) -> None:
        check_type("names", self.names, tuple | list, "a tuple of names")
        check_type("model", self.model, Mapping, "the `model` of other Attributes")
        for name, array in (("directions", self.directions), ("counts", self.counts)):
            check_type(name, array, np.ndarray, "an array")
            fits = array.ndim == 2 and len(array) == len(self.names) and array.dtype.kind in "iuf"
            if not fits or not np.isfinite(array).all():
                raise UsageError(f"{name} do not hold a row of finite numbers for each name")
        check_whole("the model's label", self.label)

    @property
    def label(self) -> int:
        """The class under which the directions were found. Edits are made under it too."""
        return self.model.get("label", 0)

    def save(self, path: PathName, overwrite: bool = False) -> None:
        """Write the `.npz` that `tfglow manipulate` and `tfglow demo` read."""
        path = check_path("path", path)
        check_switch("overwrite", overwrite)
        check_output_file(path, overwrite)
        with output_file(path) as file:
            header = latent_files.header("attributes", self.model, version=2 if self.label else 1)
            names = np.array(self.names)
            np.savez(file, header=header, names=names, directions=self.directions, counts=self.counts)

    @classmethod
    def load(cls, path: PathName) -> Self:
        """Return the attributes that `save` or `tfglow attributes` wrote."""
        path = check_path("path", path)
        with latent_files.read_errors(path, "attributes"):
            model, names, _ = latent_files.read_header(path, "attributes")
            directions = np.atleast_2d(stored_array(path, "directions").whole()).astype(np.float32)
            counts = stored_array(path, "counts").whole().reshape(-1, 2).copy()
        try:
            return cls(tuple(names), directions, counts, model)
        except UsageError as error:
            raise DataError(f"{path}: {error.summary}", fix="Make it again.") from None

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return several sets of attributes of one model as one set."""
        if not isinstance(parts, Sequence) or not parts or not all(isinstance(part, cls) for part in parts):
            raise UsageError("parts is not a list of Attributes", fix="Give one or more.")
        if len({part.directions.shape[1] for part in parts}) > 1:
            raise UsageError("the attributes belong to models of different shapes", fix="Use one model.")
        if len({part.label for part in parts}) > 1:
            raise UsageError("the attributes were found under different classes", fix="Use one --class.")
        names = tuple(name for part in parts for name in part.names)
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UsageError(f"two attributes are named {twice[0]}", fix="Make one with another --name.")
        directions = np.concatenate([part.directions for part in parts])
        return cls(names, directions, np.concatenate([part.counts for part in parts]), parts[0].model)

    def shift(self, strengths: Mapping[str, float]) -> np.ndarray:
        """Return the sum of the named directions, each times its strength, as float32 `[H*W*C]`."""
        check_type("strengths", strengths, Mapping, "a dict of names and numbers")
        total = np.zeros(self.directions.shape[1], np.float32)
        for name, strength in strengths.items():
            direction = self.directions[index_of(str(name), self.names)]
            total += check_number(f"the strength of {name}", strength) * direction
        return total


def find_attributes(glow: Flow, names: Sequence[str], batches: LabelledBatches, label: int) -> Attributes:
    """Return the mean latent with each attribute minus that without, where there are images of both kinds."""
    require_memory(48 * len(names) * glow.n_values, f"{len(names):,} attributes", "Choose some with --only.")
    sums = np.zeros((2, len(names), glow.n_values))
    counts = np.zeros((2, len(names)), np.int64)
    for images, has in batches:
        rows = glow.flatten(glow.encode(images, label, verify=False)).astype(np.float64)
        if not np.isfinite(rows).all():
            raise DataError("the model overflows on these pictures", fix="Try another checkpoint.")
        for side, chosen in enumerate((has, ~has)):
            sums[side] += chosen.T @ rows
            counts[side] += np.count_nonzero(chosen, axis=0)
    kept = np.flatnonzero(counts.min(axis=0)).tolist()
    if not kept:
        raise DataError(
            "a direction needs pictures with the attribute and pictures without it",
            short_list(f"{name} ({n} with, {m} without)" for name, n, m in zip(names, *counts, strict=True)),
            fix="Give pictures of both kinds.",
        )
    means = sums[:, kept] / counts[:, kept, None]
    directions = (means[0] - means[1]).astype(np.float32)
    model = latent_files.describe_model(glow) | {"label": label}
    return Attributes(tuple(names[index] for index in kept), directions, counts.T[kept], model)
