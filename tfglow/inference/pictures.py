"""The picture files that commands read and write."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO, Self

import numpy as np
from PIL import Image

from tfglow.config.settings import Settings
from tfglow.config.units import PICTURES, Units
from tfglow.engine.overflow import Decoded, describe
from tfglow.errors import DataError, UsageError, short_list
from tfglow.images.measured import write_tiff
from tfglow.images.pictures import (
    SUFFIXES,
    Shape,
    displayable,
    grid,
    is_picture,
    name_order,
    walk_files,
    write_picture,
)
from tfglow.images.tiles import TILE
from tfglow.inference.framing import EXACT
from tfglow.inference.reader import Reader, file_and_page, pages_of
from tfglow.system.files import atomic_file, check_output_file, check_output_folder, os_errors
from tfglow.system.host import require_memory, usable_cores
from tfglow.system.progress import Progress, tell
from tfglow.system.threads import prefetch

MAX_READERS = 8
MAX_FILE_PIXELS = 2**27
MAX_JPEG_SIDE = 65_500
DEFAULT_FPS = 12.5
MAX_FPS = 50  # browsers slow a faster GIF down to 10
ONE_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif")


@dataclass(frozen=True)
class PictureFiles:
    """Pictures in a fixed order. One that cannot be read is skipped and named, unless it is `required`."""

    paths: Sequence[Path]
    fit: str = "crop"
    required: frozenset[Path] = frozenset()
    for_scores: bool = False  # see `Reader`

    @classmethod
    def find(cls, places: Sequence[Path], fit: str = "crop") -> Self:
        """Return these files, which are required, and the pictures in these folders."""
        return cls([path for place in places for path in pictures_at(place)], fit, frozenset(places))

    def __len__(self) -> int:
        return len(self.paths)

    def short_names(self) -> list[str]:
        """Return the paths without the folders that all of them share."""
        whole = [Path(os.path.abspath(path)) for path in self.paths]
        shared = os.path.commonpath([path.parent for path in whole])
        return [path.relative_to(shared).as_posix() for path in whole]

    def batches(self, settings: Settings, size: int, title: str) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yield the indices and the images of the readable pictures, cropped or padded to fit."""
        size, config = min(size, len(self)), settings.model_config()
        needed = 3 * size * math.prod(config.image_shape) * np.dtype(config.units.dtype).itemsize
        require_memory(needed, f"a batch of {size:,}", "Lower --batch_size.")
        frames = self.frames(settings, title)
        while True:
            batch = dict(itertools.islice(frames, size))
            if not batch:
                return
            yield list(batch), np.array(list(batch.values()))

    def frames(self, settings: Settings, title: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each readable picture and the picture at the model's scale."""
        reader = Reader(settings, self.for_scores)
        ahead = 1 if self.fit in (EXACT, TILE) and "crop" in settings.augment else MAX_READERS
        yield from self._read(lambda path: reader.frame(path, self.fit), title, ahead)
        tell_changes(reader)

    def whole(self, settings: Settings, title: str) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each readable picture and the picture at its own size."""
        reader = Reader(settings, self.for_scores)
        yield from self._read(lambda path: reader.whole(path, self.fit), title, ahead=1)
        tell_changes(reader)

    def _read(
        self, read: Callable[[Path], np.ndarray], title: str, ahead: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        def attempt(path: Path) -> np.ndarray | None:
            try:
                return read(path)
            except DataError as error:
                if path in self.required:
                    raise
                tell(f"warning: {error}")
                return None

        n_read, workers = 0, min(MAX_READERS, usable_cores(), ahead)
        with Progress(title, len(self)) as progress:
            for index, image in enumerate(prefetch(attempt, self.paths, workers=workers, ahead=ahead)):
                if image is not None:
                    n_read += 1
                    yield index, image
                progress.advance()
        if not n_read:
            raise DataError(f"none of the {len(self):,} pictures can be read", fix="Give other pictures.")
        if n_read < len(self):
            tell(f"warning: skipped {len(self) - n_read:,} of {len(self):,} pictures")


def tell_changes(reader: Reader) -> None:
    for sentence in reader.changes():
        tell(sentence)


def pictures_at(place: Path) -> list[Path]:
    """Return a file as it is, or the pictures in a folder and its subfolders. A stack gives its pages."""
    if not os.path.exists(file_and_page(place)[0]):
        raise DataError(f"{place} does not exist", fix="Give pictures, or folders of them.")
    if not place.is_dir():
        return pages_of(place)
    files = sorted(walk_files(place), key=lambda path: name_order(path.as_posix()))
    found = list(filter(is_picture, files))
    if others := sorted(set(files) - set(found)):
        tell(f"warning: left out, as they are not pictures of a known kind: {short_list(others)}")
    if not found:
        raise DataError(f"there are no pictures in {place}", fix="Give a folder of PNG, JPEG or the like.")
    return [page for path in found for page in pages_of(path)]


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file for a result, which is written whole or not at all."""
    with os_errors(UsageError, "write", path), atomic_file(path) as file:
        yield file


class PictureOutput:
    """Where pictures go: one grid, one animated GIF, or a folder with a PNG for each. Checked when made.

    Those are only previews of measured data, whose values go into TIFF files beside them.
    """

    def __init__(self, path: Path, overwrite: bool = False, zoom: int = 1, fps: float = DEFAULT_FPS) -> None:
        self.path, self.zoom, self.fps = path, zoom, fps
        self.values_path: Path | None = None
        self._overwrite, self._units = overwrite, PICTURES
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

    def prepare(self, count: int, image_shape: Shape, units: Units, columns: int | None = None) -> None:
        """Refuse `count` pictures that the output cannot hold, and name what it would leave out."""
        height, width, channels = image_shape
        self._units = units
        if units != PICTURES or channels not in (1, 3):
            self._add_values_path()
        if channels not in (1, 3):
            shown = 1 if channels == 2 else 3
            tell(f"The pictures show only {shown} of the {channels} channels; the TIFF output has all.")
        count = 1 if self.is_folder else count
        columns = 1 if self.is_folder else columns or math.ceil(math.sqrt(count))
        height, width = height * self.zoom * math.ceil(count / columns), width * self.zoom * columns
        fix = "Give a folder as --out, or use fewer pictures or a smaller --zoom."
        if height * width > MAX_FILE_PIXELS:
            summary = f"{self.path} would hold {height * width:,} pixels in one file"
            raise UsageError(summary, f"the limit is {MAX_FILE_PIXELS:,}", fix=fix)
        if self.suffix in (".jpg", ".jpeg") and max(height, width) > MAX_JPEG_SIDE:
            raise UsageError(f"a JPEG cannot hold {height:,} by {width:,} pixels", fix="Use .png.")
        require_memory(
            (2 + 2 * np.dtype(units.dtype).itemsize) * height * width * channels, str(self.path), fix
        )

    def _add_values_path(self) -> None:
        if self.suffix in (".tif", ".tiff"):
            self.values_path, self.path = self.path, self.path.with_suffix(".png")
        else:
            self.values_path = self.path if self.is_folder else self.path.with_suffix(".tif")
        for file in () if self.is_folder else (self.path, self.values_path):
            check_output_file(file, self._overwrite)

    def write(self, pictures: Iterable[tuple[str, np.ndarray]], columns: int | None = None) -> int:
        """Write (name, image) pairs, and return their number. A grid is square unless `columns` is given."""
        if self.is_folder:
            taken: set[str] = set()
            for name, image in pictures:
                base = self.path / free_name(name, taken)
                if self.values_path:
                    _write_values(Path(f"{base}.tif"), image[None])
                write_output_picture(Path(f"{base}.png"), self._shown(image))
            return len(taken)
        values = np.stack([image for _, image in pictures])
        if self.values_path:
            _write_values(self.values_path, values)
        images = np.stack([self._shown(image) for image in values])
        if self.suffix == ".gif":
            self._write_animation(images, columns or len(images))
        else:
            write_output_picture(self.path, grid(images, columns or 0))
        return len(images)

    def _shown(self, image: np.ndarray) -> np.ndarray:
        return enlarge(self._units.preview(image), self.zoom)

    def _write_animation(self, images: np.ndarray, n_frames: int) -> None:
        """Write each column of what would be a grid as a frame."""
        if len(images) % n_frames:
            tell(f"warning: --columns {n_frames} has no effect: it does not divide {len(images)} pictures")
            n_frames = len(images)
        frames = (displayable(grid(images[column::n_frames])) for column in range(n_frames))
        first, *rest = map(Image.fromarray, frames)
        milliseconds = round(1000 / min(self.fps, MAX_FPS))
        with output_file(self.path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def enlarge(image: np.ndarray, zoom: int) -> np.ndarray:
    """Return the image with each pixel as a square of `zoom` by `zoom`."""
    return image if zoom == 1 else image.repeat(zoom, axis=0).repeat(zoom, axis=1)


def named(
    batches: Iterable[Decoded], title: str, total: int, names: Sequence[str] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each image with its name, by default its number, and a progress bar. Tell which overflowed."""
    decoded = (each for batch in batches for each in zip(batch.images, batch.scales, strict=True))
    with Progress(title, total) as progress:
        pictures = (
            (stem(names[index]) if names else f"{index:06d}", image, scale)
            for index, (image, scale) in enumerate(decoded)
        )
        for picture in telling_overflow(pictures):
            yield picture
            progress.advance()


def telling_overflow(pictures: Iterable[tuple[str, np.ndarray, float]]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the names and the images. At the end, name those whose latents were scaled down."""
    names, scales = [], []
    for name, image, scale in pictures:
        if scale < 1:
            names.append(name)
            scales.append(scale)
        yield name, image
    if names:
        tell(f"{describe(scales)}: {short_list(names, 20)}")


def stem(name: str) -> str:
    """Return a picture's name without its suffix, but with its folders and its page."""
    file, page = file_and_page(Path(name))
    if page is not None:
        return f"{file.with_suffix('')}-{page}"
    suffix = PurePath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in SUFFIXES else name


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


def _write_values(path: Path, images: np.ndarray) -> None:
    with os_errors(UsageError, "write", path):
        write_tiff(path, images)


def write_output_picture(path: Path, image: np.ndarray) -> None:
    with os_errors(UsageError, "write", path):
        write_picture(path, image)
