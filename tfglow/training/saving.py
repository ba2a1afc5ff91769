"""When a job saves, and what it puts into a checkpoint."""

import time
from typing import TYPE_CHECKING

from tfglow.checkpoints import Snapshot
from tfglow.checkpoints.checkpoint import names_fit
from tfglow.cluster import World
from tfglow.data_loaders import Dataset
from tfglow.system.communicator import Phase
from tfglow.training.report import Report
from tfglow.training.run import Run
from tfglow.training.validation import Validation

if TYPE_CHECKING:
    from tfglow.training.audit import Audit
    from tfglow.training.learner import Learner

UNAUDITED = "unaudited"  # in the `extra` of a checkpoint that a fault left no time to audit


class Saving:
    """Takes snapshots of the run, for `Run` to write. All ranks make the same calls."""

    def __init__(
        self,
        run: Run,
        learner: "Learner",
        data: Dataset,
        world: World,
        validation: Validation,
        audit: "Audit",
        report: Report,
    ) -> None:
        self._run, self._learner, self._data, self._world = run, learner, data, world
        self._validation, self._audit, self._report = validation, audit, report
        self._saved_step, self._saved_at = run.metrics.step, time.monotonic()

    def due(self) -> bool:
        """Return whether the steps, or this rank's clock, call for a checkpoint."""
        settings, step = self._run.settings, self._run.metrics.step
        if settings.checkpoint_steps and step % settings.checkpoint_steps == 0:
            return True
        return 0 < 60 * settings.checkpoint_minutes <= time.monotonic() - self._saved_at

    def save(self, is_best: bool) -> None:
        """Check that the ranks compute alike and hold equal weights, and start writing those."""
        self._audit.check()
        self._saved_step = self._run.metrics.step  # a save that fails is not tried again
        with self._world.phase(Phase.SAVING), self._run.wall_time.spent("saving"):
            self._world.require_same("weights", self._learner.checksum())
            self._write(is_best)
        self._saved_at = time.monotonic()

    def save_after(self, fault: BaseException) -> None:
        """Save the steps since the last checkpoint, if the weights are sound, before a fault ends the job."""
        metrics, optimizer, world = self._run.metrics, self._learner.optimizer, self._world
        is_sound = (
            not optimizer.updating and optimizer.updates == metrics.updates and not self._audit.has_failed
        )
        with world.phase(Phase.SAVING):
            if is_sound and metrics.step > self._saved_step:
                try:
                    self._write(is_best=False)
                    self._run.wait()
                    world.say(self._report.how_to_resume())
                except Exception as error:  # the fault is the one to report
                    world.say(f"warning: step {metrics.step} could not be saved: {error}")
            if getattr(fault, "shared", False):
                world.allgather(None)  # the first rank to leave would end rank 0 in mid-write

    def _write(self, is_best: bool) -> None:
        self._run.wait()  # so that the host never holds two copies
        if self._world.rank == 0:
            self._run.save(self._snapshot(), is_best)

    def _snapshot(self) -> Snapshot:
        run, metrics, data = self._run, self._run.metrics, self._data
        has_names = run.settings.ycond and names_fit(data.class_names)  # a new run's always fit
        extra = metrics.extra() | {"split": data.validation_name}
        extra["seconds_training"] = run.wall_time.totals["training"]
        if self._audit.is_on and self._audit.step != metrics.step:
            extra[UNAUDITED] = True
        return Snapshot(
            run.settings,
            run.schedule,
            metrics.step,
            metrics.position,
            metrics.best_loss,
            data.fingerprint,
            extra=extra,
            arrays=self._learner.arrays(),
            class_names=data.class_names if has_names else (),
            calibrations=self._validation.calibrations if self._validation.step == metrics.step else {},
            probe=self._learner.probe,
        )
