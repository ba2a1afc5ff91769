"""Running a job to its end: restarting it after a fault, and without the hosts that are lost or faulty."""

import json
import secrets
import time
from collections.abc import Mapping

from tfglow.cluster.launcher import BRIEFING, Blame, Briefing
from tfglow.errors import EXIT_BAD_INPUT, EXIT_DIVERGED, EXIT_INTERRUPTED, EXIT_STOPPED, ClusterError
from tfglow.system.progress import tell
from tfglow.tools.attempt import TICK, Attempt, SignalRequests
from tfglow.tools.hosts import HostPool
from tfglow.tools.mpiexec import CommandFor

FINAL_STATUSES = (0, EXIT_BAD_INPUT, EXIT_DIVERGED, EXIT_STOPPED, EXIT_INTERRUPTED)
LONGEST_BACKOFF = 300.0
SECONDS_OF_A_HEALTHY_RUN = 600.0  # a fault after this long starts the back-off afresh


class Launch:
    """A job and its restarts. Without a `pool`, every attempt has the hosts that were asked for."""

    def __init__(
        self,
        command: CommandFor,
        env: Mapping[str, str],
        ranks: int,
        startup_timeout: float,
        pool: HostPool | None,
    ) -> None:
        self._command, self._env, self._ranks = command, env, ranks
        self._startup_timeout, self._pool = startup_timeout, pool
        self._briefing = Briefing(f"tfglow-{secrets.token_hex(4)}")

    def supervise(self, restarts: int, backoff: float) -> int:
        """Run the job until it ends in a way that trying again cannot change, and return its status."""
        requests, pause = SignalRequests(), backoff
        for restart in range(1, restarts + 2):
            began = time.monotonic()
            hosts = self._pool.choose(self._env, lambda: requests.stop) if self._pool else {}
            if requests.stop:
                return EXIT_STOPPED
            status = self._attempt(hosts, requests)
            if status in FINAL_STATUSES or requests.stop or restart > restarts:
                break
            pause = backoff if time.monotonic() - began > SECONDS_OF_A_HEALTHY_RUN else pause
            tell(f"the job ended with status {status}; restart {restart} of {restarts} in {pause:g} s")
            resume_at = time.monotonic() + pause
            while time.monotonic() < resume_at and not requests.stop:
                time.sleep(TICK)
            pause = min(2 * pause, max(backoff, LONGEST_BACKOFF))
        return status

    def _attempt(self, hosts: Mapping[str, int], requests: SignalRequests) -> int:
        briefing = self._briefing._replace(attempt=self._briefing.attempt + 1)
        if self._pool:
            absent = "" if self._pool.first_host in hosts else self._pool.first_host
            briefing = briefing._replace(ranks=self._ranks, absent_host=absent)
        env = {**self._env, BRIEFING: json.dumps(briefing)}
        attempt = Attempt(self._command(hosts), env, sum(hosts.values()) or self._ranks, briefing.token)
        try:
            status = attempt.wait(requests, self._startup_timeout)
        except ClusterError as error:
            tell(error.report())
            status = error.status
        self._briefing = briefing._replace(folder_host=attempt.folder_host or briefing.folder_host)
        if self._pool:
            idle = self._pool.without_ranks(hosts, attempt.started) if attempt.started else []
            self._pool.record(attempt.blame or Blame(idle, "its ranks did not start"))
        return status
