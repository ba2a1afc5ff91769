"""The type and the range of a dataset's values, and what is lost when a model rounds them to its levels."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tfglow.errors import UsageError

MAX_BITS = 16
MAX_VALUE = 1e38
TYPES = ("uint8", "uint16", "int16", "uint32", "int32", "int64", "float32", "float64")
SAMPLED_VALUES = 2**20
FEW_LEVELS = 32
# An outlier lies this many times the span of the other values beyond them; or in a long tail, the second.
OUTLIER_GAP, LONGEST_TAIL = 8, 256


@dataclass(frozen=True)
class Units:
    """A type of value, and the range that a model's levels cover. The default is that of 8-bit pictures.

    Floats are cut into equal bins. Integers are never stretched, which would leave gaps: a level holds one
    value, or a power of two of them, and the levels past `high` stay empty.
    """

    dtype: str = "uint8"
    low: float = 0
    high: float = 255

    def __post_init__(self) -> None:
        if self.is_float:
            return
        least, most = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        if self.low % 1 or self.high % 1 or self.low < least or self.high > most:
            fix = f"Give whole numbers from {least} to {most}."
            raise UsageError(f"--value_range {self.range} does not suit values of {self.dtype}", fix=fix)

    @classmethod
    def covering(cls, dtype: str, least: float, most: float) -> Self:
        """Return the units of data with these extremes. Integers get a whole number of bits, 8 or more."""
        if dtype.startswith("float"):
            return cls(dtype, least, most if most > least else least + max(1.0, abs(least)))
        if dtype == "uint8":
            return cls()
        low = 0 if 0 <= least <= most / 2 else int(least)
        bits = max(8, (int(most) - low).bit_length())
        return cls(dtype, low, min(low + 2**bits - 1, np.iinfo(dtype).max))

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def range(self) -> str:
        """The value of --value_range."""
        return spell_range(self.low, self.high)

    @property
    def depth(self) -> int:
        """The bits that keep every integer apart; for floats, the most that a model has."""
        return MAX_BITS if self.is_float else int(self.high - self.low).bit_length()

    def step(self, n_bits: int) -> float:
        """Return the width of a level, for a model of so many bits."""
        return (self.high - self.low) / 2**n_bits if self.is_float else 2 ** max(0, self.depth - n_bits)

    def levels(self, values: np.ndarray, n_bits: int) -> np.ndarray:
        """Return the level of each value, as uint8 or uint16."""
        if self == PICTURES:
            return values >> (8 - n_bits)
        levels = np.floor(
            (values.astype(np.float64).clip(self.low, self.high) - self.low) / self.step(n_bits)
        )
        return np.minimum(levels, 2**n_bits - 1).astype(np.uint8 if n_bits <= 8 else np.uint16)

    def rounded(self, values: np.ndarray, n_bits: int) -> np.ndarray:
        """Return the values as a model decodes them: a bin's centre, or its lowest integer."""
        steps = self.levels(values, n_bits) + (0.5 if self.is_float else 0.0)
        return (self.low + self.step(n_bits) * steps).astype(self.dtype)

    def count_outside(self, values: np.ndarray) -> int:
        """Return how many values lie past the range, by more than the rounding of their type."""
        low, high = np.array([self.low, self.high]).astype(self.dtype)
        return int(np.count_nonzero((values < low) | (values > high)))

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Return the values within the range, and in this type."""
        if self == PICTURES and values.dtype == np.uint8:
            return values
        return values.astype(np.float64).clip(self.low, self.high).astype(self.dtype)

    def preview(self, values: np.ndarray) -> np.ndarray:
        """Return uint8 pixels to look at: `low` is black and `high` is white."""
        if self == PICTURES:
            return values
        shares = (values.astype(np.float64) - self.low) / (self.high - self.low)
        return (255 * shares + 0.5).clip(0, 255).astype(np.uint8)

    def __str__(self) -> str:
        return f"{self.dtype} from {self.range.replace(',', ' to ')}"


PICTURES = Units()


def stored_type(dtype: np.dtype) -> str:
    """Return the one of TYPES that holds values of this NumPy type."""
    return {"bool": "uint8", "int8": "int16", "uint64": "int64", "float16": "float32"}.get(
        dtype.name, dtype.name if dtype.name in TYPES else "float64"
    )


def parse_range(text: Any) -> tuple[float, float]:
    """Read `LOW,HIGH`."""
    try:
        low, high = map(float, str(text).replace("\N{MINUS SIGN}", "-").split(","))
    except ValueError:
        low = high = math.nan
    if not -MAX_VALUE <= low < high <= MAX_VALUE:
        fix = "Give two numbers, the lower first, such as 0,4095 or -0.5,1.5."
        raise UsageError(f"--value_range {text} is not a range", fix=fix)
    return low, high


def spell_range(low: float, high: float) -> str:
    return ",".join(repr(float(end)).removesuffix(".0") for end in (low, high))


class ValueSurvey:
    """The extremes of the images that it is shown, and an even sample of their values."""

    def __init__(self, n_images: int, units: Units | None = None) -> None:
        """Values are counted against the range of `units`, if that is known beforehand."""
        self.least, self.most, self.count, self.outside = math.inf, -math.inf, 0, 0
        self._units, self._from_each = units, max(1, SAMPLED_VALUES // max(1, n_images))
        self._sample: list[np.ndarray] = []
        self._ends: list[float] = []  # the two least and the two greatest values of each image
        self._random = np.random.default_rng(0)

    def add(self, image: np.ndarray) -> None:
        least, most = image.min().item(), image.max().item()
        self.least, self.most = min(self.least, least), max(self.most, most)
        self._ends += [least, image.min(where=image > least, initial=most).item()]
        self._ends += [most, image.max(where=image < most, initial=least).item()]
        self.count += image.size
        self.outside += self._units.count_outside(image) if self._units else 0
        if len(self._sample) < SAMPLED_VALUES:
            whole = image.size <= self._from_each
            self._sample.append(
                image.flatten() if whole else self._random.choice(image.ravel(), self._from_each)
            )

    def units(self, dtype: str) -> Units:
        """Return units that cover the values, but for a few that lie far off, such as a fill value.

        To reach those, the levels would have to be so wide that all other values shared a few.
        """
        whole = Units.covering(dtype, self.least, self.most)
        values = np.unique(np.concatenate([*self._sample, self._ends]).astype(np.float64))
        if (not whole.is_float and whole.depth <= MAX_BITS) or len(values) < FEW_LEVELS:
            return whole
        few = max(2, len(values) // 200)
        span = values[-few - 1] - values[few]
        return Units.covering(
            dtype, -_last_near(-values[few::-1], span), _last_near(values[-few - 1 :], span)
        )

    def losses(self, units: Units, n_bits: int) -> list[str]:
        """Return a sentence for each way in which a model of these units and bits would lose values."""
        found, sample = [], np.concatenate(self._sample)
        if units.count_outside(np.array([self.least, self.most]).astype(units.dtype)):
            wider = spell_range(min(units.low, self.least), max(units.high, self.most))
            counted = (
                f"{self.outside:,} of the {self.count:,} values read" if self.outside else "a few values"
            )
            is_far = self.most - self.least > OUTLIER_GAP * (units.high - units.low)
            remedy = f"--value_range {wider} keeps them{', on far coarser levels' if is_far else ''}"
            found.append(f"{counted} lie outside {units.range} and are clipped; {remedy}.")
        if n_bits < units.depth and not units.is_float:
            fix = f"--n_bits_x {units.depth} keeps them" if units.depth <= MAX_BITS else "16 bits is the most"
            found.append(f"at {n_bits} bits, every {units.step(n_bits):,} values share one level; {fix}.")
        low, high = np.percentile(sample, [0.5, 99.5], method="nearest")
        usual = np.unique(sample[(sample >= low) & (sample <= high)])
        n_levels = len(np.unique(units.levels(usual, n_bits)))
        if n_levels < min(FEW_LEVELS, len(usual) / 2, 2**n_bits / 4):
            found.append(
                f"99% of the values fall on only {n_levels} of the {2**n_bits:,} levels from {units.range}; "
                f"--value_range {spell_range(low, high)} keeps them apart, and clips the others."
            )
        elif n_bits > 8 and units.is_float and len(usual) <= min(256, len(sample) / 100):
            found.append(
                f"the data has only some {len(usual)} different values, so bits/dim at {n_bits} bits mostly "
                "count empty levels; --n_bits_x 8 suits data that was 8-bit."
            )
        return found


def _last_near(tail: np.ndarray, span: float) -> float:
    """Return the last of some rising values before an outlier. The usual values span `span` below them."""
    reach = tail - tail[0]
    is_far = (np.diff(tail) > OUTLIER_GAP * (span + reach[:-1])) | (reach[1:] > LONGEST_TAIL * span)
    return float(tail[is_far.argmax()] if is_far.any() else tail[-1])
