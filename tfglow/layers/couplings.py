"""Couplings from later papers: an affine one with a bounded scale, and Flow++'s mixture of logistics."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfglow import tfops
from tfglow.tfops import Tensor, soft_clamp

# A mixture's limits. With them no sigmoid falls below exp(-40), so its reciprocal's square fits in float32.
MIXTURE_RANGE, MOST_MEAN, MOST_LOG_RATE, MOST_LOG_WEIGHT = 5.0, 3.0, 1.5, 3.0
LEAST_SLOPE = 0.02
BISECTIONS, NEWTON_STEPS = 11, 3


class BoundedCoupling(NamedTuple):
    """An affine coupling whose scale lies between exp(-bound) and exp(bound), as does its inverse's."""

    network: Any
    bound: float

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        shift, log_scale = tfops.evens_and_odds(self.network.evaluate(given))
        log_scale = soft_clamp(log_scale, self.bound)
        return tfops.join(given, (changed + shift) * tf.exp(log_scale)), log_scale

    def inverse(self, z: Tensor) -> Tensor:
        given, changed = tfops.halves(z)
        shift, log_scale = tfops.evens_and_odds(self.network.evaluate(given))
        return tfops.join(given, changed * tf.exp(-soft_clamp(log_scale, self.bound)) - shift)


class MixtureCoupling(NamedTuple):
    """Sends each value through a mixture of logistics, then shifts and scales it (Flow++, section 3.2)."""

    network: Any
    bound: float
    components: int

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        shift, log_scale, mixture = self._parameters(self.network.evaluate(given))
        changed, log_slope = mixture.forward(changed)
        changed = (changed + shift) * tf.exp(log_scale)
        return tfops.join(given, changed), log_slope + log_scale

    def inverse(self, z: Tensor) -> Tensor:
        given, changed = tfops.halves(z)
        shift, log_scale, mixture = self._parameters(self.network.evaluate(given))
        return tfops.join(given, mixture.inverse(changed * tf.exp(-log_scale) - shift))

    def _parameters(self, output: Tensor) -> tuple[Tensor, Tensor, "Mixture"]:
        sizes = [1, 1, *[self.components] * 3]
        shift, log_scale, logits, means, log_rates = tf.split(tfops.deal(output, sum(sizes)), sizes)
        weights = tf.exp(soft_clamp(logits, MOST_LOG_WEIGHT))
        apart = np.linspace(-0.5, 0.5, self.components).reshape(-1, 1, 1, 1, 1)  # or all would learn alike
        mixture = Mixture(
            weights / tf.reduce_sum(weights, 0),
            soft_clamp(means, MOST_MEAN) + apart,
            tf.exp(soft_clamp(log_rates, MOST_LOG_RATE)),
        )
        return tf.squeeze(shift, 0), soft_clamp(tf.squeeze(log_scale, 0), self.bound), mixture


class Mixture(NamedTuple):
    """The logit of the distribution function of a mixture of logistics, which lie along the first axis.

    Unlike the paper's, its slope is bounded below, and is 1 beyond MIXTURE_RANGE. So it inverts accurately.
    """

    weights: Tensor
    means: Tensor
    rates: Tensor  # the reciprocals of the scales

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the function of each value, and the log of its slope."""
        inside = tf.clip_by_value(x, -MIXTURE_RANGE, MIXTURE_RANGE)
        y, slope = self._within_range(inside)
        return y + (x - inside), tf.where(x == inside, tf.math.log(slope), tf.zeros_like(x))

    def inverse(self, y: Tensor) -> Tensor:
        """Bisect, then take Newton's steps, which also give the result its derivatives."""
        zero, fixed = tf.zeros_like(y), Mixture(*map(tf.stop_gradient, self))
        low, high = (self._within_range(zero + end)[0] for end in (-MIXTURE_RANGE, MIXTURE_RANGE))
        inside, x = tf.clip_by_value(y, low, high), zero
        for halving in range(1, BISECTIONS + 1):
            x += MIXTURE_RANGE / 2**halving * tf.sign(tf.stop_gradient(inside) - fixed._within_range(x)[0])
        x = tf.stop_gradient(x)
        for _ in range(NEWTON_STEPS):
            value, slope = self._within_range(x)
            x -= (value - inside) / slope
        return x + (y - inside)

    def _within_range(self, x: Tensor) -> tuple[Tensor, Tensor]:
        t = (x - self.means) * self.rates
        below, above = self.weights * tf.sigmoid(t), tf.sigmoid(-t)  # 1 - sigmoid(t) would round to 0
        p, q = tf.reduce_sum(below, 0), tf.reduce_sum(self.weights * above, 0)
        density = tf.reduce_sum(below * above * self.rates, 0)
        y, slope = tf.math.log(p) - tf.math.log(q), density / (p * q)
        return LEAST_SLOPE * x + (1 - LEAST_SLOPE) * y, LEAST_SLOPE + (1 - LEAST_SLOPE) * slope
