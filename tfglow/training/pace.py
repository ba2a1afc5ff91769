"""Naming a slow rank, or a slow link between the ranks.

A step takes as long as its slowest rank, so the ranks compare their own times, without their waiting, over
blocks of steps. Only what lasts for several blocks, and has cost real time, is named.
"""

import glob
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median, median_low
from typing import TYPE_CHECKING, Any, NamedTuple

from tfglow.cluster import World
from tfglow.system.communicator import Phase
from tfglow.system.throttling import throttle_reasons

if TYPE_CHECKING:
    from tfglow.training.learner import Learner, StepTimes

BLOCK_STEPS, LEAST_BLOCKS = 10, 4
SLOW_RATIO = 1.25  # of a rank's own time to the median rank's
SLOW_LINK_SHARE = 0.25  # of a step, for which even the last rank waits for the sums
LEAST_LOST_SECONDS = 1.0
# The kernel may leave one of several equal ranks on a busy core for some seconds.
LEAST_CROWDED_SECONDS = 30.0
CROWDED_SHARE = 0.2  # of a timed sum: if a rank waits longer for a core, the sum says nothing of the link


class Block(NamedTuple):
    """One rank's seconds in a typical step of a block."""

    whole: float
    own: float  # computing, and waiting for its data
    data: float
    summing: float  # waiting for the sums, after it had its gradient
    queued: float  # its threads were ready, but had no core
    images: int


class Streak(NamedTuple):
    """How long something has been slow without a break, and what that has cost."""

    blocks: int = 0
    seconds: float = 0.0
    lost: float = 0.0
    lost_in_queue: float = 0.0

    def longer(self, whole: float, lost: float, lost_in_queue: float = 0.0) -> "Streak":
        """Add a block, of whose typical step these are the seconds."""
        return Streak(
            self.blocks + 1,
            self.seconds + BLOCK_STEPS * whole,
            self.lost + BLOCK_STEPS * lost,
            self.lost_in_queue + BLOCK_STEPS * lost_in_queue,
        )

    @property
    def is_crowded(self) -> bool:
        """Whether most of the loss was a wait for a core."""
        return self.lost_in_queue > self.lost / 2

    @property
    def is_lasting(self) -> bool:
        if self.is_crowded and self.seconds < LEAST_CROWDED_SECONDS:
            return False
        return self.blocks >= LEAST_BLOCKS and self.lost >= LEAST_LOST_SECONDS


class Pace:
    """Watches the ranks' times. All ranks make the same calls, and reach the same verdicts."""

    def __init__(self, learner: "Learner", world: World) -> None:
        self._learner, self._world = learner, world
        self._times: list[StepTimes] = []  # of the unfinished block
        self._queued = _seconds_queued()
        self._streaks, self._named = [Streak()] * world.size, set[int]()
        self._link, self._link_tried_at = Streak(), 0.0  # the wait at which it was last timed

    def add(self, times: "StepTimes") -> None:
        """Count a step, and warn once of each rank, and of the link, that has stayed slow."""
        self._times.append(times)
        if len(self._times) < BLOCK_STEPS:
            return
        blocks = self._world.allgather(self._block())
        self._watch_ranks(blocks)
        self._watch_link(blocks)

    def record(self, times: Sequence["StepTimes"]) -> dict[str, Any]:
        """Return the keys of metrics.jsonl that compare the ranks over these steps."""
        every = self._world.allgather(sum(each.compute for each in times) / len(times))
        slowest = every.index(max(every))
        return {
            "compute_seconds": [round(seconds, 5) for seconds in every],
            "slowest_rank": slowest,
            "slowest_host": self._world.hosts[slowest],
            "slowest_ratio": round(every[slowest] / median_low(every), 3),
        }

    def _block(self) -> Block:
        times, self._times = self._times, []
        before, self._queued = self._queued, _seconds_queued()
        return Block(
            whole=median(each.whole for each in times),
            own=median(each.compute + each.data_wait for each in times),
            data=median(each.data_wait for each in times),
            summing=median(each.sum_wait for each in times),
            queued=max(0.0, self._queued - before) / len(times),
            images=self._learner.images,
        )

    def _watch_ranks(self, blocks: list[Block]) -> None:
        # Of two ranks, the lower median is the faster one.
        usual = sorted(blocks, key=lambda block: block.own)[(len(blocks) - 1) // 2]
        for rank, block in enumerate(blocks):
            expected = usual.own * max(1.0, block.images / usual.images)  # a batch may not divide evenly
            if block.own > SLOW_RATIO * expected:
                longer = self._streaks[rank].longer
                self._streaks[rank] = longer(block.whole, block.own - expected, block.queued - usual.queued)
            else:
                self._streaks[rank] = Streak()
        slow = {rank for rank, streak in enumerate(self._streaks) if streak.is_lasting} - self._named
        if slow:
            self._named |= slow
            me = self._world.rank
            self._world.warn(self._describe(blocks[me], usual, self._streaks[me]) if me in slow else "")

    def _describe(self, mine: Block, usual: Block, streak: Streak) -> str:
        """Say how and why this rank is slow."""
        gpu = self._learner.collectives.gpu
        how = (
            f"slow on {gpu or 'its CPU'}, so the others wait: a step takes it "
            f"{mine.own / usual.own:.2f} times the median ({1000 * mine.own:,.0f} ms against "
            f"{1000 * usual.own:,.0f} ms)"
        )
        if mine.data - usual.data > (mine.own - usual.own) / 2:
            return f"{how}. Its data is slow: check that host's storage, or raise --fmap and --pmap."
        reasons = throttle_reasons(gpu.uuid) if gpu else []
        if reasons:
            return f"{how}. Its compute is slow: NVML says that the GPU is held back by {', '.join(reasons)}."
        if streak.is_crowded:
            return f"{how}. Its compute is slow: it waits for cores that other programs use."
        return f"{how}. Its compute is slow: look for other work on that device, or leave its host out."

    def _watch_link(self, blocks: list[Block]) -> None:
        waited, whole = min(block.summing for block in blocks), blocks[0].whole
        self._link = self._link.longer(whole, waited) if waited > SLOW_LINK_SHARE * whole else Streak()
        if not self._link.is_lasting or waited < 2 * self._link_tried_at:
            return
        seconds = self._time_the_link()
        self._link_tried_at = waited
        if seconds > waited / 2:  # else they wait for each other's turns, and not for the bytes
            self._link_tried_at = math.inf
            self._world.say(f"warning: {self._describe_link(waited / whole, seconds)}")

    def _time_the_link(self) -> float:
        """Return the seconds of a gradient's sum alone, or 0 if a lack of cores has spoilt the timing."""
        began, queued = time.perf_counter(), _seconds_queued()
        with self._world.phase(Phase.PROBING, "measuring the link"):
            seconds = self._learner.time_a_sum()
            is_crowded = _seconds_queued() - queued > CROWDED_SHARE * (time.perf_counter() - began)
            every = self._world.allgather(0.0 if is_crowded else seconds)
        return min(every)

    def _describe_link(self, share: float, seconds: float) -> str:
        plan, megabytes = self._learner.plan, 4 * self._learner.count_weights() / 1e6
        remedy = "A larger --global_batch, in a new run, sends less for each image."
        if not plan.float16:
            remedy = "--gradient_compression float16 halves what they send."
        elif not plan.overlap:
            remedy = "--overlap 1 sends while they compute."
        hosts = set(self._world.hosts.values())
        where = f"between the {len(hosts)} hosts" if len(hosts) > 1 else f"between the ranks on {min(hosts)}"
        return (
            f"the link {where} is slow: all ranks wait for it for {share:.0%} of each step. It sums the "
            f"gradient's {megabytes:,.1f} MB at {megabytes / seconds:,.1f} MB/s. {remedy}"
        )


def _seconds_queued() -> float:
    """Return how long this process's threads have been ready without a core, as far as the kernel tells."""
    nanoseconds = 0
    for path in glob.glob("/proc/self/task/*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(Path(path).read_text().split()[1])
    return nanoseconds / 1e9
