"""A rank's life, from before MPI starts to its exit status."""

import math
import os
import platform
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

from tfglow import __version__
from tfglow.cluster import defaults, mpi, network
from tfglow.cluster.agreement import Failure, Topics
from tfglow.cluster.group import RENAME_HOSTS, UNBIND_RANKS
from tfglow.cluster.watchdog.client import WatchdogClient
from tfglow.cluster.watchdog.protocol import STARTING_MPI, launch_marker
from tfglow.cluster.world import World
from tfglow.errors import EXIT_CLUSTER_FAULT, EXIT_INTERRUPTED, TfglowError
from tfglow.ranges import check_number
from tfglow.system import host
from tfglow.system.communicator import Phase

EXIT_BUG = 1


def exit_with(error: TfglowError, verbose: bool = False) -> NoReturn:
    """Exit with an error from before any `Job`. It is printed once, however many ranks have it."""
    if not _find_placement().alone:
        with Job(verbose=verbose):
            raise error
    _exit_alone(_as_failure(error, verbose))


class Job:
    """A context that starts the watchdog, and ends the process with `status` or an error printed once."""

    def __init__(
        self,
        startup_timeout: float = 300.0,
        hang_timeout: float = 0.0,
        report_dir: Path | str | None = None,
        verbose: bool = False,
    ) -> None:
        for name, seconds in (("startup_timeout", startup_timeout), ("hang_timeout", hang_timeout)):
            if seconds != math.inf:
                check_number(name, seconds, least=0)
        self.status = 0
        self.placement = _find_placement()
        self._timeouts, self._verbose = (startup_timeout, hang_timeout), verbose
        self._report_dir = os.path.abspath(os.path.expanduser(report_dir)) if report_dir else ""
        self.library = ""  # the MPI in use, once joined
        self._world: World | None = None

    def __enter__(self) -> Self:
        self.watch = WatchdogClient(self.placement, *self._timeouts, self._report_dir)
        _tell_launch("started")
        return self

    def foresee(self, check: Callable[[], object]) -> None:
        """Run `check` on rank 0 before `join`. Its error is reported only if the other ranks never come."""
        if self.placement.alone or self.placement.rank != 0:
            return
        with self.watch.phase(Phase.CHECKING):
            try:
                check()
            except TfglowError as error:
                self.watch.set_pending_failure(Failure.of(error))

    def join(self, check: Callable[[], Topics] = dict, agree: Topics | None = None) -> World:
        """Run `check`, start MPI, and go on only if no rank's check failed and all agree.

        `check` returns values by topic, like `agree`; a difference between ranks is named.
        """
        library, fresh = self._load_mpi()
        found: Topics = {}
        mine = None
        with self.watch.phase(Phase.CHECKING):
            try:
                found = check()
            except TfglowError as error:
                if library is None:
                    raise
                mine = error
                self.watch.set_pending_failure(Failure.of(error))
        if library is None:
            self._world = World(None, self.watch, self._verbose)
            return self._world
        with self.watch.phase(Phase.JOINING, STARTING_MPI), self.watch.waiting():
            comm = mpi.start(library, self.placement)
        with self.watch.phase(Phase.JOINING, "the first message between them"):
            self._world = world = World(comm, self.watch, self._verbose)
            world.connect_watchdogs()
            if mine is None:
                self.watch.set_pending_failure(None)
            world.raise_together(mine)
            self.library = mpi.library(library)
            topics = {**(agree or {}), **found, "versions": versions() | {"MPI": self.library}}
            world.require_agreement(topics)
            world.say_defaults(fresh)
            self._warn_of_hosts(world)
        return world

    def _load_mpi(self) -> tuple[Any, dict[str, str]]:
        """Return mpi4py's module (None for a process alone), and the defaults that were set for it."""
        if self.placement.alone:
            return None, {}
        interfaces, span_hosts = network.interfaces(), self.placement.may_span_hosts
        fresh = defaults.apply(defaults.for_mpi(interfaces, span_hosts, defaults.users_settings()))
        if span_hosts:
            self.watch.update_report(suspects=network.bad_settings(defaults.users_settings(), interfaces))
        with self.watch.phase(Phase.JOINING, "loading MPI"):
            return mpi.load(self.placement), fresh

    def _warn_of_hosts(self, world: World) -> None:
        for problem in world.duplicate_host_names():
            world.say(f"warning: {problem}. {RENAME_HOSTS}")
        bad = network.bad_settings(defaults.users_settings(), world.members[world.rank].interfaces)
        world.warn(" ".join(bad) if world.spans_hosts else "")
        world.warn(world.idle_cores(), UNBIND_RANKS)
        world.warn(host.shared_memory_problem() if world.local_size > 1 else "", host.MORE_SHARED_MEMORY)

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> NoReturn:
        if error is None:
            try:
                self._finish()
            except BaseException as late:
                error = late
        failure = _as_failure(error, self._verbose, self.placement.alone)
        _flush()
        if not self.placement.alone:
            with suppress(KeyboardInterrupt):
                self.watch.fail(failure)
        self.watch.close()
        _exit_alone(failure)

    def _finish(self) -> NoReturn:
        _flush()
        with self.watch.phase(Phase.EXITING):
            if self._world is not None:
                self._world.leave(self.status)
            self.watch.close()
            _tell_launch(f"ended {self.status}")
            os._exit(self.status)  # Python's own exit waits for threads, and for Horovod's handler


def versions() -> dict[str, str]:
    """Return the versions that ranks must share, without importing the packages."""
    from importlib import metadata

    found = {"tfglow": __version__, "python": ".".join(platform.python_version_tuple()[:2])}
    for package in ("tensorflow", "tensorflow-cpu", "horovod", "mpi4py", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def _find_placement() -> mpi.Placement:
    """Return this process's placement, or exit if the launcher's variables cannot be right."""
    try:
        return mpi.find_placement()
    except TfglowError as error:
        _exit_alone(Failure.of(error))


def _as_failure(error: BaseException, verbose: bool, alone: bool = True) -> Failure:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, TfglowError):
        return Failure.of(error)._replace(traceback=trace if verbose else "")
    if isinstance(error, KeyboardInterrupt):
        return Failure("TfglowError", EXIT_INTERRUPTED, "interrupted", shared=True)
    summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, SystemExit):
        summary = f"sys.exit({error.code!r}) was called in mid-run"
    status = EXIT_BUG if alone else EXIT_CLUSTER_FAULT
    return Failure("ClusterError", status, summary, trace.splitlines(), foreseen=False)


def _exit_alone(failure: Failure) -> NoReturn:
    _flush()
    with suppress(OSError):
        text = "interrupted" if failure.status == EXIT_INTERRUPTED else failure.error().report()
        print(failure.traceback + text, file=sys.stderr, flush=True)
    _tell_launch(f"ended {failure.status}")
    os._exit(failure.status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _tell_launch(event: str) -> None:
    if marker := launch_marker(event):
        with suppress(OSError):
            os.write(2, f"{marker}\n".encode())
