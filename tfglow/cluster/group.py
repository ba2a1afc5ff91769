"""The ranks of a job, and the small messages between them. One process alone needs no MPI."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, TypeVar

from tfglow.cluster import defaults, mpi, network
from tfglow.cluster.agreement import (
    RESUME,
    Failure,
    Topics,
    describe_values,
    find_differences,
    merge_failures,
    name_ranks,
    ranks_by_value,
)
from tfglow.cluster.watchdog.client import WatchdogClient
from tfglow.errors import ClusterError, TfglowError
from tfglow.system import host
from tfglow.system.communicator import Communicator, Phase

T = TypeVar("T")
SECONDS_OF_SPINNING, LONGEST_SLEEP = 0.002, 0.005
RENAME_HOSTS = "Give each its own name (docker run --hostname)."
UNBIND_RANKS = "Give mpiexec --bind-to none, or use `tfglow launch`."


class Member(NamedTuple):
    """Where a rank runs."""

    host: str
    host_identity: str
    cores: list[int]
    interfaces: list[network.Interface]


class ProcessGroup(Communicator):
    """A `Communicator` over MPI, which keeps the watchdog informed. `comm` is None for one process."""

    def __init__(self, comm: Any, watch: WatchdogClient, verbose: bool = False) -> None:
        self.comm, self.watch, self.verbose = comm, watch, verbose
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        me = Member(mpi.host_name(), host.identity(), host.allowed_cores(), network.interfaces())
        self.members = self.allgather(me)
        self.hosts = {rank: member.host for rank, member in enumerate(self.members)}
        self.local_ranks = [r for r, other in enumerate(self.members) if other[:2] == me[:2]]
        self.local_rank, self.local_size = self.local_ranks.index(self.rank), len(self.local_ranks)
        affinities = [self.members[rank].cores for rank in self.local_ranks]
        self.cores, self.local_cores = host.core_share(me.cores, affinities), len(set().union(*affinities))

    @property
    def spans_hosts(self) -> bool:
        return len({member.host_identity for member in self.members}) > 1

    def allgather(self, value: T) -> list[T]:
        if self.comm is None:
            return [value]
        with self.waiting():
            self._wait_for_all()
            return self.comm.allgather(value)

    def broadcast(self, value: T | None) -> T:
        if self.comm is None:
            return value  # type: ignore[return-value]
        from mpi4py.util import pkl5  # passes 2 GiB, and sends arrays without copying them

        with self.waiting():
            self._wait_for_all()
            received = pkl5.Intracomm(self.comm).bcast(value if self.rank == 0 else None)
        return value if self.rank == 0 else received  # type: ignore[return-value]

    def _wait_for_all(self) -> None:
        """Wait at a barrier, sleeping. MPI's own waits spin, and take cores from the rank waited for."""
        arrived, began = self.comm.Ibarrier(), time.perf_counter()
        while not arrived.Test():
            waited = time.perf_counter() - began
            if waited > SECONDS_OF_SPINNING:
                time.sleep(min(waited / 20, LONGEST_SLEEP))

    def together(self, work: Callable[[], T]) -> T:
        if self.comm is None:
            return work()
        cause = failure = None
        try:
            result = work()
        except TfglowError as error:
            cause, failure = error, Failure.of(error)
            self.watch.set_pending_failure(failure)
        failures = {rank: each for rank, each in enumerate(self.allgather(failure)) if each}
        if failures:
            self.watch.set_pending_failure(None)
            raise merge_failures(failures, self.hosts, self.size).error() from cause
        return result

    def require_same(self, what: str, value: Any) -> None:
        """Raise ClusterError on all ranks unless they hold the same value."""
        values = self.allgather(value)
        lines = describe_values(values, self.hosts)
        if lines:
            summary = f"the ranks differ in their {what.removeprefix('the ')}"
            error = ClusterError(summary, *lines, fix=f"Run `tfglow doctor` on these hosts. {RESUME}")
            groups = ranks_by_value(enumerate(map(repr, values))).values()
            largest = max(map(len, groups))
            outvoted = [rank for ranks in groups if len(ranks) < largest for rank in ranks]
            raise Failure.of(error)._replace(shared=True, at_fault=outvoted).error()

    def wrong_ranks(self, ranks: Sequence[int], summary: str, *details: str, fix: str = "") -> TfglowError:
        """Return the error that all ranks raise when these compute wrongly. A restart avoids their hosts."""
        failure = Failure.of(ClusterError(summary, *details, fix=fix))
        return failure._replace(shared=True, at_fault=[int(rank) for rank in ranks], proven=True).error()

    def require_agreement(self, topics: Topics) -> None:
        """Raise on all ranks unless they hold the same values, by topic. The error names each difference."""
        failure = find_differences(self.allgather(topics), self.hosts)
        if failure:
            raise failure.error()

    def phase(self, phase: Phase, detail: str = "") -> AbstractContextManager[None]:
        return self.watch.phase(phase, detail)

    def waiting(self) -> AbstractContextManager[None]:
        """Mark a wait for the other ranks, so that a diagnosis does not blame this one."""
        return self.watch.waiting()

    def progress(self, detail: str = "") -> None:
        self.watch.progress(detail)

    def step_done(self, step: int, seconds: float) -> None:
        self.watch.step_done(step, seconds)

    def catch_stop_signals(self) -> None:
        """Make SIGUSR1, SIGTERM and a first Ctrl-C only set `stop_requested`."""
        self.watch.catch_stop_signals()

    @property
    def stop_requested(self) -> bool:
        return self.watch.stop_requested

    def say(self, text: str) -> None:
        if self.rank == 0:
            from tfglow.system.progress import tell  # tqdm is slow to import, and the watchdog needs none

            tell(text)

    def warn(self, text: str, fix: str = "") -> None:
        """Gather each rank's warning or "", and print each distinct one once, with its ranks."""
        texts = self.allgather(f"{text}. {fix}" if text and fix else text)
        for each, ranks in ranks_by_value(enumerate(texts)).items():
            where = "" if len(ranks) == self.size else f"{name_ranks(ranks, self.hosts)}: "
            if each:
                self.say(f"warning: {where}{each}")

    def set_defaults(self, wanted: Mapping[str, str]) -> None:
        """Set those of these variables that the user has not set, and say which."""
        self.say_defaults(defaults.apply(wanted))

    def say_defaults(self, fresh: Mapping[str, str]) -> None:
        if fresh:
            self.say("set: " + " ".join(f"{name}={value}" for name, value in fresh.items()))

    def connect_watchdogs(self) -> None:
        """Tell each watchdog where the others listen, and the secret that signs their messages."""
        port = self.watch.listen(everywhere=self.spans_hosts)
        offers = self.allgather((port, secrets.token_hex(16)))
        me = self.members[self.rank]
        contacts = []
        for member, (port, _) in zip(self.members, offers, strict=True):
            addresses = [each.address for each in network.outward(member.interfaces) or member.interfaces]
            here = member.host_identity == me.host_identity
            contacts.append((member.host, ["127.0.0.1"] if here else addresses, port))
        self.watch.connect(self.rank, contacts, secret=offers[0][1])

    def duplicate_host_names(self) -> list[str]:
        """Return a warning for each name that several hosts have."""
        names = Counter(name for name, _ in sorted({member[:2] for member in self.members}))
        return [
            f"{count} different hosts are named {name}; MPI and NCCL may take them for one, and hang"
            for name, count in names.items()
            if count > 1
        ]

    def idle_cores(self) -> str:
        """Return a warning if mpiexec has bound this host's ranks to half of its cores or fewer."""
        placement = mpi.find_placement()
        launcher = mpi.launcher_process(placement)
        if launcher and placement.launcher != mpi.SRUN:  # Slurm's daemon may use other jobs' cores too
            with suppress(OSError):
                used, offered = self.local_cores, len(host.allowed_cores(launcher.pid))
                if 2 * used <= offered:
                    return f"the ranks are bound to {used} of this host's {offered} cores; the rest lie idle"
        return ""
