"""Deadlines, diagnoses and the channel, apart from any job. tests/cluster/matrix.py has them together."""

import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tfglow.cluster.agreement import Failure
from tfglow.cluster.watchdog.channel import Channel
from tfglow.cluster.watchdog.coordinator import is_hang
from tfglow.cluster.watchdog.diagnosis import JobSnapshot, describe_stop, describe_wait, diagnose, find_blame
from tfglow.cluster.watchdog.monitor import ProgressTimer
from tfglow.cluster.watchdog.process import RankProcess
from tfglow.cluster.watchdog.protocol import PHASES, Activity, Report
from tfglow.system.communicator import Phase

pytestmark = pytest.mark.quick
IN_GRAPH = (
    'Thread 0x1 (most recent call first):\n  File "/v/tensorflow/python/eager/execute.py", line 53 in run\n'
)


def activity(phase, step_seconds=0, hang_timeout=0.0, waiting=False):
    doing = ProgressTimer(SimpleNamespace(startup_timeout=300, hang_timeout=hang_timeout))
    doing.see(Activity(1, PHASES.index(Phase[phase]), waiting, bool(step_seconds), slowest=step_seconds))
    return doing


@pytest.mark.parametrize(
    ("doing", "busy", "seconds"),
    [
        (activity("JOINING"), True, 300),
        (activity("PROBING", hang_timeout=5), True, 300),
        (activity("INDEXING"), False, 300),
        (activity("COMPILING", hang_timeout=5), True, 3600),
        (activity("STEPPING", 0.05), True, 120),
        (activity("STEPPING", 60), True, 600),
        (activity("STEPPING", 60, hang_timeout=90), True, 90),
        (activity("VALIDATING", 1, hang_timeout=5), False, 5),
        (activity("SAMPLING", 1, hang_timeout=5), True, 3600),
        (activity("SAVING", 1, hang_timeout=5), False, 25),
        (activity("SAVING", 1, hang_timeout=5, waiting=True), True, 5),
        (activity("EXITING", 60), True, 60),
    ],
)
def test_each_phase_has_a_deadline_that_fits_it(doing, busy, seconds):
    doing.advance(seconds - 0.5, busy)
    assert not doing.overdue()
    doing.advance(1, busy)
    assert doing.overdue()
    doing.see(doing.activity._replace(changes=2))
    assert not doing.overdue()


@pytest.mark.parametrize(("step", "hang_timeout", "seconds"), [(0.05, 0, 30), (60, 0, 180), (20, 5, 2.5)])
def test_a_long_wait_is_announced_before_its_deadline(step, hang_timeout, seconds):
    doing = activity("STEPPING", step, hang_timeout)
    doing.advance(seconds - 0.25, True)
    assert not doing.take_notice()
    doing.advance(0.5, True)
    assert doing.take_notice()


def reports(*facts):
    return {rank: Report(rank, f"n{rank}", **each) for rank, each in enumerate(facts)}


def test_what_counts_as_a_hang():
    late, well = {"overdue": True}, {}
    frozen = {"overdue": True, "state": "stopped"}
    assert is_hang(reports(late, late)) and is_hang(reports(well, frozen))
    assert not is_hang(reports(well, late))
    assert not is_hang(reports(frozen, frozen))
    assert not is_hang(reports({"continued": True}, frozen))


def diagnosis(*facts):
    found = reports(*facts)
    return diagnose(JobSnapshot(found, 0, len(found), {rank: each.host for rank, each in found.items()}))


def test_a_failed_allreduce_gives_way_to_what_caused_it():
    def failed(warning):
        return {"failure": Failure("ClusterError", 3, "an allreduce failed", [warning], secondary=True)}

    bug = {"failure": Failure("ClusterError", 3, "KeyError", foreseen=False)}
    assert "rank 1 on n1 died" in diagnosis(failed("peer closed"), {"died_at": 1.0}).message
    assert "KeyError" in diagnosis(failed("peer closed"), bug).message
    status, message, record, *_ = diagnosis(failed("peer closed"), failed("Cuda failure 101"))
    assert status == 3 and "peer closed" in message and "Cuda failure 101" in message and record
    cut_off = JobSnapshot(reports(failed("peer closed")), 0, 2, {0: "n0", 1: "n1"})
    assert "no answer from rank 1 on n1" in diagnose(cut_off).message


LATE = dict(phase="STEPPING", overdue=True)
WAITING = LATE | {"waiting": True}
LOST_GPU = {"failure": Failure("ClusterError", 3, "no GPU works")}


@pytest.mark.parametrize(
    ("facts", "size", "firewalled", "hosts"),
    [
        ([WAITING, {"died_at": 1.0}], 2, False, ["n1"]),
        ([WAITING, LATE], 2, False, ["n1"]),
        ([LOST_GPU, WAITING], 2, False, ["n0"]),
        ([{"died_at": 1.0}, WAITING], 3, False, ["n2"]),  # MPI ends a rank whose peer is lost
        ([{"died_at": 1.0}, WAITING], 3, True, ["n0"]),
        ([WAITING, WAITING], 3, True, None),
        ([WAITING], 3, False, None),  # the smaller side of a cut
        ([WAITING, WAITING], 2, False, None),
        ([LOST_GPU, LOST_GPU], 2, False, None),
        ([WAITING, {"died_at": 1.0, "stop_signal": "SIGTERM"}], 2, False, None),
        ([WAITING, {"failure": Failure("DataError", 2, "no shards")}], 2, False, None),
    ],
)
def test_a_host_is_blamed_only_for_a_fault_of_its_own(facts, size, firewalled, hosts):
    job = JobSnapshot(reports(*facts), 0, size, {rank: f"n{rank}" for rank in range(size)})
    blame = find_blame(job, diagnose(job), firewalled)
    assert (blame and blame.hosts) == hosts


def test_a_rank_that_froze_inside_a_wait_is_still_the_one_waited_for():
    waiting = dict(phase="STEPPING", waiting=True)
    scene = JobSnapshot(reports(waiting, waiting | {"state": "stopped"}), 0, 2, {0: "n0", 1: "n1"})
    assert "still waiting for rank 1 on n1: stopped" in describe_wait(scene)


RANK = """
import os, signal, subprocess, sys, threading
from tfglow.cluster.watchdog.client import report_signals_and_stacks

def stuck_in_storage(depth):
    if depth:
        return stuck_in_storage(depth - 1)
    arrived.wait()
    threading.Event().wait()

arrived = threading.Barrier(31)
for _ in range(30):
    threading.Thread(target=stuck_in_storage, args=(80,), daemon=True).start()
arrived.wait()
files = report_signals_and_stacks()
subprocess.run([sys.executable, "-c", sys.argv[1], *map(str, files)], pass_fds=files, check=True)
"""
ASK_AT_ONCE = """
import asyncio, json, os, sys
from tfglow.cluster.watchdog.process import RankProcess

async def ask(delay):
    await asyncio.sleep(delay)
    return await rank.stacks(60)

async def ask_all():
    return await asyncio.gather(*(ask(number / 200) for number in range(20)))

rank = RankProcess(os.getppid(), *map(int, sys.argv[1:]))
print(json.dumps(asyncio.run(ask_all())))
"""


def test_overlapping_requests_each_get_one_whole_dump_though_it_is_larger_than_a_pipe():
    output = subprocess.check_output([sys.executable, "-c", RANK, ASK_AT_ONCE], cwd=ROOT)
    dumps = json.loads(output)
    assert len(dumps) == 20 and min(map(len, dumps)) > 2**16
    for dump in dumps:
        assert dump.count("in stuck_in_storage") == 30 * 81 and dump.count("in <module>") == 1


def test_a_crash_is_remembered_though_the_process_has_not_gone_yet(tmp_path, monkeypatch):
    (tmp_path / "stacks").write_text("Fatal Python error: Segmentation fault\n")
    with (tmp_path / "stacks").open() as stacks, open(os.devnull) as signals:
        rank = RankProcess(os.getppid(), stacks.fileno(), signals.fileno())
        monkeypatch.setattr(rank, "send", lambda number: None)
        assert all("Segmentation fault" in asyncio.run(rank.stacks(0)) for _ in range(2))


def test_ctrl_c_is_answered_once_and_a_kill_after_the_save_is_no_fault():
    signalled = dict(phase="STEPPING", stop_signal="SIGINT", saves_on_signal=True)
    assert "stopping after this step" in describe_stop(Report(0, "n0", **signalled))
    assert describe_stop(Report(1, "n1", **signalled)) == ""
    saved = signalled | {"phase": "EXITING"}
    assert describe_stop(Report(0, "n0", **saved)) == ""
    assert diagnosis(saved, saved | {"died_at": 1.0})[:2] == (75, "")


def test_a_first_allreduce_through_nccl_that_never_returns():
    probing = dict(phase="PROBING", detail="4 bytes through NCCL", waiting=True, overdue=True, limit=300)
    probing["flag"] = "--startup_timeout"
    status, message, *_ = diagnosis(
        probing, probing | {"suspects": ["NCCL_SOCKET_IFNAME=^docker0 lets lo in."]}
    )
    hints = [
        "the first allreduce",
        "On n1, NCCL_SOCKET_IFNAME",
        "NCCL_P2P_DISABLE=1",
        "ACSCtl",
        "NCCL_DEBUG=INFO",
    ]
    places = [message.index(hint) for hint in [*hints, "300 s (--startup_timeout)"]]
    assert status == 3 and places == sorted(places)


def test_a_rank_that_still_computes_is_told_from_one_that_waits_in_the_same_graph():
    stepping = dict(phase="STEPPING", overdue=True, stack=IN_GRAPH)
    message = diagnosis(stepping, stepping | {"busy": True}).message
    assert "stuck: rank 1 on n1" in message and "only waiting: rank 0" in message and "only slow" in message


def test_the_first_death_is_blamed_and_not_what_it_caused():
    broken_pipe = ["ClusterError", 3, "MPI_ERR_OTHER", [], "", False, False, ""]
    message = diagnosis(
        {"failure": broken_pipe}, {"died_at": 9.0}, {"died_at": 8.0, "out_of_memory": True}
    ).message
    assert message.startswith("error: rank 2 on n2 died") and "lack of memory" in message


def test_only_those_with_the_jobs_secret_are_heard():
    heard = []

    async def answer(question):
        heard.append(question)
        return "here"

    async def talk():
        server, peer, stranger = (Channel("", rank, 2, answer) for rank in (0, 1, 1))
        port = await server.listen(everywhere=False)
        contacts = [("h", ["127.0.0.1"], port), ("h", [], 0)]
        for channel, secret in ((server, "ours"), (peer, "ours"), (stranger, "theirs")):
            channel.connect(channel.rank, contacts, secret)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        unanswered = await reader.read()
        writer.close()
        return unanswered, await stranger.ask(0, {"end": 3}, 30), await peer.ask(0, {"report": "brief"}, 30)

    assert asyncio.run(talk()) == (b"", None, "here")
    assert heard == [{"report": "brief"}]
