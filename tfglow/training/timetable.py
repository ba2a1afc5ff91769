"""When a run validates, samples and ends, and its learning rate on the way."""

import math

from tfglow.config.flags import as_command_line
from tfglow.config.presets import AUTO
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.errors import UsageError
from tfglow.system.progress import duration
from tfglow.training.metrics import Metrics

EARLY_SAMPLE_EPOCHS = (1, 10)
FIRST_LOOK = 30  # the step at which the auto preset first validates and samples, if it would wait long
# In passes over the data. The paper's CIFAR-10 run has 10 and 50.
LONGEST_WARMUP, LONGEST_INTERVAL = 50, 250


def require_an_end(settings: Settings) -> None:
    """Raise UsageError if the rate is to decay towards an end that the run does not have."""
    if settings.lr_schedule == "cosine" and not (settings.has_step_limit or settings.max_minutes):
        raise UsageError(
            "--lr_schedule cosine needs to know when the run ends",
            fix="Give --max_steps, --max_minutes, --max_passes or --epochs.",
        )


def require_repeatable(settings: Settings) -> None:
    """Raise UsageError if a run that is to repeat bit for bit would take its rate from the clock."""
    if settings.deterministic and settings.max_minutes and settings.lr_schedule == "cosine":
        raise UsageError(
            "--deterministic cannot repeat a run whose rate decays by the clock (--max_minutes)",
            fix="End it by steps, with --max_minutes 0 --max_steps N; or use --no-deterministic.",
        )


class Timetable:
    """Answers from the run's `Metrics` alone. All ranks hold the same, so all decide alike."""

    def __init__(self, settings: Settings, schedule: Schedule, metrics: Metrics, n_images: int) -> None:
        self._settings, self._schedule, self._metrics, self._n_images = settings, schedule, metrics, n_images
        self._limits = schedule.step_limits(settings, n_images)
        self.last_step = min(self._limits.values())

    def learning_rate(self) -> float:
        """Return the next step's rate. It decays by the steps or by the time, whichever is further on."""
        settings, metrics = self._settings, self._metrics
        warmup = math.ceil(self._schedule.warmup_steps(settings))
        by_steps = (metrics.step - warmup) / max(1, self.last_step - 1 - warmup)
        by_time = metrics.elapsed / (60 * settings.max_minutes) if settings.max_minutes else 0.0
        return self._schedule.learning_rate(settings, metrics.step, min(1.0, max(by_steps, by_time)))

    def validation_due(self) -> bool:
        return self._is_due(self._settings.valid_steps, self._settings.epochs_full_valid)

    def samples_due(self) -> bool:
        settings, metrics = self._settings, self._metrics
        early = not settings.sample_steps and metrics.epoch_ended and metrics.epoch in EARLY_SAMPLE_EPOCHS
        return early or self._is_due(settings.sample_steps, settings.epochs_full_sample)

    def _is_due(self, steps: int, epochs: int) -> bool:
        step, interval = self._metrics.step, steps or epochs * self._schedule.steps_per_epoch
        first_look = self._settings.preset == AUTO and step == FIRST_LOOK and interval > 2 * FIRST_LOOK
        return first_look or step % interval == 0

    def ending_flag(self) -> str:
        """Return the name of the setting by which the run is over, or "" while it is not."""
        settings, metrics = self._settings, self._metrics
        if 0 < settings.patience <= metrics.since_best:
            return "patience"
        if 0 < 60 * settings.max_minutes <= metrics.elapsed:
            return "max_minutes"
        return next((name for name, step in self._limits.items() if step <= metrics.step), "")

    def steps_to_show(self) -> int | None:
        """Return the total for a progress bar, or None if the last step says nothing about the end."""
        settings = self._settings
        return self.last_step if settings.has_step_limit and not settings.max_minutes else None

    def position(self) -> str:
        """Return how far the run is, for a line of progress."""
        settings, metrics = self._settings, self._metrics
        parts = [f"epoch {metrics.epoch}", f"{metrics.position / self._n_images:.1f} passes"]
        if settings.max_minutes:
            parts.append(f"at most {duration(60 * settings.max_minutes - metrics.elapsed)} left")
        return ", ".join(parts)

    def misfit(self) -> str:
        """Return a sentence if epochs of --n_train images plainly do not suit this data or this run."""
        settings, schedule = self._settings, self._schedule
        steps_per_pass = self._n_images / schedule.global_batch
        warmup = schedule.warmup_steps(settings) if settings.warmup_steps < 0 else 0
        interval = 0 if settings.valid_steps else settings.epochs_full_valid * schedule.steps_per_epoch
        faults, flags = [], {}
        is_default = (settings.n_train, settings.epochs_warmup) == (Settings.n_train, Settings.epochs_warmup)
        if warmup > max(LONGEST_WARMUP * steps_per_pass, 500) or (is_default and warmup > self.last_step):
            faults.append(f"the warm-up takes {warmup:,.0f} steps ({warmup / steps_per_pass:,.0f} passes)")
            flags["warmup_steps"] = min(100, self.last_step // 10)
        if min(interval, self.last_step) > max(LONGEST_INTERVAL * steps_per_pass, 1000):
            faults.append(f"validation comes every {interval / steps_per_pass:,.0f} passes")
            flags["valid_steps"] = flags["sample_steps"] = max(100, round(5 * steps_per_pass))
        if not faults:
            return ""
        run = f" and {self.last_step:,} steps" if settings.has_step_limit else ""
        return (
            f"the 2018 schedule does not fit {self._n_images:,} images{run}: {' and '.join(faults)}. "
            f"Add {as_command_line(flags)}, or use --preset auto."
        )
