"""The seconds from a fault's detection to the next step, for a lost host and for a plain restart.

    python benchmarks/restart_time.py

Needs root: the hosts are network namespaces. The job has two ranks and three hosts, so a spare takes the
lost one's place and every restart is the same work. Exits with 1 if a lost host costs over 15 s more.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from soak import FLAGS, QUICK_TO_START, Fault, Launch, write_shards

from tests.cluster.hosts import Hosts

PLAIN = Fault("kill", "a rank", "training")
LOST = [
    Fault("kill", "rank 0's host", "training"),
    Fault("switch off", "a host", "training"),
    Fault("unplug", "rank 0's host", "training"),
]
MOST_SECONDS_MORE = 15.0
DETECTIONS = ("error:", "lost communication")  # ours, and Open MPI's


def seconds_to_next_step(launch: Launch, fault: Fault) -> float:
    launch.harm(fault, random.Random(0))
    launch.until(lambda: any(map(launch.has_said, DETECTIONS)), 0.02)
    detected = time.monotonic()
    launch.await_restart()
    launch.until(lambda: launch.has_said("training:"), 0.02)
    return round(time.monotonic() - detected, 1)


def main() -> int:
    with tempfile.TemporaryDirectory() as name, Hosts("host-a", "host-b", "host-c") as hosts:
        flags = [*FLAGS.split(), *QUICK_TO_START.split(), "--xla", "0"]
        launch = Launch(Path(name, "job"), 2, [*flags, "--data_dir", str(write_shards(Path(name)))], hosts)
        with launch:
            launch.start()
            seconds = {str(fault): seconds_to_next_step(launch, fault) for fault in (PLAIN, *LOST)}
    print(json.dumps(seconds, indent=1))
    return int(max(seconds.values()) > seconds[str(PLAIN)] + MOST_SECONDS_MORE)


if __name__ == "__main__":
    sys.exit(main())
