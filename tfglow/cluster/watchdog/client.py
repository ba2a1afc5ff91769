"""A rank's side of its watchdog: it starts that process, and tells it what the rank is doing."""

import ctypes
import faulthandler
import hashlib
import json
import math
import mmap
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tfglow.cluster import launcher
from tfglow.cluster.agreement import Failure
from tfglow.cluster.mpi import SRUN, Placement, host_name, launcher_process
from tfglow.cluster.watchdog.protocol import (
    ACTIVITY_LAYOUT,
    EXIT_SIGNAL,
    PHASES,
    RELEASE,
    STACK_SIGNAL,
    Activity,
    WatchdogConfig,
)
from tfglow.errors import ClusterError
from tfglow.system.communicator import Phase

RECENT_STEPS = 200
SECONDS_FOR_A_DIAGNOSIS = 120.0
LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "SLURM_")


class WatchdogClient:
    """Starts this rank's watchdog, and talks to it. Make one only, from the main thread."""

    def __init__(
        self, placement: Placement, startup_timeout: float, hang_timeout: float, report_dir: str
    ) -> None:
        self.stop_requested = False
        self.before_exit: Callable[[str], None] = lambda reason: None  # called from another thread
        self._lock, self._send_lock = threading.Lock(), threading.Lock()
        self._ports = queue.SimpleQueue[int]()
        self._link, theirs = socket.socketpair()
        activity_file = _nameless_file()
        os.ftruncate(activity_file, ACTIVITY_LAYOUT.size)
        self._activity, self._memory = Activity(), mmap.mmap(activity_file, ACTIVITY_LAYOUT.size)
        self._step_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        stack_file, signal_pipe = report_signals_and_stacks()
        self._stop_on(signal.SIGUSR1, signal.SIGTERM)
        self._launcher_pid = launcher_pid = _launcher_pid(placement)
        config = WatchdogConfig(
            os.getpid(), host_name(), placement.rank, placement.size, placement.local_size, launcher_pid,
            _job_key(launcher_pid), startup_timeout, hang_timeout, report_dir,
            theirs.detach(), stack_file, signal_pipe, activity_file,
        )  # fmt: skip
        self._process = _start_watchdog(config)
        self._closed, self._rank = False, placement.rank
        self._listener = threading.Thread(target=self._listen_to_watchdog, name="watchdog", daemon=True)
        self._listener.start()

    def _stop_on(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: setattr(self, "stop_requested", True))
            signal.siginterrupt(number, False)  # native libraries do not all retry an interrupted call

    def catch_stop_signals(self) -> None:
        self.update_report(saves_on_signal=True)
        self._stop_on(signal.SIGINT)
        signal.signal(signal.SIGCONT, lambda *_: None)  # so that the watchdog hears of it: see hold.py
        signal.siginterrupt(signal.SIGCONT, False)

    def _listen_to_watchdog(self) -> None:
        with suppress(OSError):
            for line in self._link.makefile("rb"):
                message = json.loads(line)
                if "exit" in message:
                    try:
                        self.before_exit(message["reason"])
                    finally:
                        os._exit(message["exit"])
                self._ports.put(message["port"])
        self._ports.put(0)
        if self._rank == 0:  # its watchdog's signs of life have ended, though this process may go on
            launcher.report("alive", host_name(), math.inf)
        if not self._closed:
            os.write(2, b"warning: the watchdog has died, so this rank can no longer notice a hang\n")

    def _send(self, *message: Any) -> None:
        with self._send_lock, suppress(OSError):
            self._link.sendall(json.dumps(message).encode() + b"\n")

    def _show(self, **fields: Any) -> None:
        with self._lock:
            self._activity = self._activity._replace(changes=self._activity.changes + 1, **fields)
            self._memory[:] = ACTIVITY_LAYOUT.pack(*self._activity)

    @contextmanager
    def _showing(self, **fields: Any) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # the deadlines are the main thread's
            yield
            return
        before = {name: getattr(self._activity, name) for name in fields}
        self._show(**fields)
        try:
            yield
        finally:
            self._show(**before)

    def phase(self, phase: Phase, detail: str = "") -> AbstractContextManager[None]:
        return self._showing(phase=PHASES.index(phase), detail=os.fsencode(detail), waiting=False)

    def waiting(self) -> AbstractContextManager[None]:
        return self._showing(waiting=True)

    def progress(self, detail: str = "") -> None:
        self._show(**({"detail": os.fsencode(detail)} if detail else {}))

    def step_done(self, step: int, seconds: float) -> None:
        self._step_seconds.append(seconds)
        self._show(step=step, seconds=seconds, slowest=max(self._step_seconds))

    @contextmanager
    def spinning_threads(self) -> Iterator[None]:
        """Mark the threads that start in this block as busy-waiting, so that they are no sign of life."""
        before = {thread.id for thread in psutil.Process().threads()}
        yield
        self._send("spinning", *({thread.id for thread in psutil.Process().threads()} - before))

    def set_timeouts(self, startup_timeout: float, hang_timeout: float) -> None:
        self._send("config", {"startup_timeout": startup_timeout, "hang_timeout": hang_timeout})

    def set_report_dir(self, folder: str) -> None:
        self._send("config", {"report_dir": os.path.abspath(os.path.expanduser(folder))})

    def update_report(self, **fields: Any) -> None:
        """Set fields of this rank's `Report`."""
        self._send("report", fields)

    def listen(self, everywhere: bool) -> int:
        """Have the watchdog listen for the others, on loopback or on all interfaces. Return its port."""
        self._send("listen", everywhere)
        port = self._ports.get()
        if not port:
            raise ClusterError("the watchdog could not start", fix="Its own message is above.")
        return port

    def connect(self, rank: int, contacts: Sequence[Any], secret: str) -> None:
        self._send("connect", rank, contacts, secret)

    def set_pending_failure(self, failure: Failure | None) -> None:
        """Name a failure that the rank is about to share. If no rank answers, the watchdog reports it."""
        self._send("pending failure", failure)

    def fail(self, failure: Failure) -> None:
        """Have the watchdogs report this once and end every rank. Return only if they cannot."""
        self._send("fail", failure)
        self._listener.join(SECONDS_FOR_A_DIAGNOSIS)

    def finished(self, status: int) -> None:
        self._send("finished", status)

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.wait()
        if self.stop_requested and self._launcher_pid:  # the watchdog may have suspended it
            with suppress(OSError):
                os.kill(self._launcher_pid, signal.SIGCONT)


def report_signals_and_stacks() -> tuple[int, int]:
    """Install signal handlers that need no GIL. Return the descriptors of the stack file and signal pipe.

    Python's C handler writes each signal's number to the pipe. For STACK_SIGNAL faulthandler calls it after
    writing every stack, so that number tells the watchdog that the dump is complete.
    """
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    stack_file = _nameless_file()  # a pipe would fill, and cut a long dump short
    faulthandler.enable(stack_file)
    signal.signal(STACK_SIGNAL, lambda *_: None)
    faulthandler.register(STACK_SIGNAL, stack_file, chain=True)
    libc = ctypes.CDLL(None)
    libc.signal(int(EXIT_SIGNAL), libc._exit)
    return stack_file, reader


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # conda's Python lacks it
        return os.memfd_create("tfglow")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _launcher_pid(placement: Placement) -> int:
    """Return the process whose exit ends the job, or 0. A lone rank may outlive a Slurm step's shell."""
    process = None if placement.alone and placement.launcher == SRUN else launcher_process(placement)
    return process.pid if process else 0


def _job_key(launcher_pid: int) -> str:
    """Return a name that is the same for the ranks of one job and one release, on one host."""
    names = [os.environ.get(name) for name in ("PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID")]
    return hashlib.sha256(repr([launcher_pid, names, RELEASE]).encode()).hexdigest()[:16]


def module_command(env: Mapping[str, str], *words: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and environment that run a module of this tfglow, installed or not."""
    path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
    return [sys.executable, "-P", "-m", *words], {**env, "PYTHONPATH": path}


def _start_watchdog(config: WatchdogConfig) -> subprocess.Popen[bytes]:
    """Start it in its own session, so that it outlives what stops or kills the rank's process group."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_PREFIXES)}
    command, env = module_command(env, "tfglow.cluster.watchdog")
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, start_new_session=True,
        pass_fds=(config.link, config.stack_file, config.signal_pipe, config.activity_file),
    )  # fmt: skip
    with process.stdin as stream:  # type: ignore[union-attr]
        stream.write(json.dumps(vars(config)).encode())
    os.close(config.link)  # the signal pipe stays open, or a signal would break it if the watchdog died
    return process
