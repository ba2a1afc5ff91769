"""What each step leaves behind: a line of progress, records in the logs, and a profile."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from tfglow.cluster import World
from tfglow.system.progress import Progress, per_second
from tfglow.training.logs import Profiler
from tfglow.training.pace import Pace
from tfglow.training.run import Run
from tfglow.training.timetable import Timetable

if TYPE_CHECKING:
    from tfglow.training.learner import Learner, StepTimes
    from tfglow.training.step import StepResult


class StepLog:
    """Reports steps. A record's speed and waits are those of all the steps since the record before it."""

    def __init__(self, run: Run, learner: "Learner", world: World, timetable: Timetable) -> None:
        self._run, self._world, self._timetable = run, world, timetable
        self._first_step = run.metrics.step
        self._pace = Pace(learner, world) if world.size > 1 else None
        self._record: dict[str, Any] = {}  # of the last step
        self._times: list[StepTimes] = []  # of the steps that no record has covered

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Show a bar or lines during this block, and record the profile that is asked for."""
        settings, show = self._run.settings, self._world.rank == 0
        total = self._timetable.steps_to_show()
        self._progress = Progress("training", total, "steps", done=self._first_step, show=show)
        self._profiler = Profiler(settings.logdir, settings.profile_steps if show else 0)
        with self._progress, closing(self._profiler):
            yield

    def add(self, result: "StepResult", lr: float, times: "StepTimes") -> None:
        """Report the step that the run's metrics have just counted."""
        run, metrics = self._run, self._run.metrics
        self._record = metrics.step_record(result, lr)
        self._times.append(times)
        run.wall_time.step_done(metrics.step, waited=times.data_wait + times.rank_wait)
        if self._pace and metrics.step > self._first_step + 1:  # the first step compiles
            self._pace.add(times)
        if metrics.step % run.settings.log_steps == 0 or metrics.step == self._timetable.last_step:
            self.flush()
        if metrics.epoch_ended:
            run.logs.epoch(metrics.epoch_record())
        self._profiler.step_done()
        rate = per_second(run.schedule.global_batch / times.whole, "images")
        bits = f"{result.losses['bits_x']:.3f} {run.settings.bits_unit}"
        note = f"{self._timetable.position()}, {bits} (train), {rate}"
        self._progress.advance(1, note, urgent=run.settings.verbose or metrics.step == self._first_step + 1)

    def flush(self) -> None:
        """Write the last step's record, unless it has been written. All ranks call it alike."""
        if not self._times:
            return
        seconds = sum(each.whole for each in self._times)
        speed = {
            "images_per_second": len(self._times) * self._run.schedule.global_batch / seconds,
            "data_wait": sum(each.data_wait for each in self._times) / seconds,
            "rank_wait": sum(each.rank_wait for each in self._times) / seconds,
        }
        if self._pace:
            speed |= self._pace.record(self._times)
        self._times = []
        self._run.logs.step(self._record | speed)
