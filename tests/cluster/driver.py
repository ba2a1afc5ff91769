"""A job with no TensorFlow, for faults that do not need it: real MPI and real watchdogs, but empty steps.

    driver.py LOGDIR HANG_TIMEOUT [RANK:FAULT]

That rank meets the fault of that name at step 3. The job ends after step 10, or never with `none:endless`.
With `HOST:wrong`, that host's ranks are found wrong. Under `--min_ranks`, rank 0 locks the folder.
"""

import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

from tfglow.cluster import Job, launcher
from tfglow.errors import EXIT_STOPPED, DivergedError
from tfglow.system.communicator import Phase


def bug(world):
    return {}["missing key"]


def crash(world):
    os.kill(os.getpid(), signal.SIGSEGV)


def sleep(world):
    time.sleep(1000)


def hold_the_gil(world):
    while True:
        ctypes.PyDLL(None).sleep(1000)


def download_slowly(world):
    with world.phase(Phase.DOWNLOADING):
        for _ in range(60):
            time.sleep(0.15)
            world.progress()


def endless(world):
    pass


def lock(logdir, world):
    from tfglow.checkpoints.lock import FolderLock

    return FolderLock(Path(logdir), world)


def main(logdir, hang_timeout, fault="none:none"):
    victim, name = fault.split(":")
    with Job(startup_timeout=60, hang_timeout=float(hang_timeout), report_dir=logdir) as job:
        world = job.join()
        if name == "start_slowly" and world.size > int(victim):
            world.say("starting slowly")
            sleep(world)
        world.catch_stop_signals()
        Path(logdir).mkdir(exist_ok=True)
        if launcher.briefing().ranks:
            world.together(lambda: None if world.rank else lock(logdir, world))
            world.say(f"attempt {launcher.briefing().attempt} steps on {' '.join(world.hosts.values())}")
        step = 0
        with world.phase(Phase.STEPPING):
            while (step := step + 1) <= 10 or name in ("endless", "start_slowly"):
                if step == 3 and victim == str(world.rank):
                    globals()[name](world)
                if step == 3 and name == "drift":
                    world.require_same("weights", "beef" if world.rank == 2 else "cafe")
                wrong = [rank for rank, host in world.hosts.items() if host == victim]
                if step == 3 and wrong:
                    raise world.wrong_ranks(wrong, f"{victim} is wrong")
                if step == 3 and name == "diverge":
                    time.sleep(2 * (world.rank == 0))
                    raise DivergedError(f"the loss is not finite, says rank {world.rank}")
                time.sleep(0.05)
                if world.agree(stop=world.stop_requested).stop:
                    with world.phase(Phase.SAVING):
                        time.sleep(3 * (world.rank == 0))  # longer than mpiexec waits after a SIGTERM
                    world.allgather(None)
                    Path(logdir, "saved").touch()
                    world.say("saved")
                    job.status = EXIT_STOPPED
                    break
                world.step_done(step, 0.05)
                if world.rank == 0:
                    with Path(logdir, "metrics.jsonl").open("a") as metrics:
                        print(json.dumps({"step": step}), file=metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
