"""The rank's process, as its watchdog sees it from outside."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from tfglow.cluster.watch import EXIT_SIGNAL, STACK_SIGNAL

STATES = {
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
    psutil.STATUS_DISK_SLEEP: "blocked",
}
CRASH = re.compile(r"Fatal Python error: (.*)")  # as faulthandler writes it
SECONDS_TO_EXIT, SECONDS_FOR_THE_GIL = 2.0, 10.0
LEAST_BUSY_SHARE = 0.04  # of one core


async def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return bool(condition())


class Ward:
    def __init__(self, pid: int, stack_pipe: int) -> None:
        self.pid = pid
        self.spinning_threads: set[int] = set()
        self.last_words = ""  # what faulthandler wrote last: stacks that were asked for, or a crash
        self._process = psutil.Process(pid)
        self._stack_pipe = stack_pipe
        self._kills_at_start = _memory_kills()
        self._sample, self._busy = (0.0, 0.0), False
        os.set_blocking(stack_pipe, False)

    @property
    def gone(self) -> bool:
        return os.getppid() != self.pid

    def state(self) -> str:
        with suppress(psutil.Error):
            return "gone" if self.gone else STATES.get(self._process.status(), "running")
        return "gone"

    def killed_for_memory(self) -> bool:
        return _memory_kills() > self._kills_at_start

    def is_busy(self) -> bool:
        """Whether it computed in the last second or so, leaving out the threads that spin while they wait."""
        then, before = self._sample
        if (now := time.monotonic()) - then >= 1:
            with suppress(psutil.Error):
                spun = (t for t in self._process.threads() if t.id in self.spinning_threads)
                used = sum(self._process.cpu_times()[:2]) - sum(t.user_time + t.system_time for t in spun)
                self._busy = now - then < 3 and used - before > LEAST_BUSY_SHARE * (now - then)
                self._sample = (now, used)
        return self._busy

    def read_stacks(self) -> bool:
        with suppress(BlockingIOError):
            written = os.read(self._stack_pipe, 2**16)
            self.last_words += written.decode(errors="replace")
            return bool(written)
        return False

    async def stacks(self, wake: bool) -> str:
        """Every Python thread's stack. A stopped process must be woken for an instant to write them."""
        stopped = self.state() == "stopped"
        self.read_stacks()
        # A crashed process closes its link some time before it is gone.
        if self.gone or CRASH.search(self.last_words) or (stopped and not wake):
            return self.last_words
        self.last_words = ""
        self.send(STACK_SIGNAL, *[signal.SIGCONT] * stopped)
        if await until(lambda: self.read_stacks() or self.last_words, 0.7):
            await asyncio.sleep(0.03)
            await until(lambda: not self.read_stacks(), 0.2)
        self.send(*[signal.SIGSTOP] * stopped)
        stacks = self.last_words
        if not CRASH.search(stacks):
            self.last_words = ""
        return stacks

    async def end(self, status: int) -> None:
        """The rank has been told to exit. If it cannot listen, make it."""
        # Only one status can be forced. Any other is worth waiting for while a library holds the GIL.
        patience = SECONDS_TO_EXIT if status == EXIT_SIGNAL else SECONDS_FOR_THE_GIL
        for number, seconds in ((signal.SIGCONT, patience), (EXIT_SIGNAL, SECONDS_FOR_THE_GIL)):
            self.send(number)
            if await until(lambda: self.gone, seconds):
                return
        self.send(signal.SIGKILL)

    def send(self, *numbers: int) -> None:
        for number in numbers:
            if not self.gone:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, number)


def _memory_kills() -> int:
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
