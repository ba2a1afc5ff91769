"""Sums of gradients over the ranks, which run in the background and may travel as float16."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import tensorflow as tf

from tfglow.engine.graphs import Program
from tfglow.training.optimizer import Tensors

MAX_SUMS_AT_ONCE = 8
# For float16, each tensor is scaled by a power of two that should bring its largest value to about 2^6. If
# the ranks' largest values then add up to between 1 and 2^15, no partial sum overflowed, and only values
# under 2^-25 of that total became zero.
AIMED_EXPONENT, MIN_SCALED, MAX_SCALED = 6, 1.0, 2.0**15
MAX_EXPONENT = 120  # so that a scale and its reciprocal are normal float32 numbers


class Ranks(Protocol):
    rank: int
    size: int

    def sum(self, tensors: Sequence[Any], name: str) -> list[Any]:
        """Return each tensor summed over the ranks."""

    def broadcast(self, numbers: list[float]) -> list[float]:
        """Return rank 0's numbers."""


class Allreduce:
    """Each method starts a sum, and returns a function that waits for its result."""

    def __init__(self, ranks: Ranks, xla: bool) -> None:
        self._ranks = ranks
        self._programs: dict[str, Program] = {}
        self._threads = ThreadPoolExecutor(MAX_SUMS_AT_ONCE, "tfglow-allreduce")
        self._compress, self._decompress = Program(compress, xla), Program(decompress, xla)

    def start(self, tensors: Tensors, name: str) -> Callable[[], Tensors]:
        # Horovod tells sums apart by their names in a graph: called eagerly, they would all have one name.
        if name not in self._programs:
            self._programs[name] = Program(partial(self._sum, name))
        calling = threading.Event()

        def call() -> Tensors:
            calling.set()
            return self._programs[name](tensors)

        # The call blocks, hence the thread. It must come before the caller's next program, as on a GPU it
        # waits for all the work that was queued before it.
        future = self._threads.submit(call)
        calling.wait()
        return future.result

    def _sum(self, name: str, tensors: Tensors) -> Tensors:
        keys = sorted(tensors)
        return dict(zip(keys, self._ranks.sum([tensors[key] for key in keys], name), strict=True))

    def start_float16(self, tensors: Tensors, expected: Tensors, name: str) -> Callable[[], Tensors]:
        """Start a sum that travels as float16. A sum for which its scale was unfit comes back as NaN.

        `expected` holds tensors of about the sums' magnitudes. It is the same on all ranks, so that they need
        not agree on scales first.
        """
        halves, scales, peaks = self._compress(
            tensors, {each: tf.convert_to_tensor(expected[each]) for each in tensors}
        )
        sums, bounds = self.start(halves, f"{name}_float16"), self.start({"peaks": peaks}, f"{name}_peaks")
        return lambda: self._decompress(sums(), scales, bounds()["peaks"])


def peak(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.abs(tensor))


def compress(tensors: Tensors, expected: Tensors) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
    """Return the tensors as scaled float16, then their scales and largest magnitudes, sorted by name."""
    names = sorted(tensors)
    exponents = tf.round(tf.math.log(tf.stack([peak(expected[name]) for name in names])) / tf.math.log(2.0))
    powers = tf.constant([2.0**n for n in range(-MAX_EXPONENT, MAX_EXPONENT + 1)])  # exact, unlike pow
    exponents = tf.where(tf.math.is_nan(exponents), 0.0, exponents)
    wanted = tf.clip_by_value(AIMED_EXPONENT - exponents, -MAX_EXPONENT, MAX_EXPONENT)
    scales = tf.gather(powers, tf.cast(wanted, tf.int64) + MAX_EXPONENT)
    halves = {name: tf.cast(tensors[name] * scales[place], tf.float16) for place, name in enumerate(names)}
    return halves, scales, tf.stack([peak(tensors[name]) for name in names])


def decompress(halves: Tensors, scales: tf.Tensor, bounds: tf.Tensor) -> Tensors:
    """Undo `compress` on sums. `bounds` are the sums of the ranks' largest magnitudes."""
    scaled = bounds * scales
    large_enough = (scaled >= MIN_SCALED) | (bounds < 2.0**-MAX_EXPONENT)
    factors = tf.where(large_enough & (scaled <= MAX_SCALED), 1 / scales, float("nan"))
    return {
        name: tf.cast(halves[name], tf.float32) * factors[place] for place, name in enumerate(sorted(halves))
    }
