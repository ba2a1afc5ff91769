"""All that a watchdog knows of its own rank: what it is doing, its deadline, and why it must end."""

import dataclasses
import mmap
import signal
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import psutil

from tfglow.cluster.agreement import Failure
from tfglow.cluster.mpi import is_alive
from tfglow.cluster.watchdog.process import RankProcess
from tfglow.cluster.watchdog.protocol import ACTIVITY_LAYOUT, PHASES, Activity, Report, WatchdogConfig
from tfglow.system.communicator import Phase

MIN_HANG_TIMEOUT = 120.0
SLOWEST_STEPS_IN_A_DEADLINE = 10
SAVING_ALLOWANCE = 5  # storage is slower, and less steady, than a step
LONGEST_COMPUTATION = 3600.0  # after which a busy core is taken for an endless loop
LONGEST_EXIT = 60.0
FIRST_NOTICE = 30.0
WORKING_PHASES = (Phase.STEPPING, Phase.VALIDATING, Phase.SAMPLING, Phase.SAVING)
# Here a busy core is no sign of life: MPI and NCCL spin while they wait.
STRICT_PHASES = (Phase.JOINING, Phase.PROBING, Phase.STEPPING, Phase.EXITING)

SECONDS_TO_SHARE_A_FAILURE = 8.0  # through MPI, which names every rank that has it
SECONDS_TO_UNWIND = 2.0  # after Ctrl-C
SECONDS_FOR_RANK_0 = 60.0  # to finish a checkpoint, when all ranks end for the same reason
SECONDS_BETWEEN_CONTINUES = 10.0  # a scheduler continues a job's ranks one after the other


class Deadline(NamedTuple):
    seconds: float
    flag: str


class ProgressTimer:
    """A rank's phase, its recent events, and the time since it last made progress.

    Time moves only by `advance`, so that a watchdog that was itself suspended blames no rank.
    """

    def __init__(self, config: WatchdogConfig) -> None:
        self._config, self.activity = config, Activity()
        self.quiet = self.idle = 0.0  # seconds without progress, and without computing either
        self._noticed_at = 0.0
        self.events: deque[str] = deque(maxlen=30)

    @property
    def phase(self) -> Phase | None:
        return PHASES[self.activity.phase]

    @property
    def detail(self) -> str:
        return self.activity.detail.decode(errors="replace")

    def see(self, activity: Activity) -> None:
        """Take note of what the rank is doing now. Any change restarts the deadline."""
        before, self.activity = self.activity, activity
        if activity != before:
            self.restart()
        if activity.step != before.step:
            if self.events and self.events[-1].split()[1] == "step":
                self.events.pop()  # or steps would crowd out everything else
            self.log(f"step {activity.step} took {activity.seconds:.3g} s")
        if self.phase and activity.phase != before.phase:
            self.log(f"{self.phase.value}: {self.detail}" if self.detail else self.phase.value)

    def log(self, event: str) -> None:
        self.events.append(f"{time.strftime('%H:%M:%S')} {event}")

    def restart(self) -> None:
        self.quiet = self.idle = self._noticed_at = 0.0

    def advance(self, seconds: float, busy: bool) -> None:
        self.quiet += seconds
        self.idle = 0.0 if busy else self.idle + seconds

    def deadline(self, stopped: bool = False) -> Deadline:
        hang_timeout = self._config.hang_timeout
        if self.activity.step or (self.phase in WORKING_PHASES and hang_timeout):
            derived = max(MIN_HANG_TIMEOUT, SLOWEST_STEPS_IN_A_DEADLINE * self.activity.slowest)
            seconds, flag = hang_timeout or derived, "--hang_timeout"
        else:
            seconds, flag = self._config.startup_timeout, "--startup_timeout"
        if self.phase is Phase.SAVING and not (self.activity.waiting or stopped):
            return Deadline(SAVING_ALLOWANCE * seconds, f"{SAVING_ALLOWANCE} times {flag}")
        if self.phase is Phase.EXITING and not hang_timeout:
            return Deadline(min(seconds, LONGEST_EXIT), "--hang_timeout")
        return Deadline(seconds, flag)

    def take_notice(self) -> bool:
        """Return whether to announce this wait: once it is unusually long, and whenever it has doubled."""
        unusual = min(max(FIRST_NOTICE, 3 * self.activity.slowest), self.deadline().seconds / 2)
        due = self.quiet >= max(unusual, 2 * self._noticed_at)
        if due:
            self._noticed_at = self.quiet
        return due

    def overdue(self, stopped: bool = False) -> bool:
        limit = self.deadline(stopped).seconds
        first_step = self.phase is Phase.STEPPING and not (self.activity.step or self._config.hang_timeout)
        if self.activity.waiting or (self.phase in STRICT_PHASES and not first_step):
            return self.quiet > limit
        return self.idle > limit or self.quiet > max(limit, LONGEST_COMPUTATION)


class RankMonitor:
    """Joins what the rank says with what can be seen of its process, into a `Report`."""

    def __init__(self, config: WatchdogConfig) -> None:
        self.timer = ProgressTimer(config)
        self.process = RankProcess(config.pid, config.stack_file, config.signal_pipe)
        self.facts = Report(config.rank, config.host, config.pid)
        self.final_status: int | None = None  # once every rank's work is done
        self._has_launcher, self.launcher = bool(config.launcher_pid), None
        with suppress(psutil.NoSuchProcess):
            self.launcher = psutil.Process(config.launcher_pid)
        self._memory = mmap.mmap(config.activity_file, ACTIVITY_LAYOUT.size)
        self._clock = self._continued_until = 0.0
        self._interrupts = 0
        self._reasons_to_end: dict[str, float] = {}  # each with the time from which it counts

    @property
    def must_end(self) -> bool:
        return any(self._clock >= start for start in self._reasons_to_end.values())

    @property
    def overdue(self) -> bool:
        return self.timer.overdue(stopped=self.facts.state == "stopped")

    def read_activity(self) -> None:
        self.timer.see(Activity(*ACTIVITY_LAYOUT.unpack(self._memory)))

    def advance(self, seconds: float) -> None:
        """Let this much time pass, and look at the rank and its launcher."""
        self._read_stop_signals()
        self._clock += seconds
        self.read_activity()
        facts, state = self.facts, self.process.state()
        if "stopped" in (state, facts.state) and state != facts.state:
            self.timer.log("stopped" if state == "stopped" else "continued")
            self.timer.restart()
            self._continued_until = 0 if state == "stopped" else self._clock + SECONDS_BETWEEN_CONTINUES
        facts.state = state
        facts.busy = self.timer.quiet > 0 and not self.timer.activity.waiting and self.process.is_busy()
        self.timer.advance(seconds, facts.busy)
        if self._has_launcher and not (self.launcher and is_alive(self.launcher)):
            facts.orphaned = True
            self._end_in(0, "orphaned")
        if state == "gone":
            self.died()

    def died(self) -> None:
        if not self.facts.died_at:
            self._read_stop_signals()
            self.process.exiting = True
            self.facts.died_at, self.facts.out_of_memory = time.time(), self.process.killed_for_memory()
            self._end_in(0, "died")

    def set_pending_failure(self, failure: list | None) -> None:
        self.facts.failure = failure
        self._reasons_to_end.pop("pending failure", None)
        if failure:
            self._end_in(min(SECONDS_TO_SHARE_A_FAILURE, self.timer.deadline().seconds), "pending failure")

    def fail(self, failure: list, joined: bool) -> None:
        wait_for_rank_0 = joined and Failure(*failure).shared and self.facts.rank != 0
        self.facts.failure = failure
        self.timer.log(f"failed: {Failure(*failure).summary}")
        self.timer.restart()
        self._end_in(SECONDS_FOR_RANK_0 if wait_for_rank_0 else 0, "failed")

    def _read_stop_signals(self) -> None:
        self.process.read_signals()
        while self.process.stop_signals:
            number = self.process.stop_signals.pop(0)
            self.timer.log(f"received {number.name}")
            self.facts.stop_signal = number.name
            if number == signal.SIGINT:
                self._interrupts += 1
            if self._interrupts > 1:
                self._end_in(0, "interrupted again")
            elif not self.facts.saves_on_signal:
                self._end_in(SECONDS_TO_UNWIND if number == signal.SIGINT else 0, "signalled")

    def _end_in(self, seconds: float, reason: str) -> None:
        self._reasons_to_end.setdefault(reason, self._clock + seconds)

    def report(self) -> Report:
        self.read_activity()
        timer = self.timer
        limit, flag = timer.deadline(stopped=self.facts.state == "stopped")
        return dataclasses.replace(
            self.facts,
            phase=timer.phase.name if timer.phase else "",
            detail=timer.detail,
            step=timer.activity.step,
            waiting=timer.activity.waiting,
            quiet=timer.quiet,
            limit=limit,
            flag=flag,
            overdue=self.overdue,
            continued=self._clock < self._continued_until,
            must_end=self.must_end,
        )
