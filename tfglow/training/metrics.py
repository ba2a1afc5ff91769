"""The counts and sums of a run, and the log records made from them."""

import dataclasses
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from tfglow.checkpoints import Snapshot
from tfglow.checkpoints.checkpoint import ema_is_better, ema_loss
from tfglow.config.schedule import Schedule

if TYPE_CHECKING:
    from tfglow.training.step import StepResult

# What a checkpoint keeps under "extra".
_EXTRA = ("skipped_steps", "train_time", "epoch_steps", "epoch_sums", "elapsed", "best", "since_best")


@dataclass
class Metrics:
    """The loop's counters, which checkpoints keep. A skipped step counts too: its images are not retried."""

    schedule: Schedule
    step: int = 0
    position: int = 0  # in the stream of training images
    best_loss: float = math.inf
    skipped_steps: int = 0
    train_time: float = 0.0
    epoch_steps: int = 0  # those of this epoch that were not skipped
    epoch_sums: dict[str, float] = field(default_factory=dict)
    elapsed: float = 0.0  # seconds in the loop, with validation, sampling and saving, by rank 0's clock
    best: dict[str, Any] = field(default_factory=dict)  # the record of the best validation
    since_best: int = 0  # validations
    evaluation_due: bool = False  # this step is still to be validated or sampled

    @classmethod
    def resume(cls, saved: Snapshot) -> Self:
        extra = {name: saved.extra[name] for name in _EXTRA if name in saved.extra}
        extra.setdefault("elapsed", extra.get("train_time", 0.0))
        extra["best"] = saved.best
        extra["evaluation_due"] = bool(saved.extra.get("evaluation_due"))
        # An earlier release's `best_loss` is that of the raw weights alone.
        best_loss = _lower_loss(saved.best) if saved.best else saved.best_loss
        return cls(saved.schedule, saved.step, saved.position, best_loss, **extra)

    def extra(self) -> dict[str, Any]:
        extra = {name: value for name, value in dataclasses.asdict(self).items() if name in _EXTRA}
        return extra | {"evaluation_due": True} if self.evaluation_due else extra

    def start_clock(self) -> None:
        """Let the run's clock go on from `elapsed`."""
        self._zero = time.monotonic() - self.elapsed

    def clock(self) -> float:
        """Return this rank's reading of the run's clock."""
        return time.monotonic() - self._zero

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._zero += time.monotonic() - began

    @property
    def updates(self) -> int:
        """Return the number of steps that were not skipped."""
        return self.step - self.skipped_steps

    @property
    def epoch(self) -> int:
        """Return the epoch, counted from 1, that the last step belonged to."""
        return -(-self.step // self.schedule.steps_per_epoch)

    @property
    def epoch_ended(self) -> bool:
        return self.step % self.schedule.steps_per_epoch == 0

    def add(self, outcome: "StepResult", seconds: float) -> None:
        if self.epoch_ended:
            self.epoch_steps, self.epoch_sums = 0, dict.fromkeys(outcome.losses, 0.0)
        self.step += 1
        self.position += self.schedule.global_batch
        self.train_time += seconds
        if outcome.applied:
            self.epoch_steps += 1
            self.epoch_sums = {
                name: self.epoch_sums.get(name, 0) + loss for name, loss in outcome.losses.items()
            }
        else:
            self.skipped_steps += 1

    def add_validation(self, record: dict[str, Any]) -> bool:
        """Count a validation. Return whether the weights or their EMA are the best so far."""
        is_best = math.isfinite(record["loss"]) and _lower_loss(record) < self.best_loss
        if is_best:
            self.best_loss, self.best = _lower_loss(record), record
        return is_best

    def where(self) -> dict[str, Any]:
        """Return the keys with which each line of train.txt and test.txt begins."""
        processed = round(self.step * self.schedule.processed_per_step)
        return {"epoch": self.epoch, "step": self.step, "n_processed": processed, "n_images": self.position}

    def step_record(self, outcome: "StepResult", lr: float) -> dict[str, Any]:
        optimizer = {"lr": lr, "grad_norm": outcome.grad_norm, "skipped_steps": self.skipped_steps}
        return {"step": self.step, "images": self.position} | outcome.losses | optimizer

    def epoch_record(self) -> dict[str, Any]:
        means = {name: total / (self.epoch_steps or math.nan) for name, total in self.epoch_sums.items()}
        return self.where() | {"train_time": round(self.train_time, 3)} | means


def _lower_loss(validation: dict[str, Any]) -> float:
    return ema_loss(validation) if ema_is_better(validation) else validation["loss"]
