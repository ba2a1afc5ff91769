"""Range checks for the numbers that users give, as Python arguments or as flags."""

import argparse
import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, cast

from tfglow.errors import UsageError


def check_whole(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    """Return `value` as an int, or raise UsageError if it is not a whole number in the range."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UsageError(f"{name} is {value!r}", fix=f"Give a whole number{_describe(least, most)}.")
    return int(value)


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Return `value` as a float, or raise UsageError if it is not a finite number in the range."""
    is_finite = isinstance(value, Real) and abs(cast(float, value)) <= sys.float_info.max
    if not is_finite or not least <= value <= most:
        raise UsageError(f"{name} is {value!r}", fix=f"Give a finite number{_describe(least, most)}.")
    return float(value)


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    """Return an argparse type for whole numbers in the range."""

    def parse(text: str) -> int:
        try:
            return check_whole(text, int(text), least, most)
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number{_describe(least, most)}"
            ) from None

    return parse


def number(least: float = -math.inf, most: float = math.inf) -> Callable[[str], float]:
    """Return an argparse type for finite numbers in the range."""

    def parse(text: str) -> float:
        try:
            return check_number(text, float(text), least, most)
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a finite number{_describe(least, most)}"
            ) from None

    return parse


def _describe(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least:,} to {most:,}"
    if least > -math.inf:
        return f", {least:,} or more"
    return ""
