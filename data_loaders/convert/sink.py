"""Writing shards so that an unfinished set is never taken for a finished one."""

import itertools
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np

from tfglow.data_loaders.dataset import SPLITS
from tfglow.data_loaders.shards.folder import MANIFEST, STAGING, find_sets, listing, shard_name
from tfglow.errors import DataError, UsageError, short_list
from tfglow.system.files import os_errors, sync

SKIPPED_FILE = "skipped.txt"
SHARD_BYTES = 2**26
MIN_SHARDS = 8  # the 2018 program needs a shard for each rank
MAX_SHARDS = 9999


class ShardWriter:
    """Writes shards from records that come in any order, before their splits are known.

    Each is appended to an unsorted file (a pile) of its neighbours, and `finish` empties one pile at a time.
    """

    def __init__(self, folder: Path, count: int, image_bytes: int, shards: int = 0) -> None:
        self._folder, self._image_bytes, self._shards = folder, image_bytes, shards
        self._piles = np.arange(count) * self._n_shards(count, 0) // count  # of each place
        self._extents = np.zeros((count, 2), np.int64)  # each record's length, and its offset in its pile

    def add(self, place: int, record: bytes) -> None:
        with (self._folder / f"{self._piles[place]}.pile").open("ab") as pile:
            self._extents[place] = len(record), pile.tell()
            pile.write(record)

    def finish(self, sides: np.ndarray, rr: int, on_progress: Callable[[], None]) -> dict[str, int]:
        """Write each record to the split that `sides` gives its place. Return each shard's count."""
        paths, files = list[Path](), np.zeros(len(sides), int)
        for split in SPLITS:
            places = np.flatnonzero(sides == split)
            if places.size:
                count, folder = self._n_shards(len(places), self._shards), self._folder / split
                folder.mkdir()
                files[places] = len(paths) + np.arange(len(places)) * count // len(places)
                paths += [folder / shard_name(split, rr, number, count) for number in range(count)]
        for number, in_pile in itertools.groupby(np.flatnonzero(sides != ""), self._piles.item):
            with (self._folder / f"{number}.pile").open("rb") as pile:
                for place in in_pile:
                    with paths[files[place]].open("ab") as shard:
                        shard.write(os.pread(pile.fileno(), *self._extents[place]))
                    on_progress()
            os.remove(pile.name)
        for path in paths:
            sync(path)
            on_progress()
        counts = np.bincount(files[sides != ""]).tolist()
        return {path.name: count for path, count in zip(paths, counts, strict=True)}

    def _n_shards(self, count: int, asked: int) -> int:
        by_size = max(MIN_SHARDS, math.ceil(count * self._image_bytes / SHARD_BYTES))
        return min(count, asked or by_size, MAX_SHARDS)


@contextmanager
def staged(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden folder to write in. On success its content moves up into `out`, `train` last.

    Unlike `files.staged_files`, it moves whole folders, and has a fixed name by which readers and the
    next conversion know an interrupted one.
    """
    require_unused(out, overwrite)
    staging, is_new = out / STAGING, not out.exists()
    try:
        with os_errors(DataError, "write", out), _locked(out):
            require_unused(out, overwrite)
            shutil.rmtree(staging, ignore_errors=True)  # left by a conversion that was killed
            staging.mkdir()
            try:
                yield staging
                _remove_conversion(out)
                for name in sorted(listing(staging), key=lambda name: name == "train"):
                    (staging / name).rename(out / name)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    finally:
        if is_new:
            with suppress(OSError):
                out.rmdir()  # succeeds only after a failure, when it is empty


def require_unused(out: Path, overwrite: bool = False) -> None:
    """Raise UsageError unless `out` is missing or empty; or with `overwrite`, holds only a conversion."""
    if out.is_file():
        raise UsageError(f"{out} already is a file", fix="Name a new or an empty folder.")
    names = listing(out)
    others = [name for name in names if not _is_converted(out, name)]
    if others or (names and not overwrite):
        fix = "Name a new or an empty folder. --overwrite replaces only an earlier conversion."
        raise UsageError(f"{out} already holds {short_list(others or names, 3)}", fix=fix)


def _is_converted(out: Path, name: str) -> bool:
    """Return whether this file or folder in `out` holds only what a conversion writes."""
    if name not in SPLITS:
        return name in (MANIFEST, SKIPPED_FILE) and bool(find_sets(out, "train"))
    shards = sorted(file for each in find_sets(out, name) for file in each.names)
    return bool(shards) and not (out / name).is_symlink() and shards == sorted(os.listdir(out / name))


def _remove_conversion(out: Path) -> None:
    for name in SPLITS:  # train first: without it, nothing takes the rest for data
        if (out / name).exists():
            shutil.rmtree(out / name)
    for name in (MANIFEST, SKIPPED_FILE):
        (out / name).unlink(missing_ok=True)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    path = out / f"{STAGING}.lock"
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(
            f"another conversion is writing to {out}", fix="Wait, or name another folder."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
