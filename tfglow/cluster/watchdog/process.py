"""The rank's process and its launcher's, as the watchdog observes and signals them from outside."""

import asyncio
import ctypes
import os
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

import psutil

from tfglow.cluster.mpi import is_alive
from tfglow.cluster.watchdog.protocol import CRASH, EXIT_SIGNAL, STACK_SIGNAL, STOP_SIGNALS
from tfglow.system import host

STATES = {
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
    psutil.STATUS_DISK_SLEEP: "blocked",
}
SECONDS_TO_EXIT, SECONDS_FOR_THE_GIL, SECONDS_FOR_THE_LAUNCHER = 2.0, 10.0, 10.0
MIN_BUSY_SHARE = 0.04  # of one core
OPEN_MPI_PROGRAMS = ("mpiexec", "mpirun", "orterun", "orted", "prterun", "prted")
SYS_PIDFD_GETFD = 438  # the same on x86-64, arm64 and POWER
LIBC = ctypes.CDLL(None)


async def until(condition: Callable[[], object], seconds: float) -> bool:
    """Wait until `condition` holds, for `seconds` at most. Return whether it does."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(condition())


class RankProcess:
    """The watchdog's parent. The two descriptors come from `client.report_signals_and_stacks`."""

    def __init__(self, pid: int, stack_file: int, signal_pipe: int) -> None:
        self.pid = pid
        self.exiting = False  # it has closed its link, which can be some time before it is gone
        self.spinning_threads: set[int] = set()
        self.stop_signals: list[signal.Signals] = []  # received, and not yet taken out by the monitor
        self.on_signal: Callable[[int], None] = lambda number: None
        self._process = psutil.Process(pid)
        self._stack_file, self._signal_pipe = stack_file, signal_pipe
        self._dump_start: int | None = None  # in the stack file, once a dump has been asked for
        self._dumped = False
        self._oom_kills_at_start = host.oom_kills()
        self._cpu_times: dict[int, float] = {}  # by thread
        self._sampled_at, self._busy = 0.0, False

    @property
    def gone(self) -> bool:
        return os.getppid() != self.pid

    def state(self) -> str:
        with suppress(psutil.Error):
            return "gone" if self.gone else STATES.get(self._process.status(), "running")
        return "gone"

    def killed_for_memory(self) -> bool:
        return host.oom_kills() > self._oom_kills_at_start

    def is_busy(self) -> bool:
        """Return whether it computed in the last second or so, leaving out its busy-waiting threads."""
        seconds = time.monotonic() - self._sampled_at
        if seconds >= 1:
            with suppress(psutil.Error):
                now = {thread.id: thread.user_time + thread.system_time for thread in self._process.threads()}
                used = sum(now[id] - self._cpu_times.get(id, 0) for id in now.keys() - self.spinning_threads)
                self._busy = seconds < 3 and used > MIN_BUSY_SHARE * seconds
                self._cpu_times, self._sampled_at = now, time.monotonic()
        return self._busy

    def read_signals(self) -> bool:
        """Record the signals that the rank has handled since the last call. False once no more can come."""
        with suppress(BlockingIOError):
            numbers = os.read(self._signal_pipe, 4096)
            if not numbers:
                return False
            for number in numbers:
                self.on_signal(number)
                if number in STOP_SIGNALS:
                    self.stop_signals.append(signal.Signals(number))
                elif number == STACK_SIGNAL and self._dump_start is not None:
                    self._dumped = True
        return True

    async def stacks(self, seconds: float) -> str:
        """Return every Python thread's stack, or the report of a crash. The job is ending, so one dump does.

        A process that is blocked in the kernel writes none, so the wait ends after `seconds`. A stopped one
        is woken for the instant that this takes.
        """
        self.read_signals()
        must_wake = self.state() == "stopped" and not self._dumped
        if self._dump_start is None:
            self._dump_start = os.fstat(self._stack_file).st_size
            self.send(STACK_SIGNAL)
        if must_wake:
            self.send(signal.SIGCONT)
        await until(lambda: not self.read_signals() or self._dumped or self.exiting or self.gone, seconds)
        if must_wake:
            self.send(signal.SIGSTOP)
        text = os.pread(self._stack_file, os.fstat(self._stack_file).st_size, 0).decode("ascii", "replace")
        crash = CRASH.search(text)
        return text[crash.start() if crash else self._dump_start :]

    async def ensure_exit(self, status: int) -> None:
        """Wait for the rank, which has been told to exit with `status`, and force it if it does not."""
        # Only one status can be forced. Any other is worth waiting for while a library holds the GIL.
        patience = SECONDS_TO_EXIT if status == EXIT_SIGNAL else SECONDS_FOR_THE_GIL
        for number, seconds in ((signal.SIGCONT, patience), (EXIT_SIGNAL, SECONDS_FOR_THE_GIL)):
            self.send(number)
            if await until(lambda: self.gone, seconds):
                return
        self.send(signal.SIGKILL)

    def send(self, number: int) -> None:
        if self.gone or (self.exiting and number == STACK_SIGNAL):
            return
        if number == STACK_SIGNAL and hasattr(LIBC, "tgkill"):  # since glibc 2.30
            # To the main thread: dumped from another, its stack would change while it is being read.
            LIBC.tgkill(self.pid, self.pid, int(number))
        else:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


async def release_launcher(launcher: psutil.Process, lost_addresses: Collection[str]) -> None:
    """Free an Open MPI launcher that would wait a quarter of an hour for TCP to give up on a lost host.

    Once that connection is closed, it exits with the ranks' status. If that fails, it is killed.
    """
    with suppress(psutil.Error):
        if not launcher.name().startswith(OPEN_MPI_PROGRAMS):
            return
        if not await until(lambda: not is_alive(launcher), SECONDS_TO_EXIT):
            _close_connections(launcher, lost_addresses)
        if not await until(lambda: not is_alive(launcher), SECONDS_FOR_THE_LAUNCHER):
            launcher.kill()


def _close_connections(launcher: psutil.Process, addresses: Collection[str]) -> None:
    """Close the launcher's connections to these addresses. Needs Linux 5.6, and the right to trace it."""
    with suppress(OSError, AttributeError), ExitStack() as stack:
        process = os.pidfd_open(launcher.pid)
        stack.callback(os.close, process)
        for connection in launcher.net_connections("tcp"):
            if connection.raddr and connection.raddr.ip in addresses:
                borrowed = LIBC.syscall(SYS_PIDFD_GETFD, process, connection.fd, 0)
                if borrowed >= 0:
                    stack.enter_context(socket.socket(fileno=borrowed)).shutdown(socket.SHUT_RDWR)
