"""Start mpiexec with safe options, and resume after a fault."""

import argparse
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tfglow.cluster import network
from tfglow.cluster.launcher import BRIEFING
from tfglow.cluster.mpi import HYDRA, OPEN_MPI, find_placement
from tfglow.cluster.watchdog.protocol import MAX_TIMEOUT
from tfglow.config.flags import parse_flags
from tfglow.config.settings import Settings
from tfglow.errors import UsageError
from tfglow.ranges import check_number, check_whole
from tfglow.system import host
from tfglow.system.progress import tell
from tfglow.tools import mpiexec
from tfglow.tools.hosts import HostPool, read_hosts
from tfglow.tools.launch import Launch

COMMANDS_WITH_RANKS = ("train", "doctor", "evaluate", "bench")
MAX_RANKS = 65_536
DEFAULT_BACKOFF = 5.0
MIN_BYTES_PER_RANK = 2**26  # a rank and its watchdog, before TensorFlow is imported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, complain = parser.add_argument, parser.error

    def error(message: str) -> NoReturn:
        complain(f"{message} (training flags go after --)" if message.startswith("unrecognized") else message)

    parser.error = error  # type: ignore[method-assign]
    # fmt: off
    add("-n", "-np", dest="ranks", type=int, required=True, metavar="N",
        help="ranks in all: one for each GPU")
    add("-H", "--hosts", default="",
        help="hosts and their ranks, as in node-a:4,node-b:4 (default: this host)")
    add("--hostfile", default="", metavar="FILE", help="the same, from a file in mpiexec's own format")
    add("-x", dest="forward", action="append", default=[], metavar="NAME[=VALUE]",
        help="pass this variable on too")
    add("--restarts", type=int, default=0, metavar="N", help="resume up to N times after a crash or a hang")
    add("--min_ranks", type=int, metavar="N",
        help="go on without a host that cannot be reached, computes wrongly or was at fault twice, "
        "while N ranks remain; the global batch stays the same")
    add("--backoff", type=float, metavar="S", help="seconds before a restart; doubles (default: 5)")
    add("--startup_timeout", type=float, metavar="S",
        help="seconds for mpiexec to start a rank (default: the run's)")
    add("--mpiexec", default="mpiexec", metavar="COMMAND",
        help="another mpiexec, or one with options of your own")
    add("--dry_run", action="store_true", help="print the mpiexec command, and do not run it")
    add("flags", nargs="*", metavar="-- FLAGS",
        help=f"training flags; or one of {', '.join(COMMANDS_WITH_RANKS)}, or a program, with its arguments")
    # fmt: on


def run(args: argparse.Namespace) -> int:
    _check(args)
    _warn_of_unused(args)
    program, run_timeout = _program(args.flags)
    timeout = args.startup_timeout or run_timeout
    fresh = mpiexec.environment(os.environ, network.interfaces())
    fresh |= dict(each.split("=", 1) for each in args.forward if "=" in each)
    env = {**os.environ, **fresh, BRIEFING: "[]"}  # each attempt gets its own
    launcher, pool = _launcher(args, env, timeout), None
    if args.min_ranks:
        pool = HostPool(read_hosts(args.hosts, args.hostfile), args.ranks, args.min_ranks, launcher)

    def command(hosts: Mapping[str, int]) -> list[str]:
        return [*launcher(hosts), *program]

    if args.dry_run or args.verbose:
        settings = [f"{name}={shlex.quote(value)}" for name, value in fresh.items()]
        print(*settings, shlex.join(command({})), file=sys.stdout if args.dry_run else sys.stderr)
    if args.dry_run:
        return 0
    if not (args.hosts or args.hostfile or " " in args.mpiexec or mpiexec.knows_other_hosts(env)):
        fix = "Start fewer, or name other hosts with -H or --hostfile."
        host.require_memory(args.ranks * MIN_BYTES_PER_RANK, f"-n {args.ranks} ranks on this host", fix)
    backoff = DEFAULT_BACKOFF if args.backoff is None else args.backoff
    return Launch(command, env, args.ranks, timeout, pool).supervise(args.restarts, backoff)


def _check(args: argparse.Namespace) -> None:
    check_whole("-n", args.ranks, 1, MAX_RANKS)
    check_whole("--restarts", args.restarts)
    if args.min_ranks is not None:
        check_whole("--min_ranks", args.min_ranks, 1, args.ranks)
    if args.backoff is not None:
        check_number("--backoff", args.backoff, 0, MAX_TIMEOUT)
    if args.startup_timeout is not None:
        check_number("--startup_timeout", args.startup_timeout, 1, MAX_TIMEOUT)
    for name, count in re.findall(r"(?:^|,)([^:,]*):([^:,]*)(?=,|$)", args.hosts):
        if count not in ("*", "auto"):  # Open MPI's words for all cores
            whole = re.fullmatch(r"\d{1,20}", count)
            check_whole(f"the number of ranks of {name} in -H", int(count) if whole else count, 0, MAX_RANKS)
    if args.hostfile and not os.path.isfile(args.hostfile):
        fix = "Give a file with a host on each line."
        raise UsageError(f"--hostfile {args.hostfile} is not a file", fix=fix)
    for each in args.forward:
        if not each.partition("=")[0]:
            raise UsageError(f"-x {each!r} names no variable", fix="Give -x NAME or -x NAME=VALUE.")
    placement = find_placement()
    if placement.launcher in (OPEN_MPI, HYDRA) or not placement.alone:
        raise UsageError(
            f"`tfglow launch` was itself started by {placement.launcher}",
            fix="Run it once, on its own; or have that launcher start `tfglow train`.",
        )


def _warn_of_unused(args: argparse.Namespace) -> None:
    if args.backoff is not None and not args.restarts:
        tell("warning: --backoff has no effect without --restarts")
    for name in args.forward:
        if "=" not in name and not name.endswith("*") and name not in os.environ:
            tell(f"warning: -x {name} has no effect, since that variable is not set")


def _program(words: Sequence[str]) -> tuple[list[str], float]:
    """Return the command that each rank runs, and the seconds that it may take to start."""
    is_data = (
        words
        and os.path.exists(words[0])
        and not shutil.which(words[0])
        and not words[0].endswith((".py", ".sh"))
    )
    if not words or words[0].startswith("-") or (is_data and words[0] not in COMMANDS_WITH_RANKS):
        words = ["train", *words]
    if words[0] not in COMMANDS_WITH_RANKS:
        if not shutil.which(words[0]):
            commands = ", ".join(COMMANDS_WITH_RANKS)
            raise UsageError(
                f"{words[0]} is not a program",
                fix=f"After --, give data, training flags or one of {commands}.",
            )
        return list(words), math.inf  # it may never say that it has started
    settings = parse_flags(words[1:], "tfglow train").job_settings if words[0] == "train" else Settings()
    return [sys.executable, "-m", "tfglow", *words], settings.startup_timeout


def _launcher(args: argparse.Namespace, env: dict[str, str], timeout: float) -> mpiexec.CommandFor:
    """Return a function that gives mpiexec's words for some hosts; or for none, as they were asked for."""
    try:
        words = shlex.split(args.mpiexec) or ["mpiexec"]
    except ValueError as error:
        raise UsageError(f"--mpiexec cannot be read: {error}", fix="Quote it as a shell would.") from None
    one_process = args.ranks == 1 and not (args.hosts or args.hostfile)
    if one_process and words == ["mpiexec"] and not shutil.which("mpiexec"):
        return lambda _: []  # restarts are of use without MPI too
    found = mpiexec.identify(words, min(timeout, 60))
    forward = [each.partition("=")[0] for each in args.forward]

    def words_for(hosts: Mapping[str, int]) -> list[str]:
        if not hosts:
            return mpiexec.command(found, args.ranks, args.hosts, args.hostfile, env, forward)
        listed = ",".join(f"{name}:{ranks}" for name, ranks in hosts.items())
        return mpiexec.command(found, sum(hosts.values()), listed, "", env, forward)

    return words_for
