"""A rank's life, from before MPI starts to its exit status."""

import os
import platform
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import NoReturn, Self

from tfglow import __version__
from tfglow.cluster import defaults, launcher, mpi, network
from tfglow.cluster.agreement import Failure, Topics
from tfglow.cluster.group import RENAME_HOSTS, UNBIND_RANKS
from tfglow.cluster.watchdog.client import WatchdogClient
from tfglow.cluster.watchdog.protocol import STARTING_MPI
from tfglow.cluster.world import World
from tfglow.errors import EXIT_CLUSTER_FAULT, EXIT_INTERRUPTED, TfglowError
from tfglow.system import host
from tfglow.system.communicator import Phase

EXIT_BUG = 1


def exit_with(error: TfglowError, verbose: bool = False) -> NoReturn:
    """Exit with an error from before any `Job`. It is printed once, however many ranks have it."""
    if not mpi.find_placement().alone:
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
        self.status = 0
        self.placement = mpi.find_placement()
        self._timeouts, self._verbose = (startup_timeout, hang_timeout), verbose
        self._report_dir = os.path.abspath(os.path.expanduser(report_dir)) if report_dir else ""
        self.library = ""  # the MPI in use, once joined
        self._world: World | None = None

    def __enter__(self) -> Self:
        self.watch = WatchdogClient(self.placement, *self._timeouts, self._report_dir)
        launcher.report("started", mpi.host_name())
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

    def join(self, agree: Topics | None = None) -> World:
        """Start MPI, and go on only if the ranks agree on their versions and on these values, by topic."""
        if self.placement.alone:
            self._world = World(None, self.watch, self._verbose)
            return self._world
        interfaces, span_hosts = network.interfaces(), self.placement.may_span_hosts
        fresh = defaults.apply(defaults.for_mpi(interfaces, span_hosts, defaults.users_settings()))
        suspects = network.bad_settings(defaults.users_settings(), interfaces)
        if span_hosts:
            self.watch.update_report(suspects=suspects)
        with self.watch.phase(Phase.JOINING, "loading MPI"):
            library = mpi.load(self.placement)
        with self.watch.phase(Phase.JOINING, STARTING_MPI), self.watch.waiting():
            comm = mpi.start(library, self.placement)
        with self.watch.phase(Phase.JOINING, "the first message between them"):
            self._world = world = World(comm, self.watch, self._verbose)
            world.connect_watchdogs()
            self.watch.set_pending_failure(None)  # what `foresee` found, all ranks will now find together
            self.library = mpi.library(library)
            world.require_agreement({**(agree or {}), "versions": versions() | {"MPI": self.library}})
            world.say_defaults(fresh)
            for problem in world.duplicate_host_names():
                world.say(f"warning: {problem}. {RENAME_HOSTS}")
            world.warn(" ".join(suspects) if world.spans_hosts else "")
            world.warn(world.idle_cores(), UNBIND_RANKS)
            world.warn(host.shared_memory_problem() if world.local_size > 1 else "", host.MORE_SHARED_MEMORY)
        return world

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
        elif failure.status == EXIT_CLUSTER_FAULT:
            launcher.report_blame(launcher.Blame([mpi.host_name()], failure.summary))
        self.watch.close()
        _exit_alone(failure)

    def _finish(self) -> NoReturn:
        _flush()
        with self.watch.phase(Phase.EXITING):
            if self._world is not None:
                self._world.leave(self.status)
            self.watch.close()
            launcher.report("ended", self.status)
            os._exit(self.status)  # Python's own exit waits for threads, and for Horovod's handler


def versions() -> dict[str, str]:
    """Return the versions that ranks must share, without importing the packages."""
    from importlib import metadata

    found = {"tfglow": __version__, "python": ".".join(platform.python_version_tuple()[:2])}
    for package in ("tensorflow", "tensorflow-cpu", "horovod", "mpi4py", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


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
    launcher.report("ended", failure.status)
    os._exit(failure.status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
