"""One run of mpiexec under `tfglow launch`: relaying its output and signals, and keeping its deadlines."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from tfglow.cluster.agreement import RESUME
from tfglow.cluster.launcher import SECONDS_BETWEEN_BEATS, Blame
from tfglow.errors import EXIT_CLUSTER_FAULT, EXIT_INTERRUPTED, EXIT_STOPPED, ClusterError
from tfglow.system.progress import tell
from tfglow.tools.mpiexec import Running

TICK = 0.1
SECONDS_TO_LINGER = 5.0  # for mpiexec, once its ranks have ended
SECONDS_PAST_THE_DEADLINE = 5 * SECONDS_BETWEEN_BEATS  # the watchdogs' diagnosis, if any comes, says more
LOST_DAEMON = re.compile(rb"Remote daemon: .* on node (\S+)")  # in Open MPI's notice of a lost host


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
    """Runs mpiexec, and follows the job by the marked lines in its output (see cluster/launcher.py)."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], ranks: int, token: str) -> None:
        self.started: Counter[str] = Counter()  # ranks, by the name of their host
        self.blame: Blame | None = None
        self.folder_host = ""  # where rank 0 has opened the run's folder
        self._ranks = ranks
        self._status: int | None = None  # as the ranks give it
        self._leader, self._longest_silence = "", math.inf  # rank 0's host, and how long it may be silent
        self._silence, self._is_writing = 0.0, False
        self._mpiexec = Running(command, env, stderr=subprocess.PIPE)
        self._reader = threading.Thread(target=self._relay, args=(self._mpiexec.stderr, token), daemon=True)
        self._reader.start()

    def _relay(self, stream: IO[bytes], token: str) -> None:
        marker, in_notice = re.compile(rf"{token} (\[.*\])\n".encode()), False
        for line in stream:
            for event in marker.findall(line):
                with suppress(ValueError):  # another rank's output has cut into it
                    self._hear(*json.loads(event))
            lost = LOST_DAEMON.search(line)
            if lost:
                self._hear("blame", [lost[1].decode(errors="replace")], "mpiexec lost its daemon there")
            # Once the ranks have said why they end, Open MPI's framed notices of that only bury it.
            frame = line.startswith(b"-" * 60)
            hidden = self._status is not None and (frame or in_notice)
            in_notice ^= frame
            if not hidden:
                self._write(marker.sub(b"", line))

    def _write(self, text: bytes) -> None:
        self._is_writing = True  # a terminal that is held up, as by Ctrl-S, is not a silent host
        with suppress(OSError):
            sys.stderr.buffer.write(text)
            sys.stderr.flush()
        self._is_writing = False

    def _hear(self, event: str, *values: Any) -> None:
        match event:
            case "started":
                self.started.update(values)
                self._mpiexec.remember_descendants()
            case "alive":
                self._leader, deadline = values
                self._silence, self._longest_silence = 0.0, deadline + SECONDS_PAST_THE_DEADLINE
            case "folder":
                (self.folder_host,) = values
            case "blame" if self.blame is None:
                self.blame = Blame(*values)
            case "ended" if self._status is None:
                (self._status,) = values

    def wait(self, requests: SignalRequests, startup_timeout: float) -> int:
        """Return the job's status once it has ended. Raise ClusterError if it had to be ended from here."""
        try:
            status = self._follow(requests, startup_timeout)
        finally:
            own_status = self._mpiexec.poll()
            if self._status is not None or self.blame:
                self._mpiexec.remember_descendants()
                self._mpiexec.kill()  # asked politely, it would wait for a lost host, or crash in its abort
            self._mpiexec.end(SECONDS_TO_LINGER)
            self._reader.join(1)
        was_aborted = self.blame or own_status not in (None, EXIT_STOPPED)
        if self._status == EXIT_STOPPED and was_aborted and not requests.stop:
            return EXIT_CLUSTER_FAULT  # it was mpiexec that stopped the ranks, as it does on losing a host
        if status is None:
            status = self._status
        if status is None:
            status = EXIT_CLUSTER_FAULT if self.blame else self._mpiexec.returncode
        return status if status >= 0 else 128 - status

    def _follow(self, requests: SignalRequests, startup_timeout: float) -> int | None:
        waited = lingered = 0.0  # counted in ticks, so that time spent suspended does not count
        asked_to_save = False
        while self._mpiexec.poll() is None and lingered < SECONDS_TO_LINGER:
            if requests.suspend:
                requests.suspend = False
                self._suspend()
            if requests.abort:
                return EXIT_INTERRUPTED
            if requests.stop and self.started.total() < self._ranks:
                tell("stopped before every rank had started, with nothing to save")
                return EXIT_STOPPED
            if requests.stop and not asked_to_save:
                tell("stopping: the ranks will finish their step and save (Ctrl-C twice ends them at once)")
                self._mpiexec.send_signal(signal.SIGUSR1)  # the one signal that mpiexec only passes on
                asked_to_save = True
            if not self.started and waited > startup_timeout:
                raise _never_started(startup_timeout)
            if self._silence > self._longest_silence and self._status is None:
                raise self._fell_silent()
            time.sleep(TICK)
            waited += TICK
            self._silence += 0 if self._is_writing else TICK
            lingered = lingered + TICK if self._status is not None or self._mpiexec.is_frozen() else 0
        return None

    def _suspend(self) -> None:
        self._mpiexec.send_signal(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._mpiexec.send_signal(signal.SIGCONT)

    def _fell_silent(self) -> ClusterError:
        """Return the error for a job whose watchdogs have all gone out of hearing, with their hosts."""
        summary = f"rank 0 on {self._leader} stopped answering `tfglow launch`"
        self._hear("blame", [self._leader], summary)
        cause = f"After {self._silence:.0f} s of silence, that host or the link to it is taken to be down."
        return ClusterError(summary, cause, fix=RESUME)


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
