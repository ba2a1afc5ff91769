"""A run and its folder, across the jobs that work on it: where this job starts, and how it saves."""

import dataclasses
import json
import platform
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from tfglow.checkpoints import Snapshot, read_weights
from tfglow.checkpoints.arrays import Arrays, DamagedError
from tfglow.checkpoints.checkpoint import GROUPS, make_manifest, read_json, settings_file
from tfglow.checkpoints.lock import FolderLock
from tfglow.checkpoints.reading import read_model_manifest
from tfglow.checkpoints.saver import Saver
from tfglow.checkpoints.store import BEST, Found, Store, step_name
from tfglow.config.config_files import RUN_CONFIG as CONFIG
from tfglow.config.config_files import RUN_FORMAT, RUN_VERSION, data_path, flags_of_run
from tfglow.config.resolver import Origin
from tfglow.config.settings import Flags, Schedule, Scope, Settings
from tfglow.errors import CheckpointError, DivergedError, short_list
from tfglow.system.communicator import Communicator, Phase
from tfglow.system.files import atomic_file, format_header, has_format, os_errors, unused_path
from tfglow.training.logs import EPOCHS, PREVIEWS, STEPS, VALIDATIONS, Logs

BROADCAST_BYTES = 64 * 2**20
PICTURES = ("epoch_*_sample_*.png", "preview_step_*.png")
LOGS = (EPOCHS, VALIDATIONS, PREVIEWS, *PICTURES, "tensorboard/*.tfglow", STEPS)
OF_2018 = "*.ckpt*.index"

Changes = dict[str, list[Any]]  # a setting's name: [before, now]


class Run:
    """Every rank has one, made by `open`. Only rank 0 touches the folder: the others' calls do nothing."""

    def __init__(self, settings: Settings, comm: Communicator, origins: Mapping[str, Origin]) -> None:
        self.schedule = Schedule.plan(settings, comm.size)
        self.resumed: Snapshot | None = None
        self.initial_weights: Arrays | None = None  # from --restore_path, for a new run
        self.source, self.probe = "", dict[str, Any]()  # where the stored weights are from, and their probe
        self.logs = Logs()
        self._settings, self._comm, self._origins = settings, comm, origins
        self._logdir = Path(settings.logdir).expanduser()
        self._store = Store(self._logdir / "checkpoints")
        self._lock: FolderLock | None = None
        self._saver: Saver | None = None

    @classmethod
    def open(
        cls,
        settings: Settings,
        data_fingerprint: str,
        comm: Communicator,
        origins: Mapping[str, Origin] | None = None,
    ) -> Self:
        """Lock the folder, and give all ranks its newest usable checkpoint, if it has one.

        `origins` says where each setting came from, for config.json.
        """
        run = cls(settings, comm, origins or {})
        try:
            with comm.phase(Phase.RESTORING):
                comm.together(lambda: run._enter(data_fingerprint) if comm.rank == 0 else None)
                run._share()
        except BaseException:
            run.close()
            raise
        return run

    def forget_arrays(self) -> None:
        """Free the host's copy of what `open` read, once it is in the model."""
        self.initial_weights = None
        if self.resumed:
            self.resumed.arrays = {}

    def wait(self) -> None:
        """Wait for the last save. Call it before taking a snapshot, so that two never exist at once."""
        if self._saver:
            with self._comm.phase(Phase.SAVING, f"waiting for the write to {self._store.folder}"):
                self._saver.writer.wait(self._comm.progress)

    def save(self, snapshot: Snapshot, best: bool = False) -> None:
        """Start writing in the background. A failure is raised by `check`, `wait` or `close`."""
        if self._saver:
            self.wait()
            if self._saver.writer.stuck:
                raise CheckpointError(f"the storage of {self._store.folder} does not answer")
            self._saver.save(snapshot, best)

    def confirm(self, step: int) -> None:
        """Record that the weights of `step` gave a finite loss."""
        if self._saver:
            self._saver.confirm(step)

    def check(self) -> None:
        """Raise what has gone wrong in the background."""
        if self._saver and self._lock:
            self._saver.writer.check()
            self._lock.check()

    def diverged(self) -> Path | None:
        """Make the last good checkpoint the one that a rerun starts from, and return it."""
        if not self._saver:
            return None
        with suppress(DivergedError):  # the caller is about to say the same, and knows more
            self.wait()
        with os_errors(CheckpointError, "write in", self._store.folder):
            return self._store.roll_back()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._saver:
                self._saver.writer.stop()
            # Dead storage would block the release too, and with it the message. The lock ends with us.
            if self._lock and not (self._saver and self._saver.writer.stuck):
                self._lock.release()
            self._saver = self._lock = None

    def _enter(self, data_fingerprint: str) -> None:
        """Take the folder, on rank 0. Its checkpoints and logs change only after all checks have passed."""
        settings, logdir, store = self._settings, self._logdir, self._store
        with os_errors(CheckpointError, "write in", logdir):
            if not read_config(logdir) and not store.steps():
                _refuse_foreign_files(logdir)
            store.folder.mkdir(parents=True, exist_ok=True)
            self._lock = lock = FolderLock(logdir, self._comm)
            with os_errors(CheckpointError, "write in", store.folder):
                store.recover()
                found = store.newest(GROUPS, self._comm.progress)
            config = read_config(logdir)  # again: the lock's last holder may have changed it
            if found:
                self._write_config(config, self._resume(found, config, data_fingerprint), data_fingerprint)
            else:
                self._begin()
                self._write_config(config | {"jobs": []}, {}, data_fingerprint)
        header = settings.to_json() | {"train_its": self.schedule.steps_per_epoch}
        self.logs.open(logdir, found.snapshot.step if found else 0, header, settings.weight_y > 0)
        self._saver = Saver(
            store, lock, self.logs.sync, found, settings.keep_checkpoints, settings.hang_timeout
        )

    def _begin(self) -> None:
        if self._settings.restore_path:
            self.initial_weights = read_weights(self._settings.restore_path, self._comm.progress)
            self.source = self._settings.restore_path
            self.probe = read_model_manifest(self.source).get("probe", {})
            self._comm.say(f"starting a new run from the weights in {self._settings.restore_path}")
        if attempt := _move_logs_aside(self._logdir):
            self._comm.say(f"no checkpoint to resume: starting at step 0; the earlier logs are in {attempt}")

    def _resume(self, found: Found, config: dict[str, Any], data_fingerprint: str) -> Changes:
        """Go on from this checkpoint, and return the settings that differ from the last job's."""
        saved, settings, say = found.snapshot, self._settings, self._comm.say
        require_same_settings(
            saved.settings.to_json(), settings.to_json(Scope.MODEL, Scope.RUN), self._logdir
        )
        _require_same_data(saved, settings, data_fingerprint, self._logdir)
        _require_same_batch(saved, settings, self.schedule, self._logdir)
        for path, error in found.damaged.items():
            say(f"warning: {error.summary}; set aside as {self._store.set_aside(path, 'damaged')}")
        if found.path.name == BEST:  # the numbered copy was damaged, or never finished
            manifest = make_manifest(saved, self._comm.progress)
            self._store.add(step_name(saved.step), saved, manifest, True, self._comm.progress)
        last_settings = config.get("settings") or saved.settings.to_json()
        if unknown := sorted(last_settings.keys() - settings.to_json().keys()):
            say(f"warning: {self._logdir / CONFIG}: unknown settings are left out: {short_list(unknown)}")
        changed = _differences(last_settings, settings.to_json())
        say(f"resuming from {found.path} at step {saved.step}")
        if saved.schedule != self.schedule:
            say(f"  the run keeps its global batch of {saved.schedule.global_batch} images")
        for name, (before, now) in changed.items():
            unused = " (not used: this folder's own run goes on)" if name == "restore_path" and now else ""
            say(f"  --{name} was {before!r} and is now {now!r}{unused}")
        self.resumed, self.schedule = saved, saved.schedule
        self.source, self.probe = str(found.path), saved.probe
        return changed

    def _write_config(self, config: dict[str, Any], changed: Changes, data_fingerprint: str) -> None:
        """Write config.json anew, with this job after the earlier ones. Keys that others added stay."""
        path, step = self._logdir / CONFIG, self.resumed.step if self.resumed else 0
        if path.exists() and not read_config(self._logdir):
            aside = path.rename(unused_path(self._logdir / f"damaged-{CONFIG}"))
            self._comm.say(f"warning: {path} is damaged; set aside as {aside}")
        started = datetime.now(UTC).isoformat(timespec="seconds")
        job = {"started": started, "step": step, "ranks": self._comm.size, "changed": changed}
        modules = map(sys.modules.get, ("tfglow", "tensorflow", "horovod", "mpi4py", "numpy"))
        versions = {module.__name__: module.__version__ for module in modules if module}
        earlier = stored_origins(config)
        origins = {
            name: earlier.get(name, origin) if origin is Origin.RUN else origin
            for name, origin in self._origins.items()
        }
        header = format_header(RUN_FORMAT, self._settings.format_version)
        content = header | config | header | {
            "settings": self._settings.to_json(),
            "origins": origins,
            "schedule": dataclasses.asdict(self.schedule),
            "data_fingerprint": data_fingerprint,
            "data_path": data_path(self._settings.data_dir),
            "versions": {"python": platform.python_version(), **versions},
            "jobs": [*config.get("jobs", []), job],
        }  # fmt: skip
        with atomic_file(path) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")

    def _share(self) -> None:
        """Give every rank what rank 0 has read."""
        if self._comm.size == 1:
            return
        groups = self.resumed.arrays if self.resumed else {"weights": self.initial_weights or {}}
        bare = dataclasses.replace(self.resumed, arrays={}) if self.resumed else None
        self.schedule, self.resumed, names = self._comm.broadcast((self.schedule, bare, list(groups)))
        self.source, self.probe = self._comm.broadcast((self.source, self.probe))
        groups = {name: _broadcast_arrays(groups.get(name, {}), self._comm) for name in names}
        if self.resumed:
            self.resumed.arrays = groups
        else:
            self.initial_weights = groups["weights"] or None


def trained_on(logdir: str, comm: Communicator) -> str | None:
    """Return on every rank the fingerprint of the data of the run in `logdir`, or None for a new run."""
    store = Store(Path(logdir).expanduser() / "checkpoints")

    def read() -> str | None:
        with os_errors(CheckpointError, "read", store.folder):
            return None if comm.rank else store.data_fingerprint()

    with comm.phase(Phase.RESTORING):
        return comm.broadcast(comm.together(read))


def stored_flags(logdir: Path) -> tuple[Flags, bool]:
    """Return the flags of the last job in a run's folder, if any, and whether it has a checkpoint."""
    store = Store(logdir / "checkpoints")
    with os_errors(CheckpointError, "read", logdir):
        config, found = read_config(logdir), store.newest([], lambda: None)
    if found:  # what is fixed for the life of a run is the checkpoint's, whatever config.json now says
        saved = found.snapshot.settings
        last = {name: value for name, value in config.get("settings", {}).items() if name in vars(saved)}
        config |= {"settings": saved.to_json() | last | saved.to_json(Scope.MODEL, Scope.RUN)}
    with settings_file(logdir / CONFIG):
        return flags_of_run(config, logdir / CONFIG) if config else {}, found is not None


def stored_origins(config: dict[str, Any]) -> dict[str, str]:
    """Return where each setting of a config.json came from, as far as it says."""
    origins = config.get("origins")
    return {name: str(origin) for name, origin in origins.items()} if isinstance(origins, dict) else {}


def is_free(logdir: Path) -> bool:
    """Return whether a folder holds neither a run nor files that a run would replace."""
    with os_errors(CheckpointError, "read", logdir):
        return not any(any(logdir.glob(pattern)) for pattern in (CONFIG, *LOGS, OF_2018, "checkpoints/[!.]*"))


def _broadcast_arrays(arrays: Arrays, comm: Communicator) -> Arrays:
    """Return rank 0's arrays on every rank, sending a piece at a time to spare memory."""
    pieces: defaultdict[int, Arrays] = defaultdict(dict)
    offset = 0
    for name, array in arrays.items():
        pieces[offset // BROADCAST_BYTES][name] = array
        offset += array.nbytes
    received: Arrays = {}
    for number in comm.broadcast(list(pieces)):
        piece = comm.broadcast(pieces[number])
        if comm.rank:
            received.update(piece)
        comm.progress()
    return received if comm.rank else arrays


def read_config(logdir: Path) -> dict[str, Any]:
    """Return the folder's config.json, or an empty dict if it has no sound one of ours."""
    with suppress(DamagedError):
        config = read_json(logdir / CONFIG)
        is_ours = has_format(config, RUN_FORMAT, RUN_VERSION, logdir / CONFIG, CheckpointError)
        if is_ours and isinstance(config.get("settings"), dict) and isinstance(config.get("jobs"), list):
            return config
    return {}


def _refuse_foreign_files(logdir: Path) -> None:
    """Raise if a new run would write over files that are not a run of ours."""
    names = sorted(path.name for pattern in (CONFIG, *LOGS) for path in logdir.glob(pattern))
    if any(logdir.glob(OF_2018)):
        raise CheckpointError(
            f"{logdir} holds a run of the 2018 program, whose logs a new run would replace",
            fix=f"Use another --logdir. To go on from its weights, add --restore_path {logdir}.",
        )
    if names:
        raise CheckpointError(
            f"{logdir} holds files that are not a tfglow run's, and that a run would replace",
            short_list(names),
            fix="Use another --logdir, or move them away.",
        )


def require_same_settings(stored: Flags, fixed: Flags, logdir: Path) -> None:
    """Raise if one of these settings, which are fixed for the life of a run, differs from the stored one."""
    changed = _differences(stored, fixed)
    lines = [f"--{name}: the run has {before!r}, this job {now!r}" for name, (before, now) in changed.items()]
    if lines:
        raise _another_run(logdir, "settings", lines)


def _require_same_data(saved: Snapshot, settings: Settings, data_fingerprint: str, logdir: Path) -> None:
    if saved.data_fingerprint != data_fingerprint:
        line = (
            f"the data: the run has {saved.data_fingerprint} (--data_dir {saved.settings.data_dir!r}), "
            f"this job {data_fingerprint} (--data_dir {settings.data_dir!r})"
        )
        raise _another_run(logdir, "data", [line])


def _another_run(logdir: Path, what: str, differences: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{logdir} holds a run with other {what}",
        *differences,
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


def _move_logs_aside(logdir: Path) -> Path | None:
    """Move an earlier attempt's logs, if there are any, to a new subfolder, and return that."""
    if not (logdir / STEPS).is_file() or not (logdir / STEPS).stat().st_size:
        return None
    attempt = unused_path(logdir / "earlier-attempt")
    attempt.mkdir()
    for pattern in LOGS:  # metrics.jsonl goes last, so that the next job finishes an interrupted move
        for path in list(logdir.glob(pattern)):
            path.rename(attempt / path.name)
    with suppress(FileNotFoundError):
        (attempt / CONFIG).write_bytes((logdir / CONFIG).read_bytes())
    return attempt


def _differences(before: dict[str, Any], now: dict[str, Any]) -> Changes:
    return {name: [before[name], value] for name, value in now.items() if before.get(name, value) != value}
