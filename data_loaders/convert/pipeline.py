"""The conversion: read a source, decode and resize on all cores, write shards."""

import math
import multiprocessing
import os
import shutil
import signal
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tfglow.data_loaders.convert import sources
from tfglow.data_loaders.convert.arrays import array_pictures
from tfglow.data_loaders.convert.layout import Annotations, Plan
from tfglow.data_loaders.convert.own_values import with_own_values
from tfglow.data_loaders.convert.sink import SplitWriter, staged
from tfglow.data_loaders.convert.sources import Item, Pictures, Reading
from tfglow.data_loaders.shards import records
from tfglow.data_loaders.shards.folder import resolution, write_manifest
from tfglow.data_loaders.threads import in_order, prefetch
from tfglow.errors import MAX_NAMED, DataError, UsageError
from tfglow.host import require_memory, usable_cores
from tfglow.images import (
    Shape,
    fit_images,
    pad,
    read_picture,
    read_pixels,
    require_grey_or_colour,
    with_channels,
)
from tfglow.measured import require_finite
from tfglow.progress import Progress, tell
from tfglow.units import MAX_BITS, Units, ValueSurvey, parse_range

SKIPPED_FILE = "skipped.txt"
MAX_WHOLE_BYTES = 250 * 10**6  # so that it fits in a record
_CHUNK_ITEMS, _CHUNK_BYTES = 16, 2**22
_MAX_TOLD = 20


@dataclass(frozen=True)
class Transform:
    """Turns the content of items into pixels of one shape, or into the reason why it cannot."""

    image_shape: Shape
    fit: str = "crop"
    pad_from: Shape | None = None  # images of this shape are centred on black, not enlarged
    whole: bool = False  # pictures keep their size, for patches of `image_shape` to be cut from

    def __call__(self, chunk: list[Item]) -> list[Item]:
        return [item._replace(content=self._pixels(item.content)) for item in chunk]

    def _pixels(self, content: sources.Content) -> sources.Content:
        if isinstance(content, DataError):
            return content
        shape = (*(self.pad_from or self.image_shape)[:2], self.image_shape[2])
        try:
            if isinstance(content, np.ndarray):
                require_finite(content)
            if self.whole:
                return self._whole(content if isinstance(content, np.ndarray) else read_pixels(content))
            if isinstance(content, np.ndarray):
                image = fit_images(content, shape, self.fit)
            else:
                image = read_picture(content, shape, self.fit)
        except DataError as error:
            return DataError(error.summary.rpartition(" cannot be read: ")[2])
        return pad(image, *self.image_shape[:2])

    def _whole(self, image: np.ndarray) -> np.ndarray:
        height, width, channels = self.image_shape
        own = f"{image.shape[0]}x{image.shape[1]}"
        if image.shape[0] < height or image.shape[1] < width:
            raise DataError(
                f"at {own} it is smaller than a patch of {height}x{width}; use a smaller --image_size"
            )
        if math.prod(image.shape[:2]) * channels * image.itemsize > MAX_WHOLE_BYTES:
            raise DataError(f"at {own} it is too large to keep whole; shrink it, or cut it into parts")
        return with_channels(image, channels)


@dataclass(frozen=True)
class Workers:
    count: int = field(default_factory=usable_cores)
    processes: bool = False  # threads where MPI has started, since that must not fork


@dataclass(frozen=True)
class Report:
    counts: dict[str, int]
    classes: tuple[str, ...]
    attributes: tuple[str, ...]
    skipped: dict[str, str]  # name: reason
    notes: list[str]  # what the user was told of guesses and of what was left out
    units: Units | None = None  # of measured data
    losses: Sequence[str] = ()  # what training would lose of its values; the shards keep them


def open_pictures(path: Path, reading: Reading, on_progress: Callable[[], None] = lambda: None) -> Pictures:
    """List the pictures of a folder, a zip, a tar, a TIFF stack or an array."""
    if os.path.isfile(path) and path.suffix.lower() in (".npy", ".npz"):
        with sources.reading(path):
            return array_pictures(path, reading)
    return with_own_values(_files(path, on_progress), reading, on_progress)


def require_channels(pictures: Pictures, channels: int) -> None:
    """Refuse a --channels that the source cannot be given."""
    if not pictures.channels:
        require_grey_or_colour(channels)
    elif channels != pictures.channels and not {channels, pictures.channels} <= {1, 3}:
        fix = f"Use --channels {pictures.channels}, or save the channels that you want."
        raise UsageError(
            f"{pictures.title} has {pictures.channels} channels, not --channels {channels}", fix=fix
        )


def _files(path: Path, on_progress: Callable[[], None]) -> Pictures:
    with sources.reading(path):
        if path.is_dir():
            return sources.folder_pictures(path, on_progress)
        if path.is_file() and path.suffix.lower() in (".tif", ".tiff"):
            return Pictures(str(path), [path.name], lambda: iter([Item(0, path)]))
        if path.is_file() and tarfile.is_tarfile(path):
            return sources.archive_pictures(path, True, on_progress)
        if path.is_file() and (zipfile.is_zipfile(path) or path.suffix.lower() == ".zip"):
            return sources.archive_pictures(path, False, on_progress)
    raise DataError(
        f"{path} is not a source of pictures" if path.exists() else f"{path} does not exist",
        *sources.unread_files([path.name] if path.exists() else []),
        fix="Give a folder, a zip or a tar of pictures, a TIFF stack, a .npy or .npz array, or tfds:NAME.",
    )


def convert(
    pictures: Pictures,
    out: Path,
    transform: Transform,
    given: Annotations,
    workers: Workers,
    *,
    shards: int = 0,
    value_range: str | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Report:
    """Write the shards of `pictures` to `out`, whole or not at all. `tick` is called on any progress."""
    unread = list(sources.unread_files(pictures.others))
    if not pictures.names:
        raise DataError(
            f"there are no pictures in {pictures.title}",
            *(f"it holds {files}" for files in unread),
            fix="" if unread else "Give JPEG, PNG, WebP, TIFF or the like.",
        )
    require_channels(pictures, transform.image_shape[2])
    units = Units(pictures.dtype, *parse_range(value_range)) if value_range else None
    plan = Plan(pictures, given)
    counts = {split: len(members) for split, members in plan.members.items()}
    notes = [*(f"Leaving out {files}." for files in unread), *plan.notes]
    if shards > counts["train"]:
        notes.append(f"--shards {shards} gives only {counts['train']}: one for each training picture.")
    notes = [f"warning: {note}" for note in notes]
    for note in notes:
        tell(note)
    size = math.prod(transform.image_shape) * np.dtype(pictures.dtype).itemsize
    if size > MAX_WHOLE_BYTES and pictures.channels:
        raise DataError(
            f"an image of {size:,} bytes does not fit in a record", fix="Give a smaller --image_size."
        )
    survey = ValueSurvey(sum(counts.values()), units) if pictures.channels or units else None
    with staged(out) as staging:
        _require_room(sum(counts.values()), size, workers.count, out)
        writers = {split: SplitWriter(staging / split, counts[split], size, shards) for split in counts}
        skipped = _write(pictures, plan, writers, transform, workers, tick, survey)
        if not writers["train"].written:
            raise _too_many_broken(skipped, pictures)
        rr = resolution(*transform.image_shape[:2])
        files = {name: count for writer in writers.values() for name, count in writer.finish(rr, tick)}
        counts = {split: writer.written for split, writer in writers.items()}
        manifest = replace(plan.manifest, shards=files)
        if survey:
            units = units or Units.covering(pictures.dtype, survey.least, survey.most)
            manifest = replace(manifest, units=units, extremes=(survey.least, survey.most))
        write_manifest(staging, manifest, image_shape=transform.image_shape, images=counts)
        if skipped:
            lines = (f"{name}: {reason}\n" for name, reason in sorted(skipped.items()))
            (staging / SKIPPED_FILE).write_text("".join(lines), "utf-8", "backslashreplace")
    if skipped:
        tell(
            f"Skipped {len(skipped):,} of {len(pictures.names):,} pictures; {out / SKIPPED_FILE} lists them."
        )
    losses = survey.losses(units, min(units.depth, MAX_BITS)) if survey and units else []
    return Report(counts, plan.manifest.classes, plan.manifest.attributes, skipped, notes, units, losses)


def _require_room(count: int, size: int, workers: int, out: Path) -> None:
    fix = "Give a smaller --image_size."
    # A picture takes some twelve times its size while it is resized in floats.
    require_memory(12 * size * min(count, workers), "converting", f"{fix} Fewer --workers also need less.")
    if count * size > (free := shutil.disk_usage(out).free):
        raise DataError(f"the shards need {count * size:,} bytes, and {out} has {free:,} free", fix=fix)


def _write(
    pictures: Pictures,
    plan: Plan,
    writers: dict[str, SplitWriter],
    transform: Transform,
    workers: Workers,
    on_progress: Callable[[], None],
    survey: ValueSurvey | None,
) -> dict[str, str]:
    """Decode every picture and hand it to its split's writer. Return the skipped ones, with the reasons."""
    ordered = np.concatenate([plan.members["train"], plan.members["validation"]])
    places = np.full(len(pictures.names), -1)
    places[ordered] = np.arange(len(ordered))
    n_train, n_classes = len(plan.members["train"]), len(plan.manifest.classes)
    wanted = (item for item in pictures.items() if places[item.number] >= 0)
    skipped: dict[str, str] = {}
    with Progress(f"Converting {pictures.title}", len(ordered), "pictures") as progress:
        for number, image, label in _transformed(transform, workers, wanted):
            name = pictures.names[number]
            if isinstance(image, np.ndarray):
                label = label if plan.labels is None else int(plan.labels[number])
                if n_classes and not 0 <= label < n_classes:
                    raise DataError(
                        f"{pictures.title}, {name}: the label {label} is outside the {n_classes} classes",
                        fix="Correct the label.",
                    )
                attributes = () if plan.attributes is None else plan.attributes[number].tolist()
                split, first = ("train", 0) if places[number] < n_train else ("validation", n_train)
                record = records.encode(records.Record(image, label, attributes))
                writers[split].add(places[number] - first, record)
                if survey:
                    survey.add(image)
            elif isinstance(image, DataError):
                skipped[name] = image.summary
                if 2 * len(skipped) > len(ordered):
                    raise _too_many_broken(skipped, pictures)
                if len(skipped) <= _MAX_TOLD:
                    tell(f"Skipping {name}: {image}")
            progress.advance()
            on_progress()
    return skipped


def _too_many_broken(skipped: dict[str, str], pictures: Pictures) -> DataError:
    return DataError(
        f"most of the {len(pictures.names):,} pictures in {pictures.title} cannot be read",
        *(f"{name}: {reason}" for name, reason in list(skipped.items())[:MAX_NAMED]),
        fix="Correct what is named above, or check that the files are whole and open in a viewer.",
    )


def _transformed(transform: Transform, workers: Workers, items: Iterable[Item]) -> Iterator[Item]:
    run = _in_processes if workers.processes and workers.count > 1 else prefetch
    for chunk in run(
        transform, _chunks(items, math.prod(transform.image_shape)), workers.count, 2 * workers.count
    ):
        yield from chunk


def _chunks(items: Iterable[Item], image_bytes: int) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += len(item.content) if isinstance(item.content, bytes) else getattr(item.content, "nbytes", 0)
        if len(chunk) == _CHUNK_ITEMS or max(size, len(chunk) * image_bytes) >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _in_processes(
    transform: Transform, chunks: Iterable[list[Item]], count: int, ahead: int
) -> Iterator[list[Item]]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), initializer=_start_worker)
    try:
        yield from in_order((pool.submit(transform, chunk) for chunk in chunks), ahead)
    except BrokenProcessPool:
        raise DataError(
            "a worker died while decoding, most likely for lack of memory", fix="Try --workers 1."
        ) from None
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()  # or Ctrl-C would wait for all the queued pictures
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
