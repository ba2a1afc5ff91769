"""Deciding whether a source's files are read as a viewer shows them, or with the values that they store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tfglow.config.units import stored_type
from tfglow.data_loaders.convert.sources import Content, Item, Pictures, Reading
from tfglow.errors import DataError, short_list
from tfglow.images import measured
from tfglow.images.decoding import array_as_seen, black_and_white
from tfglow.images.measured import Contents
from tfglow.system.progress import Progress

Ends = tuple[float, float]  # the values of black and white

_WHITES = {"uint16": 65535, "float32": 1, "float64": 1}  # of an 8-bit picture that was saved in a wider type
_AS_A_VIEWER = "uint16", (0, 65535)


def with_own_values(files: Pictures, reading: Reading, on_progress: Callable[[], None]) -> Pictures:
    """Return the source with a picture for each page. Measured data comes as arrays of its own type."""
    contents = [Contents()] * len(files.names)
    if not all(name.lower().endswith((".jpg", ".jpeg")) for name in files.names):
        with Progress("Reading the headers", len(contents), "files") as progress:
            for number, content, *_ in files.items():
                if not isinstance(content, DataError | np.ndarray):
                    contents[number] = measured.describe(content)
                progress.advance()
                on_progress()
    own = [each.is_measured or (each.has_alpha and reading.channels == each.shape[2]) for each in contents]
    is_deep = any(own) and (reading.way == "data" or not _all_hold_8_bits(files, contents, own, on_progress))
    n_own = sum(each.pages for each, is_own in zip(contents, own, strict=True) if is_own)
    is_most = 2 * n_own >= sum(each.pages for each in contents)
    keeps = is_deep and (reading.way == "data" or (reading.way == "auto" and is_most))

    is_reduced = is_deep and not keeps
    # Deep files among 8-bit ones are matched to those by the bits that they use, and not by their type.
    is_matched = is_reduced and reading.way == "auto" and not reading.by_position
    ends = _shared_ends(files, own, on_progress) if is_matched else {}
    notes = _losses(files.names, contents, reading, own if is_reduced else [], ends)
    pictures = replace(files, notes=[*files.notes, *notes])
    if keeps:
        kept = [each for each, is_own in zip(contents, own, strict=True) if is_own]
        pictures.dtype = stored_type(np.result_type(*{each.dtype for each in kept}))
        channels = Counter(each.shape[2] for each in kept)
        pictures.channels = channels.most_common(1)[0][0]
        if pictures.channels == 1 and 3 in channels and not reading.by_position:  # or colour would turn grey
            pictures.channels = 3
        shapes = {each.shape for each in kept}
        if len(shapes) == 1:
            pictures.shape = (*shapes.pop()[:2], pictures.channels)  # type: ignore[assignment]
    if reading.way == "pictures":
        contents = [each._replace(pages=min(each.pages, 1)) for each in contents]
    if reading.by_position:
        contents = [each._replace(has_planes=False) for each in contents]
    if not (keeps or ends or any(each.pages != 1 or each.has_planes for each in contents)):
        return pictures

    def pages_of(number: int, content: Content) -> Iterator[Content]:
        count, own_ends = contents[number].pages, ends.get(contents[number].dtype) if own[number] else None
        is_plain = count == 1 and not (keeps or own_ends or contents[number].has_planes)
        if isinstance(content, DataError | np.ndarray) or is_plain or not count:
            return iter([content] * count)
        try:
            if keeps and not own[number]:
                raise DataError(f"it is damaged, or an 8-bit picture among {pictures.dtype} data")
            pages = measured.read_pages(content)[:count]
        except DataError as error:
            return iter([error] * count)
        return (page.astype(pictures.dtype) if keeps else _seen(page, own_ends) for page in pages)

    firsts = np.cumsum([0, *(each.pages for each in contents)]).tolist()
    pictures.names, pictures.files, pictures.stacks = [], [], []
    for name, each in zip(files.names, contents, strict=True):
        pictures.names += [name] if each.pages == 1 else [f"{name}[{page}]" for page in range(each.pages)]
        pictures.files += [name] * each.pages
        pictures.stacks += [each.stack or name] * each.pages
    pictures.items = lambda: (
        Item(first, page)
        for number, content, *_ in files.items()
        for first, page in enumerate(pages_of(number, content), firsts[number])
    )
    return pictures


def _seen(page: np.ndarray, ends: Ends | None) -> Content:
    try:
        return array_as_seen(measured.require_finite(page), ends)
    except DataError as error:
        return error


def _shared_ends(files: Pictures, own: Sequence[bool], on_progress: Callable[[], None]) -> dict[str, Ends]:
    """Return black and white for the deep files of each type, but for 16-bit ones that use all their bits."""
    extremes: dict[str, list[float]] = defaultdict(list)
    for number, content, *_ in files.items():
        if own[number] and not isinstance(content, DataError | np.ndarray):
            with suppress(DataError):  # the conversion names such a file
                for page in map(measured.require_finite, measured.read_pages(content)):
                    extremes[stored_type(page.dtype)] += page.min().item(), page.max().item()
        on_progress()
    ends = {name: black_and_white(np.dtype(name), min(found), max(found)) for name, found in extremes.items()}
    return {name: each for name, each in ends.items() if name != "uint8" and (name, each) != _AS_A_VIEWER}


def _all_hold_8_bits(
    files: Pictures, contents: Sequence[Contents], own: Sequence[bool], on_progress: Callable[[], None]
) -> bool:
    """Return whether the deep files are only 8-bit pictures in a wider type. The first one usually tells."""
    for number, content, *_ in files.items():
        if own[number] and not isinstance(content, DataError | np.ndarray):
            found = contents[number]
            if found.dtype not in _WHITES or found.shape[2] - found.has_alpha not in (1, 3):
                return False
            try:
                pages = measured.read_pages(content)
            except DataError:  # the conversion names such a file
                continue
            if not all(measured.holds_8_bits(page, 0, _WHITES[found.dtype]) for page in pages):
                return False
            on_progress()
    return True


def _losses(
    names: Sequence[str],
    contents: Sequence[Contents],
    reading: Reading,
    reduced: Sequence[bool],
    ends: dict[str, Ends],
) -> Iterator[str]:
    """Yield a note for each kind of thing that the conversion leaves out."""

    def some(chosen: Sequence[bool]) -> str:
        found = [name for name, is_chosen in zip(names, chosen, strict=False) if is_chosen]
        return f"{len(found):,} of the {len(names):,} files ({short_list(found, 3)})" if found else ""

    files = some(reduced)
    if files:
        scale = "".join(
            f" In {name}, {low:g} is black and {high:g} white." for name, (low, high) in ends.items()
        )
        yield f"{files} have more than 8 bits or 3 channels, and lose them.{scale} --read_as data keeps them."
    dropped = sum(max(0, each.pages - 1) for each in contents)
    if reading.way == "pictures" and dropped:
        files = some([each.pages > 1 for each in contents])
        yield f"Leaving out {dropped:,} pages of {files}: all but the first. --read_as auto keeps them."
    files = some([each.is_animated for each in contents])
    if files:
        yield f"{files} are animations, and give only their first frame. For all, save them as TIFF stacks."
    is_tiff = [name.lower().endswith((".tif", ".tiff")) for name in names]
    on_white = [
        each.has_alpha and not each.is_measured and reading.channels != each.shape[2] for each in contents
    ]
    files = some(np.logical_and(is_tiff, on_white).tolist())
    if files:
        yield f"{files} declare their last channel as alpha, and are put on white. --channels 4 keeps it."
