"""The files that commands write: pictures as a grid, an animation or a folder, and tables."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from tfglow.config.units import PICTURES, Units
from tfglow.engine.overflow import Decoded, describe
from tfglow.errors import UsageError, short_list
from tfglow.images.measured import write_tiff
from tfglow.images.pictures import displayable, grid, write_picture
from tfglow.inference.flow import Flow
from tfglow.system.files import atomic_file, check_output_file, check_output_folder, os_errors
from tfglow.system.host import require_memory
from tfglow.system.progress import Progress, tell

MAX_FILE_PIXELS = 2**27
MAX_JPEG_SIDE = 65_500
DEFAULT_FPS = 12.5
MAX_FPS = 50  # browsers slow a faster GIF down to 10
ONE_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif")

Named = Iterable[tuple[str, np.ndarray]]


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file for a result, which is written whole or not at all."""
    with os_errors(UsageError, "write", path), atomic_file(path) as file:
        yield file


class PictureOutput:
    """Where pictures go: one grid, one animated GIF, or a folder with a PNG for each. Checked when made.

    Those are only previews of measured data, whose values go into TIFF files beside them.
    """

    def __init__(self, path: Path, overwrite: bool, zoom: int = 1, fps: float = DEFAULT_FPS) -> None:
        self._path, self._overwrite, self._zoom, self._fps = path, overwrite, zoom, fps
        # `clip.mp4` is meant as a file, even if it cannot be written; `samples-0.7` is not.
        self.is_folder = os.path.isdir(path) or not re.fullmatch(r"\.[a-zA-Z]\w{2,3}", path.suffix)
        self.suffix = "" if self.is_folder else path.suffix.lower()
        if self.is_folder:
            check_output_folder(path, overwrite)
        elif self.suffix in ONE_FILE_SUFFIXES:
            check_output_file(path, overwrite)
        else:
            fix = f"End it in {', '.join(ONE_FILE_SUFFIXES)}, or give a folder."
            raise UsageError(f"{path} is of a kind that is not written", fix=fix)

    def write(
        self, glow: Flow, pictures: Named, count: int, columns: int | None, size: Sequence[int] = ()
    ) -> None:
        """Write up to `count` pictures, by default of the model's `size`, and in a square grid."""
        units, channels = glow.config.units, glow.image_shape[2]
        shape = (*(size or glow.image_shape[:2]), channels)
        if channels not in (1, 3):
            shown = 1 if channels == 2 else 3
            tell(f"The pictures show only {shown} of the {channels} channels; the TIFF output has all.")
        needs_tiff = units != PICTURES or channels not in (1, 3)
        if self.is_folder:
            self._require_room(1, 1, shape, units)
            self._write_folder(pictures, units, needs_tiff)
        else:
            self._require_room(count, columns or math.ceil(math.sqrt(count)), shape, units)
            self._write_file(pictures, units, needs_tiff, columns)

    def _require_room(self, count: int, columns: int, shape: Sequence[int], units: Units) -> None:
        height, width = shape[0] * self._zoom * math.ceil(count / columns), shape[1] * self._zoom * columns
        fix = "Give a folder as --out, or use fewer pictures or a smaller --zoom."
        if height * width > MAX_FILE_PIXELS:
            summary = f"{self._path} would hold {height * width:,} pixels in one file"
            raise UsageError(summary, f"the limit is {MAX_FILE_PIXELS:,}", fix=fix)
        if self.suffix in (".jpg", ".jpeg") and max(height, width) > MAX_JPEG_SIDE:
            raise UsageError(f"a JPEG cannot hold {height:,} by {width:,} pixels", fix="Use .png.")
        bytes_per_value = 2 + 2 * np.dtype(units.dtype).itemsize
        require_memory(bytes_per_value * height * width * shape[2], str(self._path), fix)

    def _write_folder(self, pictures: Named, units: Units, needs_tiff: bool) -> None:
        taken: set[str] = set()
        for name, image in pictures:
            base = self._path / free_name(name, taken)
            with os_errors(UsageError, "write", base):
                if needs_tiff:
                    write_tiff(Path(f"{base}.tif"), image[None])
                write_picture(f"{base}.png", enlarge(units.preview(image), self._zoom))
        form = ", each as a TIFF with a PNG to look at" if needs_tiff else ""
        tell(f"Wrote {counted(len(taken))} to {self._path}{form}.")

    def _write_file(self, pictures: Named, units: Units, needs_tiff: bool, columns: int | None) -> None:
        path, tiff = self._path, self._path.with_suffix(".tif")
        if needs_tiff and self.suffix in (".tif", ".tiff"):
            path, tiff = path.with_suffix(".png"), path
        if needs_tiff:
            check_output_file(tiff if path == self._path else path, self._overwrite)
        values = np.stack([image for _, image in pictures])
        images = np.stack([enlarge(units.preview(image), self._zoom) for image in values])
        with os_errors(UsageError, "write", self._path):
            if needs_tiff:
                write_tiff(tiff, values)
            if self.suffix == ".gif":
                self._write_animation(images, columns or len(images))
            else:
                write_picture(path, grid(images, columns or 0))
        places = f"{tiff}, with a preview in {path}" if needs_tiff else path
        tell(f"Wrote {counted(len(images))} to {places}.")

    def _write_animation(self, images: np.ndarray, n_frames: int) -> None:
        """Write each column of what would be a grid as a frame."""
        if len(images) % n_frames:
            tell(f"warning: --columns {n_frames} has no effect: it does not divide {len(images)} pictures")
            n_frames = len(images)
        frames = (displayable(grid(images[column::n_frames])) for column in range(n_frames))
        first, *rest = map(Image.fromarray, frames)
        milliseconds = round(1000 / min(self._fps, MAX_FPS))
        with atomic_file(self._path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def enlarge(image: np.ndarray, zoom: int) -> np.ndarray:
    """Return the image with each pixel as a square of `zoom` by `zoom`."""
    return image if zoom == 1 else image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def named(batches: Iterable[Decoded], title: str, total: int, names: Sequence[str] = ()) -> Named:
    """Yield each image with its name, by default its number. At the end, name those that overflowed."""
    decoded = (each for batch in batches for each in zip(batch.images, batch.scales, strict=True))
    lowered = []
    with Progress(title, total) as progress:
        for index, (image, scale) in enumerate(decoded):
            name = names[index] if names else f"{index:06d}"
            if scale < 1:
                lowered.append((name, scale))
            yield name, image
            progress.advance()
    if lowered:
        which, scales = zip(*lowered, strict=True)
        tell(f"{describe(scales)}: {short_list(which, 20)}")


def free_name(name: str, taken: set[str]) -> str:
    """Return a relative path that cannot leave its folder, and is new even where case is ignored."""
    parts = [part for part in name.replace("\0", "").split("/") if part not in ("", ".", "..")]
    candidate = base = "/".join(parts) or "picture"
    repeat = 1
    while candidate.casefold() in taken:
        repeat += 1
        candidate = f"{base}-{repeat}"
    taken.add(candidate.casefold())
    return candidate


def counted(count: int, noun: str = "picture") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file in UTF-8, with its text in quotes."""
    table = io.StringIO()
    csv.writer(table).writerow(header)
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    text = printable(table.getvalue())
    with output_file(path) as file:
        # Excel reads UTF-8 only after a byte-order mark, which some other readers trip on.
        file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def as_word(name: str) -> str:
    """Return a name, with an apostrophe in front where a spreadsheet would take it for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def as_text(file: Path) -> str:
    """Return the path, with `./` in front where a spreadsheet would take it for a formula or a date."""
    name = printable(str(file))
    is_plain = file.is_absolute() or (name[0].isalpha() and file.suffix[1:2].isalpha())
    return name if is_plain else f"./{name}"


def printable(name: str) -> str:
    """Return the name with any bytes that are not UTF-8 as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
