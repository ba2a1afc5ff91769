"""How well two ranks hide their communication, and how two compare with one.

    .venv/bin/python benchmarks/scaling.py [--only link host] [--rounds 12] [--flags "--depth 4 ..."]

link   Two ranks talk TCP over loopback, slowed in user space until an allreduce alone takes half as long as
       a step on the unlimited link. Efficiency is images/s over that on the unlimited link. The two take
       turns within one job, so that the host's load falls on both alike. Needs Open MPI and a C compiler.
host   `tfglow bench` on one rank, on two, and as two unconnected jobs at once; each process has one core.
"""

import argparse
import ctypes
import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tfglow import train
from tfglow.config.flags import parse_flags
from tfglow.config.resolver import Origin
from tfglow.config.schedule import Schedule
from tfglow.engine.runtime import claim_process
from tfglow.training.setup import start_job

HERE = Path(__file__).resolve().parent
# The paper's CIFAR-10 model with fewer steps. Depth scales the compute and the gradient alike.
MODEL = "--problem synthetic --flow_coupling 1 --learntop --depth 4 --n_batch_train 16 --n_batch_init 16"
MPIEXEC = ["mpiexec", "--allow-run-as-root", "--bind-to", "core", "-n", "2"]
OVER_TCP = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
MAX_BYTES_A_PROCESS = 8 * 2**30
VARIANTS = {
    "no overlap": dict(overlap=False, float16=False),
    "overlap": dict(overlap=True, float16=False),
    "overlap and float16": dict(overlap=True, float16=True),
}


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES_A_PROCESS, MAX_BYTES_A_PROCESS))


def percent(ratios: list[float]) -> str:
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.0%} ({low:.0%} to {high:.0%})"


def link(flags: list[str], rounds: int) -> None:
    print("| XLA | step | efficiency | step on the unlimited link, s | allreduce alone, of that |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "slow_link.so")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", library, HERE / "slow_link.c", "-ldl"], check=True
        )
        for xla in "01":
            rank = [
                sys.executable,
                __file__,
                "--as_rank",
                f"--rounds={rounds}",
                f"--flags={' '.join(flags)} --xla {xla}",
            ]
            command = [*MPIEXEC, *OVER_TCP, "-x", f"LD_PRELOAD={library}", *rank]
            subprocess.run(command, check=True, preexec_fn=cap_memory)


def link_on_this_rank(flags: list[str], rounds: int) -> None:
    claim_process()
    asked = parse_flags(flags)
    rate = ctypes.c_double.in_dll(ctypes.CDLL(None), "link_bytes_per_second")
    with start_job(asked, report_dir=None) as job, tempfile.TemporaryDirectory() as scratch:
        world, resolved, data = train.join(job, asked.add(Origin.COMMAND_LINE, {"logdir": scratch}))
        settings, collectives = resolved.settings, world.start_collectives()
        from tfglow.system.communicator import Phase, share
        from tfglow.training.learner import Learner
        from tfglow.training.step import Step

        def seconds(work: Callable[[], Any], bytes_per_second: float = 0) -> float:
            world.progress()
            world.allgather(None)
            rate.value, started = bytes_per_second, time.perf_counter()
            work()
            rate.value, taken = 0, time.perf_counter() - started
            return max(world.allgather(taken))

        def typical(work: Callable[[], Any], bytes_per_second: float = 0) -> float:
            return statistics.median(seconds(work, bytes_per_second) for _ in range(7))

        with world.phase(Phase.COMPILING):
            schedule = Schedule.plan(settings, world.size)
            learner = Learner(settings, schedule, world)
            batch = data.train_batch(share(schedule.global_batch, world.rank, world.size))
            learner.initialize(None if world.rank else batch)
            passes = learner.step.stage(batch, schedule.global_batch)
            gradient = [weight.read_value() for weight in learner.optimizer.weights.values()]

            def allreduce() -> None:
                collectives.sum(gradient, "alone")

            # Seconds times the rate: the gradient's bytes, and a little for what sending them costs anyway.
            load = 4.0 * learner.count_weights()
            load = typical(allreduce, 2 * load) * 2 * load
            for name, changes in VARIANTS.items():
                plan = dataclasses.replace(learner.plan, **changes)
                step = Step(learner.glow, learner.optimizer, plan, collectives)
                step.top_program, step.level_programs = learner.step.top_program, learner.step.level_programs
                take_step = partial(step, passes, 1e-5)
                for _ in range(2):
                    take_step()
                unlimited, efficiencies, shares = [], [], []
                for _ in range(rounds):
                    unlimited.append(seconds(take_step))
                    limit = 2 * load / statistics.median(unlimited[-3:])  # follows the host's speed
                    efficiencies.append(unlimited[-1] / seconds(take_step, limit))
                    shares.append(seconds(allreduce, limit) / unlimited[-1])
                cells = (
                    settings.xla,
                    name,
                    percent(efficiencies),
                    f"{statistics.median(unlimited):.2f}",
                    percent(shares),
                )
                if world.rank == 0:
                    print(f"| {' | '.join(cells)} |", flush=True)


def host(flags: list[str], rounds: int) -> None:
    bench = [sys.executable, "-m", "tfglow", "bench", "--json", "--steps", "10", *flags]
    alone = [["taskset", "--cpu-list", str(core), *bench] for core in sorted(os.sched_getaffinity(0))[:2]]

    def images_per_second(*commands: list[str]) -> float:
        jobs = [subprocess.Popen(each, stdout=subprocess.PIPE, preexec_fn=cap_memory) for each in commands]
        return sum(json.loads(job.communicate()[0])["train_images_per_second"] for job in jobs)

    kinds = [alone[:1], [[*MPIEXEC, *bench]], alone]
    turns = [[images_per_second(*commands) for commands in kinds] for _ in range(max(2, rounds // 3))]
    print(f"two ranks, of twice one: {percent([ranks / (2 * one) for one, ranks, _ in turns])}")
    print(f"two unconnected jobs, of twice one: {percent([jobs / (2 * one) for one, _, jobs in turns])}")


def main() -> None:
    parts = {"link": link, "host": host}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=12, help="of `link`; `host` takes a third as many")
    parser.add_argument("--flags", default="", help=f"of train.py, after: {MODEL}")
    parser.add_argument("--as_rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    flags = f"{MODEL} {args.flags}".split()
    if args.as_rank:
        link_on_this_rank(flags, args.rounds)
        return
    for name in args.only:
        parts[name](flags, args.rounds)


if __name__ == "__main__":
    main()
