"""The coupling network of `--network shortcut`."""

from typing import NamedTuple

import tensorflow as tf

from tfglow import tfops
from tfglow.engine.linear import Layers, Linear
from tfglow.tfops import Tensor


class ShortcutNetwork(NamedTuple):
    """Glow's three convolutions, with a path around both ReLUs.

    Most of what a pixel's neighbours say about it is linear, and a ReLU passes on only half of that.
    """

    first: Linear
    second: Linear
    last: Linear

    @classmethod
    def create(cls, new: Layers, inputs: int, width: int, outputs: int) -> "ShortcutNetwork":
        """Return a network with fresh weights."""
        return cls(
            first=new.hidden("l_1", inputs, width, size=3),
            second=new.hidden("l_2", width, width, size=1),
            last=new.output("l_last", width, outputs),
        )

    def evaluate(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        linear = self.first.convolve(z if context is None else tfops.join(z, context))
        return self.last.convolve(linear + self.second.convolve(tf.nn.relu(linear), tf.nn.relu))
