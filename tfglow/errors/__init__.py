"""Failures that are reported as one block of text and an exit status, with no traceback."""

import difflib
import textwrap
from collections.abc import Iterable

EXIT_BAD_INPUT = 2
EXIT_CLUSTER_FAULT = 3
EXIT_DIVERGED = 4
EXIT_STOPPED = 75
EXIT_INTERRUPTED = 130

MAX_NAMED = 6  # items of a list in a message
SAME_DATA_FIX = "Copy the same data to every host, or point --data_dir at storage that all hosts share."


class TfglowError(Exception):
    """Our errors' base: what is wrong (`summary`), where (`details`) and what to do (`fix`)."""

    status = EXIT_BAD_INPUT

    def __init__(self, summary: str, *details: str, fix: str = "") -> None:
        super().__init__(summary, *details)
        self.summary, self.details, self.fix = summary, details, fix

    def __str__(self) -> str:
        lines = (textwrap.indent(line, "  ") for line in (*self.details, self.fix) if line)
        return "\n".join([self.summary, *lines])

    def report(self) -> str:
        """Return the block of text that a command prints."""
        return f"error: {self}"


class UsageError(TfglowError, ValueError):
    """Wrong flags or arguments."""


class DataError(TfglowError, ValueError):
    """Pictures, shards or tables that are missing or cannot be used."""


class CheckpointError(TfglowError):
    """A stored model or a run's folder that cannot be read or written."""


class ClusterError(TfglowError):
    """A fault of a rank, a host or the network: retrying may help."""

    status = EXIT_CLUSTER_FAULT


class DivergedError(TfglowError):
    """The loss or the weights are no longer finite."""

    status = EXIT_DIVERGED


def short_list(items: Iterable[object], most: int | None = MAX_NAMED) -> str:
    """Join the first few items with commas, and count the rest."""
    every = [str(item) for item in items]
    if most is None or len(every) <= most:
        return ", ".join(every)
    return f"{', '.join(every[:most])} and {len(every) - most:,} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.8)
    return f"Did you mean {nearest[0]}? " if nearest else ""
