"""CelebA and CelebA-HQ as they are published: finding the pictures, the official split and the attributes."""

import functools
import os
import re
import zipfile
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from tfglow.config.architecture import Size
from tfglow.data_loaders import cache
from tfglow.data_loaders.convert import sources
from tfglow.data_loaders.convert.file_names import file_key
from tfglow.data_loaders.convert.layout import Annotations
from tfglow.data_loaders.convert.sources import Archive, Pictures
from tfglow.data_loaders.convert.table_files import MAX_TABLE_BYTES, read_rows
from tfglow.data_loaders.convert.tables import Table, read_table
from tfglow.data_loaders.dataset import DataSettings, data_homes
from tfglow.data_loaders.shards.folder import listing
from tfglow.errors import DataError, short_list
from tfglow.images.decoding import read_pixels
from tfglow.images.finding import walk_pictures

PARTITION, ATTRIBUTES = "list_eval_partition", "list_attr_celeba"
MAPPING, HQ_ATTRIBUTES = "CelebA-HQ-to-CelebA-mapping", "CelebAMask-HQ-attribute-anno"
FIRST_HELD_OUT = (162_771, 182_638)  # the numbers at which the official validation and test splits start
_TABLES = {f"{name}{suffix}": name for name in (PARTITION, ATTRIBUTES, MAPPING, HQ_ATTRIBUTES)
           for suffix in (".txt", ".csv")}  # fmt: skip
_ALIGNED = re.compile(r"img_align_celeba(_png)?")
_HQ = re.compile(r"CelebA-HQ-img|celeba[-_]?hq[-_]?\d*|celeba-\d+|data\d+x\d+", re.IGNORECASE)
# Folders and zips to look into: the authors' have Img, Anno and Eval, and Kaggle's download is archive.zip.
_AROUND = re.compile(r".*celeb.*|img|anno.*|eval|archive", re.IGNORECASE)
_MAX_DEPTH = 3


class Place(NamedTuple):
    """A file or a folder, or one within a zip."""

    path: Path
    member: str = ""

    def __str__(self) -> str:
        return str(self.path / self.member)

    @property
    def name(self) -> str:
        return PurePosixPath(self.member).name or self.path.name.removesuffix(".zip")


@dataclass(frozen=True)
class Published:
    """One copy of the pictures, and the tables that lie near it."""

    pictures: Place
    tables: dict[str, Place]

    @property
    def is_hq(self) -> bool:
        return not _ALIGNED.fullmatch(self.pictures.name)

    @property
    def title(self) -> str:
        return "CelebA-HQ" if self.is_hq else "CelebA"

    @property
    def paths(self) -> list[Path]:
        """The files and the folder that the conversion reads."""
        return list(dict.fromkeys(place.path for place in (self.pictures, *self.tables.values())))

    def open(self, on_progress: Callable[[], None]) -> Pictures:
        """List the pictures."""
        pictures = sources.list_pictures(self.pictures.path, on_progress, within=self.pictures.member)
        return replace(pictures, others=[], sidecars={})

    def stored_size(self, settings: DataSettings, say: Callable[[str], None]) -> Size:
        """Return the size at which to store the pictures, and say how they come to the model's.

        Pictures that have to be enlarged are stored at their own scale, which takes less room.
        """
        own = self._own_size()
        asked = settings.size or own
        if settings.patches:
            return asked
        scale = min(own.height / asked.height, own.width / asked.width)
        kept = Size(round(asked.height * scale), round(asked.width * scale))
        steps = [] if kept == own else [f"cropped to {kept.height}x{kept.width} about the centre"]
        if kept != asked:
            steps.append(f"{'enlarged' if scale < 1 else 'shrunk'} to {asked.height}x{asked.width}")
        if steps:
            say(f"{self.title}'s pictures of {own.height}x{own.width} are {' and '.join(steps)}.")
        if scale < 1:
            say("Enlarged pictures give lower bits/dim than the paper's CelebA-HQ; see --image_size.")
        return kept if scale < 1 else asked

    def annotations(self, pictures: Pictures, on_progress: Callable[[], None]) -> Annotations:
        """Return the official split and the attributes. What cannot be had is added to the notes."""

        def table(name: str) -> Table | None:
            on_progress()
            return _read(self.tables[name]) if name in self.tables else None

        names = pictures.names
        originals, indexes = self._numbered(names, table(MAPPING) if self.is_hq else None)
        splits = None
        if originals:
            splits = self._for(table(PARTITION), names, originals) or _official_split(names, originals)
        else:
            pictures.notes.append(f"The official split needs {MAPPING}.txt, beside a folder CelebA-HQ-img.")
        attributes = self._for(table(HQ_ATTRIBUTES), names, indexes) if indexes else None
        if not attributes and originals:
            attributes = self._for(table(ATTRIBUTES), names, originals)
        if not attributes:
            wanted = HQ_ATTRIBUTES if self.is_hq else ATTRIBUTES
            pictures.notes.append(f"There are no attributes: no {wanted}.txt goes with these pictures.")
        on_progress()
        columns = list(attributes.values) if attributes else None  # in the published order
        return Annotations(labels="none", attributes=attributes, attribute_columns=columns, splits=splits)

    def _numbered(self, names: list[str], mapping: Table | None) -> tuple[list[str], list[str]]:
        """Return each picture's number in CelebA and in CelebA-HQ. A list is empty if they are not known."""
        numbers = list(map(file_key, names))
        if not self.is_hq:
            return numbers, []
        is_numbered_as_hq = self.pictures.name == "CelebA-HQ-img"  # other copies count from 1, or otherwise
        if not mapping:
            return [], numbers if is_numbered_as_hq and "" in numbers else []  # "" is the key of 0.jpg
        originals = list(map(file_key, mapping.files))
        indexes = list(map(file_key, mapping.values[mapping.column("idx")]))
        by_index = dict(zip(indexes, originals, strict=True))
        by_original = dict(zip(originals, indexes, strict=True))
        if by_index.keys() >= set(numbers) and (is_numbered_as_hq or "" in numbers):
            return [by_index[number] for number in numbers], numbers
        if by_original.keys() >= set(numbers):
            return numbers, [by_original[number] for number in numbers]
        if is_numbered_as_hq:
            _require_rows(mapping, by_index, names, numbers)
        return [], []

    def _for(self, table: Table | None, names: list[str], numbers: list[str]) -> Table | None:
        """Return a table with a row under each picture's name, from one that has it under its number."""
        if table is None or not self.is_hq:
            return table
        row_of = {file_key(file): row for row, file in enumerate(table.files)}
        _require_rows(table, row_of, names, numbers)
        rows = [row_of[number] for number in numbers]
        values = {column: [cells[row] for row in rows] for column, cells in table.values.items()}
        return Table(table.path, names, [table.lines[row] for row in rows], {**values})

    def _own_size(self) -> Size:
        path, member = self.pictures
        contents = (
            walk_pictures(path) if path.is_dir() else (item.content for item in Archive(path, member).items())
        )
        for content in contents:
            if isinstance(content, Path | bytes):
                with suppress(DataError):  # the conversion names such a picture
                    return Size(*read_pixels(content).shape[:2])
        raise DataError(f"{self.pictures} holds no picture that can be read", fix="Download it again.")


def find(settings: DataSettings) -> Published | None:
    """Return the published files for `--problem celeba`, if they are there."""
    if settings.problem.name != "celeba" or settings.category:
        return None
    for home in data_homes(settings.data_dir):
        places = list(_places(home, _MAX_DEPTH))
        copies = [place for place in places if _holds_pictures(place)]
        if not copies:
            continue
        if copies[0].path == home and not copies[0].member:  # the pictures were named: the tables lie beside
            places += [Place(home.parent / name) for name in _TABLES if os.path.isfile(home.parent / name)]
        tables = {_TABLES[place.name]: place for place in reversed(places) if place.name in _TABLES}
        return Published(min(copies, key=_preference), tables)
    return None


def _preference(place: Place) -> tuple[bool, bool, bool, int]:
    """Sort the paper's CelebA-HQ first; a zip, which is whole, before its folder; and then the innermost."""
    is_aligned = bool(_ALIGNED.fullmatch(place.name))
    return is_aligned, place.name != "CelebA-HQ-img", place.path.is_dir(), -len(Path(str(place)).parts)


def _holds_pictures(place: Place) -> bool:
    if not (_ALIGNED.fullmatch(place.name) or _HQ.fullmatch(place.name)):
        return False
    if not place.path.is_dir():
        return place.path.suffix == ".zip"
    return any(walk_pictures(place.path))


def _places(path: Path, depth: int) -> Iterator[Place]:
    """Yield a path, and the tables and the folders of pictures below it. Other data is not walked."""
    yield Place(path)
    if os.path.isfile(path):
        if path.suffix == ".zip" and not _ALIGNED.fullmatch(path.stem):
            yield from _in_zip(path, cache.signature([path]))
        return
    is_large = _ALIGNED.fullmatch(path.name) or path.name == "CelebA-HQ-img" or "mask-anno" in path.name
    for name in (path.name, *_TABLES) if is_large else listing(path):
        stem = name.removesuffix(".zip")
        is_wanted = name in _TABLES or _AROUND.fullmatch(stem) or _HQ.fullmatch(stem)
        if depth and is_wanted and os.path.exists(path / name):
            yield from _places(path / name, depth - 1)


@functools.lru_cache(maxsize=8)
def _in_zip(path: Path, signature: str) -> list[Place]:
    with sources.reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    tables = [name for name in names if name.rpartition("/")[2] in _TABLES]
    folders = {name.rpartition("/")[0] for name in names}
    folders |= {str(above) for folder in folders for above in PurePosixPath(folder).parents}
    return [Place(path, name) for name in (*tables, *sorted(folders - {"", "."}))]


def _read(place: Place) -> Table:
    data = None
    if place.member:
        with sources.reading(place.path), zipfile.ZipFile(place.path) as archive:
            data = archive.open(place.member).read(MAX_TABLE_BYTES + 1)
    path = Path(str(place))
    rows = read_rows(path, data)
    has_count = rows and "".join(rows[0].cells).isdigit()  # the published lists start with their length
    return read_table(path, rows=rows[1:] if has_count else rows)


def _require_rows(table: Table, listed: Container[str], names: list[str], numbers: list[str]) -> None:
    lacking = [name for name, number in zip(names, numbers, strict=True) if number not in listed]
    if lacking:
        raise DataError(f"{table.path} has no row for {short_list(lacking, 3)}", fix="Download it again.")


def _official_split(names: list[str], numbers: list[str]) -> Table | None:
    """Return what list_eval_partition.txt holds: the splits are three runs of CelebA's numbers."""
    if not all(number.isdecimal() for number in numbers):
        return None
    splits = np.searchsorted(FIRST_HELD_OUT, list(map(int, numbers)), side="right")
    return Table(Path(PARTITION), names, [1] * len(names), {"split": list(map(str, splits))})
