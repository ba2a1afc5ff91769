"""Reading picture files as a model takes them: in its type and its channels, and at its scale."""

import functools
import os
import re
import threading
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from tfglow.config.settings import Settings
from tfglow.errors import DataError, UsageError
from tfglow.images import measured
from tfglow.images.pictures import MAX_PICTURE_SIDE, Picture, array_as_seen, read_pixels, with_channels
from tfglow.images.tiles import TILE, holds_a_tile
from tfglow.inference.framing import EXACT, frame_of
from tfglow.inference.inputs import in_type

NOT_FINITE = 1e37  # stands for NaN and infinity in a picture that is scored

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
    """Reads pictures from any thread, with their own values, and counts how they are changed.

    With `for_scores`, a value that is not finite becomes one that no model expects. Otherwise it is refused.
    """

    def __init__(self, settings: Settings, for_scores: bool = False) -> None:
        config = settings.model_config()
        self._shape, self._units = config.image_shape, config.units
        self._for_scores, self._as_a_viewer = for_scores, settings.read_as == "pictures"
        self._knows_patches = "crop" in settings.augment
        self._counts = Counter[str]()
        self._lock = threading.Lock()
        self._describe = functools.lru_cache(maxsize=2)(measured.describe)
        self._stack = functools.lru_cache(maxsize=2)(measured.read_pages)

    def frame(self, picture: Picture, fit: str, name: str = "") -> np.ndarray:
        """Return the picture at the scale at which the model sees it."""
        name = _name_of(picture, name)
        if fit in (EXACT, TILE):
            return frame_of(self.whole(picture, fit, name), self._shape, fit)
        image = self._read(picture, max(self._shape[:2]), name)
        self._count_changes(image, fit)
        return self._converted(frame_of(image, self._shape, fit), name)

    def whole(self, picture: Picture, fit: str, name: str = "") -> np.ndarray:
        """Return the picture at its own size. `fit` says how the model will see it."""
        name = _name_of(picture, name)
        image = self._read(picture, MAX_PICTURE_SIDE, name)
        if fit == EXACT:
            self._require_unchanged(image, name)
        self._count_changes(image, fit)
        return self._converted(image, name)

    def changes(self) -> list[str]:
        """Return a sentence for each way in which the model saw the pictures so far changed."""
        size = f"{self._shape[0]}x{self._shape[1]}"
        endings = {
            "cropped": f"cropped about the centre and resized to {size}",
            "resized": f"resized to the scale of its {size}",
            "grey": "in grey",
            "reduced": "at 8 bits, as a viewer shows them",
            "cut_short": "as their first page or frame",
        }
        counts = {kind: self._counts[kind] for kind in endings if self._counts[kind]}
        return [
            f"The model sees {count:,} of the pictures {endings[kind]}." for kind, count in counts.items()
        ]

    def _require_unchanged(self, image: np.ndarray, name: str) -> None:
        height, width, _ = self._shape
        is_tiled = self._knows_patches and holds_a_tile(image.shape, self._shape)
        if image.shape[:2] != (height, width) and not is_tiled:
            raise UsageError(
                f"{name} is {image.shape[0]}x{image.shape[1]}, and the model takes {height}x{width}",
                fix="Add --fit crop or --fit pad to resize the pictures, which then come back resized.",
            )
        if self._loses_colour(image):
            fix = "Add --fit crop or --fit tile to take the pictures in grey."
            raise UsageError(f"{name} is in colour, and the model is grey", fix=fix)

    def _loses_colour(self, image: np.ndarray) -> bool:
        return image.shape[2] > self._shape[2] and bool((image != image[..., :1]).any())

    def _count_changes(self, image: np.ndarray, fit: str) -> None:
        (height, width), (rows, columns) = self._shape[:2], image.shape[:2]
        is_tiled = fit in (EXACT, TILE) and holds_a_tile(image.shape, self._shape)
        if fit == "crop" and rows * width != columns * height:
            self._count(cropped=1)
        elif (rows, columns) != (height, width) and not is_tiled:
            self._count(resized=1)
        self._count(grey=self._loses_colour(image))

    def _converted(self, image: np.ndarray, name: str) -> np.ndarray:
        return in_type(with_channels(image, self._shape[2]), self._units, name)

    def _read(self, picture: Picture, side: int, name: str) -> np.ndarray:
        takes_pictures = self._units.dtype == "uint8" and self._shape[2] in (1, 3)
        if isinstance(picture, Image.Image):
            if takes_pictures and not picture.mode.startswith(("I", "F")):
                return read_pixels(picture, side, name)
            values = np.atleast_3d(np.asarray(picture))
            return self._in_8_bits(values, name) if takes_pictures else self._checked(values, name)
        file, page = (picture, None) if isinstance(picture, bytes) else file_and_page(Path(picture))
        contents = self._describe(file)
        self._count(cut_short=contents.is_animated or (page is None and contents.pages > 1))
        is_ordinary = page is None and not contents.is_measured and not contents.has_planes
        if is_ordinary and (takes_pictures or not contents.has_alpha):
            return self._checked(read_pixels(file, side, name), name)
        try:
            values = self._page(file, page)
        except DataError as error:
            raise DataError(f"{name} cannot be read: {error.summary}") from error
        if not takes_pictures:
            return self._checked(values, name)
        if values.shape[2] - contents.has_alpha not in (1, 3) and not self._as_a_viewer:
            return self._checked(values, name)  # which refuses its channels
        return self._in_8_bits(values, name)

    def _in_8_bits(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return values for a model of 8-bit pictures, if there is no doubt which of them is white."""
        try:
            measured.require_finite(values)
            if not self._as_a_viewer and not _has_a_known_white(values):
                found = f"{values.dtype.name} from {values.min():g} to {values.max():g}"
                raise DataError(f"it is {found}, and the model takes 8-bit pictures; save it as one")
            self._count(reduced=values.dtype != np.uint8)
            return array_as_seen(values)
        except DataError as error:
            raise DataError(f"{name} cannot be used: {error.summary}") from None

    def _page(self, file: measured.File, page: int | None) -> np.ndarray:
        if page is None:
            pages, page = measured.read_pages(file), 0
        else:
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
            if self._for_scores and image.dtype.kind == "f":
                return np.where(np.isfinite(image), image, np.float32(NOT_FINITE))
            return measured.require_finite(image)
        except DataError as error:
            raise DataError(f"{name} cannot be used: {error.summary}") from None

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)


def _name_of(picture: Picture, name: str) -> str:
    return name or (os.fspath(picture) if isinstance(picture, str | os.PathLike) else "the picture")


def _has_a_known_white(values: np.ndarray) -> bool:
    """Return whether the values fill their type. A uint16 may hold 12 or 14 bits, and a float anything."""
    if values.dtype.kind == "f":
        return measured.holds_8_bits(values, 0, 1)
    if values.dtype.name == "uint16":
        return bool(values.max() >= 2**14) or measured.holds_8_bits(values, 0, 65535)
    return values.dtype == np.uint8
