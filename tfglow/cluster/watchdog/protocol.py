"""What a rank, its watchdog and the other watchdogs share."""

import ctypes
import re
import signal
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from tfglow import __version__
from tfglow.errors import EXIT_CLUSTER_FAULT
from tfglow.system.communicator import Phase

# Raise the number whenever a message between ranks or watchdogs changes.
RELEASE = f"{__version__} (protocol 4)"
MAX_TIMEOUT = 10**9  # in seconds, which is as good as never
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STACK_SIGNAL = signal.SIGUSR2
# Its handler is C's _exit, which takes the signal's number for a status. That works whoever holds the GIL.
EXIT_SIGNAL = signal.Signals(EXIT_CLUSTER_FAULT)
CRASH = re.compile(r"Fatal Python error: (.*)")  # as faulthandler writes it
STARTING_MPI = "starting MPI"
ACTIVITY_LAYOUT = struct.Struct("qb?qdd256p")
PHASES = (None, *Phase)
PR_SET_PDEATHSIG = 1


@dataclass
class WatchdogConfig:
    """What a watchdog is started with. The rank may change its timeouts and its folder later."""

    pid: int
    host: str
    rank: int
    size: int
    local_size: int
    launcher_pid: int
    job_key: str
    startup_timeout: float
    hang_timeout: float
    report_dir: str
    link: int  # this and the rest are file descriptors
    stack_file: int
    signal_pipe: int
    activity_file: int


class Activity(NamedTuple):
    """What a rank is doing. It lives in shared memory, so changing it wakes no process and never blocks."""

    changes: int = 0  # each one is progress
    phase: int = 0  # an index of PHASES
    waiting: bool = False
    step: int = 0
    seconds: float = 0.0  # of the last step
    slowest: float = 0.0  # and of the slowest recent one
    detail: bytes = b""


@dataclass
class Report:
    """What a watchdog tells the others about its rank. Sent as JSON."""

    rank: int
    host: str
    pid: int = 0
    phase: str = ""  # the name of a `Phase`, or "" between phases
    detail: str = ""
    step: int = 0
    waiting: bool = False  # in a call that waits for the other ranks
    busy: bool = False
    quiet: float = 0.0  # seconds since the last progress
    limit: float = 0.0  # the deadline, in seconds
    flag: str = ""  # the flag that sets the deadline
    overdue: bool = False
    state: str = "running"  # or stopped, blocked (in the kernel), gone
    continued: bool = False  # it was stopped, and was continued a moment ago
    failure: list | None = None  # the fields of a `Failure`
    stop_signal: str = ""
    saves_on_signal: bool = False
    died_at: float = 0.0
    out_of_memory: bool = False
    orphaned: bool = False
    must_end: bool = False  # for any reason but lateness
    suspects: list[str] = field(default_factory=list)  # settings of this host that can cause a hang
    nccl_warning: str = ""  # the last one in the rank's process
    events: list[str] = field(default_factory=list)
    stack: str = ""

    @property
    def doing(self) -> str:
        """The phase in words, such as `indexing the data (shard 7)` or `training (after step 12)`."""
        text = Phase[self.phase].value if self.phase else "working"
        notes = [self.detail] if self.detail else []
        if self.step:
            notes.append(f"after step {self.step}")
        return f"{text} ({', '.join(notes)})" if notes else text


def signal_when_parent_dies(number: int) -> None:
    with suppress(AttributeError):  # Linux only
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(number))
