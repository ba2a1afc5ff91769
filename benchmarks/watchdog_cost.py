"""The processor time that the watchdog costs a step, in the rank and in its own process.

    python benchmarks/watchdog_cost.py

Steps last 50 ms, as those of a narrow model do; the cost of a step does not grow with its length.
"""

import time

import psutil

from tfglow.cluster import Job
from tfglow.system.communicator import Phase

STEPS, STEP_SECONDS = 400, 0.05


def main() -> None:
    with Job() as job:
        world = job.join()
        (watchdog,) = psutil.Process().children()
        time.sleep(5)  # until it has started
        in_rank, before = 0.0, sum(watchdog.cpu_times()[:2])
        with world.phase(Phase.STEPPING):
            for step in range(1, STEPS + 1):
                time.sleep(STEP_SECONDS)
                start = time.thread_time()
                world.step_done(step, STEP_SECONDS)
                with world.waiting():  # the loop meets the other ranks once a step
                    pass
                in_rank += time.thread_time() - start
        beside = sum(watchdog.cpu_times()[:2]) - before
        for where, seconds in (("in the rank", in_rank), ("in the watchdog", beside)):
            print(f"{where}: {seconds / STEPS * 1e3:.2f} ms a step, {seconds / STEPS / STEP_SECONDS:.2%}")
        print(f"the watchdog's memory: {watchdog.memory_info().rss / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
