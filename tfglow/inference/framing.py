"""How a model of one size sees a picture of another, and how its results get the picture's size again.

A picture is first brought to the model's scale, which gives its frame. The frame is then cut into views of
the model's size. The fits `crop` and `pad` give one view. `tile` keeps the picture's own scale. `cover` has
the scale of `crop`, and adds views of what lies beside the centre, so that nothing is left out.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfglow.images.pictures import FITS, Shape, fit_images, resize
from tfglow.images.tiles import TILE, Tiling, holds_a_tile
from tfglow.system.host import require_memory

COVER = "cover"
EXACT = "exact"  # as `tile`, for pictures that must come back as they are: the reader refuses others
ALL_FITS = (*FITS, COVER, TILE)

Area = tuple[slice, slice]


class Window(NamedTuple):
    """One view of a frame under the fit `cover`."""

    seen: Area  # of the frame
    own: Area  # the part of the frame that this view answers for
    own_in_view: Area


class Views(NamedTuple):
    """A batch of views, which may be of several frames."""

    images: np.ndarray
    owners: np.ndarray  # the number of each view's frame
    areas: np.ndarray  # how much of the view counts, from 0 to 1


def frame_of(picture: np.ndarray, shape: Shape, fit: str) -> np.ndarray:
    """Return the picture at the scale at which a model of this shape sees it."""
    if fit in FITS:
        return fit_images(picture, (*shape[:2], picture.shape[2]), fit)
    if fit in (TILE, EXACT) and holds_a_tile(picture.shape, shape):
        return picture
    scale = max(shape[0] / picture.shape[0], shape[1] / picture.shape[1])
    height, width = (max(shape[axis], round(picture.shape[axis] * scale)) for axis in range(2))
    require_memory(12 * height * width * picture.shape[2], "a picture of these proportions", "Use --fit pad.")
    return resize(picture, height, width)


def at_own_size(plane: np.ndarray, size: Sequence[int], fit: str) -> np.ndarray:
    """Return a float32 `[h, w]` result for a frame at its picture's size. The fit must not be `crop`."""
    height, width = size[:2]
    if plane.shape == (height, width):
        return plane
    if fit == "pad":
        scale = min(plane.shape[0] / height, plane.shape[1] / width)
        rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
        top, left = (plane.shape[0] - rows) // 2, (plane.shape[1] - columns) // 2
        plane = plane[top : top + rows, left : left + columns]
    return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))


def without_crop(fit: str) -> str:
    """Return the fit for a result that needs every pixel, as a map does."""
    return COVER if fit == "crop" else fit


def windows(size: Sequence[int], shape: Sequence[int]) -> list[Window]:
    """Return the centre of a frame, which is what training saw, and the views that the rest needs."""
    rows, columns = _spans(size[0], shape[0]), _spans(size[1], shape[1])
    return [Window(*zip(row, column, strict=True)) for row, column in itertools.product(rows, columns)]


def view_batches(frames: Iterable[np.ndarray], shape: Shape, fit: str, size: int) -> Iterator[Views]:
    """Yield the views of all the frames, `size` at a time."""
    views = (
        (image, number, area)
        for number, frame in enumerate(frames)
        for image, area in _views_of(frame, shape, fit)
    )
    while True:
        batch = list(itertools.islice(views, size))
        if not batch:
            return
        yield Views(*(np.array(column) for column in zip(*batch, strict=True)))


def frame_means(
    batches: Iterable[Views], compute: Callable[[Views], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's mean of the figures `[views, K]` that `compute` gives, and its area in views."""
    parts = [(compute(views), views.owners, views.areas) for views in batches]
    figures, owners, areas = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    total_areas = np.bincount(owners, areas)
    sums = np.stack([np.bincount(owners, areas * column) for column in figures.T], axis=1)
    return sums / total_areas[:, None], total_areas


def _views_of(frame: np.ndarray, shape: Shape, fit: str) -> Iterator[tuple[np.ndarray, float]]:
    if frame.shape == shape:
        yield frame, 1.0
    elif fit in (TILE, EXACT):
        tiling = Tiling((1, *frame.shape), shape, overlap=0)
        for numbers in tiling.batches(1):
            yield tiling.cut(frame[None], numbers)[0], 1.0
    else:
        for window in windows(frame.shape, shape):
            view = frame[window.seen]
            yield view, frame[window.own].size / view.size


def _spans(length: int, side: int) -> list[tuple[slice, slice, slice]]:
    """Return the fields of each Window along one axis. The outermost views are moved inside the frame."""
    margin = (length - side) // 2
    spans = []
    for place in range(-(-margin % side), length, side):
        start = min(max(place, 0), length - side)
        first, end = max(place, 0), min(place + side, length)
        spans.append((slice(start, start + side), slice(first, end), slice(first - start, end - start)))
    return spans
