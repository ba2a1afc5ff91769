"""The lock that lets one job at a time use a run's folder.

On one machine `flock` decides, and it ends with its process. That is all that `filelock.FileLock` does, but
network storage may ignore locks or keep a dead host's. So the holder also touches the file as a heartbeat,
and a job on another machine watches for that.

A restart by `tfglow launch` need not watch: the holder is its own earlier attempt, which is over. It takes
the lock at once, and a rank that lingers on a cut-off host finds that out before it next writes.
"""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfglow.cluster import launcher
from tfglow.errors import CheckpointError
from tfglow.system.communicator import Communicator
from tfglow.system.files import atomic_file
from tfglow.system.host import kernel_id

NAME = ".tfglow.lock"
GRACE_SECONDS = 10.0  # the processes of a job that was killed just now take a while to go
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0

_opened: list[Path] = []  # by this process; `tfglow launch` follows the first


class FolderLock:
    def __init__(self, folder: Path, comm: Communicator) -> None:
        self._path, self._comm = folder / NAME, comm
        self._launch = launch = launcher.briefing()
        self._me = dict(
            host=socket.gethostname(), process=os.getpid(), machine=kernel_id(), token=uuid.uuid4().hex,
            launch=launch.token, attempt=launch.attempt,
        )  # fmt: skip
        if not _opened:
            _require_the_same_folder(folder, launch)
        self._released = threading.Event()
        self._successor: dict[str, Any] = {}
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._acquire()
            self._tell_launch()
        except BaseException:
            os.close(self._descriptor)
            raise
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="folder lock", daemon=True)
        self._heartbeat.start()

    def verify(self) -> None:
        """Raise if another job has taken the lock, as it may while this one is suspended."""
        self._note_successor()
        self.check()

    def is_held(self) -> bool:
        """Return whether this job may still write. Storage that fails is left for the write to find."""
        with suppress(OSError):
            self._note_successor()
        return not self._successor

    def check(self) -> None:
        """Do the same as of the last heartbeat, without touching the storage."""
        if self._successor:
            raise self._refusal(self._successor)

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            self._heartbeat.join(HEARTBEAT_SECONDS)
            with suppress(OSError):
                if self._holder() == self._me:
                    os.ftruncate(self._descriptor, 0)
            os.close(self._descriptor)

    def _acquire(self) -> None:
        earlier = self._holder()
        if launcher.is_superseded(self._path.parent):
            raise self._refusal(earlier)
        if earlier.get("launch") == self._launch.token and earlier["attempt"] < self._launch.attempt:
            self._renew_file()
        locked, holder = self._flock(), self._holder()
        elsewhere = holder and holder.get("machine") != self._me["machine"]
        if holder and (elsewhere or locked is None):
            if self._is_alive(holder):
                raise self._refusal(holder)
            if locked is False:
                self._renew_file()
                locked = self._flock()
        if locked is False:
            raise self._refusal(holder)
        text = json.dumps(self._me).encode()
        os.pwrite(self._descriptor, text, 0)
        os.ftruncate(self._descriptor, len(text))
        os.fsync(self._descriptor)

    def _renew_file(self) -> None:
        """Replace the lock's file, on which the storage may keep a dead host's `flock`."""
        self._path.unlink()
        stale, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        os.close(stale)

    def _tell_launch(self) -> None:
        """Under `tfglow launch`, stamp the folder, so that a restart on another host can recognise it."""
        folder = self._path.parent
        if self._launch.token:
            with atomic_file(folder / launcher.STAMP) as file:
                file.write(f"{self._launch.token} {self._launch.attempt}\n".encode())
            if not _opened:
                launcher.report("folder", self._me["host"])
            _opened.append(folder)

    def _flock(self) -> bool | None:
        """Return whether `flock` succeeded, or None if the file system has no locks."""
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
            except OSError:
                return None

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        self._comm.say(
            f"a job on {holder.get('host')} did not release {self._path.parent}: "
            f"watching for {SILENCE_SECONDS:.0f} s whether it still runs"
        )
        first, deadline = self._last_heartbeat(), time.monotonic() + SILENCE_SECONDS
        while self._last_heartbeat() == first and time.monotonic() < deadline:
            self._comm.progress()
            time.sleep(HEARTBEAT_SECONDS / 4)
        return self._last_heartbeat() != first and bool(self._holder())

    def _last_heartbeat(self) -> int:
        with self._path.open("rb") as file:  # opening makes NFS ask the server, not its cache
            return os.fstat(file.fileno()).st_mtime_ns

    def _holder(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            return dict(json.loads(self._path.read_bytes()))
        return {}

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS) and self.is_held():
            with suppress(OSError):
                os.utime(self._descriptor)

    def _note_successor(self) -> None:
        holder = self._holder()
        if holder and holder != self._me:
            self._successor = holder
        elif launcher.is_superseded(self._path.parent):  # by an attempt that has already let go of the lock
            self._successor = {"launch": self._launch.token}

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        who = f"process {holder['process']} on {holder.get('host')}" if "process" in holder else ""
        return CheckpointError(
            f"another job is using {self._path.parent}",
            f"{who} holds its lock" if who else "",
            fix="Stop that job, or use another --logdir. The lock ends with its job.",
        )


def _require_the_same_folder(folder: Path, launch: launcher.Briefing) -> None:
    """Raise if `tfglow launch` has moved rank 0 to a host that may not see the run: it would start afresh."""
    here = socket.gethostname()
    if launch.folder_host not in ("", here) and not launcher.last_attempt_in(folder):
        raise CheckpointError(
            f"the run is in a folder that {launch.folder_host} does not share with {here}",
            f"Rank 0 has moved to {here}, where {folder} is another folder. The run itself is untouched.",
            fix=f"Run the same command once {launch.folder_host} is back. "
            "To go on without rank 0's host, --logdir must be on storage that all hosts share.",
        )
    if launch.absent_host and not launch.folder_host and not (folder / NAME).exists():
        raise CheckpointError(
            f"{here} sees no run in {folder}, and {launch.absent_host}, which may hold one, is left out",
            fix=f"Run the same command once {launch.absent_host} is back. "
            "To start a new run without it, take it off the list of hosts.",
        )
