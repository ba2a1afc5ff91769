"""Time and memory to save and resume a checkpoint larger than the face model's, against a plain write.

    [mpiexec -n 2] python benchmarks/checkpoint_cost.py FOLDER [--weights 210e6]

The arrays are made up, so no model is built. FOLDER needs 4 GB; what is written there is removed.
"""

import argparse
import json
import math
import os
import resource
import tempfile
import time
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np

from tfglow.checkpoints import Snapshot
from tfglow.checkpoints.arrays import Arrays, checksum
from tfglow.cluster import Job, World
from tfglow.config.settings import Settings
from tfglow.training.run import Run

GROUPS = ("weights", "average", "first_moment", "second_moment")  # as with Adamax

ARRAYS_IN_A_GROUP = 2500


def made_up(count: int, seed: int) -> Arrays:
    stacked = np.random.default_rng(seed).random((ARRAYS_IN_A_GROUP, count // ARRAYS_IN_A_GROUP), np.float32)
    return {f"model/{index}": row for index, row in enumerate(stacked)}


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def plain_write_seconds(path: Path, groups: dict[str, Arrays]) -> float:
    started = time.perf_counter()
    with path.open("wb") as file:
        file.writelines(array.data for arrays in groups.values() for array in arrays.values())
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


def measure_save(run: Run, settings: Settings, count: int) -> dict[str, float]:
    groups = {group: made_up(count, seed) for seed, group in enumerate(GROUPS)}
    plain, before = plain_write_seconds(Path(settings.logdir, "plain"), groups), peak_gb()
    started = time.perf_counter()
    run.save(Snapshot(settings, run.schedule, 1, 1, math.inf, "", {}, groups))
    stall = time.perf_counter() - started
    run.wait()
    seconds = time.perf_counter() - started
    return {
        "gb": 4 * count * len(GROUPS) / 1e9,
        "stall_seconds_after_the_copy": stall,
        "background_seconds": seconds,
        "times_a_plain_write": seconds / plain,
        "gb_beyond_the_copy": peak_gb() - before,
    }


def measure_resume(settings: Settings, world: World) -> dict[str, float]:
    started = time.perf_counter()
    with closing(Run.open(settings, "", world)) as run:
        seconds = time.perf_counter() - started
        world.require_same("arrays", [checksum(arrays) for arrays in run.resumed.arrays.values()])
    return {"ranks": world.size, "resume_seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", type=float, default=210e6)
    args = parser.parse_args()
    with Job() as job:
        world = job.join()
        with nullcontext("") if world.rank else tempfile.TemporaryDirectory(dir=args.folder) as logdir:
            settings = Settings(problem="synthetic", logdir=logdir)
            with closing(Run.open(settings, "", world)) as run:
                figures = world.broadcast(
                    None if world.rank else measure_save(run, settings, int(args.weights))
                )
            figures |= measure_resume(settings, world)
        if world.rank == 0:
            print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=1))


if __name__ == "__main__":
    main()
