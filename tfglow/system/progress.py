"""Progress for people: a bar on a terminal or in a notebook, plain lines anywhere else (as under mpiexec)."""

import sys
import time
from contextlib import nullcontext, suppress
from typing import Self, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Counts work, with a rate and the time left. Use as a context manager."""

    def __init__(
        self, title: str, total: int | None, unit: str = "images", *, done: int = 0, show: bool = True
    ) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = done
        self._first: tuple[int, float] | None = None  # the first piece of work may compile: time the rest
        self._last_line = time.monotonic()
        self._plain = show and not (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar = None
        if show and not self._plain:
            self._bar = tqdm(
                desc=title, total=total, initial=done, unit=f" {unit}", dynamic_ncols=True, leave=False
            )

    def advance(self, count: int = 1, note: str = "", *, urgent: bool = False) -> None:
        """Add `count` to the work done. An `urgent` plain line is written without waiting its turn."""
        self._done += count
        now = time.monotonic()
        self._first = self._first or (self._done, now)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif self._plain and (urgent or now - self._last_line >= SECONDS_BETWEEN_LINES):
            self._last_line = now
            rate = (self._done - self._first[0]) / max(now - self._first[1], 1e-9)
            tell(self._line(note, rate))

    def _line(self, note: str, rate: float) -> str:
        out_of = f"/{self._total}" if self._total else ""
        parts = [f"{self._done}{out_of} {self._unit}"]
        if note or rate:
            parts.append(note or per_second(rate, self._unit))
        if self._total and rate:
            parts.append(f"{duration((self._total - self._done) / rate)} left")
        return f"{self._title}: {', '.join(parts)}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def per_second(rate: float, unit: str) -> str:
    """Return a rate as text that stays readable when it is small."""
    return f"{rate:{'.1f' if rate >= 1 else '.2g'}} {unit}/s"


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit that keeps it readable."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def tell(text: str, stream: TextIO | None = None) -> None:
    """Write a line, by default to standard error, without tearing a bar that is on the screen."""
    # A message that cannot be shown, as when Ctrl-C has ended `tee`, must not end the work that it is about.
    with nullcontext() if stream else suppress(OSError):
        tqdm.write(text, file=stream or sys.stderr)
        (stream or sys.stderr).flush()


def warn_unused(flag: str, reason: str) -> None:
    """Tell the user that a flag which was given can do nothing."""
    tell(f"warning: {flag} has no effect: {reason}")
