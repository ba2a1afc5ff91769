"""The loop over a level's stacked steps, and its backward pass.

The forward loop records each step's input and the results of its convolutions. The backward loop runs the
same Python again under a gradient tape, with those results replayed instead of computed. So whatever a step
is made of, TensorFlow derives its gradient, and only its cheap operations run twice.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tfglow.engine.scan import Table, scan
from tfglow.engine.weights import is_tensor
from tfglow.errors import UsageError
from tfglow.tfops import Tensor, on_gpu

T = TypeVar("T")
Apply = Callable[[Any, Tensor, Tensor | None], tuple[Tensor, Tensor]]  # (a step, z, context) -> (z, log_det)


# Recording and replaying


class Cost(NamedTuple):
    """The cost, for each image, of an operation whose result can be recorded."""

    channels: int  # of its result
    flops: int
    cheap: bool = False  # a GPU computes it again sooner than it stores and loads the result


@dataclass
class Recording:
    """The results of the costly operations in a block of code, in order."""

    values: list[Any] = field(default_factory=list)
    most_channels: float = math.inf  # a wider result is not recorded, and so is computed again
    replaying: bool = False
    costs: list[Cost] = field(default_factory=list)  # all that were met, recorded or not


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def using(recording: T) -> Iterator[T]:
    """Record into `recording`, or replay from it, inside this block. With None, do neither."""
    token = _recording.set(recording)  # type: ignore[arg-type]
    try:
        yield recording
    finally:
        _recording.reset(token)


def recorded(work: Callable[[], T], cost: Cost | None = None) -> T:
    """Return `work()`, or during a replay the result that it had when it was recorded."""
    recording = _recording.get()
    if recording is None:
        return work()
    if cost is not None:
        recording.costs.append(cost)
        if cost.channels > recording.most_channels or (cost.cheap and on_gpu()):
            return work()
    if recording.replaying:
        return recording.values.pop(0)
    recording.values.append(work())
    return recording.values[-1]


def is_recording() -> bool:
    """Return True in a forward pass that is differentiated only through its replay."""
    recording = _recording.get()
    return recording is not None and not recording.replaying


# The loop


def run_steps(
    apply: Apply, steps: Any, z: Tensor, context: Tensor | None, store: bool, last_first: bool = False
) -> tuple[Tensor, Tensor]:
    """Pass `z` through `apply(step, z, context)` for each of the stacked steps, and sum the log-determinants.

    `store` keeps the networks' hidden activations for the backward pass. The value and the gradient each
    take one graph loop, so the graph does not grow with the depth. Higher derivatives unroll the steps.
    """
    loop = _Loop(apply, steps, store, last_first, contexts=int(context is not None))
    weights = [leaf for leaf in tf.nest.flatten(steps) if is_tensor(leaf)]
    inputs = [tf.convert_to_tensor(each) for each in (z, context, *weights) if each is not None]
    return loop.run(*inputs)


@dataclass
class _Loop:
    """The differentiable loop. Its inputs are one flat list: z, the context if any, the stacked weights."""

    apply: Apply
    structure: Any
    store: bool
    last_first: bool
    contexts: int

    def run(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        @tf.custom_gradient
        def differentiable(*inputs: Tensor) -> tuple[tuple[Tensor, Tensor], Callable[..., Any]]:
            z, log_det, memory = recorded(lambda: self._forward(_detached(inputs)))
            return (z, log_det), partial(self._gradient, inputs, memory)

        return tuple(differentiable(*inputs))

    def _gradient(self, inputs: Sequence[Tensor], memory: Table, *upstream: Tensor) -> list[Any]:
        """Run the backward loop, and give its result a derivative: the recorded values have none."""
        count = len(inputs)
        connected: list[int] = []

        @tf.custom_gradient
        def differentiable(*arguments: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
            constants = _detached(arguments)
            gradients = self._backward(constants[:count], memory, *constants[count:])
            connected.extend(place for place, each in enumerate(gradients) if each is not None)

            def second_order(*directions: Tensor) -> list[Any]:
                with tf.GradientTape() as outer:
                    outer.watch(arguments)
                    with tf.GradientTape() as inner:
                        inner.watch(arguments)
                        results = self._unrolled(arguments[:count])
                    sources = [arguments[place] for place in connected]
                    first = inner.gradient(results, sources, arguments[count:], "zero")
                return outer.gradient(first, list(arguments), list(directions))

            return [gradients[place] for place in connected], second_order

        # Fresh tensors, as a tape would add up the derivatives of two arguments that are the same one.
        found = differentiable(*map(tf.identity, (*inputs, *upstream)))
        by_place = dict(zip(connected, tf.nest.flatten(found), strict=True))
        return [by_place.get(place) for place in range(count)]

    def _forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Table]:
        z, context, weights = self._parts(inputs)

        def body(carried: list[Tensor], step: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (z,) = carried
            with using(Recording(most_channels=self._most_channels(z))) as recording:
                result, log_det = self._step(z, context, step)
            if log_det.shape.rank < 2:  # a value for each image, and not for each place
                log_det += _zero_for_each(z)
            return [result], [log_det, z, *recording.values]

        (z,), memory = scan(
            body, [z], weights, reverse=self.last_first, most_packed=2 * (z.shape.num_elements() or 0)
        )
        return z, tf.reduce_sum(memory.column(0), 0), memory

    def _backward(self, inputs: Sequence[Tensor], memory: Table, d_z: Tensor, d_log_det: Tensor) -> list:
        """Return the gradient of each input, or None for a weight that no step reads."""
        like, context, weights = self._parts(inputs)
        unread: set[int] = set()

        def body(carried: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            d_z, *d_context = carried
            step, (_, z, *values) = rows[: len(weights)], rows[len(weights) :]
            replay = Recording(values, self._most_channels(z), replaying=True)
            given = [tf.identity(each) for each in context]
            with tf.GradientTape(watch_accessed_variables=False) as tape, using(replay):
                tape.watch([z, given, step])
                result, log_det = self._step(z, given, step)
                log_det += tf.zeros_like(d_log_det)
            d_z, d_given, d_step = tape.gradient([result, log_det], [z, given, step], [d_z, d_log_det])
            if d_z is None:  # a ForwardAccumulator keeps tapes from recording, and would take this for zero
                raise UsageError("Glow has no forward-mode derivatives", fix="Use tf.GradientTape.")
            unread.update(place for place, each in enumerate(d_step) if each is None)
            d_context = [
                old if new is None else old + new for old, new in zip(d_context, d_given, strict=True)
            ]
            return [d_z, *d_context], [tf.convert_to_tensor(each) for each in d_step if each is not None]

        carried = [tf.ensure_shape(d_z, like.shape), *map(tf.zeros_like, context)]
        carried, table = scan(body, carried, weights, memory, reverse=not self.last_first)
        read = [place for place in range(len(weights)) if place not in unread]
        d_weights = {place: table.column(number) for number, place in enumerate(read)}
        return [*carried, *map(d_weights.get, range(len(weights)))]

    def _unrolled(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        z, context, weights = self._parts(inputs)
        log_det = _zero_for_each(z)
        steps = list(zip(*map(tf.unstack, weights), strict=True))
        with using(None):
            for step in reversed(steps) if self.last_first else steps:
                z, change = self._step(z, context, step)
                log_det += change
        return z, log_det

    def _step(self, z: Tensor, context: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        remaining = iter(weights)
        step = tf.nest.map_structure(
            lambda leaf: next(remaining) if is_tensor(leaf) else leaf, self.structure
        )
        return self.apply(step, z, context[0] if context else None)

    def _parts(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        return inputs[0], list(inputs[1 : 1 + self.contexts]), list(inputs[1 + self.contexts :])

    def _most_channels(self, z: Tensor) -> float:
        """Return the widest result to record. One no wider than z is cheap, so it is always recorded."""
        return math.inf if self.store else z.shape[-1]


def _detached(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Stop the gradients, so that a tape does not record the loop as well."""
    return [tf.stop_gradient(each) for each in tensors]


def _zero_for_each(z: Tensor) -> Tensor:
    return tf.zeros(tf.shape(z)[:1] if z.shape[0] is None else z.shape[:1], z.dtype)
