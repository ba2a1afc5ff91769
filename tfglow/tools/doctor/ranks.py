"""The checks that all ranks make together."""

import os
import re
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from pathlib import Path

from tfglow.cluster import defaults, network
from tfglow.cluster.agreement import name_ranks
from tfglow.cluster.collectives import Collectives
from tfglow.cluster.group import RENAME_HOSTS, UNBIND_RANKS
from tfglow.cluster.network import MPI_INCLUDE, NCCL_INTERFACES
from tfglow.cluster.world import World
from tfglow.system.communicator import Phase
from tfglow.tools.doctor.findings import FAIL, PASS, UNKNOWN, WARN, Finding

SECONDS_TO_CONNECT = 3.0
LARGE_BYTES = 2**24
SLOW_BYTES_PER_SECOND = 100e6  # the paper's CIFAR-10 model sums about 180 MB a step


def check_hosts(world: World) -> list[Finding]:
    duplicates = [Finding("hosts", WARN, problem, RENAME_HOSTS) for problem in world.duplicate_host_names()]
    return duplicates or [Finding("hosts", PASS, name_ranks(range(world.size), world.hosts))]


def check_binding(world: World) -> Iterator[Finding]:
    cores, idle = world.local_cores, world.idle_cores()
    if idle:
        yield Finding("core binding", WARN, idle, UNBIND_RANKS)
    elif world.local_size > cores:
        detail = f"{world.local_size} ranks share {cores} cores"
        yield Finding("core binding", WARN, detail, "Start fewer ranks on this host, or ask for more cores.")
    else:
        yield Finding("core binding", PASS, f"{world.cores} of {os.cpu_count()} cores for each rank")


def check_reach(world: World) -> list[Finding]:
    """Connect each host's first rank to every other host's, at each address that MPI or NCCL may choose."""
    if not world.spans_hosts:
        return [Finding("reach", PASS, "all ranks are on one host")]
    me = world.members[world.rank]
    with socket.create_server(("", 0), backlog=1024) as listener:
        ports = world.allgather(listener.getsockname()[1] if world.local_rank == 0 else 0)
        targets = [
            (member.host, interface, port)
            for member, port in zip(world.members, ports, strict=True)
            for interface in network.outward(member.interfaces)
            if port and ports[world.rank] and member.host_identity != me.host_identity
        ]
        own = {interface.address for interface in me.interfaces}
        with ThreadPoolExecutor(64) as pool:
            reached = list(pool.map(lambda to: _connects(to[1].address, to[2], own), targets))
        world.allgather(None)  # the others may still be calling
    if world.local_rank:
        return []
    good = list(compress(targets, reached))
    usable = ",".join(dict.fromkeys(interface.name for _, interface, _ in good))
    choose = f"Set {MPI_INCLUDE}={usable} and {NCCL_INTERFACES}={usable}, or open the firewall."
    findings = []
    for host, interface, _ in (target for target in targets if target not in good):
        has_another_way = any(host == other for other, _, _ in good)
        result, fix = (WARN, choose) if has_another_way else (FAIL, "Allow TCP between them.")
        findings.append(Finding("reach", result, f"{me.host} cannot reach {host} over {interface}", fix))
    return findings or [Finding("reach", PASS, f"reaches every other host over {usable}")]


def _connects(address: str, port: int, own_addresses: set[str]) -> bool:
    if address not in own_addresses:
        with suppress(OSError), socket.create_connection((address, port), SECONDS_TO_CONNECT):
            return True
    return False


def check_allreduce(world: World, collectives: Collectives) -> Iterator[Finding]:
    latency = _time_allreduce(world, collectives, 4, repeats=30)
    rate = LARGE_BYTES / _time_allreduce(world, collectives, LARGE_BYTES, repeats=5)
    detail = f"sums are right; latency {latency * 1e3:.2f} ms, bandwidth {rate / 1e6:.0f} MB/s at 16 MiB"
    if rate < SLOW_BYTES_PER_SECOND:
        fix = "Steps will wait for it: use a faster interface, or larger batches."
        yield Finding("allreduce", WARN, detail, fix)
    else:
        yield Finding("allreduce", PASS, detail)


def _time_allreduce(world: World, collectives: Collectives, size: int, repeats: int) -> float:
    """Return the median seconds of a sum of `size` bytes, on the slowest rank."""
    import tensorflow as tf

    tensor, times = tf.ones([size // 4]), []
    for _ in range(repeats):
        phase = world.phase(Phase.PROBING, f"timing {size} bytes")
        with phase, world.waiting(), collectives.reporting_failures():
            start = time.perf_counter()
            collectives.sum([tensor], f"timed_{size}")[0][0].numpy()
            times.append(time.perf_counter() - start)
    return max(world.allgather(statistics.median(times)))


def start_nccl_log() -> Path | None:
    """Have NCCL write its choices to a new file, unless the user has set its log up already."""
    settings = defaults.users_settings()
    # NVIDIA's images set VERSION, which logs nothing else.
    if settings.get("NCCL_DEBUG", "VERSION").upper() != "VERSION" or "NCCL_DEBUG_FILE" in settings:
        return None
    descriptor, name = tempfile.mkstemp(prefix="tfglow-nccl-", suffix=".log")
    os.close(descriptor)
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=name)
    return Path(name)


def close_nccl_log(log: Path | None, findings: Sequence[Finding]) -> list[Finding]:
    """Delete the log, unless NCCL wrote to it and something is amiss. Then say where it is."""
    if log is None:
        return []
    if log.stat().st_size and any(finding.result != PASS for finding in findings):
        return [Finding("NCCL log", WARN, f"kept in {log}", "Look for NCCL WARN and NET/ in it.")]
    log.unlink()
    return []


def check_nccl_network(log: str, has_infiniband: bool) -> Finding:
    chosen = dict.fromkeys(re.findall(r"NCCL INFO Using network (\S+)", log))
    if not chosen:
        fix = "Look for 'Using network' with NCCL_DEBUG=INFO."
        return Finding("NCCL network", UNKNOWN, "its log does not say", fix)
    if "Socket" in chosen and has_infiniband:
        fix = "Look for NET/IB in its log with NCCL_DEBUG=INFO, and see the InfiniBand line."
        return Finding("NCCL network", WARN, "NCCL fell back to sockets, but this host has InfiniBand", fix)
    return Finding("NCCL network", PASS, ", ".join(chosen))
