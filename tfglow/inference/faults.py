"""The ways in which a loaded model fails: it cannot be inverted, it overflows, or it is not calibrated."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfglow.errors import TfglowError, UsageError


class RoundTripError(TfglowError):
    """Raised when the latents of image `index` would decode to pixels that are `levels` away from it."""

    def __init__(self, index: int, levels: float, precision: str, name: str = "") -> None:
        self.index, self.levels, self.precision, self.name = index, levels, precision, name
        miss = f"{levels:.3g} pixel levels away" if math.isfinite(levels) else "as NaN or infinity"
        super().__init__(
            f"this model is too ill-conditioned to encode {name or f'image {index}'} exactly",
            f"in {precision} it comes back {miss}",
            fix="Try the averaged weights or an earlier checkpoint. Affine couplings can fail so on\n"
            "pictures far from their training data; additive ones (--flow_coupling 0) never divide.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index, self.levels, self.precision, self.name)


@contextmanager
def naming(names: Sequence[object]) -> Iterator[None]:
    """Make a RoundTripError give the image's name instead of its number in a batch."""
    try:
        yield
    except RoundTripError as error:
        raise RoundTripError(error.index, error.levels, error.precision, str(names[error.index])) from None


class NotCalibratedError(UsageError):
    """Raised for an anomaly map of a model that has no calibration, and no data to make one from."""


class OverflowWarning(RuntimeWarning):
    """Warns that decoding gave NaN or infinity for `n_values` pixel values in `n_images` images."""

    def __init__(self, n_values: int, n_images: int, advice: str) -> None:
        super().__init__(n_values, n_images, advice)
        self.n_values, self.n_images, self.advice = n_values, n_images, advice

    def __str__(self) -> str:
        images = "1 image" if self.n_images == 1 else f"{self.n_images:,} images"
        return f"{self.n_values:,} pixel values in {images} overflowed to NaN or infinity. {self.advice}"


def count_overflow(x: np.ndarray) -> list[int]:
    """Return how many values are not finite, for each float image that has any."""
    return [count for count in np.count_nonzero(~np.isfinite(x), axis=(1, 2, 3)).tolist() if count]


def warn_of_overflow(counts: Sequence[int], advice: str) -> None:
    if counts:
        warnings.warn(OverflowWarning(sum(counts), len(counts), advice), stacklevel=3)


@contextmanager
def overflow_told(tell: Callable[[str], object]) -> Iterator[None]:
    """Collect the block's overflow warnings, and pass their sum to `tell` as one message."""
    found: list[OverflowWarning] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", OverflowWarning)
        show = warnings.showwarning

        def collect(message: Any, *where: Any) -> None:
            if isinstance(message, OverflowWarning):
                found.append(message)
            else:
                show(message, *where)

        warnings.showwarning = collect  # type: ignore[assignment]
        yield
    if found:
        n_values, n_images = sum(one.n_values for one in found), sum(one.n_images for one in found)
        tell(str(OverflowWarning(n_values, n_images, found[0].advice)))
