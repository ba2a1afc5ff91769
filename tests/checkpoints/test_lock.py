"""One job to a folder."""

import errno
import fcntl
import json
import subprocess
import sys

import pytest

from tests.support import ROOT
from tfglow.checkpoints import lock
from tfglow.checkpoints.lock import FolderLock
from tfglow.cluster.launcher import BRIEFING, Briefing
from tfglow.errors import CheckpointError
from tfglow.system.communicator import SingleProcess

HOLD = """
import pathlib, sys
from tfglow.checkpoints.lock import FolderLock
FolderLock(pathlib.Path(sys.argv[1]), None)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


def on_another_host(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lock, "kernel_id", lambda: "another")
        return FolderLock(folder, SingleProcess())


def unsupported(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_a_live_job_blocks_and_a_killed_one_does_not(tmp_path):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(CheckpointError, match=f"(?s)another job.*process {holder.pid} on"):
            FolderLock(tmp_path, SingleProcess())
        holder.kill()
    FolderLock(tmp_path, SingleProcess()).release()


@pytest.mark.parametrize(
    "flock", [fcntl.flock, lambda *_: None, unsupported], ids=["shared", "local", "none"]
)
def test_a_job_on_another_host_blocks_whatever_the_storage_does_with_locks(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    first = on_another_host(tmp_path, monkeypatch)
    with pytest.raises(CheckpointError, match="another job"):
        FolderLock(tmp_path, SingleProcess())
    first.release()
    FolderLock(tmp_path, SingleProcess()).release()


def test_a_silent_hosts_lock_is_taken_and_its_job_finds_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(FolderLock, "_send_heartbeats", lambda _: None)
    frozen = on_another_host(tmp_path, monkeypatch)
    successor = FolderLock(tmp_path, SingleProcess())
    with pytest.raises(CheckpointError, match="another job"):
        frozen.verify()
    frozen.release()
    successor.verify()
    with pytest.raises(CheckpointError, match="another job"):
        FolderLock(tmp_path, SingleProcess())
    successor.release()


def in_attempt(monkeypatch, token, attempt):
    monkeypatch.setenv(BRIEFING, json.dumps(Briefing(token, attempt)))
    monkeypatch.setattr(lock, "_opened", [])


def test_a_restart_takes_only_its_own_launchs_lock_and_shuts_the_earlier_attempt_out(tmp_path, monkeypatch):
    monkeypatch.setattr(FolderLock, "_send_heartbeats", lambda _: None)
    in_attempt(monkeypatch, "ours", 1)
    lingering = FolderLock(tmp_path, SingleProcess())
    in_attempt(monkeypatch, "theirs", 2)
    with pytest.raises(CheckpointError, match="another job"):
        FolderLock(tmp_path, SingleProcess())
    in_attempt(monkeypatch, "ours", 2)
    FolderLock(tmp_path, SingleProcess()).release()
    in_attempt(monkeypatch, "ours", 1)  # it wakes only after the restart has finished
    assert not lingering.is_held()
    with pytest.raises(CheckpointError, match="another job"):
        FolderLock(tmp_path, SingleProcess())
    lingering.release()
