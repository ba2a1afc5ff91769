"""Train Glow: `python train.py FLAGS`, alone or under mpiexec or srun.

TensorFlow is imported only after the flags and the data have been checked and the ranks have agreed, so
a mistake is answered at once. Every decision in the loop rests on values that all ranks share.
"""

import signal

if __name__ == "__main__":  # hold back a Ctrl-C until `main` can answer it
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

import math
import os
import shlex
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tfglow.checkpoints import Snapshot, probe
from tfglow.checkpoints.checkpoint import ema_is_better, names_fit
from tfglow.cluster import Job, World, exit_with
from tfglow.config.flags import parse_flags
from tfglow.config.presets import AUTO
from tfglow.config.resolver import Resolved
from tfglow.config.settings import Settings
from tfglow.data_loaders import Batch, Dataset, check_data
from tfglow.engine.anomaly import calibration_size
from tfglow.engine.runtime import claim_process
from tfglow.errors import (
    EXIT_INTERRUPTED,
    EXIT_STOPPED,
    CheckpointError,
    DivergedError,
    TfglowError,
    UsageError,
)
from tfglow.system.communicator import Phase, share
from tfglow.system.progress import Progress, per_second, tell
from tfglow.system.threads import prefetch
from tfglow.training.logs import Profiler
from tfglow.training.metrics import Metrics, Stopwatch
from tfglow.training.plan import cpu_step_seconds, require_host_memory, streams_of_job
from tfglow.training.run import Run
from tfglow.training.setup import open_job, require_an_image_each, settle
from tfglow.training.stored_settings import find_stored
from tfglow.training.timetable import Timetable

if TYPE_CHECKING:
    from tfglow.cluster import Collectives
    from tfglow.training.step import StagedBatch, StepResult


def main(argv: Sequence[str], network: type | None = None) -> None:
    """Train with these flags. `network` is a class to use in place of `model.Network`."""
    try:
        claim_process()
        train(parse_flags(argv), network)
    except TfglowError as error:
        exit_with(error, verbose="--verbose" in argv)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def train(asked: Resolved, network: type | None = None) -> None:
    """Run one job under the watchdog, and end the process with its status."""
    with start_job(asked, report_dir=Path(asked.job_settings.logdir).expanduser()) as job:
        world, resolved, data, collectives = join(job, asked)
        settings = resolved.settings
        job.watch.set_report_dir(settings.logdir)
        if settings.inference:
            from tfglow.inference.evaluation import write_inference_arrays

            write_inference_arrays(settings, data, world, {"network": network})
            return
        with closing(Run.open(settings, data.fingerprint, world, resolved.origins)) as run:
            job.status = Training(settings, data, world, collectives, run, network).train()


def start_job(asked: Resolved, report_dir: Path | None) -> Job:
    """Return a `Job` with the timeouts that are asked for. A hang's diagnosis is written to `report_dir`."""
    settings = asked.job_settings
    return Job(
        startup_timeout=settings.startup_timeout,
        hang_timeout=settings.hang_timeout,
        report_dir=report_dir,
        verbose=settings.verbose,
    )


def join(job: Job, asked: Resolved) -> tuple[World, Resolved, Dataset, "Collectives"]:
    """Meet the other ranks, settle the settings, open the data, then start TensorFlow and Horovod."""
    job.foresee(lambda: check_data(find_stored(asked).settings))
    world = job.join()
    resolved = settle(asked, world)
    with world.phase(Phase.CHECKING):
        world.require_agreement({"data": world.together(lambda: check_data(resolved.settings))})
    resolved, data = open_job(resolved, world)
    return world, resolved, data, start_device(resolved.settings, world)


def start_device(settings: Settings, world: World, set_threads: bool = True) -> "Collectives":
    """Choose the device, check that the job can fit, and start TensorFlow and Horovod."""
    device = world.choose_device(settings.device)
    if not settings.inference:
        world.together(lambda: require_host_memory(settings, world.size, on_gpu=device.gpu is not None))
        if device.gpu is None and set_threads:
            job_shape = settings, world.size, world.cores
            world.share_cores(streams_of_job(*job_shape), cpu_step_seconds(*job_shape))
    return world.start_collectives(settings.deterministic, settings.device)


class _Stopped(Exception):
    """A stop signal has cut a validation short."""


class Training:
    """The training loop of one job, from the step at which it finds the run to the last one or a stop."""

    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        world: World,
        collectives: "Collectives",
        run: Run,
        network: type | None = None,
    ) -> None:
        from tfglow.training.learner import Learner
        from tfglow.training.previews import Previews

        self.settings, self.data, self.world, self.run = settings, data, world, run
        self.collectives = collectives
        self.metrics = Metrics.resume(run.resumed) if run.resumed else Metrics(run.schedule)
        self.timetable = Timetable(settings, run.schedule, self.metrics, data.n_train)
        self.schedule, self.last_step = run.schedule, self.timetable.last_step
        world.together(lambda: require_an_image_each(self.schedule.global_batch, world.size))
        with world.phase(Phase.COMPILING, "building the model"):
            self.learner = Learner(settings, run.schedule, world, collectives, network)
            self._set_weights()
            self._probe = probe.measure(self.learner.glow.config)
        self._stopwatch, self._saved_at, self._skipped_in_a_row = Stopwatch(), time.monotonic(), 0
        self._saved_step = self._first_step = self.metrics.step
        self._class_names = data.class_names if settings.ycond else ()
        if not names_fit(self._class_names):  # only a stored run gets here, and it never had them
            self._class_names = ()
        self._previews = Previews(self.learner, data, world, run.logs, settings)
        self._calibrations: dict[str, Any] = {}
        self._validated_step, self._unlogged = -1, dict[str, Any]()
        self._evaluation_due = bool(run.resumed and run.resumed.extra.get("evaluation_due"))
        world.say(
            f"model: {self.learner.count_weights():,} weights; "
            f"{self.schedule.global_batch} images a step, {self.learner.plan.describe()}"
        )

    def _set_weights(self) -> None:
        run, learner = self.run, self.learner
        if run.resumed:
            learner.restore(run.resumed.arrays, updates=self.metrics.step - self.metrics.skipped_steps)
        elif weights := run.initial_weights:
            self.world.together(lambda: learner.start_from(weights))
        else:
            count = self.settings.real_batch(self.settings.n_batch_init)
            self.world.say(f"initialising actnorm on {count} images")
            learner.initialize(self.data.train_batch(range(count)) if self.world.rank == 0 else None)
        self.world.together(lambda: probe.check(run.probe, learner.glow.config, run.source))
        run.forget_arrays()

    def train(self) -> int:
        """Train, validate, sample and save, and return the exit status."""
        misfit = self.timetable.misfit()
        if misfit:
            self.world.say(f"warning: {misfit}")
        self.world.catch_stop_signals()
        if not self.timetable.ending_flag():
            self.world.say(self._how_to_stop())
        try:
            if not self._loop() and not self._finish():
                return 0
        except (DivergedError, CheckpointError):
            raise
        except (Exception, KeyboardInterrupt) as fault:
            self._save_after(fault)
            raise
        self.run.wait()
        self.world.say(f"stopped by a signal; {self._how_to_resume()}")
        return EXIT_STOPPED

    def _loop(self) -> bool:
        """Train to the run's end. Return True if a signal stopped the job before it."""
        self._started = time.monotonic() - self.metrics.elapsed
        self._previews.start(self.metrics.elapsed)
        if self._evaluation_due and not self.timetable.ending_flag() and self._between_steps():
            return True
        if self.timetable.ending_flag():
            return False
        with closing(self.steps()) as steps:
            for _ in steps:
                if self.metrics.step < self.last_step and self._between_steps():
                    return True
                if self.timetable.ending_flag():
                    break
        return False

    def steps(self) -> Generator["StepResult", None, None]:
        """Take and log the steps that are left."""
        settings, metrics, world, timetable = self.settings, self.metrics, self.world, self.timetable
        first, batch = metrics.step, self.schedule.global_batch
        starts = range(metrics.position, metrics.position + (self.last_step - first) * batch, batch)
        with (
            closing(prefetch(self._stage, starts, workers=settings.fmap)) as staged,
            Progress(
                "training", timetable.steps_to_show(), "steps", done=first, show=world.rank == 0
            ) as progress,
            closing(Profiler(settings.logdir, settings.profile_steps if world.rank == 0 else 0)) as profiler,
            world.phase(Phase.STEPPING),
        ):
            for _ in starts:
                lr = timetable.learning_rate()
                started = time.perf_counter()
                with (
                    world.phase(Phase.COMPILING, "the first step") if metrics.step == first else nullcontext()
                ):
                    # Together, so that rank 0 hears of another rank's bad shard while it can still save.
                    mine, read = world.together(lambda: (next(staged), time.perf_counter()))
                    all_read = time.perf_counter()
                    with self.collectives.reporting_failures():
                        result = self.learner.step(mine, lr)
                seconds = time.perf_counter() - started
                self._record(result, lr, seconds, read - started, all_read - read + result.seconds_waiting)
                profiler.step_done()
                bits, rate = result.losses["bits_x"], batch / seconds
                note = f"{timetable.position()}, {bits:.3f} bits/dim (train), {per_second(rate, 'images')}"
                progress.advance(1, note, urgent=settings.verbose or metrics.step == first + 1)
                self._watch_for_divergence(result)
                yield result

    def _read(self, start: int) -> Batch:
        """Return this rank's slice of the global batch that begins at this position of the stream."""
        mine = share(self.schedule.global_batch, self.world.rank, self.world.size)
        return self.data.train_batch(range(start + mine.start, start + mine.stop))

    def _stage(self, start: int) -> "StagedBatch":
        from tfglow.engine.graphs import memory_advice

        with memory_advice("reading a batch", "a smaller --global_batch or --fmap"):
            return self.learner.step.stage(self._read(start), self.schedule.global_batch)

    def _record(
        self, result: "StepResult", lr: float, seconds: float, data_wait: float, rank_wait: float
    ) -> None:
        metrics, run = self.metrics, self.run
        if result.applied:
            run.confirm(metrics.step)  # the weights before this step gave a finite loss
        metrics.add(result, seconds)
        self._evaluation_due = self.timetable.validation_due() or self.timetable.samples_due()
        self.world.step_done(metrics.step, seconds)
        self._stopwatch.add(self.schedule.global_batch, seconds, data_wait, rank_wait)
        self._unlogged = metrics.step_record(result, lr)
        if metrics.step % self.settings.log_steps == 0 or metrics.step == self.last_step:
            self._log_step()
        if metrics.epoch_ended:
            run.logs.epoch(metrics.epoch_record())
        run.check()

    def _log_step(self) -> None:
        if self._unlogged:
            self.run.logs.step(self._unlogged | self._stopwatch.lap())
        self._unlogged = {}

    def _watch_for_divergence(self, result: "StepResult") -> None:
        self._skipped_in_a_row = skipped = 0 if result.applied else self._skipped_in_a_row + 1
        if skipped == 1:
            self.world.say(
                f"warning: step {self.metrics.step} was skipped: its loss or gradient is not finite"
            )
        if skipped >= self.settings.max_skipped_steps:
            self._diverge(f"{skipped} steps in a row had a loss or gradient that is not finite")

    def _between_steps(self) -> bool:
        """Do what is due, saving last so that a checkpoint's logs are complete. True if told to stop."""
        settings, metrics = self.settings, self.metrics
        best = False
        if self._evaluation_due:
            with suppress(_Stopped):  # the checkpoint then says that the evaluation is still due
                best = self._evaluate()
        now = time.monotonic()
        late = 0 < 60 * settings.checkpoint_minutes <= now - self._saved_at
        mine = self.world.stop_requested, late, now - self._started
        stops, lates, clocks = zip(*self.world.allgather(mine), strict=True)
        metrics.elapsed = clocks[0]
        counted = settings.checkpoint_steps and metrics.step % settings.checkpoint_steps == 0
        if self.timetable.ending_flag():
            self._log_step()
        if any(stops) or any(lates) or best or counted:
            self._save(best)
        if not any(stops) and not self.timetable.ending_flag() and self._previews.due(metrics.elapsed):
            self._preview()
        return any(stops)

    def _evaluate(self) -> bool:
        """Validate and draw samples, as far as they are due. Return True for the best validation so far."""
        settings, metrics = self.settings, self.metrics
        best = False
        if self.timetable.validation_due():
            best = self._validate()
            if self.data.n_validation:
                metrics.since_best = 0 if best else metrics.since_best + 1
        self._evaluation_due = False
        if self.timetable.samples_due():
            # An epoch may hold several grids, and none replaces another.
            shown = self._draw_samples(f"_step_{metrics.step}" if settings.sample_steps else "")
            if shown and settings.preset == AUTO:
                self._show(shown)
        return best

    def _preview(self) -> None:
        """Show a figure and a grid. The run's clock stands still, since the rate may follow it."""
        began = time.monotonic()
        for line in self._previews.show(self.metrics.step):
            self._result(line)
        self._started += time.monotonic() - began

    def _finish(self) -> bool:
        """Validate, sample and save at the run's end. Return True if a signal stopped the job before that."""
        metrics = self.metrics
        try:
            best = self._validated_step < metrics.step and self._validate()
        except _Stopped:
            self._save(best=False)
            return True
        if not best:  # nothing has tried the last step's weights yet
            self._require_finite_loss()
        self._evaluation_due = False
        shown = self._draw_samples()
        self._save(best)
        self.run.confirm(metrics.step)
        self.run.wait()
        ending = self.timetable.ending_flag()
        if metrics.step == self._first_step:
            limit = f"--{ending} {getattr(self.settings, ending):g}"
            self.world.say(f"the run had reached its {limit} already. To go on, give a higher one.")
        elif ending == "patience":
            self.world.say(f"ended early: no new best in {metrics.since_best} validations (--patience)")
        elif ending in ("max_minutes", "max_passes"):
            self.world.say(f"ended at --{ending} {getattr(self.settings, ending):g}")
        self._conclude(shown)
        return False

    def _conclude(self, samples: Path | None) -> None:
        """Say where the results are, and after the auto preset what to type next."""
        settings, best = self.settings, self.metrics.best
        self._result(f"done: {self.metrics.step} steps, saved in {settings.logdir}")
        if samples:
            self._show(samples)
        if settings.preset != AUTO or not best or self.data.validation_name == "test":
            return
        run = shlex.quote(os.path.expanduser(settings.logdir))
        bits = best["bits_x_ema" if ema_is_better(best) else "bits_x"]
        self._result(f"best: {bits:.4f} bits/dim {self._measured_on()}, at step {best['step']}. Next:")
        self._result(f"  tfglow sample {run} --out samples.png\n  tfglow demo {run}")
        if self.timetable.ending_flag() == "max_minutes":
            self._result(f"  tfglow train --logdir {run} --max_minutes {3 * settings.max_minutes:g}")

    def _show(self, samples: Path) -> None:
        self._result(f"samples: {samples}")

    def _how_to_stop(self) -> str:
        return f"training in {self.settings.logdir}. Ctrl-C saves and stops; the same command goes on."

    def _how_to_resume(self) -> str:
        return f"step {self.metrics.step} is saved. The same command resumes."

    def _measured_on(self) -> str:
        return f"on {self.data.validation_count} ({self.settings.n_bits_x}-bit)"

    def _validate(self) -> bool:
        """Validate the weights and their EMA. Return True if either is the best so far."""
        count, metrics = self.data.n_validation, self.metrics
        with self.world.phase(Phase.VALIDATING):
            if count:
                means = self._validation_losses("validating")
                with self.learner.optimizer.ema_weights():
                    averaged = self._validation_losses("validating the EMA")
            if self.settings.calibrate:
                self._calibrations = self.world.together(lambda: {} if self.world.rank else self._calibrate())
        self._validated_step = metrics.step
        if not count:
            return False
        record = metrics.where() | means | {"split": self.data.validation_name, "n_examples": count}
        record |= {"loss_ema": averaged["loss"], "bits_x_ema": averaged["bits_x"]}
        self.run.logs.validation(record)
        self._previews.validated()
        self._result(
            f"step {metrics.step}: {means['bits_x']:.4f} bits/dim {self._measured_on()}; "
            f"{averaged['bits_x']:.4f} with averaged weights"
        )
        return metrics.add_validation(record)

    def _validation_losses(self, title: str) -> dict[str, float]:
        """Return the mean losses of the held-out images, or raise `_Stopped` on all ranks at a signal."""
        from tfglow.training.evaluation import mean_losses

        world, images = self.world, range(self.data.n_validation)
        read = self.data.validation_batch
        means = mean_losses(self.learner.runner, world, read, images, title, lambda: world.stop_requested)
        if any(world.allgather(world.stop_requested)):
            raise _Stopped
        return means

    def _calibrate(self) -> dict[str, Any]:
        return self.learner.calibrations(self.data.calibration_batch(calibration_size(self.data.image_shape)))

    def _draw_samples(self, suffix: str = "") -> Path | None:
        """Write a grid for each temperature, and return the one most worth a look, if it was written."""
        from tfglow.training.evaluation import TEMPERATURES
        from tfglow.training.previews import SHOWN_TEMPERATURE

        when = f"{self.metrics.epoch}{suffix}"
        with self.world.phase(Phase.SAMPLING):
            try:
                grids = self.learner.sample_grids()
            except UsageError as error:  # out of memory, and raised on every rank
                self.world.say(f"warning: no samples were drawn: {error}")
                return None
            self.run.logs.samples(self.metrics.step, when, grids.pictures, TEMPERATURES)
        self._previews.sampled()
        overflows = sum(grids.overflows)
        if overflows:
            self.world.say(
                f"{overflows} of the samples overflowed, so the grids show them at a lower temperature."
            )
        name = f"epoch_{when}_sample_{TEMPERATURES.index(SHOWN_TEMPERATURE)}.png"
        path = Path(self.settings.logdir, name)
        return path if os.path.exists(path.expanduser()) else None

    def _save(self, best: bool) -> None:
        self._saved_step = self.metrics.step  # a save that fails is not tried again
        with self.world.phase(Phase.SAVING):
            self.world.require_same("weights", self.learner.checksum())
            self._write_checkpoint(best)
        self._saved_at = time.monotonic()

    def _save_after(self, fault: BaseException) -> None:
        """Save the steps since the last checkpoint, if the weights are sound, before a fault ends the job."""
        metrics, optimizer = self.metrics, self.learner.optimizer
        sound = not optimizer.updating and optimizer.updates == metrics.step - metrics.skipped_steps
        with self.world.phase(Phase.SAVING):
            if sound and metrics.step > self._saved_step:
                try:
                    self._write_checkpoint(best=False)
                    self.run.wait()
                    self.world.say(self._how_to_resume())
                except Exception as error:  # the fault is the one to report
                    self.world.say(f"warning: step {metrics.step} could not be saved: {error}")
            if getattr(fault, "shared", False):
                self.world.allgather(None)  # the first rank to leave would end rank 0 in mid-write

    def _write_checkpoint(self, best: bool) -> None:
        self.run.wait()  # so that the host never holds two copies
        if self.world.rank == 0:
            metrics, extra = self.metrics, self.metrics.extra() | {"split": self.data.validation_name}
            if self._evaluation_due:
                extra["evaluation_due"] = True
            state = metrics.step, metrics.position, metrics.best_loss, self.data.fingerprint, extra
            arrays = self.learner.arrays()
            calibrations = self._calibrations if self._validated_step == metrics.step else {}
            of_the_model = arrays, self._class_names, calibrations, self._probe
            self.run.save(Snapshot(self.settings, self.schedule, *state, *of_the_model), best)

    def _require_finite_loss(self) -> None:
        last_batch = range(self.metrics.position - self.schedule.global_batch, self.metrics.position)
        with self.world.phase(Phase.VALIDATING):
            loss = self.learner.mean_losses(self.data.train_batch, last_batch, "checking")["loss"]
        if not math.isfinite(loss):
            self._diverge("the loss of the final weights is not finite")

    def _diverge(self, symptom: str) -> NoReturn:
        settings = self.settings
        with self.world.phase(Phase.VALIDATING, "looking for the layer that overflowed"):
            batch = self._read(self.metrics.position - self.schedule.global_batch)
            layer = next(filter(None, self.world.allgather(self.learner.first_overflow(batch))), "")
        good = self.run.diverged()
        warmup = "epochs_warmup" if settings.warmup_steps < 0 else "warmup_steps"
        raise DivergedError(
            f"training diverged at step {self.metrics.step}: {symptom}",
            f"the first layer to overflow: {layer or 'none going forward, so one in the backward pass'}",
            f"the last good checkpoint, where a rerun starts: {good}"
            if good
            else "no good checkpoint was saved",
            fix=f"Run again with a lower --lr (it is {settings.lr:g}), a longer --{warmup} "
            f"(it is {getattr(settings, warmup):g}), or --clip_norm.",
        )

    def _result(self, line: str) -> None:
        if self.world.rank == 0:
            tell(line, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:])
