"""Train and sample a Glow with an invertible layer of your own at the end of every step of flow.

python examples/own_layer.py train --preset quickstart --logdir runs/bent    # also under mpiexec
python examples/own_layer.py sample runs/bent grid.png
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import tfglow
from tfglow import train
from tfglow.images import grid, write_picture
from tfglow.model import Layers


class Bend(NamedTuple):
    """Adds a learned multiple of a hyperbola to each value, which gives the two tails different slopes."""

    amount: tf.Tensor  # for each channel

    @classmethod
    def create(cls, new: Layers, channels: int) -> "Bend":
        return cls(new.weight("amount", np.zeros(channels)))  # a fresh layer changes nothing

    def forward(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the output, and the log-determinant place by place: here the log of each value's slope."""
        a, root = self._multiple(), tf.sqrt(z**2 + 1)
        return z + a * (root - 1), tf.math.log(1 + a * z / root)

    def inverse(self, y: tf.Tensor) -> tf.Tensor:
        a = self._multiple()
        shifted = y + a
        return (shifted - a * tf.sqrt(shifted**2 + 1 - a**2)) / (1 - a**2)

    def _multiple(self) -> tf.Tensor:
        return 0.5 * tf.tanh(self.amount)  # below 1, so that the slope stays positive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", add_help=False, help="takes the flags of train.py")
    sampling = commands.add_parser("sample")
    sampling.add_argument("model")
    sampling.add_argument("out", type=Path)
    args, flags = parser.parse_known_args()
    if args.command == "train":
        train.main(flags, layer=Bend)
    else:
        if args.out.exists():
            parser.error(f"{args.out} exists")
        glow = tfglow.load(parser.parse_args().model, layer=Bend)
        write_picture(args.out, grid(glow.sample(64), 8))


if __name__ == "__main__":
    main()
