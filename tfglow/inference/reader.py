"""Reading picture files as a model takes them: in its type, its range and its channels."""

import functools
import os
import re
import threading
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from tfglow import measured
from tfglow.config import ModelConfig
from tfglow.errors import DataError
from tfglow.images import MAX_PICTURE_SIDE, Picture, array_as_seen, fit_images, read_pixels, with_channels
from tfglow.units import spell_range

_PAGE = re.compile(r"(.*\.tiff?)\[(\d{1,9})\]", re.IGNORECASE | re.DOTALL)


def pages_of(path: Path) -> list[Path]:
    """Return the file; or for a TIFF stack its pages, under names such as `stack.tif[0]`."""
    count = measured.describe(path).pages if path.suffix.lower() in (".tif", ".tiff") else 1
    return [path] if count == 1 else [Path(f"{path}[{page}]") for page in range(count)]


def file_and_page(path: Path) -> tuple[Path, int | None]:
    """Undo `pages_of`."""
    page = _PAGE.fullmatch(str(path))
    return (Path(page[1]), int(page[2])) if page and not os.path.exists(path) else (path, None)


class Reader:
    """Reads pictures from any thread, and counts what they lose on the way."""

    def __init__(self, config: ModelConfig) -> None:
        self._shape, self._units = config.image_shape, config.units
        self.counts = Counter[str]()
        self._extremes = config.units.low, config.units.high
        self._lock = threading.Lock()
        self._describe = functools.lru_cache(maxsize=2)(measured.describe)
        self._stack = functools.lru_cache(maxsize=2)(measured.read_pages)

    def fitted(self, picture: Picture, fit: str, name: str = "") -> np.ndarray:
        """Return the picture at the model's size."""
        image = self._read(picture, max(self._shape[:2]), name)
        self._count(other_size=image.shape[:2] != self._shape[:2])
        return self._within_range(fit_images(image, self._shape, fit))

    def whole(self, picture: Picture, name: str = "") -> np.ndarray:
        """Return the picture at its own size."""
        image = self._read(picture, MAX_PICTURE_SIDE, name)
        self._count(other_size=image.shape[:2] != self._shape[:2])
        return self._within_range(with_channels(image, self._shape[2]))

    def losses(self) -> list[str]:
        """Return a sentence for each way in which the pictures so far have lost values."""
        counts, found = self.counts, []
        if counts["reduced"]:
            found.append(
                f"{counts['reduced']:,} of the pictures have more than 8 bits or 3 channels, and this "
                "model takes them as a viewer shows them. One that is trained on them keeps their values."
            )
        if counts["clipped"]:
            found.append(
                f"{counts['clipped']:,} values in {counts['with_clipped']:,} of the pictures lie outside the "
                f"model's range, {self._units.range}, and are clipped. A model that is trained with "
                f"--value_range {spell_range(*self._extremes)} keeps them."
            )
        if counts["cut_short"]:
            found.append(
                f"{counts['cut_short']:,} of the files have several pages or frames, and give the first."
            )
        return found

    def _read(self, picture: Picture, side: int, name: str) -> np.ndarray:
        name = name or (os.fspath(picture) if isinstance(picture, str | os.PathLike) else "the picture")
        takes_pictures = self._units.dtype == "uint8" and self._shape[2] in (1, 3)
        if isinstance(picture, Image.Image):
            if takes_pictures:
                return read_pixels(picture, side, name)
            return self._checked(np.atleast_3d(np.asarray(picture)), name)
        file, page = (picture, None) if isinstance(picture, bytes) else file_and_page(Path(picture))
        contents = self._describe(file)
        self._count(cut_short=contents.is_animated or (page is None and contents.pages > 1))
        if page is None and takes_pictures:
            self._count(reduced=contents.is_measured)
            return read_pixels(file, side, name)
        if page is None and not contents.is_measured and not contents.has_alpha:
            return self._checked(read_pixels(file, side, name), name)
        try:
            values = measured.read_pages(file)[0] if page is None else self._page(file, page)
            if takes_pictures:
                self._count(reduced=contents.is_measured)
                return array_as_seen(measured.require_finite(values))
        except DataError as error:
            raise DataError(f"{name} cannot be read: {error.summary}") from error
        return self._checked(values, name)

    def _page(self, file: measured.File, page: int) -> np.ndarray:
        with self._lock:  # so that threads share one copy of a stack
            pages = self._stack(file)
        if page >= len(pages):
            raise DataError(f"its file has {len(pages):,} pages, counted from 0")
        return pages[page]

    def _checked(self, image: np.ndarray, name: str) -> np.ndarray:
        units, channels = self._units, self._shape[2]
        try:
            is_other_kind = (image.dtype == np.uint8) != (units.dtype == "uint8")
            if is_other_kind or (image.dtype.kind == "f" and not units.is_float):
                raise DataError(f"it is {image.dtype.name}, and the model takes {units}")
            if image.shape[2] != channels and not {image.shape[2], channels} <= {1, 3}:
                raise DataError(f"the model takes {channels} channels, and it has {image.shape[2]}")
            return measured.require_finite(image)
        except DataError as error:
            raise DataError(f"{name} cannot be used: {error.summary}") from None

    def _within_range(self, image: np.ndarray) -> np.ndarray:
        if outside := self._units.count_outside(image):
            self._count(clipped=outside, with_clipped=1)
            low, high = self._extremes
            self._extremes = min(low, image.min().item()), max(high, image.max().item())
        return self._units.clip(image)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self.counts.update(amounts)
