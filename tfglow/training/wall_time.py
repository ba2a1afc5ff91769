"""How a run's wall time is spent, over all its jobs.

A job that is killed saves no checkpoint, so rank 0 also keeps the account in a small file of its own. The
next job finds there how much training went beyond the checkpoint, and has to be done again.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfglow.errors import TfglowError
from tfglow.system.files import atomic_file
from tfglow.system.progress import duration

NAME = ".tfglow.time"
SECONDS_BETWEEN_WRITES = 1.0
KINDS = ("training", "starting", "waiting", "saving", "evaluating", "repeating")
COUNTS = ("jobs", "step", "steps_repeated")


class WallTime:
    """Gives every second since `began`, by `time.monotonic`, to one of `KINDS`."""

    def __init__(self, began: float) -> None:
        self.totals = dict.fromkeys(KINDS + COUNTS, 0.0) | {"jobs": 1.0}
        self._kind, self._since = "starting", began
        self._changing, self._closed = threading.Lock(), threading.Event()
        self._writer: threading.Thread | None = None

    def resume(self, logdir: Path, step: int, seconds_training: float, last_logged: int) -> None:
        """Take up the earlier jobs' account, at a checkpoint of this step and training time."""
        earlier = dict.fromkeys(self.totals, 0.0) | {"jobs": float(step > 0)}
        with suppress(OSError, ValueError, TypeError, KeyError):  # then the checkpoint is all that is known
            stored = json.loads((logdir / NAME).read_bytes())
            earlier = {name: float(stored[name]) for name in earlier}
        earlier["repeating"] += max(0.0, earlier["training"] - seconds_training)
        earlier["steps_repeated"] += max(earlier["step"], last_logged, step) - step
        self.totals = earlier | {"training": seconds_training, "step": step, "jobs": earlier["jobs"] + 1}

    def keep_in(self, logdir: Path, may_write: Callable[[], None]) -> None:
        """Write the account from now until `close`. A thread does it, so that a hang is counted too."""

        def write() -> None:
            is_last = False
            while not is_last:
                is_last = self._closed.is_set()
                with suppress(OSError, TfglowError):  # the logs and the checkpoints report bad storage
                    may_write()
                    with atomic_file(logdir / NAME, durable=False) as file:
                        file.write(json.dumps(self._so_far()).encode())
                self._closed.wait(SECONDS_BETWEEN_WRITES)

        self._writer = threading.Thread(target=write, name="wall time", daemon=True)
        self._writer.start()

    def close(self) -> None:
        self._closed.set()
        if self._writer:
            self._writer.join(SECONDS_BETWEEN_WRITES)

    def step_done(self, step: int, waited: float) -> None:
        """Count the time since the last step. A job's first step compiles, and counts as starting."""
        if self._switch("training") == "training":
            self.totals["training"] -= waited
            self.totals["waiting"] += waited
        self.totals["step"] = step

    @contextmanager
    def spent(self, kind: str) -> Iterator[None]:
        """Count this block as one of `KINDS`."""
        before = self._switch(kind)
        try:
            yield
        finally:
            self._switch(before)

    def describe(self) -> str:
        totals = self._so_far()
        spent = {kind: duration(totals[kind]) for kind in KINDS}
        jobs = f" in {totals['jobs']:.0f} jobs" if totals["jobs"] > 1 else ""
        return (
            f"{duration(sum(totals[kind] for kind in KINDS))}{jobs}: {spent['training']} training, "
            f"{spent['starting']} starting, {spent['waiting']} waiting, {spent['saving']} saving, "
            f"{spent['evaluating']} validating and sampling, "
            f"{spent['repeating']} on {totals['steps_repeated']:,.0f} steps done twice"
        )

    def _switch(self, kind: str) -> str:
        """Go over to this kind, and return the last one."""
        with self._changing:
            now, before = time.monotonic(), self._kind
            self.totals[before] += now - self._since
            self._kind, self._since = kind, now
        return before

    def _so_far(self) -> dict[str, float]:
        """Return the totals up to now. A step that has not ended counts as waiting: it may never."""
        with self._changing:
            kind = "waiting" if self._kind == "training" else self._kind
            return self.totals | {kind: self.totals[kind] + time.monotonic() - self._since}
