"""The hosts that `tfglow launch --min_ranks` chooses from: which of them answer, and which were at fault."""

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tfglow.cluster.launcher import Blame
from tfglow.errors import ClusterError, UsageError
from tfglow.system.files import os_errors
from tfglow.system.progress import tell
from tfglow.tools import mpiexec

FAULTS_TO_BE_LEFT_OUT = 2
FIRST_PATIENCE = 30.0  # seconds for a host to answer, before any answer has been timed
LEAST_PATIENCE, PATIENCE_IN_ANSWERS = 5.0, 3  # and afterwards: seconds, and multiples of the slowest answer
CALLS_AT_ONCE = 64
TICK = 0.02
SAY_HOST_NAME = [sys.executable, "-S", "-c", "import os; print('answer from', os.uname().nodename)"]
# A host as -H and MPICH write it, `node-a:4`, or as Open MPI's host file does, `node-a slots=4`.
ENTRY = re.compile(r"([^\s:,]+)(?::(\d{1,5})|\s+slots\s*=\s*(\d{1,5}))?(?:\s+max[-_]slots\s*=\s*\d+)?")


def read_hosts(hosts: str, hostfile: str) -> dict[str, int]:
    """Return how many ranks each host takes, in the order of -H or of the host file."""
    if bool(hosts) == bool(hostfile):
        fix = "Give either -H or --hostfile. Under Slurm, use scripts/slurm.sh."
        raise UsageError("--min_ranks needs one list of hosts to choose from", fix=fix)
    entries = hosts.split(",")
    if hostfile:
        with os_errors(UsageError, "read", hostfile):
            lines = Path(hostfile).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        entries = [line.partition("#")[0] for line in lines]
    slots: Counter[str] = Counter()
    for entry in filter(None, map(str.strip, entries)):
        match = ENTRY.fullmatch(entry)
        if not match:
            fix = "Write each host as NAME:RANKS, or in a host file as NAME slots=RANKS."
            raise UsageError(f"--min_ranks cannot read {entry!r} in {hostfile or '-H'}", fix=fix)
        slots[match[1]] += int(match[2] or match[3] or 1)
    return {name: count for name, count in slots.items() if count}


class RollCall:
    """A question to one host, asked through mpiexec so that it takes the job's own way there."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._began = time.monotonic()
        self.process = mpiexec.Running(command, env, stdout=self._output, stderr=subprocess.STDOUT)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def finish(self) -> tuple[str, str]:
        """Return the name that the host gave, or else why it gave none."""
        silence = f"no answer within {self.seconds:.0f} s" if self.process.poll() is None else ""
        self.process.end(seconds=0)
        with self._output:
            self._output.seek(0)
            output = self._output.read()
        answer = re.search(r"answer from (\S+)$", output, re.MULTILINE)
        if answer:
            return answer[1], ""
        said = [line for line in output.splitlines() if line.strip("- ") and not line.startswith("Warning:")]
        return "", silence or (said[0].strip() if said else f"status {self.process.returncode}")


class HostPool:
    """Chooses the hosts of each attempt. One that is left out is tried again at the next restart."""

    def __init__(
        self, slots: Mapping[str, int], ranks: int, min_ranks: int, command: mpiexec.CommandFor
    ) -> None:
        if sum(slots.values()) < ranks:
            raise UsageError(
                f"-n asks for {ranks} ranks, and the hosts take {sum(slots.values())}",
                fix="With --min_ranks, say how many each host takes, as in -H node-a:4,node-b:4.",
            )
        self._slots, self._ranks, self._min_ranks, self._command = slots, ranks, min_ranks, command
        self._own_names: dict[str, str] = {}  # what each host calls itself, which the ranks' reports use
        self._faults: Counter[str] = Counter()
        self._barred: dict[str, str] = {}  # from the next attempt, with the cause
        self._patience = FIRST_PATIENCE

    @property
    def first_host(self) -> str:
        return next(iter(self._slots))

    def choose(self, env: Mapping[str, str], must_stop: Callable[[], bool]) -> dict[str, int]:
        """Return the next attempt's hosts, with their ranks. Raise ClusterError if those are too few."""
        causes, self._barred = self._barred, {}
        causes |= self._call_roll([name for name in self._slots if name not in causes], env, must_stop)
        if must_stop():
            return {}
        chosen: dict[str, int] = {}
        for name, slots in self._slots.items():
            missing = self._ranks - sum(chosen.values())
            if missing and name not in causes:
                chosen[name] = min(slots, missing)
        ranks = sum(chosen.values())
        lines = [f"{self._describe(name)} {causes[name]}" for name in self._slots if name in causes]
        if ranks < self._min_ranks:
            raise ClusterError(
                f"{ranks} of {self._ranks} ranks remain, and --min_ranks is {self._min_ranks}",
                *lines,
                fix="Repair or replace those hosts, or lower --min_ranks. Then the same command resumes.",
            )
        if lines:
            tell("\n  ".join([f"going on with {ranks} of {self._ranks} ranks, since:", *lines]))
        return chosen

    def record(self, blame: Blame) -> None:
        """Count a fault against these hosts."""
        for name in self._slots:
            if name in blame.hosts or self._own_names.get(name) in blame.hosts:
                self._faults[name] += 1
                if blame.proven:
                    self._barred[name] = f"was found faulty: {blame.cause}"
                elif self._faults[name] >= FAULTS_TO_BE_LEFT_OUT:
                    self._barred[name] = f"was at fault {self._faults[name]} times; last, {blame.cause}"

    def without_ranks(self, chosen: Mapping[str, int], started: Mapping[str, int]) -> list[str]:
        """Return the chosen hosts that started fewer ranks than they were given."""
        return [name for name, ranks in chosen.items() if started.get(self._own_names[name], 0) < ranks]

    def _describe(self, name: str) -> str:
        own_name = self._own_names.get(name, name)
        return name if own_name == name else f"{own_name} ({name})"

    def _call_roll(
        self, names: Sequence[str], env: Mapping[str, str], must_stop: Callable[[], bool]
    ) -> dict[str, str]:
        """Start Python on each of these hosts, and return the cause for each where that failed."""
        causes, slowest = {}, 0.0
        for name, call in self._ended_calls(names, env, must_stop):
            seconds = call.seconds
            own_name, cause = call.finish()
            if own_name:
                self._own_names[name], slowest = own_name, max(slowest, seconds)
            else:
                causes[name] = f"cannot be reached: {cause}"
        self._patience = max(LEAST_PATIENCE, PATIENCE_IN_ANSWERS * slowest)
        return causes

    def _ended_calls(
        self, names: Sequence[str], env: Mapping[str, str], must_stop: Callable[[], bool]
    ) -> Iterator[tuple[str, RollCall]]:
        """Call the hosts side by side, and yield each call once it has ended or run out of time."""
        waiting = list(names)
        calls: dict[str, RollCall] = {}
        while calls or (waiting and not must_stop()):
            if waiting and len(calls) < CALLS_AT_ONCE and not must_stop():
                name = waiting.pop(0)
                calls[name] = RollCall([*self._command({name: 1}), *SAY_HOST_NAME], env)
            else:
                time.sleep(TICK)
            for name, call in list(calls.items()):
                if call.process.poll() is not None or call.seconds > self._patience or must_stop():
                    yield name, calls.pop(name)
