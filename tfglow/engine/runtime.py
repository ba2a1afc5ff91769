"""The process: where it caches, how it starts TensorFlow, and TensorFlow's numeric switches."""

import ctypes
import gc
import io
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tfglow.engine import xla

_claimed = False


def cache_dir() -> Path:
    """Return the folder for indexes, converted datasets, compiled programs and wheels. It may not exist."""
    if chosen := os.environ.get("TFGLOW_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tfglow"


def claim_process() -> None:
    """Tune the whole process for our work. For our commands only: never for a user's program."""
    global _claimed
    _claimed = True
    _keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # a command holds it back while it imports


def start_tensorflow(verbose: bool = False) -> None:
    """Import TensorFlow without its start-up noise. Creates no device, so a GPU can still be pinned."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    xla.configure(cache_dir() if _claimed else None)
    if not _claimed:
        # Having freed one large block, glibc keeps smaller ones, and need not fault each tensor in afresh.
        bytes(2**25 - 2**16)
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with nullcontext() if verbose else muted_stderr(), lean_import("keras", "scipy", "h5py"):
        import tensorflow as tf
    if not verbose:
        tf.get_logger().setLevel(logging.ERROR)
    if _claimed:  # it takes a quarter of the time that building our graphs does
        tf.debugging.disable_traceback_filtering()


@contextmanager
def lean_import(*unused: str) -> Iterator[None]:
    """In a claimed process, import without these optional modules, and without collecting garbage."""
    if not _claimed:
        yield
        return
    hidden = [name for name in unused if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            sys.modules.pop(name, None)


def _keep_freed_memory() -> None:
    """Stop glibc from handing each freed tensor back to the kernel, only to fault it in again."""
    if any(name.startswith("MALLOC_") for name in os.environ):
        return
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with suppress(OSError, AttributeError):  # another C library
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_threshold, 2**25), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Hold back what native code writes to standard error, and show it only if the block fails."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            with suppress(OSError):
                os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Stop recent GPUs from rounding float32 products to TF32: for encoding, decoding and figures."""
    import tensorflow as tf

    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
