"""From the watchdogs' reports to the one message that ends a job, with its likely causes in order."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tfglow.cluster.agreement import MAX_GROUPS, RESUME, Failure, merge_failures, name_ranks
from tfglow.cluster.launcher import Blame
from tfglow.cluster.watchdog.protocol import CRASH, STARTING_MPI, Report
from tfglow.errors import EXIT_CLUSTER_FAULT, EXIT_INTERRUPTED, EXIT_STOPPED, ClusterError, TfglowError
from tfglow.system.communicator import Phase

FRAMES_ON_SCREEN, EVENTS_ON_SCREEN = 5, 4
# Horovod's calls are inside TensorFlow's graph, so all that Python's stack can show is that the graph runs.
IN_GRAPH = re.compile(r'File ".*/(tensorflow/python/(eager/(execute|context)|framework/ops)\.py|horovod/)')
IDLE_FRAME = re.compile(r'/(threading|queue|socket|futures/thread)\.py"')
PHASES_WITHOUT_SUMS = (Phase.SAMPLING.name, Phase.SAVING.name, Phase.IMPORTING.name)
CONNECTING_PHASES = (Phase.JOINING.name, Phase.PROBING.name)

FROZEN = [
    "A signal (SIGSTOP), a debugger or the scheduler stopped this process and not the others.",
    "Its host is out of memory and swapping: see `dmesg` there.",
]
ABSENT = [
    "A rank was never started, runs another command, or is stuck before Python starts (a hung mount).",
    "A host is slow to start: a container image is being pulled, or Python loads from slow storage.",
]
NETWORK = (
    "A firewall blocks the ports between the hosts, or MPI chose an interface that does not join them. "
    "Run `tfglow doctor` under the same launcher; choose one with OMPI_MCA_btl_tcp_if_include."
)
STORAGE = (
    "Its storage does not answer (a stale NFS mount, a full or failing disk): try reading the files there."
)
SLOW = "It is only slow: a large model on few cores, a busy host, or swapping."
MEMORY = "Lower --micro_batch or the batch, use --gradient_checkpointing 1, or start fewer ranks on a host."
NCCL = [
    "PCIe ACS or the IOMMU blocks transfers between GPUs: try NCCL_P2P_DISABLE=1, "
    "and look for SrcValid+ in `sudo lspci -vvv | grep ACSCtl`.",
    "NCCL chose an interface that does not join the hosts, or a port is blocked: "
    "set NCCL_SOCKET_IFNAME, and see its choice with NCCL_DEBUG=INFO.",
    "InfiniBand is present but unusable: try NCCL_IB_DISABLE=1.",
    "/dev/shm is too small: give Docker --shm-size=1g.",
]


class Diagnosis(NamedTuple):
    status: int
    message: str
    file_text: str = ""  # for the run's folder: the message, then every rank's events and stacks
    at_fault: Sequence[int] = ()  # as in a `Failure`
    proven: bool = False


class JobSnapshot:
    """The reports that one watchdog could gather, sorted into stuck, waiting and silent ranks."""

    def __init__(self, reports: Mapping[int, Report], me: int, size: int, hosts: Mapping[int, str]) -> None:
        self.reports, self.me, self.size = [reports[rank] for rank in sorted(reports)], reports[me], size
        self.joined = bool(hosts)  # until then, only the watchdogs of this host can be asked
        self.hosts = {rank: report.host for rank, report in reports.items()} | dict(hosts)
        self.silent = [rank for rank in range(size) if rank not in reports]
        self.lost_hosts = sorted(set(hosts.values()) - {report.host for report in self.reports})
        all_busy = all(report.busy for report in self.reports)
        self.waiting = [report for report in self.reports if _is_waiting(report, all_busy)]
        self.stuck = [report for report in self.reports if not _is_waiting(report, all_busy)]

    def name(self, reports: Iterable[Report]) -> str:
        return name_ranks([report.rank for report in reports], self.hosts)

    def suspects(self) -> list[str]:
        found = [f"On {report.host}, {text}" for report in self.reports for text in report.suspects]
        return list(dict.fromkeys(found))[:MAX_GROUPS]


def _is_waiting(report: Report, all_busy: bool) -> bool:
    if report.state != "running":
        return False
    frames = _threads(report.stack)[-1]
    in_graph = bool(frames and IN_GRAPH.search(frames[0])) and report.phase not in PHASES_WITHOUT_SUMS
    return report.waiting or (in_graph and (all_busy or not report.busy))


def _threads(stack: str) -> list[list[str]]:
    """Return each thread's frames, innermost first. faulthandler writes the main thread last."""
    threads = re.split(r"^(?:Current t|T)hread 0x.*$", stack, flags=re.MULTILINE)
    return [re.findall(r"^  (File .*)", thread, re.MULTILINE) for thread in threads]


def diagnose(job: JobSnapshot, local_size: int = 0) -> Diagnosis:
    """Return why the job ends. Each cause can bring about those below it, so the first one is named."""
    failures = {report.rank: Failure(*report.failure) for report in job.reports if report.failure}
    primary = {rank: failure for rank, failure in failures.items() if not failure.secondary}
    foreseen = {rank: failure for rank, failure in primary.items() if failure.foreseen}
    orphans = [report for report in job.reports if report.orphaned and not report.stop_signal]
    dead = [report for report in job.reports if report.died_at]
    if foreseen:
        return _failed(job, foreseen)
    if orphans:
        summary = f"the launcher of {job.name(orphans)} has gone, so the job was ended"
        return _with_file(job, ClusterError(summary, fix=RESUME), [report.rank for report in orphans])
    if dead:
        return _died(job, min(dead, key=lambda report: (bool(report.stop_signal), report.died_at)))
    if failures:
        return _failed(job, primary or failures)
    for report in job.reports:
        if report.stop_signal and report.must_end:
            return _stopped(report)
    return _hung(job, local_size)


def _failed(job: JobSnapshot, failures: Mapping[int, Failure]) -> Diagnosis:
    if not any(failure.foreseen for failure in failures.values()):
        first = failures[min(failures)]  # one traceback is enough
        failures = {rank: first for rank, each in failures.items() if each.summary == first.summary}
    # Ranks on other hosts that have not joined may well have failed too: a count would mislead.
    counted = job.size if job.joined or not job.silent else 0
    failure = merge_failures(failures, job.hosts, counted)
    if failure.status == EXIT_INTERRUPTED:
        return Diagnosis(failure.status, "interrupted")
    if failure.secondary and job.silent:
        silent = f"no answer from {name_ranks(job.silent, job.hosts)}"
        failure = failure._replace(details=[*failure.details, silent])
    found = _with_file(job, failure.error(), failure.at_fault)
    explains_itself = failure.foreseen and not failure.secondary
    file_text = "" if explains_itself else found.file_text
    return found._replace(
        message=failure.traceback + found.message, file_text=file_text, proven=failure.proven
    )


def _stopped(report: Report) -> Diagnosis:
    name = report.stop_signal
    if name == "SIGINT":
        return Diagnosis(EXIT_INTERRUPTED, "interrupted")
    if report.saves_on_signal:  # so it ends because its launcher has gone
        return Diagnosis(EXIT_CLUSTER_FAULT, f"the launcher left after {name}, while {report.doing}")
    return Diagnosis(EXIT_STOPPED, f"stopped by {name} while {report.doing}, with nothing to save")


def _died(job: JobSnapshot, dead: Report) -> Diagnosis:
    crash = CRASH.search(dead.stack)
    if job.size == 1 and not (crash or dead.out_of_memory):
        return Diagnosis(EXIT_CLUSTER_FAULT, "", at_fault=[0])  # whoever killed a lone process knows it
    if dead.stop_signal and all(report.phase == Phase.EXITING.name for report in job.reports):
        return Diagnosis(EXIT_STOPPED, "")  # the launcher's SIGKILL came after the save
    how = f"was killed after {dead.stop_signal}" if dead.stop_signal else "died"
    if crash:
        how = f"crashed ({crash[1]})"
    causes = _causes_of_death(dead, bool(crash))
    if dead.phase in CONNECTING_PHASES:
        causes = job.suspects() + causes
    summary = f"{job.name([dead])} {how} while {dead.doing}"
    error = ClusterError(summary, *_excerpt(dead), *_numbered(causes), fix=RESUME)
    return _with_file(job, error, [] if dead.stop_signal else [dead.rank])


def _causes_of_death(report: Report, crashed: bool) -> list[str]:
    if report.out_of_memory:
        return [f"The kernel on {report.host} has just killed a process for lack of memory. {MEMORY}"]
    if crashed:
        return ["A fault in native code (TensorFlow, MPI, a driver): rerun with --verbose for its messages."]
    if report.stop_signal:
        return ["The launcher or the scheduler followed it with SIGKILL. Allow time for a step and a save."]
    if report.phase == Phase.JOINING.name:
        return ["MPI gave up, and says why above.", NETWORK]
    return ["A user or the scheduler killed it (SIGKILL).", f"It passed a memory limit. {MEMORY}"]


def _hung(job: JobSnapshot, local_size: int) -> Diagnosis:
    late = next((report for report in job.stuck if report.overdue), job.me)
    summary, causes = _explain_hang(job, local_size)
    waiting = "only waiting" if job.stuck or (job.silent and job.joined) else "waiting"
    details = _grouped(job, job.stuck, "stuck") + _grouped(job, job.waiting, waiting)
    for report in job.stuck[:2] or job.waiting[:1]:
        details += _excerpt(report)
    fix = f"The deadline was {late.limit:.0f} s ({late.flag}). Raise it if the job was only slow."
    frozen = [report.rank for report in job.stuck if report.state == "stopped"]
    silent = job.silent if job.joined else []
    at_fault = frozen or silent or [report.rank for report in job.stuck]
    return _with_file(job, ClusterError(summary, *details, *_numbered(causes), fix=fix), at_fault)


def _explain_hang(job: JobSnapshot, local_size: int) -> tuple[str, list[str]]:
    """Return the summary of a hang, and its likely causes."""
    me = job.me
    frozen = [report for report in job.stuck if report.state == "stopped"]
    stuck = job.reports if job.size == 1 else job.stuck
    if frozen:
        return f"{job.name(frozen)} froze while {frozen[0].doing}", FROZEN
    if job.silent and job.joined:
        names, lost = name_ranks(job.silent, job.hosts), ", ".join(job.lost_hosts)
        cut = [
            f"The network link between {me.host} and {lost} is down.",
            f"{lost} crashed, or was taken away.",
        ]
        return f"{names} stopped answering {me.host} while the job was {me.doing}", cut if lost else FROZEN
    if stuck:
        return f"{job.name(stuck)} stopped making progress while {stuck[0].doing}", _causes_of_stall(stuck[0])
    if job.silent and local_size == job.size:
        return f"{name_ranks(job.silent, dict.fromkeys(job.silent, me.host))} never joined", ABSENT
    if not job.joined and me.detail == STARTING_MPI:
        summary = (
            f"not every rank joined: {me.host} has heard nothing of {name_ranks(job.silent, {}) or 'a rank'}"
        )
        return summary, [*ABSENT, *job.suspects(), NETWORK]
    return f"every rank is waiting, and nothing arrives: {me.doing}", job.suspects() + _causes_of_silence(me)


def _causes_of_stall(report: Report) -> list[str]:
    if report.phase == Phase.DOWNLOADING.name:
        return ["The server, or a proxy on the way, has stopped sending.", STORAGE]
    return [SLOW] if report.busy else [STORAGE, SLOW, "Its GPU has failed: look for Xid in `dmesg`."]


def _causes_of_silence(report: Report) -> list[str]:
    if report.phase in CONNECTING_PHASES:
        return NCCL if "NCCL" in report.detail else [NETWORK]
    slow = "A step takes longer than the deadline."
    lost = "A link or a GPU failed in mid-transfer: look for Xid in `dmesg`, and rerun with NCCL_DEBUG=INFO."
    return [slow, lost] if report.busy else [lost, slow]


def _grouped(job: JobSnapshot, reports: Sequence[Report], label: str) -> list[str]:
    groups = defaultdict(list)
    for report in reports:
        groups[report.doing, report.state].append(report)
    lines = []
    for (doing, state), group in list(groups.items())[:MAX_GROUPS]:
        note = {"stopped": "; its process is stopped", "blocked": "; blocked in the kernel"}.get(state, "")
        seconds = group[0].quiet
        since = time.strftime("%H:%M:%S", time.localtime(time.time() - seconds))
        lines.append(f"{label}: {job.name(group)}, {doing}, since {since} ({seconds:.0f} s ago){note}")
    return lines


def _excerpt(report: Report) -> list[str]:
    """Return a rank's last events and innermost calls, for the screen."""
    lines = [f"last events of rank {report.rank} (process {report.pid}):"]
    lines += [f"  {event}" for event in report.events[-EVENTS_ON_SCREEN:]]
    *others, main = _threads(report.stack)
    if main:
        lines += ["its main thread, innermost call first:", *(f"  {at}" for at in main[:FRAMES_ON_SCREEN])]
    active = dict.fromkeys(frames[0] for frames in others if frames and not IDLE_FRAME.search(frames[0]))
    if active:
        lines += ["its other threads are at:", *(f"  {at}" for at in list(active)[:FRAMES_ON_SCREEN])]
    return lines


def _numbered(causes: Sequence[str]) -> list[str]:
    return ["likely causes:", *(f"  {place}. {cause}" for place, cause in enumerate(causes, 1))]


def _with_file(job: JobSnapshot, error: TfglowError, at_fault: Sequence[int]) -> Diagnosis:
    warned = [report for report in job.reports if report.nccl_warning][:MAX_GROUPS]
    words = [f"NCCL's last warning on {job.name([report])}: {report.nccl_warning}" for report in warned]
    error = Failure.of(error)._replace(details=[*words, *error.details]).error()
    sections = [error.report()]
    for report in job.reports:
        title = f"--- {job.name([report])}, process {report.pid}, {report.state}, {report.doing}"
        sections.append("\n".join([title, *report.events, "", report.stack.strip() or "(no stack)"]))
    return Diagnosis(error.status, error.report(), "\n\n".join(sections), at_fault)


def find_blame(job: JobSnapshot, diagnosis: Diagnosis, firewalled: bool = False) -> Blame | None:
    """Return the hosts that a restart would do well to avoid, if the fault lies with some and not all."""
    summary = re.search(r"^error: (.*)", diagnosis.message, re.MULTILINE)
    cause = summary[1] if summary else "a rank was killed"
    hosts = {job.hosts[rank] for rank in diagnosis.at_fault}
    if diagnosis.proven:
        return Blame(sorted(hosts), cause, proven=True)
    if firewalled:  # then silence says nothing of a host
        hosts -= set(job.lost_hosts)
    elif len(job.silent) > len(job.reports) and job.lost_hosts:
        return None  # more likely, this side is the one that is cut off
    elif job.lost_hosts:
        hosts, cause = set(job.lost_hosts), "it stopped answering"  # which brings about the other failures
    is_everywhere = len(hosts) > 1 and hosts == set(job.hosts.values())
    if diagnosis.status != EXIT_CLUSTER_FAULT or not hosts or is_everywhere:
        return None
    return Blame(sorted(hosts), cause)


def describe_wait(job: JobSnapshot) -> str:
    """Return a line that says what a long wait is for."""
    me, still = job.me, f"after {job.me.quiet:.0f} s, still"
    working = [r for r in job.reports if r is not me and (not r.waiting or r.state == "stopped")]
    behind = [r for r in working if me.waiting or r.state != "running" or r.phase != me.phase]
    if behind:
        what = "stopped" if behind[0].state == "stopped" else behind[0].doing
        return f"{still} waiting for {job.name(behind)}: {what}"
    if job.silent and (job.joined or me.detail == STARTING_MPI):
        return (
            f"{still} waiting for {name_ranks(job.silent, job.hosts)} to {'answer' if job.joined else 'join'}"
        )
    return f"{still} {me.doing}"


def describe_stop(report: Report) -> str:
    """Return what to tell the user when a rank has received its first stop signal, or "" if nothing."""
    will_save = report.saves_on_signal and not (report.failure or report.must_end)
    if report.rank == 0 and report.stop_signal == "SIGINT" and will_save and report.phase != "EXITING":
        return "stopping after this step, with a checkpoint; Ctrl-C again ends it at once"
    return ""
