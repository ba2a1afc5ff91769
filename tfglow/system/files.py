"""Files: atomic writes, format headers, text, and the operating system's errors as ours."""

import errno
import json
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tfglow import __version__
from tfglow.errors import ClusterError, DataError, TfglowError, UsageError, short_list

T = TypeVar("T")

PARTIAL = ".tfglow-partial-"  # starts the name of a file or folder that is not complete yet
TRANSIENT_ERRORS = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN}
RETRY_SECONDS = (0.1, 0.4, 1.5, 3.0)

_FIXES = {
    errno.ENOSPC: "The disk is full. Free some space, then run the same command again.",
    errno.EDQUOT: "The disk quota is used up. Free some space, then run the same command again.",
    errno.EFBIG: "Raise the limit on the size of files (ulimit -f), or use another file system.",
    errno.EROFS: "The file system is read-only. Use a folder that can be written.",
    errno.EACCES: "Change its permissions, or use another folder.",
    errno.EPERM: "Change its permissions, or use another folder.",
}


@contextmanager
def os_errors(
    kind: type[TfglowError], action: str, path: object, *details: str, fix: str = ""
) -> Iterator[None]:
    """Turn an OSError into `kind("cannot ACTION PATH: cause")`.

    A transient error of network storage becomes a ClusterError instead, which `tfglow launch` restarts.
    """
    try:
        yield
    except BrokenPipeError:  # standard output was closed, which says nothing about `path`
        raise
    except OSError as error:
        summary = f"cannot {action} {path}: {error.strerror or error}"
        if error.errno in TRANSIENT_ERRORS:
            raise ClusterError(summary, *details, fix="Check the storage, then try again.") from error
        fix = fix or _FIXES.get(error.errno or 0, "Check the path and its storage.")
        raise kind(summary, *details, fix=fix) from error


def with_retries(read: Callable[[], T]) -> T:
    """Call `read`, and call it again for a few seconds while it fails with a transient error."""
    for seconds in RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno not in TRANSIENT_ERRORS:
                raise
        time.sleep(seconds)
    return read()


def decode_text(data: bytes) -> tuple[str, str]:
    """Return the text in UTF-8, UTF-16 or Windows-1252 bytes, and the name of the encoding used."""
    import ftfy  # slow to import

    text, encoding = ftfy.guess_bytes(data)
    return text.removeprefix("\N{BYTE ORDER MARK}"), encoding


def strict_json(value: Any) -> str:
    """Return one line of JSON, with null for NaN and infinity, which strict parsers refuse."""
    text = json.dumps(value, default=lambda number: number.item())
    return json.dumps(json.loads(text, parse_constant=lambda _: None))


# Atomic writes


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds. Missing folders are made.

    A `durable` file also survives a power cut, at the cost of two flushes to the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL + uuid.uuid4().hex)
    try:
        with partial.open("w+b") as file:
            yield file
        if durable:
            sync(partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staged_files(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder whose files move into `folder` if the block succeeds. Other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as staging:
        yield Path(staging)
        written = [path for path in Path(staging).rglob("*") if path.is_file()]
        for path in written:
            sync(path)
        for path in written:
            target = folder / path.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)


def unused_path(path: Path) -> Path:
    """Return `path`, or `path-2`, `path-3`... if it is taken."""
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


# Outputs that the user names


def refuse_to_replace(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise UsageError if any of these paths exists, unless `overwrite`. Call it before doing the work."""
    existing = [] if overwrite else [path for path in paths if os.path.lexists(path)]
    if existing:
        raise UsageError(
            f"{short_list(existing)} {'exists' if len(existing) == 1 else 'exist'}",
            fix="Choose another name, or add --overwrite (in Python, overwrite=True).",
        )


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raise UsageError unless a file may be written at `path`. Call it before doing the work."""
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder", fix="Give the name of a file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file", fix="Give the name of a file.")
    refuse_to_replace([path], overwrite)
    _check_writable(path, path.parent)


def check_output_folder(path: Path, overwrite: bool) -> None:
    """Raise UsageError unless files may be written in the folder `path`."""
    if os.path.lexists(path) and not os.path.isdir(path):
        raise UsageError(f"{path} is a file, not a folder", fix="Choose another name.")
    _check_writable(path, path)
    with os_errors(UsageError, "write", path):
        if path.is_dir() and any(path.iterdir()) and not overwrite:
            fix = "Choose another folder, or add --overwrite (in Python, overwrite=True)."
            raise UsageError(f"{path} is not empty", fix=fix)


def _check_writable(path: Path, folder: Path) -> None:
    nearest = next(above for above in (folder, *folder.absolute().parents) if os.path.lexists(above))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UsageError(
            f"{path} cannot be written: {nearest} is not a writable folder", fix="Choose another place."
        )


# Format headers


def format_header(name: str, version: int) -> dict[str, Any]:
    """Return the keys with which the JSON of each of our formats starts."""
    return {"format": name, "version": version}


def has_format(content: Any, name: str, newest: int, path: Path, kind: type[TfglowError] = DataError) -> bool:
    """Return whether parsed JSON has the header of this format. Raise `kind` for a version we cannot read."""
    if not isinstance(content, Mapping) or content.get("format") != name:
        return False
    version = content.get("version")
    if isinstance(version, int) and version > newest:
        raise kind(
            f"{path} has a newer format: {name} version {version}",
            f"written by {content.get('written_by', 'a later tfglow')}; "
            f"tfglow {__version__} reads up to version {newest}",
            fix="Upgrade tfglow.",
        )
    return True
