"""One rank's model and optimiser, and the graphs that train, validate and sample it."""

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tfglow.cluster import Collectives, World
from tfglow.config.settings import Schedule, Settings
from tfglow.data_loaders import Batch
from tfglow.engine import weights
from tfglow.engine.anomaly import Calibration
from tfglow.engine.graphs import memory_advice
from tfglow.engine.runner import Runner
from tfglow.engine.walks import first_overflow
from tfglow.errors import DataError
from tfglow.model import Glow
from tfglow.training import evaluation
from tfglow.training.optimizer import Optimizer, UpdateRule
from tfglow.training.plan import make_plan, streams_of_job
from tfglow.training.step import Step

Arrays = Mapping[str, np.ndarray]

OPTIONAL_LAYERS = ("model/prior/", "model/classifier/")  # at zero, they change no likelihood


class Learner:
    """A model in training. Every rank makes one, and calls `initialize`, `start_from` or `restore`."""

    def __init__(
        self,
        settings: Settings,
        schedule: Schedule,
        comm: World,
        collectives: Collectives,
        network: type | None = None,
    ) -> None:
        self._comm = comm
        config, on_gpu = settings.model_config(network), collectives.has_gpu
        memory = min(comm.allgather(_memory_to_plan_with(settings, collectives)))
        images = math.ceil(schedule.global_batch / comm.size)
        streams = streams_of_job(settings, comm.size, comm.cores)
        self.plan = plan = make_plan(settings, images, memory, on_gpu, streams=streams, config=config)
        with memory_advice("building the model", "a device with more memory"):
            self.glow = Glow(config, settings.seed)
            self.optimizer = Optimizer(self.glow.store.trained, UpdateRule.of(settings, schedule))
        comm.warn(self.optimizer.instability())
        self.step = Step(self.glow, self.optimizer, plan, collectives, comm.waiting)
        micro_batch = max(settings.real_batch(settings.n_batch_test), settings.n_sample)
        self.runner = Runner(self.glow, micro_batch, plan.xla, plan.streams, "--n_batch_test")
        self._seed = settings.seed
        self._grid_side = settings.sample_grid or evaluation.default_side(config, on_gpu)

    def initialize(self, batch: Batch | None) -> None:
        """Fit actnorm to rank 0's batch, and give every rank the same weights, bit for bit."""
        with self.step.warming_up(), memory_advice("initialising actnorm", "a smaller --n_batch_init"):
            if batch is not None:
                self.glow.initialize(batch.images, batch.noise, batch.labels)
        if self._comm.size > 1:
            for variable in self.glow.store.by_name.values():
                variable.assign(self._comm.broadcast(None if self._comm.rank else variable.numpy()))
        self._start_ema()

    def start_from(self, named: Arrays) -> None:
        """Take these weights. Layers for classes or a learned prior that they lack stay at zero."""
        fresh = self.glow.store.by_name
        added = {name: fresh[name] for name in fresh if name.startswith(OPTIONAL_LAYERS)}
        self.glow.assign_named(weights.unstack(added) | dict(named))
        self._start_ema()

    def restore(self, arrays: Mapping[str, Arrays], updates: int) -> None:
        for group, variables in self._groups().items():
            weights.assign(variables, arrays[group])
        self.optimizer.updates = updates

    def arrays(self) -> dict[str, dict[str, np.ndarray]]:
        """Return host copies of all that `restore` needs."""
        return {group: weights.unstack(variables) for group, variables in self._groups().items()}

    def checksum(self) -> str:
        total = 0
        for variable in self.glow.store.by_name.values():
            total = zlib.crc32(variable.numpy(), total)
        return f"{total:08x}"

    def count_weights(self) -> int:
        return sum(math.prod(variable.shape) for variable in self.optimizer.weights.values())

    def mean_losses(self, read: Callable[[range], Batch], images: range, title: str) -> dict[str, float]:
        return evaluation.mean_losses(self.runner, self._comm, read, images, title)

    def calibrations(self, good: Batch) -> dict[str, Any]:
        """Return the calibration of anomaly maps for the weights and for their EMA, unless they overflow."""
        found = {}
        for group, weights_in_use in (("weights", nullcontext), ("average", self.optimizer.ema_weights)):
            with weights_in_use(), suppress(DataError):
                found[group] = Calibration.fit(self.runner, good.images, good.labels).to_json()
            self._comm.progress()
        return found

    def sample_grids(self) -> evaluation.Grids:
        return evaluation.sample_grids(
            self.runner, self._comm, self._grid_side, self._seed, self.plan.bfloat16
        )

    def first_overflow(self, batch: Batch) -> str:
        """Return the name of the first layer whose result is not finite on this batch, if any."""
        for start in range(0, len(batch.images), self.plan.micro_batch):
            part = Batch(*(array[start : start + self.plan.micro_batch] for array in batch))
            name = first_overflow(self.glow, part.images, part.noise, part.labels, self._comm.progress)
            if name:
                return name
        return ""

    def _start_ema(self) -> None:
        for name, weight in self.optimizer.weights.items():
            self.optimizer.ema[name].assign(weight)

    def _groups(self) -> dict[str, dict[str, tf.Variable]]:
        every, optimizer = self.glow.store.by_name, self.optimizer
        return {
            "weights": every,
            "average": every | optimizer.ema,  # with the untrained ones, so that it is a whole model
            "first_moment": optimizer.first_moment,
            "second_moment": optimizer.second_moment,
        }


def _memory_to_plan_with(settings: Settings, collectives: Collectives) -> float:
    """Return the free memory; or for reruns the total, as the micro-batch size changes the rounding."""
    if not settings.deterministic:
        return collectives.free_memory()
    return (collectives.gpu and collectives.gpu.total_memory) or math.inf
