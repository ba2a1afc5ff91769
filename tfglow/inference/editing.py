"""Moving images through latent space: blends, and edits along the directions of attributes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tfglow.data_loaders.convert.arrays import stored_array
from tfglow.engine.overflow import Decoded
from tfglow.errors import DataError, UsageError, short_list
from tfglow.inference import classes, latent_files
from tfglow.inference.faults import naming
from tfglow.inference.flow import Flow, batch_ranges, decode_rows
from tfglow.inference.inputs import PathName, check_labels, check_path, check_switch, check_type, index_of
from tfglow.inference.outputs import output_file
from tfglow.ranges import check_number
from tfglow.system.files import check_output_file
from tfglow.system.host import require_memory

LabelledBatches = Iterable[tuple[np.ndarray, np.ndarray]]  # images, and bool `[N, A]` attributes


class Encoded(NamedTuple):
    """The flat latents of one image, and the class under which they decode to it."""

    row: np.ndarray
    label: int


def encode_one(glow: Flow, image: np.ndarray, label: ArrayLike | None, name: object) -> Encoded:
    """Return an image's latents under its class: by default, its most likely one.

    The class matters only if the couplings see it. If it only shifts and scales the top prior, straight
    lines stay straight, so every class gives the same pictures.
    """
    if label is None:
        label = classes.likeliest(glow, [image]) if glow.config.class_channels else 0
    labels = check_labels(label, 1, glow.config, glow.class_names)
    with naming([name]):
        return Encoded(glow.flatten(glow.encode(image[None], labels))[0], int(labels[0]))


def attribute_class(glow: Flow, label: int | str | None) -> int:
    """Return the one class under which all images are encoded to find directions, and later to edit."""
    if label is not None:
        return int(check_labels(label, 1, glow.config, glow.class_names)[0])
    if glow.config.class_channels:
        raise UsageError(
            "this model's latents depend on the class, so a direction holds for one class",
            fix=f"Give --class, or label= in Python: one of {short_list(glow.class_names, 12)}.",
        )
    return 0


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
    for part in batch_ranges(glow, len(rows) * len(fractions)):
        row, step = np.divmod(part, len(fractions))
        moved = rows[row] + np.outer(fractions[step], shift).astype(rows.dtype)
        yield decode_rows(glow, moved, np.full(len(moved), label, np.int32))


@dataclass(frozen=True, eq=False)
class Attributes:
    """Named directions in the latent space of one model."""

    names: tuple[str, ...]
    directions: np.ndarray  # float32 [A, H*W*C], laid out as by `glow.flatten`
    counts: np.ndarray  # int64 [A, 2]: the pictures with and without each
    model: dict[str, Any]  # describes the model that found them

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
            if not isinstance(model.get("label", 0), int):
                raise ValueError("its label is not a whole number")
            if not len(names) == len(directions) == len(counts) or directions.ndim != 2:
                raise ValueError("it does not hold a direction and two counts for each name")
            if not np.isfinite(directions).all():
                raise ValueError("its directions hold NaN or infinity")
        return cls(tuple(names), directions, counts, model)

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
