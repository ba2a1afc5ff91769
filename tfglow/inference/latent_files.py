"""Files of latents and of attribute directions, written and read in bounded memory."""

import itertools
import json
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
from tfglow.errors import DataError, TfglowError
from tfglow.files import format_header, has_format, os_errors
from tfglow.inference.faults import naming
from tfglow.inference.flow import Flow
from tfglow.inference.inputs import Precision, check_labels
from tfglow.inference.pictures import PictureFiles, output_file

VERSION = 1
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
        ema = "" if made.get("ema") == glow.ema else " without --ema" if glow.ema else " with --ema"
        fix = f"Use that model{ema}, make it again with this one, or add --any_model to go on regardless."
        raise DataError(f"{what} belongs to another model", *both, fix=fix)


def _summary(model: dict[str, Any]) -> str:
    weights = "averaged weights" if model.get("ema") else "weights"
    return f"{model.get('source')}, step {model.get('step')}, {weights} {str(model.get('fingerprint'))[:8]}"


# Writing


def header(kind: str, model: dict[str, Any]) -> np.ndarray:
    """Return the `header` array of a file of "latents" or "attributes"."""
    return np.array(json.dumps(format_header(f"tfglow-{kind}", VERSION) | {"model": model}))


def start_array(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Write the header of a .npy file, after which the caller writes the rows' bytes."""
    npy.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})


def write_latents(glow: Flow, files: PictureFiles, label: int | None, path: Path, dtype: Precision) -> int:
    """Encode the pictures into a .npz, and return how many could be read."""
    names, kept, title = files.short_names(), [], f"encoding in {dtype.__name__}"
    # The array's header needs the count, and that is known only when every picture has been tried.
    with output_file(path) as file, tempfile.TemporaryFile(dir=path.parent) as rows:
        for indices, images in files.batches(glow.config, glow.batch_size, title):
            with naming([files.paths[index] for index in indices]):
                rows.write(glow.flatten(glow.encode(images, label, dtype=dtype)).tobytes())
            kept += [names[index] for index in indices]
        labels = check_labels(label, len(kept), glow.config)
        np.savez(file, header=header("latents", describe_model(glow)), names=np.array(kept), labels=labels)
        with zipfile.ZipFile(file, "a") as archive, archive.open("z.npy", "w", force_zip64=True) as entry:
            start_array(entry, (len(kept), glow.n_values), dtype)
            rows.seek(0)
            shutil.copyfileobj(rows, entry)
    return len(kept)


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


def read_header(path: Path, kind: str) -> tuple[dict[str, Any], list[str]]:
    """Return the model's description and the names in a .npz, after checking its format and version."""
    zipfile.ZipFile(path).close()  # so that a file of another kind is called that
    found = json.loads(str(stored_array(path, "header").whole()))
    if not has_format(found, f"tfglow-{kind}", VERSION, path):
        holds = found["format"].removeprefix("tfglow-")
        raise DataError(f"{path} holds {holds}, not {kind}", fix=MADE_BY[kind])
    return dict(found["model"]), [str(name) for name in stored_array(path, "names").whole().astype(str)]


class LatentFile:
    """The .npz of `write_latents`, or a bare .npy of flat latents, which has no names, labels or model."""

    def __init__(self, path: Path) -> None:
        self.path, self.model, self.names, self.labels = path, None, None, None
        with read_errors(path, "latents"), path.open("rb") as file:
            is_bare = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
            if not is_bare:
                self.model, self.names = read_header(path, "latents")
                self.labels = stored_array(path, "labels").whole()
            self.z = stored_array(path, "" if is_bare else "z")
            if self.z.dtype.kind != "f" or len(self.z.shape) != 2 or min(self.z.shape) < 1:
                raise ValueError(f"z is {self.z.dtype} {list(self.z.shape)}, not floats [N, H*W*C]")
            if self.labels is not None and not len(self) == len(self.names or ()) == len(self.labels):
                counts = f"{len(self)} latents, {len(self.names or ())} names and {len(self.labels)} labels"
                fix = "When you add or remove rows of z, do the same in names and labels."
                raise DataError(f"{path} has {counts}", fix=fix)

    def __len__(self) -> int:
        return self.z.shape[0]

    def decode(self, glow: Flow, label: int | None = None) -> Iterator[np.ndarray]:
        """Yield the images a batch at a time. `label` replaces the stored ones."""
        labels = check_labels(self.labels if label is None else label, len(self), glow.config)
        stored = self.z.rows()
        for first in range(0, len(self), glow.batch_size):
            with read_errors(self.path, "latents"):
                rows = np.stack(list(itertools.islice(stored, glow.batch_size)))
                if wrong := np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist():
                    raise ValueError(f"row {first + wrong[0]} of z holds NaN or infinity")
            yield glow.decode(glow.unflatten(rows), labels[first : first + len(rows)])
