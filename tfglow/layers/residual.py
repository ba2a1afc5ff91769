"""The coupling network of `--network residual`."""

from typing import NamedTuple

import tensorflow as tf

from tfglow import tfops
from tfglow.engine.linear import Layers, Linear
from tfglow.tfops import Tensor


class GatedBlock(NamedTuple):
    """A residual block whose branch is gated, then layer normalisation (Flow++, section 3.3)."""

    spatial: Linear
    value: Linear
    gate: Linear

    def evaluate(self, hidden: Tensor) -> Tensor:
        branch = self.spatial.convolve(tf.nn.relu(hidden), tf.nn.relu)
        hidden += self.value.convolve(branch) * self.gate.convolve(branch, tf.sigmoid)
        centred = hidden - tf.reduce_mean(hidden, -1, keepdims=True)
        return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)


class ResidualNetwork(NamedTuple):
    """Flow++'s coupling network, without its attention: a 3x3 convolution, gated blocks, and another."""

    first: Linear
    blocks: list[GatedBlock]
    last: Linear

    @classmethod
    def create(cls, new: Layers, inputs: int, width: int, outputs: int, blocks: int = 1) -> "ResidualNetwork":
        """Return a network with fresh weights."""

        def block(name: str) -> GatedBlock:
            return GatedBlock(
                spatial=new.hidden(f"{name}/spatial", width, width, size=3),
                value=new.hidden(f"{name}/value", width, width, size=1),
                gate=new.hidden(f"{name}/gate", width, width, size=1),
            )

        first = new.hidden("l_1", inputs, width, size=3)
        return cls(first, [block(f"block_{n}") for n in range(blocks)], new.output("l_last", width, outputs))

    def evaluate(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        hidden = self.first.convolve(z if context is None else tfops.join(z, context))
        for block in self.blocks:
            hidden = block.evaluate(hidden)
        return self.last.convolve(tf.nn.relu(hidden))
