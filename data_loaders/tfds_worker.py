"""Finds or downloads a dataset with tensorflow-datasets, as a process of its own.

A builder may run TensorFlow, which would claim the GPUs before the rank has pinned one, and its downloads
have no time limit and cannot be cancelled. Started by tfds.py; reports on standard output, in JSON lines.
"""

import itertools
import json
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import filelock

STALL_SECONDS = 60


class Reporter:
    """Sends messages to the parent process, from any thread."""

    def __init__(self) -> None:
        self._pipe, self._lock = os.fdopen(os.dup(1), "w"), threading.RLock()
        os.dup2(2, 1)  # whatever TFDS prints goes to the log
        self._done = self._total = 0  # bytes of downloads

    def send(self, **message: Any) -> None:
        with self._lock:
            print(json.dumps(message), file=self._pipe, flush=True)

    def end(self, **message: Any) -> NoReturn:
        with self._lock:
            self.send(**message)
            os._exit(0)

    def counted(self, blocks: Iterable[bytes], total: int) -> Iterator[bytes]:
        """Yield the blocks of a download, counting their bytes."""
        with self._lock:
            self._total += total
        for block in blocks:
            with self._lock:
                self._done += len(block)
            yield block

    def report_progress(self) -> None:
        """Send a message while bytes arrive or the processor is busy, so that a stall sends none."""
        while True:
            done, busy = self._done, time.process_time()
            time.sleep(0.5)
            if self._done != done or time.process_time() > busy + 0.05:
                self.send(done=self._done, total=max(self._done, self._total))


def main(request: dict[str, Any], connect_seconds: float) -> NoReturn:
    reporter = Reporter()
    threading.Thread(target=reporter.report_progress, daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility

        visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])  # the community's index is online
        tfds.disable_progress_bar()
        _patch_downloader(reporter, connect_seconds)
        builder = _find(tfds, request) or _download(tfds, request, reporter)
        reporter.end(result=_describe(tfds, builder))
    except Exception as error:  # builders are third-party code, and raise anything
        text = str(error).strip()
        if type(error).__name__ == "DatasetNotFoundError":
            guess = "".join(line for line in text.splitlines() if line.startswith("Did you mean"))
            reporter.end(failure="unknown", reason=guess)
        reporter.end(failure="other", reason="\n".join(text.splitlines()[:12]) or repr(error))


def _exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent closes the pipe, or dies
    os._exit(1)


def _find(tfds: Any, request: dict[str, Any]) -> Any:
    for folder in request["search"]:
        if Path(folder, "dataset_info.json").exists():  # the version's own folder was named
            builder = tfds.builder_from_directory(folder)
            if builder.name == re.split("[/:]", request["name"])[0]:
                return builder
        with suppress(tfds.core.registered.DatasetNotFoundError):
            builder = tfds.builder(request["name"], data_dir=folder)
            if builder.is_prepared():
                return builder
    return None


def _download(tfds: Any, request: dict[str, Any], reporter: Reporter) -> Any:
    home = Path(request["target"])
    builder = tfds.builder(request["name"], data_dir=home)
    _image_key(tfds, builder)  # refuse text and sound before downloading them
    if request["is_taken"] and not builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        reporter.end(failure="taken", reason="")
    home.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(home / f".{builder.name}.lock")
    for seconds in itertools.count():
        with suppress(filelock.Timeout):
            lock.acquire(timeout=1)
            break
        reporter.send(waiting=seconds)
    builder = tfds.builder(request["name"], data_dir=home)  # anew, since another process may have finished
    if not builder.is_prepared():
        reporter.send(started=str(home))
        config = tfds.download.DownloadConfig(try_download_gcs=False, manual_dir=request["manual"])
        builder.download_and_prepare(download_config=config)
    return builder


def _patch_downloader(reporter: Reporter, connect_seconds: float) -> None:
    """Give downloads a mirror, time limits and progress.

    TFDS has no option for any of them, so this replaces a private function, and pyproject.toml pins TFDS.
    The pin also keeps a release in which TFDS's cloud bucket is off, for which there is no option either.
    """
    from tensorflow_datasets.core.download import downloader

    open_url = downloader._open_url

    @contextmanager
    def open_with_limits(url: str, **options: Any) -> Iterator[Any]:
        mirror = os.environ.get("TFGLOW_MIRROR")
        if mirror:
            url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
        failure = {"failure": "download", "url": url}
        # A timer, since no socket option bounds a name lookup or a host of many addresses.
        deadline = threading.Timer(connect_seconds, reporter.end, kwargs=failure | {"reason": "no answer"})
        deadline.start()
        try:
            with open_url(url, timeout=STALL_SECONDS, **options) as (response, blocks):
                deadline.cancel()
                yield response, reporter.counted(blocks, int(response.headers.get("Content-Length", 0)))
        except Exception as error:
            reporter.end(**failure, reason=_root_cause(error))

    socket.setdefaulttimeout(STALL_SECONDS)  # for FTP, where TFDS drops the timeout
    downloader.MAX_RETRIES = 3  # its ten outlast the deadline, and so would hide the cause
    downloader._open_url = open_with_limits


def _root_cause(error: BaseException) -> str:
    cause = error.__cause__ or error.__context__
    if cause:
        return _root_cause(cause)
    return getattr(error, "strerror", None) or str(error)


def _describe(tfds: Any, builder: Any) -> dict[str, Any]:
    info, image = builder.info, _image_key(tfds, builder)
    classes = {
        k: f for k, f in info.features.items() if isinstance(f, tfds.features.ClassLabel) and f.num_classes
    }
    label = "label" if "label" in classes else next(iter(classes), "")
    return {
        "name": builder.name,
        "file_format": info.file_format.value if info.file_format else "tfrecord",
        "files": {name: [os.fspath(path) for path in split.filepaths] for name, split in info.splits.items()},
        "counts": {name: split.num_examples for name, split in info.splits.items()},
        "image_key": image,
        "shape": list(info.features[image].shape),
        "label_key": label,
        "classes": list(classes[label].names) if label else [],
    }


def _image_key(tfds: Any, builder: Any) -> str:
    features = builder.info.features
    keys = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    if not keys:
        raise ValueError(f"it has no images, only {', '.join(features.keys())}")
    return "image" if "image" in keys else keys[0]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), float(sys.argv[2]))
