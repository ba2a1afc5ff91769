"""Finding the pictures in a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePath

from tfglow.errors import DataError
from tfglow.images.decoding import starts_as_picture
from tfglow.system.files import os_errors

SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".ico", ".j2k", ".jfif", ".jp2",
    ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga",
    ".tif", ".tiff", ".webp",
})  # fmt: skip
_LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"})


def walk_pictures(folder: Path) -> Iterator[Path]:
    """Yield the pictures in a folder and its subfolders, as they are found."""
    return filter(is_picture, walk_files(folder))


def walk_files(folder: Path, _above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield all files below a folder, except litter. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    with os_errors(DataError, "read the folder", folder):
        paths = [folder / name for name in os.listdir(folder) if not is_litter(name)]
    for path in paths:
        yield from walk_files(path, _above | {real}) if os.path.isdir(path) else [path]


def is_picture(path: Path) -> bool:
    """Return whether a file is a picture: by its extension, or by its content if it has none."""
    return path.suffix.lower() in SUFFIXES if path.suffix else starts_as_picture(path)


def name_order(name: str) -> tuple[str, str]:
    """Return a sort key that does not depend on how a system composes accents."""
    return unicodedata.normalize("NFC", name), name


def is_litter(name: str) -> bool:
    """Return whether a relative path is, or lies in, something that an operating system left behind."""
    parts = (part for part in PurePath(name).parts if part != "..")
    return any(part.startswith(".") or part.lower() in _LITTER for part in parts)
