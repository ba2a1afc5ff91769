"""The sizes of a run's steps and epochs, and what is counted in them: the warm-up, the EMA and the end."""

import math
from dataclasses import dataclass
from typing import Self

from tfglow.config.settings import Settings

COSINE_FLOOR = 0.01  # of --lr


@dataclass(frozen=True)
class Schedule:
    """The sizes of a step and of an epoch. A run keeps its schedule on any number of ranks."""

    global_batch: int  # real images a step
    processed_per_step: float  # the same at the anchor size: 2018's `n_batch_train * ranks`
    steps_per_epoch: int

    @classmethod
    def plan(cls, settings: Settings, ranks: int) -> Self:
        """Return the schedule of a new run on this many ranks."""
        if settings.global_batch:
            global_batch = settings.global_batch
            processed = global_batch * settings.known_size.area / settings.anchor_size**2
        else:
            global_batch = settings.real_batch(settings.n_batch_train) * ranks
            processed = settings.n_batch_train * ranks
        return cls(global_batch, processed, math.ceil(settings.n_train / processed))

    def beta2(self, settings: Settings) -> float:
        """Return the decay of the second moment and of the weights' EMA."""
        return 1 - 1 / max(1.0, self.steps_per_epoch * settings.polyak_epochs)

    def warmup_steps(self, settings: Settings) -> float:
        """Return the length of the warm-up."""
        if settings.warmup_steps >= 0:
            return settings.warmup_steps
        return settings.n_train * settings.epochs_warmup / self.processed_per_step

    def learning_rate(self, settings: Settings, steps_done: int, share_done: float = 0.0) -> float:
        """Return the next step's learning rate. A cosine decay follows `share_done`, from 0 to 1."""
        if settings.warmup_steps >= 0:
            done, warmup = float(steps_done), float(settings.warmup_steps)
        else:
            done, warmup = steps_done * self.processed_per_step, settings.n_train * settings.epochs_warmup
        if done < warmup:
            return settings.lr * (done / warmup)
        if settings.lr_schedule == "constant":
            return settings.lr
        return settings.lr * (COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * share_done)) / 2)

    def step_limits(self, settings: Settings, n_images: int = 0) -> dict[str, int]:
        """Return the step at which each flag ends a run on `n_images` training images."""
        limits = {
            "max_steps": settings.max_steps,
            "max_passes": math.ceil(settings.max_passes * n_images / self.global_batch),
            "epochs": settings.epochs * self.steps_per_epoch,
        }
        return {name: step for name, step in limits.items() if step}

    def last_step(self, settings: Settings, n_images: int = 0) -> int:
        """Return the step at which training ends, unless its time or its patience runs out before."""
        return min(self.step_limits(settings, n_images).values())
