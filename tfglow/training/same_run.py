"""Whether a job may go on with the run that it finds in its folder."""

from pathlib import Path
from typing import Any

from tfglow.checkpoints import Snapshot
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Flags, Scope, Settings
from tfglow.errors import CheckpointError

Changes = dict[str, list[Any]]  # a setting's name: [before, now]


def require_same_run(
    saved: Snapshot, settings: Settings, planned: Schedule, data_fingerprint: str, logdir: Path
) -> None:
    """Raise CheckpointError unless the job has the checkpoint's fixed settings, data and global batch."""
    require_same_settings(saved.settings.to_json(), settings.to_json(Scope.MODEL, Scope.RUN), logdir)
    if saved.data_fingerprint != data_fingerprint:
        line = (
            f"the data: the run has {saved.data_fingerprint} (--data_dir {saved.settings.data_dir!r}), "
            f"this job {data_fingerprint} (--data_dir {settings.data_dir!r})"
        )
        raise _another_run(logdir, "data", [line])
    _require_same_batch(saved, settings, planned, logdir)


def require_same_settings(stored: Flags, fixed: Flags, logdir: Path) -> None:
    """Raise if one of these settings, which are fixed for the life of a run, differs from the stored one."""
    changed = differences(stored, fixed)
    lines = [f"--{name}: the run has {before!r}, this job {now!r}" for name, (before, now) in changed.items()]
    if lines:
        raise _another_run(logdir, "settings", lines)


def _another_run(logdir: Path, what: str, lines: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{logdir} holds a run with other {what}",
        *lines,
        fix=f"To resume it, give --logdir {logdir} and leave the rest out. For a new run, use another "
        f"--logdir; --restore_path {logdir} starts that from these weights.",
    )


def _require_same_batch(saved: Snapshot, settings: Settings, planned: Schedule, logdir: Path) -> None:
    """Raise if the flags ask for another global batch. Another number of ranks alone keeps the run's."""
    before, kept = saved.settings, saved.schedule.global_batch
    flags_changed = any(getattr(settings, f) != getattr(before, f) for f in ("global_batch", "n_batch_train"))
    if flags_changed and planned.global_batch != kept:
        flag = "global_batch" if settings.global_batch else "n_batch_train"
        raise CheckpointError(
            f"the run in {logdir} takes {kept} images a step, "
            f"and --{flag} {getattr(settings, flag)} would make it {planned.global_batch}",
            "Its epochs, warm-up and EMA are counted in steps of that size.",
            fix=f"Use --global_batch {kept}; --micro_batch lowers the memory that it needs. "
            f"For another batch, use another --logdir with --restore_path {logdir}.",
        )


def differences(before: dict[str, Any], now: dict[str, Any]) -> Changes:
    return {name: [before[name], value] for name, value in now.items() if before.get(name, value) != value}
