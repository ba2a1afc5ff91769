"""How a loaded model fails: it cannot give an image back, it overflows, or it is not calibrated."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tfglow.engine import overflow
from tfglow.errors import TfglowError, UsageError


class ImageError(TfglowError):
    """An error about one image of a batch, which its summary calls "image INDEX"."""

    def __init__(self, summary: str, *details: str, fix: str = "", index: int = 0) -> None:
        super().__init__(summary, *details, fix=fix)
        self.index = index


class RoundTripError(ImageError):
    """The latents of image `index` would not decode to its pixels, even in float64."""


class RangeError(ImageError, UsageError):
    """Image `index` has values outside the model's range."""


class NotCalibratedError(UsageError):
    """An anomaly map needs a calibration, and the model has neither that nor data to make one from."""


class OverflowWarning(RuntimeWarning):
    """Some images overflowed, and were decoded from smaller latents. `scales` has each image's factor."""

    def __init__(self, scales: Sequence[float]) -> None:
        super().__init__(scales)
        self.scales, self.n_images = scales, sum(scale < 1 for scale in scales)

    def __str__(self) -> str:
        return f"{overflow.describe(self.scales)}. This warning's `scales` say which."


@contextmanager
def naming(names: Sequence[object]) -> Iterator[None]:
    """Make an error about one image of a batch give its name instead of its number."""
    try:
        yield
    except ImageError as error:
        error.summary = error.summary.replace(f"image {error.index}", str(names[error.index]), 1)
        raise
