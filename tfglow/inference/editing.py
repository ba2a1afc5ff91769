"""Moving images through latent space: blends, and edits along the directions of attributes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tfglow.data_loaders.convert.arrays import stored_array
from tfglow.errors import DataError, UsageError, short_list
from tfglow.files import check_output_file
from tfglow.host import require_memory
from tfglow.inference import latent_files
from tfglow.inference.flow import Flow
from tfglow.inference.inputs import PathName, check_path, check_switch, check_type, index_of
from tfglow.inference.pictures import output_file
from tfglow.ranges import check_number

# Under one class for all, what tells the classes apart stays in the latents. If the class only moves the top
# prior, a blend or an edit gives the same picture whichever class that is.
COMMON_LABEL = 0

LabelledBatches = Iterable[tuple[np.ndarray, np.ndarray]]  # images, and bool `[N, A]` attributes


def to_rows(glow: Flow, images: np.ndarray) -> np.ndarray:
    """Return flat latents `[N, H*W*C]` that are known to decode to these images."""
    return glow.flatten(glow.encode(images, COMMON_LABEL))


def to_images(glow: Flow, rows: np.ndarray) -> np.ndarray:
    """Return the images of flat latents."""
    return glow.decode(glow.unflatten(rows), COMMON_LABEL)


def blend(glow: Flow, start: np.ndarray, end: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the images at these fractions of the straight line from one flat latent to another."""
    fractions = fractions.astype(np.result_type(start, end))[:, None]
    return to_images(glow, (1 - fractions) * start + fractions * end)


def interpolate(glow: Flow, rows: Iterable[np.ndarray], steps: int) -> Iterator[np.ndarray]:
    """Yield batches of frames: each row's own image, and `steps` blends between each row and the next."""
    fractions = np.linspace(0, 1, steps + 2)
    for pair, (start, end) in enumerate(itertools.pairwise(rows)):
        for first in range(min(pair, 1), len(fractions), glow.batch_size):
            yield blend(glow, start, end, fractions[first : first + glow.batch_size])


def shifted(glow: Flow, rows: np.ndarray, shift: np.ndarray, fractions: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, for each row in turn, the image of the row plus each fraction of `shift`."""
    count = len(rows) * len(fractions)
    for first in range(0, count, glow.batch_size):
        row, step = np.divmod(range(first, min(first + glow.batch_size, count)), len(fractions))
        yield from to_images(glow, rows[row] + np.outer(fractions[step], shift).astype(rows.dtype))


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

    def save(self, path: PathName, overwrite: bool = False) -> None:
        """Write the `.npz` that `tfglow manipulate` and `tfglow demo` read."""
        path = check_path("path", path)
        check_switch("overwrite", overwrite)
        check_output_file(path, overwrite)
        with output_file(path) as file:
            header, names = latent_files.header("attributes", self.model), np.array(self.names)
            np.savez(file, header=header, names=names, directions=self.directions, counts=self.counts)

    @classmethod
    def load(cls, path: PathName) -> Self:
        """Return the attributes that `save` or `tfglow attributes` wrote."""
        path = check_path("path", path)
        with latent_files.read_errors(path, "attributes"):
            model, names = latent_files.read_header(path, "attributes")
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


def find_attributes(glow: Flow, names: Sequence[str], batches: LabelledBatches) -> Attributes:
    """Return the mean latent with each attribute minus that without, where there are images of both kinds."""
    require_memory(48 * len(names) * glow.n_values, f"{len(names):,} attributes", "Choose some with --only.")
    sums = np.zeros((2, len(names), glow.n_values))
    counts = np.zeros((2, len(names)), np.int64)
    for images, has in batches:
        rows = glow.flatten(glow.encode(images, COMMON_LABEL, verify=False)).astype(np.float64)
        if not np.isfinite(rows).all():
            raise DataError("the model overflows on these pictures", fix="Try --ema, or another checkpoint.")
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
    directions, model = (means[0] - means[1]).astype(np.float32), latent_files.describe_model(glow)
    return Attributes(tuple(names[index] for index in kept), directions, counts.T[kept], model)
