"""A job inside a user's script or notebook, whose process goes on afterwards."""

import atexit
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, cast

from tfglow.cluster import mpi
from tfglow.cluster.collectives import shut_down_horovod
from tfglow.cluster.job import Job
from tfglow.cluster.watchdog.client import WatchdogClient
from tfglow.cluster.watchdog.protocol import EXIT_SIGNAL, STACK_SIGNAL
from tfglow.cluster.world import World
from tfglow.errors import EXIT_STOPPED
from tfglow.system.communicator import Phase

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCONT, STACK_SIGNAL, EXIT_SIGNAL)


class Stopped(KeyboardInterrupt):
    """Raised in `script_job` once a stop signal has been answered by a checkpoint."""


@contextmanager
def script_job(
    startup_timeout: float, hang_timeout: float, report_dir: Path | None, verbose: bool
) -> Iterator[World]:
    """Yield the ranks of this script, and then put back its signal handlers and its environment.

    One process alone has no watchdog, and errors reach the caller. On several ranks an error ends them all,
    as in train.py: a rank that caught it would leave the others waiting.
    """
    with _process_restored():
        if mpi.find_placement().alone:
            yield World(None, cast(WatchdogClient, _Unwatched()), verbose)
            return
        with _ScriptJob(startup_timeout, hang_timeout, report_dir, verbose) as job:
            try:
                yield job.join()
            except Stopped:
                job.status = EXIT_STOPPED


@contextmanager
def _process_restored() -> Iterator[None]:
    environment, handlers = dict(os.environ), {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:  # None: native code installed it
                    signal.signal(number, handler)


class _ScriptJob(Job):
    """A `Job` that ends the process only if it fails or is stopped."""

    def __exit__(  # type: ignore[override]
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None or self.status or self._world is None:
            super().__exit__(kind, error, trace)
        with self.watch.phase(Phase.EXITING):
            self._world.allgather(None)
            with self._world.waiting():
                shut_down_horovod()
            self.watch.finished(0)
            self._world.allgather(None)
        self.watch.close()
        self._world.comm.Barrier()  # or the next job's watchdog could meet one of this job's
        signal.set_wakeup_fd(-1)
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.disable()
        atexit.unregister(_end_mpi)
        atexit.register(_end_mpi)


def _end_mpi() -> None:
    from mpi4py import MPI

    # After an exception it would wait for ranks that never come. Without it, the launcher ends them.
    if not MPI.Is_finalized() and not hasattr(sys, "last_value"):
        MPI.Finalize()


class _Unwatched:
    """What a process alone needs of a `WatchdogClient`: a first Ctrl-C that waits for the end of the step."""

    stop_requested = False

    def catch_stop_signals(self) -> None:
        def request_stop(*_: Any) -> None:
            self.stop_requested = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, request_stop)

    def phase(self, *_: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def progress(self, *_: Any) -> None:
        pass

    waiting = phase
    step_done = set_timeouts = set_report_dir = progress
