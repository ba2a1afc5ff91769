"""Merging the ranks' failures, and the values on which they differ, into one message."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Self, TypeVar

from tfglow import errors
from tfglow.errors import TfglowError

MAX_GROUPS = 8
MAX_DIFFERENCES = 12
RESUME = "The same command resumes from the last checkpoint."
Topics = Mapping[str, Mapping[str, Any]]
K = TypeVar("K")


class Failure(NamedTuple):
    """A TfglowError as plain values, fit to send to another process."""

    kind: str
    status: int
    summary: str
    details: Sequence[str] = ()
    fix: str = ""
    shared: bool = False  # every rank raises this same one, so it names no rank or already names them
    foreseen: bool = True  # raised as a TfglowError, unlike a bug or a library's exception
    traceback: str = ""  # for --verbose
    secondary: bool = False  # another rank's death or failure would cause it too
    at_fault: Sequence[int] = ()  # the ranks that it is due to, so that a restart can avoid their hosts
    proven: bool = False  # those ranks were shown to compute wrongly

    @classmethod
    def of(cls, error: TfglowError) -> Self:
        if hasattr(error, "failure"):
            return error.failure
        kind = next(base.__name__ for base in type(error).__mro__ if base.__module__ == errors.__name__)
        shared = isinstance(error, errors.DivergedError)
        return cls(kind, error.status, error.summary, list(error.details), error.fix, shared)

    def error(self) -> TfglowError:
        error = getattr(errors, self.kind)(self.summary, *self.details, fix=self.fix)
        error.status, error.shared, error.failure = self.status, self.shared, self
        return error


def ranks_by_value(held: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    """Return the ranks that hold each value, given pairs of a rank and its value."""
    holders = defaultdict(list)
    for rank, value in held:
        holders[value].append(rank)
    return holders


def name_ranks(ranks: Iterable[int], hosts: Mapping[int, str]) -> str:
    """Return a text such as `rank 1 on node-a; ranks 8-15 on node-b`."""
    by_host = ranks_by_value((rank, hosts.get(rank, "")) for rank in sorted(ranks))
    names = [_numbers(group) + (f" on {host}" if host else "") for host, group in by_host.items()]
    return "; ".join(_at_most(MAX_GROUPS, names, "hosts"))


def _numbers(ranks: Sequence[int]) -> str:
    if len(ranks) <= 3:
        return ", ".join(f"rank {rank}" for rank in ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda at: at[1] - at[0])]
    return "ranks " + ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _at_most(count: int, lines: Sequence[str], things: str) -> list[str]:
    return [*lines[:count], *([f"and {len(lines) - count} more {things}"] if lines[count:] else [])]


def merge_failures(failures: Mapping[int, Failure], hosts: Mapping[int, str], size: int) -> Failure:
    """Return one failure for all. It names the ranks, unless all of them failed in the same way."""
    first = failures[min(failures)]
    if not (first.at_fault or first.shared or first.secondary):
        first = first._replace(at_fault=sorted(failures))
    texts = {rank: (failure.summary, tuple(failure.details)) for rank, failure in failures.items()}
    groups = ranks_by_value(sorted(texts.items()))
    if first.shared or (len(groups) == 1 and len(failures) == size):
        return first._replace(shared=True)
    blocks = []
    for (summary, details), ranks in groups.items():
        what = "" if len(groups) == 1 else f": {summary}"
        where = f"{name_ranks(ranks, hosts)}{what or (':' if details else '')}"
        blocks.append("\n  ".join([where, *"\n".join(details).splitlines()]))
    count = f"{len(failures)} of {size} ranks" if size else "several ranks"
    summary = f"{count} failed" if len(groups) > 1 else first.summary
    if len(groups) == 1 and size:
        summary += f" ({count})"
    return first._replace(summary=summary, details=_at_most(MAX_GROUPS, blocks, "kinds"), shared=True)


def describe_values(values: Sequence[Any], hosts: Mapping[int, str]) -> list[str]:
    """Return a line for each distinct value and its ranks, the commonest first; none if all agree."""
    holders = ranks_by_value(enumerate(map(repr, values)))
    if len(holders) == 1:
        return []
    ordered = sorted(holders.values(), key=len, reverse=True)
    lines = [f"{_shown(values[ranks[0]])}: {name_ranks(ranks, hosts)}" for ranks in ordered]
    return _at_most(MAX_GROUPS, lines, "values")


def _shown(value: Any) -> str:
    text = "nothing" if value is None or value == "" else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def find_differences(per_rank: Sequence[Topics], hosts: Mapping[int, str]) -> Failure | None:
    """Return a failure that lists the values on which the ranks differ, or None if they agree."""
    topics, blocks = [], []
    for topic in dict.fromkeys(topic for each in per_rank for topic in each):
        for name in dict.fromkeys(name for each in per_rank for name in each.get(topic, {})):
            lines = describe_values([each.get(topic, {}).get(name) for each in per_rank], hosts)
            if lines:
                topics.append(topic)
                label = f"--{name}" if topic == "settings" else name
                blocks.append("\n  ".join([f"{label} is", *lines]))
    if not blocks:
        return None
    topics = list(dict.fromkeys(topics))
    fixes = {
        "settings": "Give every rank the same flags.",
        "data": errors.SAME_DATA_FIX,
        "versions": "Use the same environment on every host.",
    }
    return Failure(
        "DataError" if topics == ["data"] else "UsageError",
        errors.EXIT_BAD_INPUT,
        f"the ranks differ in their {' and '.join(topics)}",
        _at_most(MAX_DIFFERENCES, blocks, "differences"),
        " ".join(fixes[topic] for topic in topics if topic in fixes),
        shared=True,
    )
