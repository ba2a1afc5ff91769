"""Check whether a job will run here, alone or under mpiexec."""

import argparse
import json
import platform
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from tfglow.cluster import Job, World, defaults, devices, network
from tfglow.cluster.agreement import name_ranks, ranks_by_value
from tfglow.cluster.job import versions
from tfglow.cluster.mpi import Placement
from tfglow.cluster.watchdog.protocol import MAX_TIMEOUT
from tfglow.errors import EXIT_CLUSTER_FAULT, TfglowError
from tfglow.ranges import check_number
from tfglow.system.communicator import Phase
from tfglow.tools.doctor import hardware, ranks, software
from tfglow.tools.doctor.findings import FAIL, PASS, UNKNOWN, Finding, attempt, failure_of

JSON_FORMAT = 1
LONGEST_CHECK = 86_400.0  # in seconds; the system cannot wait on a child for more than 24 days


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, fit for a bug report")
    parser.add_argument(
        "--startup_timeout", type=float, default=60.0, metavar="S",
        help="the longest wait for one check, or for the other ranks (default: 60)",
    )  # fmt: skip
    parser.add_argument("--device", choices=devices.CHOICES, default="auto", help="as in training")


class Checklist:
    """The findings. Rank 0 prints them as they come, so that those before a hang are not lost."""

    def __init__(self, as_json: bool, prints: bool) -> None:
        self.findings: list[Finding] = []
        self._as_json, self._prints = as_json, prints
        self._facts = {
            "format": JSON_FORMAT,
            "system": platform.platform(),
            "versions": versions(),
            "environment": software.reported_environment(),
        }
        self._unfinished = threading.Lock()

    @property
    def failed(self) -> bool:
        return any(finding.result == FAIL for finding in self.findings)

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            if self._prints and not self._as_json:
                print(finding, flush=True)

    def add_from_all(self, world: World, mine: Iterable[Finding]) -> None:
        """Add every rank's new findings, each once, and name its ranks unless all have it."""
        everyone = world.allgather(list(mine))
        holders = ranks_by_value((rank, finding) for rank, found in enumerate(everyone) for finding in found)
        self.add(
            finding._replace(where="" if len(who) == world.size else name_ranks(who, world.hosts))
            for finding, who in holders.items()
            if finding not in self.findings
        )

    def cut_short(self, reason: str) -> None:
        summary = reason.partition("\n")[0].removeprefix("error: ")
        self.add([Finding("job", FAIL, summary, "See the error's text.")])
        self.finish(error=reason)

    def finish(self, **more: str) -> None:
        if self._unfinished.acquire(blocking=False) and self._prints and self._as_json:
            checks = [finding._asdict() for finding in self.findings]
            report = self._facts | {"ok": not self.failed, "checks": checks, **more}
            print(json.dumps(report, indent=1), flush=True)


def run(args: argparse.Namespace) -> None:
    seconds = min(check_number("--startup_timeout", args.startup_timeout, 1, MAX_TIMEOUT), LONGEST_CHECK)
    with Job(startup_timeout=args.startup_timeout, verbose=args.verbose) as job:
        checklist = Checklist(args.json, prints=job.placement.rank == 0)
        job.watch.before_exit = checklist.cut_short
        mine = []
        for name, check in _own_checks(job.placement, seconds, args.device).items():
            with job.watch.phase(Phase.CHECKING, name):
                found = attempt(name, check, 0.9 * seconds)
            mine += found
            checklist.add(found)
        world = job.join(agree={"settings": {"device": args.device}})
        checklist.add_from_all(world, [*mine, *ranks.check_hosts(world), *ranks.check_binding(world)])
        if not job.placement.alone:
            _check_together(job, world, checklist, args.device)
        checklist.finish()
        job.status = EXIT_CLUSTER_FAULT if checklist.failed else 0


def _own_checks(
    placement: Placement, seconds: float, device: str
) -> dict[str, Callable[[], Iterable[Finding]]]:
    installed = ", ".join(f"{name} {version}" for name, version in versions().items())
    remote, settings = placement.may_span_hosts, defaults.users_settings()
    checks: dict[str, Callable[[], Iterable[Finding]]] = {
        "versions": lambda: [Finding("versions", PASS, installed)],
        "interfaces": lambda: software.check_interfaces(network.interfaces(), settings, remote),
        "/dev/shm": software.check_shared_memory,
        "display ports": software.check_display_ports,
        "GPUs": lambda: hardware.check_gpus(device=device),
        "ACS": hardware.check_acs,
        "IOMMU": hardware.check_iommu,
        "InfiniBand": lambda: hardware.check_infiniband(env=settings),
    }
    if not placement.alone:
        return checks
    needs_ranks = Finding("allreduce", UNKNOWN, "there is only one rank", "tfglow launch -n 2 -- doctor")
    return checks | {
        "launcher": lambda: software.check_launcher(placement, seconds / 2),
        "CUDA": lambda: hardware.check_cuda(device, 0.8 * seconds),
        "Horovod": lambda: software.check_horovod(device, 0.8 * seconds),
        "allreduce": lambda: [needs_ranks],
    }


def _check_together(job: Job, world: World, checklist: Checklist, device: str) -> None:
    started = f"{job.placement.launcher} started {world.size} ranks of {job.library}"
    checklist.add([Finding("launcher", PASS, started)])
    checklist.add_from_all(world, ranks.check_reach(world))
    log = ranks.start_nccl_log()
    findings = _check_collectives(world, device, log)
    checklist.add_from_all(world, [*findings, *ranks.close_nccl_log(log, findings)])


def _check_collectives(world: World, device: str, log: Path | None) -> list[Finding]:
    try:
        collectives = world.start_collectives(device=device)
    except TfglowError as error:  # all ranks raise it
        return [failure_of("allreduce", error)]
    findings = [software.judge_horovod(collectives.has_nccl, collectives.has_gpu)]
    findings += ranks.check_allreduce(world, collectives)
    if collectives.uses_nccl and world.spans_hosts:
        has_infiniband = any(Path("/sys/class/infiniband").glob("*"))
        text = log.read_text(errors="replace") if log else ""
        findings.append(ranks.check_nccl_network(text, has_infiniband))
    return findings
