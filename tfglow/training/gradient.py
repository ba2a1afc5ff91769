"""The gradient of a micro-batch's loss, cut between the levels into programs that run one after another.

The first runs the whole model forward, and backward through the top levels; the second and the first level
then each go backward in a program of their own. Those two have most of the products and few of the weights,
so the ranks sum one program's gradients while the next one runs. One rank alone needs no cut.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from tfglow.engine import step_loop
from tfglow.engine.compute import Compute
from tfglow.engine.graphs import tensors_in
from tfglow.model import Glow, Losses, State

LOSSES = "losses"  # their key among the sums

Sums = dict[str, tf.Tensor]
Memory = tuple[State | None, list]  # a level's input, and the results that it recorded


class MicroBatch(NamedTuple):
    images: tf.Tensor
    labels: tf.Tensor
    noise: tf.Tensor
    shares: tf.Tensor  # of the global batch; 0 for the repeats that fill the last micro-batch


class Gradient:
    """The programs of one model's gradient. `cuts` levels, from the first, have a program of their own."""

    def __init__(self, glow: Glow, cuts: int, store: bool, bfloat16: bool) -> None:
        self._glow, self._cuts, self._store, self._bfloat16 = glow, cuts, store, bfloat16

    def top(self, batch: MicroBatch, factors: Any) -> tuple[Sums, list, list[Memory]]:
        """Return the top levels' sums, the gradient at the last cut, and each lower level's memory."""
        recording = step_loop.Recording()
        states: list[State | None] = [None]
        memory: list[Memory] = []

        def cut(state: State) -> None:
            if len(memory) < self._cuts:
                memory.append((states[-1], recording.values))
                states.append(state)
                recording.values = []
            if state is states[-1] and len(memory) == self._cuts:
                below_the_last_cut.close()
                tape.watch(tensors_in(state))

        with tf.GradientTape() as tape, ExitStack() as below_the_last_cut:
            if self._cuts:
                below_the_last_cut.enter_context(tape.stop_recording())
                below_the_last_cut.enter_context(step_loop.using(recording))
            losses = self._losses(batch, factors, cut)
            loss = tf.reduce_sum(losses.loss * batch.shares)
        d_state, gradients = tape.gradient(loss, [tensors_in(states[-1]), self._glow.store.trained])
        sums = {LOSSES: tf.reduce_sum(tf.stack(losses) * batch.shares, 1)} | _connected(gradients)
        return sums, d_state, memory

    def level(self, batch: MicroBatch, factors: Any, memory: Memory, d_after: list) -> tuple[Sums, list]:
        """Replay one level. Return its sums, and the gradient at its input."""
        state, values = memory
        with tf.GradientTape() as tape, step_loop.using(step_loop.Recording(list(values), replaying=True)):
            tape.watch(tensors_in(state))
            if state is None:
                after = self._first_level(batch, factors)
            else:
                compute = Compute(self._store, self._bfloat16, factors)
                after = self._glow.levels[len(state.latents)].forward(state, compute)
        sources = [tensors_in(state), self._glow.store.trained]
        d_state, gradients = tape.gradient(tensors_in(after), sources, d_after)
        return _connected(gradients), d_state

    def _first_level(self, batch: MicroBatch, factors: Any) -> State:
        """Run the loss only as far as the end of the first level, so that its start is written once."""
        reached = []

        def stop(state: State) -> None:
            reached.append(state)
            raise _FarEnough

        with suppress(_FarEnough):
            self._losses(batch, factors, stop)
        return reached[0]

    def _losses(self, batch: MicroBatch, factors: Any, between_levels: Callable[[State], None]) -> Losses:
        compute = _Pausing(self._store, self._bfloat16, factors, call=between_levels)
        return self._glow.pixel_losses(batch.images, batch.noise, batch.labels, compute)


class _FarEnough(Exception):
    pass


@dataclass(frozen=True)
class _Pausing(Compute):
    call: Callable[[Any], None] = field(kw_only=True)

    def after_level(self, state: Any) -> Any:
        self.call(state)
        return state


def _connected(gradients: Mapping[str, tf.Tensor | None]) -> Sums:
    return {name: tf.convert_to_tensor(each) for name, each in gradients.items() if each is not None}
