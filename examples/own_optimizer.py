"""Train Glow with an optimiser of your own: here Lion (Chen et al., 2023), which steps by a sign.

python examples/own_optimizer.py --preset quickstart --lr 0.0005 --logdir runs/lion    # also under mpiexec
tfglow sample runs/lion --out grid.png

It takes the flags of train.py. Resuming needs this file; using the model does not.
"""

import sys
from collections.abc import Mapping

import tensorflow as tf

from tfglow import train
from tfglow.training.optimizer import Optimizer


class Lion(Optimizer):
    elementwise = True  # `update` sums over nothing, so every rank gets the same bits

    def new_state(self, name: str, weight: tf.Variable) -> dict[str, tf.Tensor]:
        return {"momentum": tf.zeros_like(weight)}

    def update(self, name: str, gradient: tf.Tensor, rates: Mapping[str, tf.Tensor]) -> None:
        momentum, beta1 = self.state["momentum"][name], self.settings.beta1
        direction = tf.sign(beta1 * momentum + (1 - beta1) * gradient)
        self.weights[name].assign_sub(rates["lr"] * direction)
        momentum.assign(0.99 * momentum + 0.01 * gradient)


if __name__ == "__main__":
    train.main(sys.argv[1:], optimizer=Lion)
