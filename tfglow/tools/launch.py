"""Running mpiexec: passing signals on, enforcing the start-up deadline, and restarting after a fault."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

from tfglow.cluster.mpi import is_alive
from tfglow.cluster.watchdog.protocol import LAUNCH_TOKEN, signal_when_parent_dies
from tfglow.errors import EXIT_BAD_INPUT, EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_STOPPED, ClusterError
from tfglow.system.progress import tell

FINAL_STATUSES = (0, EXIT_BAD_INPUT, EXIT_DIVERGED, EXIT_STOPPED, EXIT_INTERRUPTED)
TICK = 0.1
SECONDS_TO_LINGER = 5.0  # for mpiexec, once its ranks have ended
LONGEST_BACKOFF = 300.0
SECONDS_OF_A_HEALTHY_RUN = 600.0  # a fault after this long starts the back-off afresh


class SignalRequests:
    """What the signals that this process has received ask for: to stop, abort or suspend the job."""

    def __init__(self) -> None:
        self.stop = self.abort = self.suspend = self._interrupted = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGTSTP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)

    def _receive(self, number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            self.suspend = True
            return
        self.stop = True
        if number == signal.SIGINT:
            self.abort, self._interrupted = self._interrupted, True


class Attempt:
    """One run of mpiexec. The ranks mark their start and their end in their output, wherever they run."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], ranks: int) -> None:
        self._ranks, self._started = ranks, 0
        self._status: int | None = None
        self._descendants: set[psutil.Process] = set()
        # In a session of its own: on a Ctrl-C from the terminal, mpiexec would kill the ranks unsaved.
        self._process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True,
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
        )  # fmt: skip
        self._mpiexec = psutil.Process(self._process.pid)
        self._reader = threading.Thread(
            target=self._relay, args=(self._process.stderr, env[LAUNCH_TOKEN]), daemon=True
        )
        self._reader.start()

    def _relay(self, stream: IO[bytes], token: str) -> None:
        marker, in_notice = re.compile(rf"{token} (started|ended) ?(\d*)\n".encode()), False
        for line in stream:
            for event, status in marker.findall(line):
                if event == b"started":
                    self._started += 1
                    self._remember_descendants()
                elif self._status is None:
                    self._status = int(status)
            # Once the ranks have said why they end, Open MPI's framed notices of that only bury it.
            frame = self._status is not None and line.startswith(b"-" * 60)
            in_notice ^= frame
            if not (frame or in_notice):
                with suppress(OSError):
                    sys.stderr.buffer.write(marker.sub(b"", line))
                    sys.stderr.flush()

    def _remember_descendants(self) -> None:
        with suppress(psutil.Error):
            self._descendants = self._descendants | set(self._mpiexec.children(recursive=True))

    def wait(self, requests: SignalRequests, startup_timeout: float) -> int:
        try:
            status = self._follow(requests, startup_timeout)
        finally:
            self._clean_up()
        if status is None:
            status = self._process.returncode if self._status is None else self._status
        return status if status >= 0 else 128 - status

    def _follow(self, requests: SignalRequests, startup_timeout: float) -> int | None:
        waited = lingered = 0.0  # counted in ticks, so that time spent suspended does not count
        asked_to_save = False
        while self._process.poll() is None and lingered < SECONDS_TO_LINGER:
            if requests.suspend:
                requests.suspend = False
                self._suspend()
            if requests.abort:
                return EXIT_INTERRUPTED
            if requests.stop and self._started < self._ranks:
                tell("stopped before every rank had started, with nothing to save")
                return EXIT_STOPPED
            if requests.stop and not asked_to_save:
                tell("stopping: the ranks will finish their step and save (Ctrl-C twice ends them at once)")
                self._process.send_signal(signal.SIGUSR1)  # the one signal that mpiexec only passes on
                asked_to_save = True
            if not self._started and waited > startup_timeout:
                raise _never_started(startup_timeout)
            time.sleep(TICK)
            waited += TICK
            lingered = lingered + TICK if self._status is not None or self._is_frozen_and_alone() else 0
        return None

    def _is_frozen_and_alone(self) -> bool:
        with suppress(psutil.Error):
            if self._mpiexec.status() == psutil.STATUS_STOPPED:
                return not any(map(is_alive, self._mpiexec.children()))
        return False

    def _suspend(self) -> None:
        self._process.send_signal(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._process.send_signal(signal.SIGCONT)

    def _clean_up(self) -> None:
        """End every process on this host that could still hold a GPU or the run's folder."""
        self._remember_descendants()
        if self._process.poll() is None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
            self._process.kill()
            self._process.wait()
        deadline = time.monotonic() + SECONDS_TO_LINGER
        while any(map(is_alive, self._descendants)) and time.monotonic() < deadline:
            time.sleep(TICK / 2)
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        self._reader.join(1)


def _never_started(seconds: float) -> ClusterError:
    return ClusterError(
        f"mpiexec started no rank within {seconds:.0f} s (--startup_timeout)",
        "likely causes:",
        "  1. ssh to a host hangs: try `ssh HOST true`.",
        "  2. A firewall keeps the other hosts from calling back, or they chose the wrong interface "
        "(OMPI_MCA_oob_tcp_if_include).",
        "  3. Python, or this folder, is on storage that does not answer.",
        fix="Try `mpiexec -n 1 hostname` on each host.",
    )


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    ranks: int,
    startup_timeout: float,
    restarts: int,
    backoff: float,
) -> int:
    """Run `command` until it ends in a way that trying again cannot change, and return its status."""
    requests, pause = SignalRequests(), backoff
    for restart in range(1, restarts + 2):
        began = time.monotonic()
        try:
            status = Attempt(command, env, ranks).wait(requests, startup_timeout)
        except ClusterError as error:
            tell(error.report())
            status = error.status
        if status in FINAL_STATUSES or requests.stop or restart > restarts:
            break
        pause = backoff if time.monotonic() - began > SECONDS_OF_A_HEALTHY_RUN else pause
        tell(f"the job ended with status {status}; restart {restart} of {restarts} in {pause:g} s")
        resume_at = time.monotonic() + pause
        while time.monotonic() < resume_at and not requests.stop:
            time.sleep(TICK)
        if requests.stop:
            return EXIT_STOPPED
        pause = min(2 * pause, max(backoff, LONGEST_BACKOFF))
    return status
