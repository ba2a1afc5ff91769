"""A run's logs: JSON lines, sample grids, TensorBoard's events and the profile.

Resuming cuts them back to the checkpoint, so each step appears exactly once. A log that fails gives a
warning, and training goes on.
"""

import io
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from tfglow.config.own_code import Callback
from tfglow.data_loaders.shards.records import FOOTER, HEADER, BadRecord, checksum, frame, payload_length
from tfglow.engine.runtime import start_tensorflow
from tfglow.images.pictures import displayable, write_picture
from tfglow.system.files import strict_json, sync, unused_path
from tfglow.system.progress import tell

Record = Mapping[str, Any]

STEPS, EPOCHS, VALIDATIONS = "metrics.jsonl", "train.txt", "test.txt"
PREVIEWS = "previews.jsonl"
KINDS = {STEPS: "step", EPOCHS: "epoch", VALIDATIONS: "validation", PREVIEWS: "preview"}  # of their records
STEPS_BEFORE_PROFILE = 2  # the first ones compile and allocate
EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.tfglow")
STEP_CURVES = {
    "bits_x": "bits_per_dim/train",
    "loss": "loss/train",
    "lr": "optimizer/learning_rate",
    "grad_norm": "optimizer/gradient_norm",
    "skipped_steps": "optimizer/skipped_steps",
    "images_per_second": "speed/images_per_second",
    "data_wait": "speed/share_waiting_for_data",
    "rank_wait": "speed/share_waiting_for_ranks",
    "slowest_ratio": "speed/slowest_rank_over_median",
}
VALIDATION_CURVES = {
    "bits_x": "bits_per_dim/validation",
    "bits_x_ema": "bits_per_dim/validation_averaged_weights",
    "loss": "loss/validation",
}
CLASSIFIER_CURVES = {"bits_y": "classifier/validation_bits", "pred_loss": "classifier/validation_error"}

_failed_actions: set[str] = set()


@contextmanager
def warn_on_failure(action: str) -> Iterator[None]:
    """Turn any failure of work beside training into a warning. It is given once for each action."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        if action not in _failed_actions:
            _failed_actions.add(action)
            tell(f"warning: cannot {action}: {cause}. Training goes on without it.")


class Logs:
    """What the loop reports to. It writes nothing until it is opened, which only rank 0 does."""

    def __init__(self) -> None:
        self.callbacks: Sequence[Callback] = ()
        self.last_found = 0  # the last step that an earlier job logged, before the log was cut back
        self._failed_callbacks: set[int] = set()
        self._logdir: Path | None = None
        self._texts: dict[str, JsonLines] = {}
        self._events: EventWriter | None = None
        self._validation_curves = VALIDATION_CURVES
        self.may_write: Callable[[], bool] = lambda: True  # false once another job has taken the folder

    def open(self, logdir: Path, step: int, header: Record, has_classifier: bool) -> None:
        """Go on from `step`. `header` is the first line of train.txt and test.txt."""
        self._logdir = logdir
        headers = {STEPS: None, EPOCHS: header, VALIDATIONS: header}
        if (logdir / PREVIEWS).exists():  # a short run never has one
            headers[PREVIEWS] = None
        for name, first_line in headers.items():
            with warn_on_failure(f"write {logdir / name}"):
                self._texts[name] = JsonLines(logdir / name, step, first_line)
                self.last_found = max(self.last_found, self._texts[name].last_found)
        with warn_on_failure(f"write in {logdir / 'tensorboard'}"):
            self._events = EventWriter(logdir / "tensorboard", step)
        if has_classifier:
            self._validation_curves = VALIDATION_CURVES | CLASSIFIER_CURVES

    def result(self, line: str) -> None:
        """Print a figure or a path on standard output."""
        if self._logdir:
            tell(line, sys.stdout)

    def step(self, record: Record) -> None:
        self._add(STEPS, record, STEP_CURVES)

    def epoch(self, record: Record) -> None:
        self._add(EPOCHS, record, {})

    def validation(self, record: Record) -> None:
        self._add(VALIDATIONS, record, self._validation_curves)

    def samples(
        self, step: int, epoch: int | str, grids: Sequence[np.ndarray], temperatures: Sequence[float]
    ) -> None:
        if not self.may_write():
            return
        if self._logdir:
            with warn_on_failure(f"write samples in {self._logdir}"):
                for index, grid in enumerate(grids):
                    write_picture(self._logdir / f"epoch_{epoch}_sample_{index}.png", grid)
        if self._events:
            with warn_on_failure(f"write {self._events.path}"):
                self._events.pictures(step, [f"samples/temperature_{t:.2f}" for t in temperatures], grids)

    def preview(self, record: Record, grid: np.ndarray | None) -> Path | None:
        """Log a preview's figure, and return the file of its grid, if that was written."""
        if self._logdir is None or not self.may_write():
            return None
        with warn_on_failure(f"write a preview in {self._logdir}"):
            if PREVIEWS not in self._texts:
                self._texts[PREVIEWS] = JsonLines(self._logdir / PREVIEWS, record["step"], None)
            self._add(PREVIEWS, record, {"bits_x": "bits_per_dim/preview"})
            if grid is not None:
                path = self._logdir / f"preview_step_{record['step']}.png"
                write_picture(path, grid)
                return path
        return None

    def sync(self) -> None:
        """Flush the logs to the disk, so that a power cut leaves no gap before the next checkpoint."""
        for log in *self._texts.values(), self._events:
            if log:
                with warn_on_failure(f"write {log.path}"), suppress(FileNotFoundError):
                    sync(log.path)

    def _add(self, name: str, record: Record, curves: Mapping[str, str]) -> None:
        if not self.may_write():
            return
        record = {**record, "kind": KINDS[name]}
        text = self._texts.get(name)
        if text:
            if record["step"] <= text.last_step:  # an earlier job has logged it
                return
            with warn_on_failure(f"write {text.path}"):
                text.append(record)
        values = {tag: record[key] for key, tag in curves.items() if record.get(key) is not None}
        if self._events and values:
            with warn_on_failure(f"write {self._events.path}"):
                self._events.scalars(record["step"], values)
        if self._logdir:
            self._call_back(strict_json(record))

    def _call_back(self, line: str) -> None:
        """Give each callback its own copy of a record. One that fails is named once, and called again."""
        for number, callback in enumerate(self.callbacks):
            try:
                callback(json.loads(line))
            except (Exception, SystemExit) as error:
                if number not in self._failed_callbacks:
                    self._failed_callbacks.add(number)
                    name = getattr(callback, "__name__", type(callback).__name__)
                    tell(f"warning: the callback {name} raised {error!r}. Training goes on.")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Return the records of a log, without its header and any torn line. A missing log has none."""
    records = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                record = json.loads(line)
                if "step" in record:
                    records.append(record)
    return records


class JsonLines:
    """A file with one JSON object a line. Opening it drops what follows `step`, and any torn line."""

    def __init__(self, path: Path, step: int, header: Record | None) -> None:
        self.path, self.last_step, self.last_found = path, -1, 0
        path.touch()
        end, last_line = self._last_line(step) if step else (0, b"")
        if step and not end and not self._is_ours():
            aside = path.rename(unused_path(path.with_name(f"damaged-{path.name}")))
            tell(f"warning: {path} is not a log of this run; set aside as {aside}")
            path.touch()
        elif end < path.stat().st_size:
            os.truncate(path, end)
        if end and not last_line.endswith(b"\n"):
            _append(path, b"\n")
        elif not end and header:
            self.append(header)

    def append(self, record: Record) -> None:
        self.last_step = record.get("step", self.last_step)
        _append(self.path, strict_json(record).encode() + b"\n")

    def _last_line(self, step: int) -> tuple[int, bytes]:
        """Return the end offset and the bytes of the last line that belongs to `step` or before."""
        found = 0, b""
        with self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError, AttributeError, TypeError):
                    line_step = json.loads(line).get("step", self.last_step)
                    self.last_found = max(self.last_found, line_step)
                    if line_step <= step:
                        found, self.last_step = (file.tell(), line), line_step
        return found

    def _is_ours(self) -> bool:
        with self.path.open("rb") as file:
            return b'{"'.startswith(file.read(2))


class EventWriter:
    """Writes a TensorBoard event file for this job, after cutting the earlier jobs' files back to `step`.

    `tf.summary` needs the optional tensorboard package, and cannot cut a file.
    """

    def __init__(self, folder: Path, step: int) -> None:
        start_tensorflow()
        from tensorflow.core.util.event_pb2 import Event

        self._event, self._first_step, self._pictured_step = Event, step + 1, -1
        earlier = sorted(path for path in folder.glob("*") if EVENT_FILE.fullmatch(path.name))
        for path in reversed(earlier):
            if self._cut(path, step):
                break
        # TensorBoard reads files in the order of their names, and the last host's clock may be ahead.
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        self.path = folder / f"events.out.tfevents.{stamp}.tfglow"

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, [{"tag": tag, "simple_value": float(value)} for tag, value in values.items()])

    def pictures(self, step: int, tags: Sequence[str], grids: Sequence[np.ndarray]) -> None:
        if step > self._pictured_step:
            self._write(
                step, [{"tag": tag, "image": _image(grid)} for tag, grid in zip(tags, grids, strict=True)]
            )

    def _write(self, step: int, values: list[Record]) -> None:
        events: list[Record] = [{"step": step, "summary": {"value": values}}]
        if not self.path.exists() or not self.path.stat().st_size:
            self.path.parent.mkdir(exist_ok=True)
            # START makes a TensorBoard that is already running forget the steps that are done again.
            restart = {"step": self._first_step, "session_log": {"status": "START"}}
            events = [{"file_version": "brain.Event:2"}, restart, *events]
        records = [self._event(wall_time=time.time(), **event).SerializeToString() for event in events]
        _append(self.path, b"".join(map(frame, records)))

    def _cut(self, path: Path, step: int) -> bool:
        """Drop what follows `step`. Return whether any figure is left."""
        end, has_figures = 0, False
        with path.open("rb") as file:
            for record in _records(file):
                event = self._event.FromString(record)
                if event.HasField("summary"):
                    if event.step > step:
                        break
                    end, has_figures = file.tell(), True
                    if event.summary.value[0].HasField("image"):
                        self._pictured_step = event.step
        if not has_figures:
            path.unlink()
        elif end < path.stat().st_size:
            os.truncate(path, end)
        return has_figures


class Profiler:
    """Records `steps` steps of a job, after the first few, for TensorBoard's profile tab."""

    def __init__(self, logdir: str, steps: int) -> None:
        self._folder = Path(logdir).expanduser() / "tensorboard"
        self._steps, self._seen, self._recording = steps, 0, False

    def step_done(self) -> None:
        import tensorflow as tf

        self._seen += 1
        if self._steps and self._seen == STEPS_BEFORE_PROFILE:
            with warn_on_failure(f"record a profile in {self._folder}"):
                tf.profiler.experimental.start(str(self._folder))
                self._recording = True
        elif self._seen == STEPS_BEFORE_PROFILE + self._steps:
            self.close()

    def close(self) -> None:
        import tensorflow as tf

        if self._steps and self._seen <= STEPS_BEFORE_PROFILE:
            tell(f"warning: --profile_steps recorded no step: it skips the first {STEPS_BEFORE_PROFILE}")
        if self._recording:
            self._recording = False
            with warn_on_failure(f"record a profile in {self._folder}"):
                tf.profiler.experimental.stop()
                tell(f"profile: {self._folder / 'plugins' / 'profile'}")
                tell("TensorBoard shows it after: pip install tensorboard-plugin-profile")


def _append(path: Path, data: bytes) -> None:
    """Append all of `data` or none: half a record would spoil those that follow it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def _image(grid: np.ndarray) -> Record:
    png, picture = io.BytesIO(), Image.fromarray(displayable(grid))
    picture.save(png, "PNG", compress_level=1)
    shape = {"height": picture.height, "width": picture.width, "colorspace": len(picture.getbands())}
    return {**shape, "encoded_image_string": png.getvalue()}


def _records(file: BinaryIO) -> Iterator[bytes]:
    """Yield the records up to the end, or up to one that a crash has torn."""
    with suppress(BadRecord):
        while True:
            record = file.read(payload_length(file.read(HEADER.size)))
            if file.read(FOOTER.size) != FOOTER.pack(checksum(record)):
                return
            yield record
