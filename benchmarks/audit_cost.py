"""What auditing and comparing the ranks' times cost, and how far other rounding moves an audit's result.

    mpiexec -n 2 python benchmarks/audit_cost.py [FLAGS OF train.py]

The model trains for --max_steps steps, with an audit after every tenth, so that the host's load falls on both
alike. The trained model's audit is then computed in other ways, to compare with what an audit allows.
"""

import dataclasses
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

from tfglow import train
from tfglow.config.flags import parse_flags
from tfglow.config.resolver import Origin
from tfglow.engine.runtime import claim_process
from tfglow.system.communicator import Phase
from tfglow.training.pace import BLOCK_STEPS, Pace
from tfglow.training.run import Run
from tfglow.training.setup import start_job

MODEL = ["--preset", "quickstart", "--max_steps", "200"]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_cost(training: train.Training) -> None:
    from tfglow.training.learner import StepTimes

    world, pace, times = training.world, Pace(training.learner, training.world), StepTimes(1, 0, 0, 0)
    steps, audits, comparisons = [], [], []

    def compare() -> None:
        for _ in range(BLOCK_STEPS):
            pace.add(times)
        pace.record([times])

    started = time.perf_counter()
    for step in training.steps():
        steps.append(time.perf_counter() - started)
        if step % BLOCK_STEPS == 0:
            audits.append(seconds(training.audit.check))
            comparisons.append(seconds(compare) / BLOCK_STEPS)
        started = time.perf_counter()
    step_seconds, audit, comparison = map(statistics.median, (steps, audits, comparisons))
    interval = training.run.settings.audit_steps
    world.say(f"a step takes {1000 * step_seconds:.1f} ms, and an audit {audit / step_seconds:.2f} steps")
    world.say(f"auditing every {interval} steps costs {audit / step_seconds / interval:.2%}")
    world.say(f"comparing the ranks' times costs {comparison / step_seconds:.2%}")


def measure_rounding(training: train.Training) -> None:
    from tfglow.training.audit import distance, nudged
    from tfglow.training.step import Step

    audit, learner = training.audit, training.learner
    batch = audit.same_images()
    usual = audit.compute(batch)
    for name, changes in {"as trained": {}, "XLA": {"xla": True}, "bfloat16": {"bfloat16": True}}.items():
        plan = dataclasses.replace(learner.plan, **changes)
        learner.step = Step(learner.glow, learner.optimizer, plan)
        with training.world.phase(Phase.COMPILING):
            result = audit.compute(batch)
            swing = distance(audit.compute(nudged(batch)), result)
        apart = distance(result, usual)
        training.world.say(
            f"{name}: the loss moves by {apart.loss:.1e} and the gradient by {apart.gradient:.1e}; "
            f"a nudge moves them by {swing.loss:.1e} and {swing.gradient:.1e}"
        )


def main() -> None:
    claim_process()
    asked = parse_flags([*MODEL, *sys.argv[1:]])
    with start_job(asked, report_dir=None) as job, tempfile.TemporaryDirectory() as logdir:
        world, resolved, data = train.join(job, asked.add(Origin.COMMAND_LINE, {"logdir": logdir}))
        with closing(Run.open(resolved.settings, data.fingerprint, world)) as run:
            training = train.Training(run, data, world)
            measure_cost(training)
            measure_rounding(training)


if __name__ == "__main__":
    main()
