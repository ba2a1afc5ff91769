"""What `tfglow launch` and the ranks that it has started tell each other.

The launcher puts a `Briefing` in their environment. They answer with marked lines on standard error, which
mpiexec brings back from every host.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

BRIEFING = "TFGLOW_LAUNCH"
BLAME_FILE = "TFGLOW_BLAME_FILE"  # where scripts/slurm.sh, which reads no marked lines, learns of a `Blame`
STAMP = ".tfglow.launch"  # a file in a run's folder: the token and number of the last attempt to use it
SECONDS_BETWEEN_BEATS = 2.0


class Briefing(NamedTuple):
    """What one attempt is told. Under another launcher every field is empty."""

    token: str = ""  # the same for all attempts of one `tfglow launch`
    attempt: int = 0
    ranks: int = 0  # as many as were asked for, of which this attempt may have fewer
    folder_host: str = ""  # where an earlier attempt opened the run's folder
    absent_host: str = ""  # rank 0's usual host, if this attempt does without it


class Blame(NamedTuple):
    """The hosts at fault when a job ended. It is `proven` if they were shown to compute wrongly."""

    hosts: Sequence[str]
    cause: str
    proven: bool = False


def briefing() -> Briefing:
    return Briefing(*json.loads(os.environ.get(BRIEFING, "[]")))


def planned_ranks(size: int) -> int:
    """Return the ranks that a new run's global batch is chosen for: a lost host must not change it."""
    return briefing().ranks or size


def marker(event: str, *values: Any) -> str:
    """Return a line that `tfglow launch` takes out of the ranks' output, or "" under another launcher."""
    token = briefing().token
    return f"{token} {json.dumps([event, *values])}\n" if token else ""


def report(event: str, *values: Any) -> None:
    with suppress(OSError):
        os.write(2, marker(event, *values).encode())


def report_blame(blame: Blame) -> None:
    report("blame", *blame)
    if BLAME_FILE in os.environ:
        faults = 2 if blame.proven else 1  # the script leaves a node out once it is named twice
        with suppress(OSError), open(os.environ[BLAME_FILE], "a") as file:
            file.writelines(f"{host}\n" for host in list(blame.hosts) * faults)


def last_attempt_in(folder: Path) -> int:
    """Return the number of this launch's last attempt to use a run's folder, or 0 if none has."""
    with suppress(FileNotFoundError, ValueError):
        token, attempt = (folder / STAMP).read_text().split()
        if token == briefing().token:
            return int(attempt)
    return 0


def is_superseded(folder: Path) -> bool:
    """Return whether the job has gone on without this process, as it does when this host is cut off."""
    attempt = briefing().attempt
    return attempt > 0 and last_attempt_in(folder) > attempt
