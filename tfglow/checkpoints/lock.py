"""The lock that lets one job at a time use a run's folder.

On one machine `flock` decides, and it ends with its process. That is all that `filelock.FileLock` does, but
network storage may ignore locks or keep a dead host's. So the holder also touches the file as a heartbeat,
and a job on another machine watches for that.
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

from tfglow.errors import CheckpointError
from tfglow.system.communicator import Communicator
from tfglow.system.host import kernel_id

NAME = ".tfglow.lock"
GRACE_SECONDS = 10.0  # the processes of a job that was killed just now take a while to go
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0


class FolderLock:
    def __init__(self, folder: Path, comm: Communicator) -> None:
        self._path, self._comm = folder / NAME, comm
        self._me = dict(
            host=socket.gethostname(), process=os.getpid(), machine=kernel_id(), token=uuid.uuid4().hex
        )
        self._released = threading.Event()
        self._successor: dict[str, Any] = {}
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._acquire()
        except BaseException:
            os.close(self._descriptor)
            raise
        self._heartbeat = threading.Thread(target=self._send_heartbeats, name="folder lock", daemon=True)
        self._heartbeat.start()

    def verify(self) -> None:
        """Raise if another job has taken the lock, as it may while this one is suspended."""
        self._note_successor()
        self.check()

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
        locked, holder = self._flock(), self._holder()
        elsewhere = holder and holder.get("machine") != self._me["machine"]
        if holder and (elsewhere or locked is None):
            if self._is_alive(holder):
                raise self._refusal(holder)
            if locked is False:  # the server still holds it for a dead host, but not on a new file
                self._path.unlink()
                stale, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                os.close(stale)
                locked = self._flock()
        if locked is False:
            raise self._refusal(holder)
        text = json.dumps(self._me).encode()
        os.pwrite(self._descriptor, text, 0)
        os.ftruncate(self._descriptor, len(text))
        os.fsync(self._descriptor)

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
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)
                self._note_successor()

    def _note_successor(self) -> None:
        holder = self._holder()
        if holder and holder != self._me:
            self._successor = holder

    def _refusal(self, holder: dict[str, Any]) -> CheckpointError:
        return CheckpointError(
            f"another job is using {self._path.parent}",
            f"process {holder.get('process')} on {holder.get('host')} holds its lock" if holder else "",
            fix="Stop that job, or use another --logdir. The lock ends with its job.",
        )
