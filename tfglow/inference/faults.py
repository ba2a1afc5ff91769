"""How a loaded model fails: it cannot give an image back, it overflows, or it is not calibrated."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfglow.config.units import Units, spell_range
from tfglow.engine import overflow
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


class RangeError(UsageError):
    """Raised when image `index`, whose values run from `least` to `most`, lies outside the model's range."""

    def __init__(self, index: int, least: float, most: float, units: Units, name: str = "") -> None:
        self.index, self.least, self.most, self.units, self.name = index, least, most, units, name
        wider = spell_range(min(units.low, least), max(units.high, most))
        super().__init__(
            f"{name or f'image {index}'} has values outside the model's range, which it cannot give back",
            f"they run from {least:g} to {most:g}, and the model takes {units}",
            fix=f"Train with --value_range {wider}, or clip the values yourself.",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index, self.least, self.most, self.units, self.name)


@contextmanager
def naming(names: Sequence[object]) -> Iterator[None]:
    """Make an error about one image of a batch give its name instead of its number."""
    try:
        yield
    except RoundTripError as error:
        raise RoundTripError(error.index, error.levels, error.precision, str(names[error.index])) from None
    except RangeError as error:
        raise RangeError(error.index, error.least, error.most, error.units, str(names[error.index])) from None


class NotCalibratedError(UsageError):
    """Raised for an anomaly map of a model that has no calibration, and no data to make one from."""


class OverflowWarning(RuntimeWarning):
    """Warns that `n_images` images overflowed, in `n_values` values, and were decoded from smaller latents.

    `scales` has the factor for each image of the result: 1 where nothing overflowed.
    """

    def __init__(self, n_values: int, n_images: int, advice: str, scales: Sequence[float] = ()) -> None:
        super().__init__(n_values, n_images, advice, scales)
        self.n_values, self.n_images, self.advice, self.scales = n_values, n_images, advice, scales

    def __str__(self) -> str:
        return f"{overflow.describe(self.scales)}. {self.advice}"


def images_of(decoded: overflow.Decoded) -> np.ndarray:
    """Return the images, and warn the caller of a public method if any of them overflowed."""
    n_images = int(np.count_nonzero(decoded.overflows))
    if n_images:
        advice = "This warning's `scales` say which."
        warning = OverflowWarning(int(decoded.overflows.sum()), n_images, advice, decoded.scales.tolist())
        warnings.warn(warning, stacklevel=3)
    return decoded.images
