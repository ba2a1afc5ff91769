"""Checking that all ranks compute alike.

A device that computes wrong numbers spoils the summed gradient, and so every rank's weights equally:
comparing weights cannot find it. So now and then, and before every checkpoint, all ranks compute the loss and
the gradient of the same images, with the programs that they train with, and compare.
"""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from tfglow.checkpoints import probe
from tfglow.cluster import World
from tfglow.cluster.agreement import name_ranks
from tfglow.data_loaders import Batch, Dataset
from tfglow.engine.graphs import Program, memory_advice
from tfglow.errors import CheckpointError
from tfglow.system.communicator import Phase
from tfglow.training.gradient import LOSSES
from tfglow.training.learner import Learner
from tfglow.training.optimizer import Tensors
from tfglow.training.plan import split_evenly
from tfglow.training.run import Run
from tfglow.training.saving import UNAUDITED
from tfglow.training.step import StagedBatch

SKETCH_SIZE = 61  # numbers for each weight tensor; a prime, so that each sum mixes all channels
NUDGE = 2.0**-22  # a few float32 roundings of a pixel
NUDGES_ALLOWED = 4


class Distance(NamedTuple):
    """How far two results lie apart, as shares of one of them. It is 1 at most."""

    loss: float
    gradient: float


# What other algorithms for the same products may change: in float32, where a GPU may take TF32, in bfloat16.
# benchmarks/audit_cost.py measures some.
FLOAT32, TF32, BFLOAT16 = Distance(1e-5, 2e-3), Distance(2e-3, 0.05), Distance(1e-2, 0.2)


class Audit:
    """Ends the job with status 3 if a rank computes other numbers than the rest. All ranks call it alike."""

    def __init__(self, run: Run, learner: Learner, data: Dataset, world: World) -> None:
        self._run, self._learner, self._data, self._world = run, learner, data, world
        self.is_on = world.size > 1 and run.settings.audit_steps > 0
        self.step = -1  # of this job's last audit that passed
        self.has_failed = False
        self._batch: Batch | None = None
        self._sketch = Program(sketch)

    def due(self) -> bool:
        return self.is_on and self._run.metrics.step - self.step >= self._run.settings.audit_steps

    def check(self) -> None:
        """Compare the ranks at the present weights, unless that has been done."""
        if not self.is_on or self.step == self._run.metrics.step:
            return
        world, learner = self._world, self._learner
        phase = Phase.COMPILING if self._batch is None else Phase.VALIDATING
        with world.phase(phase, "checking that the ranks compute alike"):
            batch = self._batch = self._batch or self.same_images()
            mine = self.compute(batch)
            results = world.allgather(mine)
            allowed = BFLOAT16 if learner.plan.bfloat16 else TF32 if learner.on_gpu else FLOAT32
            if wrong_ranks(results, allowed):
                # A model near divergence magnifies any rounding. See how much, on the steadiest rank.
                swing = np.min(world.allgather(distance(self.compute(nudged(batch)), mine)), axis=0)
                wrong = wrong_ranks(results, Distance(*np.maximum(allowed, NUDGES_ALLOWED * swing)))
                if wrong:
                    self._end(wrong, results)
        self.step = self._run.metrics.step

    def check_the_code(self) -> None:
        """Raise CheckpointError if the stored weights were trained with other code than this job's."""
        run, config = self._run, self._learner.glow.config
        try:
            self._world.together(lambda: probe.check(run.probe, config, run.source))
        except CheckpointError:
            self.check()  # a wrong rank fails the probe too, and a restart can go on without that one
            raise

    def _micro_batch(self) -> int:
        return split_evenly(self._learner.images, self._learner.plan.micro_batch)[1]

    def same_images(self) -> Batch:
        """Return the next images as rank 0 reads them, as many as every rank's micro-batch holds."""
        start, count = self._run.metrics.position, min(self._world.allgather(self._micro_batch()))
        return self._world.from_rank_0(lambda: self._data.train_batch(range(start, start + count)))

    def compute(self, batch: Batch) -> np.ndarray:
        """Return the loss, and then a sketch of the gradient."""
        # Filled up to the size at which this rank trains, so that its own compiled programs are tested.
        count, slots = len(batch.images), np.arange(self._micro_batch())
        step, shares = self._learner.step, ((slots < count) / count).astype(np.float32)
        with memory_advice("an audit of the ranks", "a smaller --micro_batch"):
            (staged,) = step.stage(Batch(*(array[slots % count] for array in batch)), count).micro_batches
            parts = step.gradients(StagedBatch([staged._replace(shares=tf.constant(shares))], share=1.0))
            sums = {name: tensor for (part,) in parts for name, tensor in part.items()}
            return self._sketch(sums).numpy().astype(np.float64)

    def _end(self, wrong: list[int], results: list[np.ndarray]) -> NoReturn:
        self.has_failed = True
        world, run = self._world, self._run
        named = name_ranks(wrong, world.hosts)
        if len(wrong) < world.size:
            verb = "computes" if len(wrong) == 1 else "compute"
            summary = f"{named} {verb} other numbers than the other ranks"
            apart = distance(results[wrong[0]], _median(results))
        else:
            summary = f"{named} compute different numbers, and no majority says which is wrong"
            apart = max(distance(each, results[0]) for each in results)
        gpus = enumerate(world.allgather(self._learner.collectives.gpu))
        devices = [f"rank {rank} uses {gpu}, {gpu.uuid}" for rank, gpu in gpus if gpu and rank in wrong]
        is_suspect = self.step < 0 and run.resumed is not None and UNAUDITED in run.resumed.extra
        kept = world.from_rank_0(lambda: run.last_checkpoint(set_resumed_aside=is_suspect))
        raise world.wrong_ranks(
            wrong,
            summary,
            f"at step {run.metrics.step}, on the same images and weights, the loss differs by "
            f"{apart.loss:.3%} and the gradient by {apart.gradient:.1%}",
            *devices,
            f"Nothing was saved since the last audit that passed. A rerun starts from {kept or 'step 0'}.",
            fix="Test those devices (dcgmi diag), and check that all hosts run the same code. "
            "`tfglow launch --restarts R --min_ranks N` goes on without their hosts.",
        )


def nudged(batch: Batch) -> Batch:
    """Return the batch with each value moved by about as much as rounding moves it."""
    return batch._replace(noise=np.maximum(batch.noise - np.float32(NUDGE), 0))


def sketch(sums: Tensors) -> tf.Tensor:
    """Return the loss, and a few interleaved sums of each gradient. Every value is in one of them."""
    parts = [sums[LOSSES][:1]]
    for name in sorted(sums.keys() - {LOSSES}):
        values = tf.reshape(sums[name], [-1])
        padded = tf.pad(values, [[0, -values.shape[0] % SKETCH_SIZE]])
        parts.append(tf.reduce_sum(tf.reshape(padded, [-1, SKETCH_SIZE]), 0))
    return tf.concat(parts, 0)


def distance(result: np.ndarray, reference: np.ndarray) -> Distance:
    """Compare two results. Those that have both overflowed agree."""
    finite = [bool(np.isfinite(each).all()) for each in (result, reference)]
    if not all(finite):
        return Distance(1.0, 1.0) if any(finite) else Distance(0.0, 0.0)
    loss = abs(result[0] - reference[0]) / max(1.0, abs(reference[0]))
    gradient = np.linalg.norm(result[1:] - reference[1:]) / max(1e-12, float(np.linalg.norm(reference[1:])))
    return Distance(min(1.0, float(loss)), min(1.0, float(gradient)))


def wrong_ranks(results: Sequence[np.ndarray], allowed: Distance) -> list[int]:
    """Return the ranks whose results are too far from the median; all, if no majority is near it."""
    reference = _median(results)
    distances = [distance(result, reference) for result in results]
    wrong = [rank for rank, apart in enumerate(distances) if np.greater(apart, allowed).any()]
    return wrong if 2 * len(wrong) < len(results) else list(range(len(results)))


def _median(results: Sequence[np.ndarray]) -> np.ndarray:
    """Return the lower median of each number. NaN counts as the largest, so a minority's changes nothing."""
    return np.sort(results, axis=0)[(len(results) - 1) // 2]
