"""Files of latents and of attribute directions, written and read in bounded memory."""

import itertools
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from tfglow.data_loaders.convert.arrays import stored_array
from tfglow.engine.overflow import Decoded, join
from tfglow.errors import DataError, TfglowError
from tfglow.images.tiles import TILE
from tfglow.inference.faults import naming
from tfglow.inference.flow import Flow, batch_ranges, decode_rows
from tfglow.inference.framing import Frames, view_batches, windows
from tfglow.inference.inputs import Precision, check_labels
from tfglow.inference.outputs import output_file
from tfglow.inference.reader import PictureFiles, Reader
from tfglow.system.files import format_header, has_format, os_errors
from tfglow.system.host import require_memory

VERSION = 2  # a file that needs nothing new is written as version 1
Rows = Iterator[tuple[int, np.ndarray]]  # the rows of z, with their numbers
MADE_BY = {
    "latents": "Give a file that `tfglow encode` wrote.",
    "attributes": "Give a file that `tfglow attributes` wrote.",
}


def describe_model(glow: Flow) -> dict[str, Any]:
    """Return what a file stores to recognise its model, and to tell a person which one it was."""
    return {
        "fingerprint": glow.fingerprint(),
        "source": os.path.abspath(glow.source),
        "step": int(glow.step),
        "ema": bool(glow.ema),
        "n_bits": glow.config.n_bits,
        "image_shape": list(glow.image_shape),
        "latent_shapes": [list(shape) for shape in glow.latent_shapes],
    }


def check_model(made: dict[str, Any] | None, n_values: int, glow: Flow, what: str, any_model: bool) -> None:
    """Refuse latents of `n_values` values that another model `made`: they would decode to wrong pictures."""
    here = describe_model(glow)
    made = made or here
    both = (f"made with: {_summary(made)}", f"this one:  {_summary(here)}")
    if made.get("latent_shapes") != here["latent_shapes"]:
        shapes = f"latents of {made.get('latent_shapes')} against {here['latent_shapes']}"
        raise DataError(f"{what} belongs to a model of another shape", *both, shapes, fix="Use that model.")
    if n_values != glow.n_values:
        summary = f"{what} has {n_values} values for each picture, and this model {glow.n_values}"
        raise DataError(summary, fix="Use the model that made it.")
    if made.get("fingerprint") != here["fingerprint"] and not any_model:
        ema = "" if made.get("ema") == glow.ema else " with --no-ema" if glow.ema else " with --ema"
        fix = f"Use that model{ema}, make it again with this one, or add --any_model to go on regardless."
        raise DataError(f"{what} belongs to another model", *both, fix=fix)


def _summary(model: dict[str, Any]) -> str:
    weights = "averaged weights" if model.get("ema") else "weights"
    return f"{model.get('source')}, step {model.get('step')}, {weights} {str(model.get('fingerprint'))[:8]}"


# Writing


def header(kind: str, model: dict[str, Any], version: int) -> np.ndarray:
    """Return the `header` array of a file of "latents" or "attributes"."""
    return np.array(json.dumps(format_header(f"tfglow-{kind}", version) | {"model": model}))


def start_array(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Write the header of a .npy file, after which the caller writes the rows' bytes."""
    npy.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


def write_latents(
    glow: Flow, reader: Reader, files: PictureFiles, label: int, path: Path, dtype: Precision
) -> int:
    """Encode the pictures into a .npz, and return how many could be read. A tiled one has several rows."""
    sizes, n_rows = {}, 0

    def frames() -> Frames:
        for index, frame in reader.frames(files, f"encoding in {dtype.__name__}"):
            sizes[index] = frame.shape[:2]
            yield index, frame

    # The array's header needs the count, and that is known only when every picture has been tried.
    with output_file(path) as file, tempfile.TemporaryFile(dir=path.parent) as rows:
        for views in view_batches(glow, frames(), reader.fit):
            with naming([files.paths[owner] for owner in views.owners]):
                rows.write(glow.flatten(glow.encode(views.images, label, dtype=dtype)).tobytes())
            n_rows += len(views.images)
        names, is_tiled = files.short_names(), n_rows > len(sizes)
        arrays: dict[str, Any] = {
            "header": header("latents", describe_model(glow), version=2 if is_tiled else 1),
            "names": np.array([names[index] for index in sizes]),
            "labels": np.full(len(sizes), label, np.int32),
        }
        if is_tiled:
            arrays["sizes"] = np.array(list(sizes.values()), np.int64)
        np.savez(file, **arrays)
        with zipfile.ZipFile(file, "a") as archive, archive.open("z.npy", "w", force_zip64=True) as entry:
            start_array(entry, (n_rows, glow.n_values), dtype)
            rows.seek(0)
            shutil.copyfileobj(rows, entry)
    return len(sizes)


# Reading. np.load would allocate whatever a header says, and cannot stream from a .npz.


@contextmanager
def read_errors(path: Path, kind: str) -> Iterator[None]:
    """Turn any failure to read a file of "latents" or "attributes" into a DataError."""
    try:
        with os_errors(DataError, "read", path, fix=MADE_BY[kind]):
            yield
    except TfglowError:
        raise
    except Exception as error:  # zipfile and NumPy raise nearly every built-in exception on damaged files
        summary = f"{path} is damaged, or not a file of {kind}"
        raise DataError(summary, str(error)[:200], fix=MADE_BY[kind]) from error


def read_header(path: Path, kind: str) -> tuple[dict[str, Any], list[str], int]:
    """Return the model's description, the names and the version of a .npz, after checking its format."""
    zipfile.ZipFile(path).close()  # so that a file of another kind is called that
    found = json.loads(str(stored_array(path, "header").whole()))
    if not has_format(found, f"tfglow-{kind}", VERSION, path):
        holds = found["format"].removeprefix("tfglow-")
        raise DataError(f"{path} holds {holds}, not {kind}", fix=MADE_BY[kind])
    names = [str(name) for name in stored_array(path, "names").whole().astype(str)]
    return dict(found["model"]), names, int(found["version"])


class LatentFile:
    """The .npz of `write_latents`, or a bare .npy of flat latents, which has no names, labels or model."""

    def __init__(self, path: Path) -> None:
        self.path, self.model, self.names, self.labels = path, None, None, None
        self.sizes: list[list[int]] = []  # the pictures' heights and widths, if they were cut into tiles
        with read_errors(path, "latents"), path.open("rb") as file:
            is_bare = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
            version = 1
            if not is_bare:
                self.model, self.names, version = read_header(path, "latents")
                self.labels = stored_array(path, "labels").whole()
            self.z = stored_array(path, "" if is_bare else "z")
            if self.z.dtype.kind != "f" or len(self.z.shape) != 2 or min(self.z.shape) < 1:
                raise ValueError(f"z is {self.z.dtype} {list(self.z.shape)}, not floats [N, H*W*C]")
            if self.model is not None and version > 1:
                self.sizes = self._read_sizes(self.model["image_shape"][:2])
            if self.labels is not None and not len(self) == len(self.names or ()) == len(self.labels):
                counts = f"{len(self)} latents, {len(self.names or ())} names and {len(self.labels)} labels"
                fix = "When you add or remove rows of z, do the same in names and labels."
                raise DataError(f"{path} has {counts}", fix=fix)

    def __len__(self) -> int:
        """Return the number of pictures."""
        return len(self.sizes) or self.z.shape[0]

    def decode(self, glow: Flow, label: int | None = None) -> Iterator[Decoded]:
        """Yield the images a batch at a time, or tiled ones singly. `label` replaces the stored ones."""
        labels = check_labels(self.labels if label is None else label, len(self), glow.config)
        stored = enumerate(self.z.rows())
        if self.sizes:
            for size, own_label in zip(self.sizes, labels, strict=True):
                yield self._joined(glow, stored, size, own_label)
        else:
            for part in batch_ranges(glow, len(self)):
                yield self._decode_next(glow, stored, labels[part])

    def _read_sizes(self, tile: list[int]) -> list[list[int]]:
        sizes = stored_array(self.path, "sizes").whole()
        if sizes.dtype.kind not in "iu" or sizes.shape[1:] != (2,) or (sizes < tile).any():
            raise ValueError(f"sizes does not hold heights and widths of at least {tile}")
        n_tiles = np.ceil(sizes / tile).prod(axis=1).sum()
        if n_tiles != self.z.shape[0]:
            raise ValueError(f"z has {self.z.shape[0]} rows, and its pictures have {n_tiles:.0f} tiles")
        return sizes.tolist()

    def _joined(self, glow: Flow, stored: Rows, size: list[int], label: int) -> Decoded:
        """Return the next picture, put together from its tiles."""
        shape = (*size, glow.image_shape[2])
        require_memory(16 * math.prod(shape), f"a picture of {size[0]}x{size[1]}", "")
        picture = np.empty(shape, glow.config.units.dtype)
        places = list(windows(size, glow.image_shape, TILE))
        batches = (np.full(len(part), label, np.int32) for part in batch_ranges(glow, len(places)))
        tiles = join([self._decode_next(glow, stored, labels) for labels in batches])
        for window, tile in zip(places, tiles.images, strict=True):
            picture[window.seen] = tile
        return Decoded(picture[None], tiles.scales.min(keepdims=True))

    def _decode_next(self, glow: Flow, stored: Rows, labels: np.ndarray) -> Decoded:
        """Return the images of the next rows, one for each label."""
        with read_errors(self.path, "latents"):
            numbered = list(itertools.islice(stored, len(labels)))
            for number, row in numbered:
                if not np.isfinite(row).all():
                    raise ValueError(f"row {number} of z holds NaN or infinity")
        return decode_rows(glow, np.stack([row for _, row in numbered]), labels)
