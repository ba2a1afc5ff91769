"""How a job's watchdogs decide that it is over, which of them reports that, and with what status."""

import asyncio
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfglow.cluster import launcher
from tfglow.cluster.agreement import name_ranks
from tfglow.cluster.watchdog.channel import Channel, Message
from tfglow.cluster.watchdog.diagnosis import Diagnosis, JobSnapshot, describe_wait, diagnose, find_blame
from tfglow.cluster.watchdog.monitor import RankMonitor
from tfglow.cluster.watchdog.process import until
from tfglow.cluster.watchdog.protocol import Report, WatchdogConfig

# Upper bounds, with room for a loaded host: each wait ends as soon as what it waits for has happened.
SECONDS_TO_ANSWER = 2.5
SECONDS_FOR_STACKS = 8.0
SECONDS_FOR_STACKS_IN_A_HURRY = 0.5  # after a death or a signal, mpiexec exits within a second or two
SECONDS_TO_WRITE = 5.0
SECONDS_FOR_LATECOMERS = 6.0
SECONDS_FOR_RANK_0S_HOST = 8.0
SECONDS_FOR_THE_REPORTER = 35.0

SECONDS_TO_CONFIRM = 0.5
SECONDS_FOR_LIKE_FAILURES = 0.3
CONNECTION_ATTEMPTS = 5
UNREACHABLE_ALLOWANCE = 5  # a rank whose watchdog was never reached may be slow but well
Reports = dict[int, Report]


def is_suspended(reports: Reports) -> bool:
    return all(report.state == "stopped" or report.continued for report in reports.values())


def is_hang(reports: Reports) -> bool:
    """Return whether all ranks are late, or a frozen one is. A late rank may only wait for a slow one."""
    if is_suspended(reports):
        return False
    frozen = any(report.state == "stopped" and report.overdue for report in reports.values())
    return frozen or all(report.overdue for report in reports.values())


class Coordinator:
    """One watchdog's dealings with the others. `outcome` is set when its own rank must exit."""

    def __init__(self, config: WatchdogConfig, monitor: RankMonitor) -> None:
        self.channel = Channel(config.job_key, config.rank, config.size, self._answer)
        self.outcome: asyncio.Future[tuple[int, str]] = asyncio.get_running_loop().create_future()
        self.lost_addresses: list[str] = []  # of the hosts that had fallen silent when the job ended
        self._config, self._monitor = config, monitor
        self._reporter: int | None = None  # whom this watchdog, as the lowest that answers, has chosen
        self._unreachable: set[int] = set()
        self._likely_working = 0  # the rank to ask first whether it is still at work

    @property
    def joined(self) -> bool:
        return bool(self.channel.contacts)

    @property
    def _hosts(self) -> dict[int, str]:
        return {rank: contact.host for rank, contact in enumerate(self.channel.contacts)}

    def end_own_rank(self, status: int, reason: str = "") -> None:
        if not self.outcome.done():
            self.outcome.set_result((status, reason))

    async def _answer(self, question: Message) -> Any:
        match question:
            case {"report": "brief"}:
                return vars(self._monitor.report())
            case {"stacks": seconds}:
                return list(self._monitor.timer.events), await self._monitor.process.stacks(seconds)
            case {"may_report": rank}:
                if self._reporter is None:
                    self._reporter = rank
                return self._reporter == rank
            case {"write": text}:
                return await write_diagnosis(self._config.report_dir, text)
            case {"end": status, "reason": reason, "lost": lost}:
                self.lost_addresses = lost
                self.end_own_rank(status, reason)
        return True

    async def _reports(self, ranks: Collection[int] | None = None) -> Reports:
        answers = await self.channel.ask_all({"report": "brief"}, SECONDS_TO_ANSWER, ranks)
        return {rank: Report(**answer) for rank, answer in answers.items()}

    async def _add_stacks(self, reports: Reports) -> None:
        """Fill in each report's events and stack. Stopped ranks come last: waking one moves the others on."""
        in_a_hurry = any(report.died_at or report.stop_signal for report in reports.values())
        seconds = SECONDS_FOR_STACKS_IN_A_HURRY if in_a_hurry else SECONDS_FOR_STACKS
        stopped = {rank for rank, report in reports.items() if report.state == "stopped"}
        for ranks in (set(reports) - stopped, stopped):
            answers = await self.channel.ask_all({"stacks": seconds}, seconds + SECONDS_TO_ANSWER, ranks)
            for rank, (events, stack) in answers.items():
                reports[rank].events, reports[rank].stack = events, stack

    def _snapshot(self, reports: Reports) -> JobSnapshot:
        return JobSnapshot(reports, self.channel.rank, self.channel.size, self._hosts)

    async def find_unreachable_hosts(self) -> None:
        """Warn of the hosts that a firewall hides from this one."""
        await self.channel.connected.wait()
        hosts = self._hosts
        one_on_each = {host: rank for rank, host in hosts.items() if host != hosts[self.channel.rank]}
        missing = set(one_on_each.values())
        for _ in range(CONNECTION_ATTEMPTS):
            missing -= set(await self._reports(missing))
            await asyncio.sleep(SECONDS_TO_CONFIRM)
        self._unreachable = missing
        if missing and self.channel.rank == 0:
            await show(
                f"warning: the watchdog cannot reach {name_ranks(missing, hosts)}, so a hang takes "
                f"{UNREACHABLE_ALLOWANCE} times as long to end. Allow TCP between the job's hosts."
            )

    async def explain_wait(self) -> None:
        """Say what this rank's long wait is for, if it is the lowest rank that answers."""
        if self.joined and self.channel.rank != 0:
            return
        reports = await self._reports()
        ending = any(report.must_end or report.failure for report in reports.values())
        still_waiting = self._monitor.timer.quiet >= reports[self.channel.rank].quiet
        if min(reports) == self.channel.rank and still_waiting and not (ending or is_suspended(reports)):
            await show(describe_wait(self._snapshot(reports)))

    async def confirm_hang(self) -> Reports:
        """Return every rank's report if the job hangs, or else nothing. This rank is overdue."""
        me = self._monitor.report()
        if me.state != "stopped" and await self._another_may_be_working(me):
            return {}
        reports = await self._reports()
        if is_suspended(reports):
            self._monitor.timer.restart()
        if not is_hang(reports):
            self._likely_working = next((rank for rank, each in reports.items() if not each.overdue), 0)
            return {}
        await asyncio.sleep(SECONDS_TO_CONFIRM)
        reports = await self._reports()
        return reports if is_hang(reports) else {}

    async def _another_may_be_working(self, me: Report) -> bool:
        """Ask one rank only, so that hundreds of waiting ranks do not all ask each other."""
        if self._unreachable and me.quiet < UNREACHABLE_ALLOWANCE * me.limit:
            return True
        answer = await self.channel.ask(self._likely_working, {"report": "brief"}, SECONDS_TO_CONFIRM)
        return bool(answer) and not answer["overdue"]

    async def last_reports(self) -> Reports:
        """Return every rank's report, once those that are about to fail like this one have done so."""
        facts = self._monitor.facts
        if not facts.died_at:
            await asyncio.sleep(SECONDS_FOR_LIKE_FAILURES)
        can_count = facts.failure and self._config.local_size
        deadline = time.monotonic() + (SECONDS_FOR_LATECOMERS if can_count else SECONDS_TO_ANSWER)
        while not self.joined and time.monotonic() < deadline:
            reports = await self._reports()
            settled = all(report.must_end or report.waiting for report in reports.values())
            if settled and len(reports) == self._config.local_size:
                break
            await asyncio.sleep(0.1)
        return await self._reports()

    async def end_job(self, reports: Reports) -> None:
        """Print the diagnosis and end every rank, unless another watchdog does."""
        if not await self._may_report(reports):
            return
        await self._add_stacks(reports)
        job = self._snapshot(reports)
        diagnosis = diagnose(job, self._config.local_size)
        blame = find_blame(job, diagnosis, firewalled=bool(self._unreachable))
        if blame:
            await try_in_thread(lambda: launcher.report_blame(blame))
        await self._publish(diagnosis, writer=reports[min(reports)])
        lost = [at for each in self.channel.contacts if each.host in job.lost_hosts for at in each.addresses]
        order = {"end": diagnosis.status, "reason": diagnosis.message, "lost": sorted(set(lost))}
        await asyncio.gather(
            self.channel.ask_all(order, SECONDS_TO_ANSWER, set(reports) - {self.channel.rank}),
            self.channel.ask_all(order, SECONDS_TO_CONFIRM, job.silent),  # they may only be slow
        )
        await self._answer(order)

    async def _may_report(self, reports: Reports) -> bool:
        """Ask the lowest watchdog, which allows only one. The others report only if that one never does."""
        if not self.joined and 0 not in reports and self._config.local_size != self._config.size:
            # Rank 0's host may be about to say the same, upon which the launcher ends this one's ranks.
            ended = await until(lambda: self._monitor.process.gone, SECONDS_FOR_RANK_0S_HOST)
            if ended and not reports[self.channel.rank].died_at:
                os._exit(0)
        if not await self.channel.ask(min(reports), {"may_report": self.channel.rank}, SECONDS_TO_ANSWER):
            await asyncio.sleep(SECONDS_FOR_THE_REPORTER)
        return not self.outcome.done()

    async def _publish(self, diagnosis: Diagnosis, writer: Report) -> None:
        """Print the message. The lowest rank writes the file: only rank 0 is sure to see the run's folder."""
        text = diagnosis.message
        if diagnosis.file_text:
            seconds = SECONDS_TO_WRITE + SECONDS_TO_ANSWER
            path = await self.channel.ask(writer.rank, {"write": diagnosis.file_text}, seconds)
            if path:
                text += f"\n  Every rank's events and stacks: {path} on {writer.host}"
        await show(text)


async def show(text: str) -> None:
    """Write a line to standard error, over any progress bar. An empty one is left out."""

    def write() -> None:
        wipe_bar = "\r\x1b[K" if os.isatty(2) else ""
        with open(2, "wb", closefd=False) as stream:
            stream.write(f"{wipe_bar}{text}\n".encode(errors="backslashreplace"))

    if text:
        await try_in_thread(write)


async def write_diagnosis(folder: str, text: str) -> str:
    """Write a diagnosis file and return its path, or "" if that could not be done."""
    path = Path(folder, f"diagnosis-{time.strftime('%Y%m%d-%H%M%S')}.txt")

    def write() -> None:
        if launcher.is_superseded(path.parent):
            raise PermissionError("the run has gone on without this host")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(f"{text}\n")

    return str(path) if folder and await try_in_thread(write) else ""


async def try_in_thread(write: Callable[[], None]) -> bool:
    """Return whether `write` succeeded in time. The terminal or the storage may be the thing that hangs."""
    with suppress(OSError):  # which includes TimeoutError
        await asyncio.wait_for(asyncio.to_thread(write), SECONDS_TO_WRITE)
        return True
    return False
