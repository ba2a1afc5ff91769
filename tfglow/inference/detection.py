"""From anomaly maps to decisions: a threshold, true masks, the area under the ROC curve, and overlays."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from tfglow.errors import DataError, short_list
from tfglow.images import measured
from tfglow.images.pictures import displayable, read_pixels
from tfglow.inference.pictures import pictures_at, stem
from tfglow.system.progress import tell

GOOD = "good"  # the folder of the pictures that need no mask
USUAL_THRESHOLD = 3.0  # what an overlay marks without one from good pictures
DROPPED_BITS = 12  # of a float32 score; scores that agree to one part in 2,000 count as ties


class Threshold(NamedTuple):
    """The score above which a picture counts as anomalous."""

    score: float
    false_alarms: float  # the expected share of new good pictures above it
    n_normal: int


def find_threshold(scores: Sequence[float], false_alarms: float) -> Threshold:
    """Return the lowest of these good pictures' scores that keeps to this rate, or else the highest.

    A new good picture is as likely to take any rank among n others, so it passes the k-th highest with
    probability k / (n + 1), whatever their distribution.
    """
    rank = min(len(scores), max(1, math.floor(false_alarms * (len(scores) + 1) + 1e-9)))
    return Threshold(sorted(scores)[-rank], rank / (len(scores) + 1), len(scores))


class Roc:
    """Counts scores of 0 or more in fine bins, so that any number of pixels takes the same memory."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, 2 ** (31 - DROPPED_BITS)), np.int64)

    def add(self, scores: ArrayLike, anomalous: ArrayLike) -> None:
        bins, anomalous = (
            np.asarray(scores, np.float32).view(np.uint32) >> DROPPED_BITS,
            np.asarray(anomalous),
        )
        for counts, chosen in zip(self._counts, (~anomalous, anomalous), strict=True):
            counts += np.bincount(bins[chosen], minlength=len(counts))

    def area(self) -> float:
        """Return how often an anomalous score is above a normal one; NaN unless there are both kinds."""
        normal, anomalous = self._counts.astype(np.float64)
        pairs = normal.sum() * anomalous.sum()
        return float(anomalous @ (np.cumsum(normal) - normal / 2) / pairs) if pairs else math.nan


def find_masks(folder: Path, pictures: Sequence[Path]) -> list[Path | None]:
    """Return each picture's mask, or None for a good one. As in MVTec AD, KIND/N.png has KIND/N_mask.png."""
    masks = pictures_at(folder)
    by_name: dict[tuple[str, str], Path] = {}
    for mask in masks:
        key = ("" if mask.parent == folder else mask.parent.name, stem(mask.name).removesuffix("_mask"))
        if key in by_name:
            summary = f"{by_name[key]} and {mask} would be masks of the same picture"
            raise DataError(summary, fix="Give one mask for each picture, and one product at a time.")
        by_name[key] = mask
    found, missing = [], []
    for picture in pictures:
        kind, name = picture.absolute().parent.name, stem(picture.name)
        is_good = kind.casefold() == GOOD
        found.append(by_name.get((kind, name)) or (None if is_good else by_name.get(("", name))))
        if not found[-1] and not is_good:
            missing.append(picture)
    if missing or not any(found):
        raise DataError(
            f"{folder} has no mask for {len(missing or pictures):,} of the {len(pictures):,} pictures",
            short_list(missing or pictures),
            fix=f"Name the mask of KIND/NAME.png as KIND/NAME_mask.png. Only pictures in {GOOD}/ need none.",
        )
    unused = sorted(set(masks) - set(found))
    if unused:
        tell(f"warning: these masks have no picture: {short_list(unused)}")
    return found


def read_mask(path: Path, shape: Sequence[int] | None = None) -> np.ndarray:
    """Return where a mask is not black. `shape` is the height and the width that it must have."""
    values = (measured.read_pages(path)[0] if measured.describe(path).is_measured else read_pixels(path)).max(
        2
    )
    if shape and values.shape != tuple(shape):
        sizes = f"{values.shape[0]}x{values.shape[1]}, and its picture {shape[0]}x{shape[1]}"
        raise DataError(f"the mask {path} is {sizes}", fix="Give masks of their pictures' size.")
    return values > (127 if path.suffix.lower() in (".jpg", ".jpeg") else 0)  # a JPEG's black is noisy


def overlay(preview: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
    """Return the picture in grey, with yellow as its map nears the threshold, and red above it."""
    picture = Image.fromarray(displayable(preview)).convert("L").convert("RGB")
    nearness = (np.float32(400 / threshold) * np.minimum(scores, threshold) - 280).clip(0).astype(np.uint8)
    above = scores > threshold
    picture.paste("yellow", mask=Image.fromarray(nearness * ~above))
    picture.paste("red", mask=Image.fromarray(above * np.uint8(150)))
    return np.asarray(picture)
