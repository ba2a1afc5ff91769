"""Noticing that a run has diverged, and ending it at its last good checkpoint."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from tfglow.cluster import World
from tfglow.data_loaders import Dataset
from tfglow.errors import DivergedError
from tfglow.system.communicator import Phase
from tfglow.training.run import Run
from tfglow.training.validation import mean_losses

if TYPE_CHECKING:
    from tfglow.training.audit import Audit
    from tfglow.training.learner import Learner


@dataclass
class Divergence:
    """Raises DivergedError, on all ranks alike, when the loss stays infinite or NaN."""

    run: Run
    learner: "Learner"
    data: Dataset
    world: World
    audit: "Audit"  # a wrong rank, too, gives numbers that are not finite
    skipped_in_a_row: int = 0

    def watch(self, applied: bool) -> None:
        """Count a step that was applied, or skipped."""
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if self.skipped_in_a_row == 1:
            self.audit.check()
            step = self.run.metrics.step
            self.world.say(f"warning: step {step} was skipped: its loss or gradient is not finite")
        if self.skipped_in_a_row >= self.run.settings.max_skipped_steps:
            self._end(f"{self.skipped_in_a_row} steps in a row had a loss or gradient that is not finite")

    def require_finite_loss(self) -> None:
        """Try the weights on the last step's images."""
        with self.world.phase(Phase.VALIDATING), self.run.wall_time.spent("evaluating"):
            images = self._last_batch()
            means = mean_losses(self.learner.runner, self.world, self.data.train_batch, images, "checking")
        if not math.isfinite(means["loss"]):
            self._end("the loss of the final weights is not finite")

    def _last_batch(self) -> range:
        return range(self.run.metrics.position - self.run.schedule.global_batch, self.run.metrics.position)

    def _end(self, symptom: str) -> NoReturn:
        self.audit.check()
        settings = self.run.settings
        with self.world.phase(Phase.VALIDATING, "looking for the layer that overflowed"):
            batch = self.learner.read(self.data, self._last_batch().start)
            layers = [name for name in self.world.allgather(self.learner.first_overflow(batch)) if name]
        layer = layers[0] if layers else "none going forward, so one in the backward pass"
        good = self.run.diverged()
        rerun = f"the last good checkpoint, where a rerun starts: {good}"
        warmup = "epochs_warmup" if settings.warmup_steps < 0 else "warmup_steps"
        raise DivergedError(
            f"training diverged at step {self.run.metrics.step}: {symptom}",
            f"the first layer to overflow: {layer}",
            rerun if good else "no good checkpoint was saved",
            fix=f"Run again with a lower --lr (it is {settings.lr:g}), a longer --{warmup} "
            f"(it is {getattr(settings, warmup):g}), or --clip_norm.",
        )
