"""Saving a run in the background while it trains."""

import copy
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfglow.checkpoints.arrays import OnProgress
from tfglow.checkpoints.checkpoint import Snapshot, make_manifest
from tfglow.checkpoints.lock import FolderLock
from tfglow.checkpoints.store import BEST, Found, Store, is_good, step_name
from tfglow.errors import CheckpointError, ClusterError, DivergedError
from tfglow.system.files import os_errors
from tfglow.system.progress import duration

STALL_SECONDS = 300.0
LONGEST_COUNTED_GAP = 60.0  # a suspended job has not been waiting for its storage
UNTOUCHED = "The earlier checkpoints are untouched."


class Saver:
    """Writes, confirms and prunes a run's checkpoints, in order, on a background thread."""

    def __init__(
        self,
        store: Store,
        lock: FolderLock,
        sync_logs: Callable[[], None],
        resumed: Found | None,
        keep: int,
        hang_timeout: float,
    ) -> None:
        self.writer = BackgroundWriter(store.folder, max(hang_timeout, STALL_SECONDS))
        self._store, self._lock, self._sync_logs, self._keep = store, lock, sync_logs, keep
        self._good_step = resumed.snapshot.step if resumed and is_good(resumed.path) else -1
        self._saved_step = resumed.snapshot.step if resumed else -1

    def save(self, snapshot: Snapshot, best: bool) -> None:
        self._saved_step = snapshot.step
        good = best or snapshot.step <= self._good_step  # a best loss is a finite one
        snapshot = dataclasses.replace(snapshot, extra=copy.deepcopy(snapshot.extra))
        self.writer.submit(lambda: self._write(snapshot, best, good))

    def confirm(self, step: int) -> None:
        """Count the checkpoints up to `step` as good."""
        if self._good_step < self._saved_step <= step:
            self.writer.submit(lambda: self._confirm_and_prune(step))
        self._good_step = max(self._good_step, step)

    def _write(self, snapshot: Snapshot, best: bool, good: bool) -> None:
        on_progress, name = self.writer.on_progress, step_name(snapshot.step)
        with os_errors(CheckpointError, "write", self._store.folder / name, UNTOUCHED):
            self._lock.verify()
            self._require_finite(snapshot)
            manifest = make_manifest(snapshot, on_progress)
            self._sync_logs()
            # `best` first: no checkpoint may claim a best loss whose weights a crash has lost.
            for target in [BEST, name] if best else [name]:
                self._lock.verify()
                self._store.add(target, snapshot, manifest, good, on_progress)
        self._confirm_and_prune(snapshot.step if good else -1)

    def _confirm_and_prune(self, good_step: int) -> None:
        with os_errors(CheckpointError, "write in", self._store.folder):
            self._lock.verify()
            self._store.confirm(good_step)
            self._store.prune(self._keep)

    def _require_finite(self, snapshot: Snapshot) -> None:
        for group, arrays in snapshot.arrays.items():
            for name, array in arrays.items():
                if not np.isfinite(array).all():
                    good = self._store.roll_back()
                    raise DivergedError(
                        f"training diverged: step {snapshot.step} is not finite, and was not saved",
                        f"first in {name} ({group.replace('_', ' ')})",
                        f"A rerun starts from {good or 'step 0'}.",
                        fix="Lower --lr, or raise --epochs_warmup.",
                    )
                self.writer.on_progress()


class BackgroundWriter:
    """Runs tasks in order, and reports one that fails or stalls.

    It is not a ThreadPoolExecutor, because Python joins those at exit, and dead storage would block that.
    """

    def __init__(self, folder: Path, timeout: float) -> None:
        self.stuck = False
        self._folder, self._timeout = folder, timeout
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._failure: BaseException | None = None
        self._advanced = False  # since the last check
        self._stalled, self._checked_at = 0.0, time.monotonic()
        threading.Thread(target=self._work, name="checkpoint writer", daemon=True).start()

    def submit(self, task: Callable[[], None]) -> None:
        self.on_progress()
        self._tasks.put(task)

    def on_progress(self) -> None:
        self._advanced = True

    def check(self) -> None:
        """Raise, once, what a task raised, or that the storage has stopped answering."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        now = time.monotonic()
        if self._advanced or not self._tasks.unfinished_tasks:
            self._advanced, self._stalled = False, 0.0
        else:
            self._stalled += min(now - self._checked_at, LONGEST_COUNTED_GAP)
        self._checked_at = now
        if self._stalled > self._timeout and not self.stuck:
            self.stuck = True
            raise ClusterError(
                f"a write to {self._folder} has not moved for {duration(self._stalled)}",
                UNTOUCHED,
                fix="Check that storage, then run the same command again. If it is only slow, raise "
                "--hang_timeout above that time.",
            )

    def wait(self, on_progress: OnProgress) -> None:
        """Return once all tasks are done and have let go of their arrays."""
        while self._tasks.unfinished_tasks and not self.stuck:
            if self._advanced:
                on_progress()
            self.check()
            with self._tasks.all_tasks_done:
                self._tasks.all_tasks_done.wait_for(lambda: not self._tasks.unfinished_tasks, timeout=0.2)
        self.check()

    def stop(self) -> None:
        self._tasks.put(None)

    def _work(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except BaseException as error:
                self._failure = self._failure or error
            del task
            self.on_progress()
            self._tasks.task_done()
