"""The watchdog's event loop: listen to the rank, keep its deadline, and end it when the job is over."""

import asyncio
import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from tfglow.cluster import launcher
from tfglow.cluster.watchdog.channel import LONGEST_LINE
from tfglow.cluster.watchdog.coordinator import Coordinator, show, try_in_thread
from tfglow.cluster.watchdog.diagnosis import describe_stop
from tfglow.cluster.watchdog.hold import LauncherHold
from tfglow.cluster.watchdog.monitor import MIN_HANG_TIMEOUT, RankMonitor
from tfglow.cluster.watchdog.process import release_launcher, until
from tfglow.cluster.watchdog.protocol import WatchdogConfig, signal_when_parent_dies

POLL_SECONDS = 0.25
LONGEST_POLL = 1.0  # a longer one means that this process was suspended
SECONDS_BETWEEN_HANG_CHECKS = 1.5


class Watchdog:
    def __init__(
        self, config: WatchdogConfig, from_rank: asyncio.StreamReader, to_rank: asyncio.StreamWriter
    ) -> None:
        self._config, self._from_rank, self._to_rank = config, from_rank, to_rank
        self._monitor = RankMonitor(config)
        self._coordinator = Coordinator(config, self._monitor)
        self._alarm, self._tasks = asyncio.Event(), asyncio.TaskGroup()
        # `tfglow launch` asks the ranks to save by itself, and ends mpiexec only to abort them.
        mpiexec = None if launcher.briefing().token else self._monitor.launcher
        self._hold = LauncherHold(mpiexec, tells_the_user=config.rank == 0)
        self._monitor.process.on_signal = self._on_signal
        asyncio.get_running_loop().add_reader(config.signal_pipe, self._read_signals)  # a poll could be late

    def _read_signals(self) -> None:
        if not self._monitor.process.read_signals():
            asyncio.get_running_loop().remove_reader(self._config.signal_pipe)

    def _on_signal(self, number: int) -> None:
        if self._monitor.facts.saves_on_signal and not self._monitor.must_end:
            self._hold.signal_received(number)

    async def run(self) -> NoReturn:
        coordinator, monitor = self._coordinator, self._monitor
        await coordinator.channel.listen_on_host()
        async with self._tasks:
            for task in (self._listen_to_rank, self._poll, self._handle_alarms, self._show_life):
                self._tasks.create_task(task())
            self._tasks.create_task(coordinator.find_unreachable_hosts())
            status, reason = await coordinator.outcome
            self._hold.release()
            await try_in_thread(lambda: launcher.report("ended", status))
            self._tell_rank(exit=status, reason=reason)
            await monitor.process.ensure_exit(status)
            await asyncio.sleep(0.05)  # for the answers that are on their way out
            if coordinator.lost_addresses and monitor.launcher:
                os.dup2(1, 2)  # the launcher waits for the rank's standard error to close
                await release_launcher(monitor.launcher, coordinator.lost_addresses)
            os._exit(0)

    def _tell_rank(self, **message: Any) -> None:
        if not self._monitor.facts.died_at:
            self._to_rank.write(json.dumps(message).encode() + b"\n")

    async def _listen_to_rank(self) -> None:
        with suppress(ConnectionError):
            async for line in self._from_rank:
                if line.endswith(b"\n"):  # or else the rank died while it wrote
                    await self._handle_message(*json.loads(line))
        self._monitor.died()
        self._alarm.set()

    async def _handle_message(self, kind: str, *values: Any) -> None:
        monitor, channel = self._monitor, self._coordinator.channel
        monitor.read_activity()
        match kind:
            case "config":
                vars(self._config).update(*values)
            case "report":
                vars(monitor.facts).update(*values)
            case "spinning":
                monitor.process.spinning_threads.update(values)
            case "pending failure":
                monitor.set_pending_failure(*values)
            case "fail":
                monitor.fail(values[0], self._coordinator.joined)
            case "listen":
                self._tell_rank(port=await channel.listen(*values))
            case "connect":
                channel.connect(*values)
                monitor.facts.rank = channel.rank
            case "finished":
                (monitor.final_status,) = values
                self._hold.release("the run is saved, and the same command resumes it")

    async def _poll(self) -> None:
        monitor = self._monitor
        while True:
            before, signalled = time.monotonic(), monitor.facts.stop_signal
            await asyncio.sleep(POLL_SECONDS)
            monitor.advance(min(time.monotonic() - before, LONGEST_POLL))
            if monitor.facts.stop_signal and not signalled and not self._coordinator.outcome.done():
                await show(describe_stop(monitor.report()))  # now: the launcher may not live to pass on more
            if monitor.must_end or monitor.overdue:
                self._alarm.set()
            if monitor.timer.take_notice():
                self._tasks.create_task(self._coordinator.explain_wait())

    async def _show_life(self) -> None:
        """Keep `tfglow launch` hearing from rank 0. If all hosts are lost, no watchdog can tell it so."""
        config = self._config
        while config.rank == 0 and launcher.briefing().token:
            await asyncio.to_thread(
                launcher.report, "alive", config.host, config.hang_timeout or MIN_HANG_TIMEOUT
            )
            await asyncio.sleep(launcher.SECONDS_BETWEEN_BEATS)

    async def _handle_alarms(self) -> None:
        monitor, coordinator = self._monitor, self._coordinator
        while True:
            while not (monitor.must_end or monitor.overdue):
                self._alarm.clear()
                await self._alarm.wait()
            if monitor.final_status is not None:  # the work is done and saved: only MPI_Finalize is stuck
                return coordinator.end_own_rank(monitor.final_status)
            reports = await (coordinator.last_reports() if monitor.must_end else coordinator.confirm_hang())
            if reports:
                return await coordinator.end_job(reports)
            await until(lambda: monitor.must_end, SECONDS_BETWEEN_HANG_CHECKS)


async def main() -> NoReturn:
    config = WatchdogConfig(**json.load(sys.stdin))
    link = await asyncio.open_connection(sock=socket.socket(fileno=config.link), limit=LONGEST_LINE)
    await Watchdog(config, *link).run()


if __name__ == "__main__":
    # A scheduler may signal every process of the job. This one ends when its rank has.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGCONT)  # even if it was stopped together with its rank
    with suppress(psutil.NoSuchProcess):  # the rank has gone already
        asyncio.run(main())
