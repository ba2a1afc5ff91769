"""Layers from other papers, which model.py builds only when an option asks for them.

As there, a layer is a tuple of its weights, `forward` also returns the log-determinant, and `inverse`
undoes it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfglow import tfops
from tfglow.config.settings import BIN_MARGIN, CLASS_GRID
from tfglow.tfops import Compute, Evaluate, Tensor

# A mixture's limits. With them no sigmoid falls below exp(-40), so its reciprocal's square fits in float32.
MIXTURE_RANGE, MOST_MEAN, MOST_LOG_RATE, MOST_LOG_WEIGHT = 5.0, 3.0, 1.5, 3.0
LEAST_SLOPE = 0.02
CLASS_MAP_GAIN = 3.0  # a class's map sees only that class's images, so it takes larger steps
BISECTIONS, NEWTON_STEPS = 11, 3
LOGISTIC_DEVIATION = math.pi / math.sqrt(3)
NOISE_MARGIN = 2.0**-17  # keeps the logit of noise finite: half the step between its values in training


def soft_clamp(value: Tensor, bound: float) -> Tensor:
    """Return about the value near zero, and never more than `bound` either way (Ardizzone et al., 2019)."""
    return bound * tf.tanh(value / bound)


class Logit(NamedTuple):
    """Stretches the ends of the pixels' range, where values pile up (RealNVP: Dinh et al., 2017, 4.1).

    Past the range it goes on as a straight line, so that every real image has a density.
    """

    alpha: float

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        inside, span = tf.clip_by_value(x, -0.5, 0.5), 1 - 2 * self.alpha
        log_p = tf.math.log(self.alpha + span * (0.5 + inside))
        log_q = tf.math.log(self.alpha + span * (0.5 - inside))
        log_slope = math.log(span) - log_p - log_q
        return log_p - log_q + (x - inside) * self._end_slope(), tfops.sum_per_image(log_slope)

    def inverse(self, z: Tensor) -> Tensor:
        end = math.log((1 - self.alpha) / self.alpha)
        inside = tf.clip_by_value(z, -end, end)
        return tf.tanh(inside / 2) / (2 - 4 * self.alpha) + (z - inside) / self._end_slope()

    def _end_slope(self) -> float:
        return (1 - 2 * self.alpha) / (self.alpha * (1 - self.alpha))


class VariationalDequantization(NamedTuple):
    """From pixels to reals, with a learned spread over each bin (Flow++: Ho et al., 2019, section 3.1).

    A small flow that sees the image reshapes the uniform noise. It starts near the identity.
    """

    uniform: Any  # a `model.UniformDequantization`
    flow: Any  # a `model.Level`

    @property
    def bin_width(self) -> float:
        return 2.0**-self.uniform.n_bits

    def forward(self, images: Tensor, noise: Tensor, compute: Compute | None = None) -> tuple[Tensor, Tensor]:
        """Return the flow's input x, and this layer's term of the bound, -log q(x | images), in nats."""
        corner, log_volume = self.uniform.forward(images, tf.zeros_like(noise))
        before = self._logits(noise)
        compute = dataclasses.replace(compute or Compute(), factors=None)
        after, log_det = self.flow.forward(before / LOGISTIC_DEVIATION, compute, self._context(corner))
        after = LOGISTIC_DEVIATION * tfops.unsqueeze(after)
        log_det += tfops.sum_per_image(_log_sigmoid_slope(after) - _log_sigmoid_slope(before))
        return corner + self.bin_width * tf.sigmoid(after), log_volume + log_det

    def inverse(self, x: Tensor) -> Tensor:
        return self.uniform.inverse(x)

    def usual_noise(self, images: Tensor) -> Tensor:
        """Return the typical place of each pixel in its bin, kept off the edges so that it decodes exactly.

        The centre would be a rare place for black, and give latents that blend badly.
        """
        centre = tf.fill(tf.shape(images), self.bin_width / 2)
        corner, _ = self.uniform.forward(images, tf.zeros_like(centre))
        margin = BIN_MARGIN * self.bin_width
        return tf.clip_by_value(self.forward(images, centre)[0] - corner, margin, self.bin_width - margin)

    def initialize(self, x: Tensor) -> None:
        """Fit the flow's actnorms to images that have been dequantised uniformly."""
        corner = tf.floor((x + 0.5) / self.bin_width) * self.bin_width - 0.5
        self.flow.initialize(self._logits(x - corner) / LOGISTIC_DEVIATION, self._context(corner))

    def _logits(self, noise: Tensor) -> Tensor:
        return _logit(tf.clip_by_value(noise / self.bin_width, NOISE_MARGIN, 1 - NOISE_MARGIN))

    def _context(self, corner: Tensor) -> Tensor:
        """Return the image as logits, which set black and white well apart from their neighbours."""
        centre = tf.clip_by_value(corner + 0.5, 0, 1 - self.bin_width) + self.bin_width / 2
        return tfops.squeeze(_logit(centre)) / LOGISTIC_DEVIATION


def _logit(p: Tensor) -> Tensor:
    return tf.math.log(p) - tf.math.log1p(-p)


def _log_sigmoid_slope(z: Tensor) -> Tensor:
    return -z - 2 * tf.math.softplus(-z)


class BoundedCoupling(NamedTuple):
    """An affine coupling whose scale lies between exp(-bound) and exp(bound), as does its inverse's."""

    network: Any
    bound: float

    def forward(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        shift, log_scale = tfops.evens_and_odds(nn(self.network, given))
        log_scale = soft_clamp(log_scale, self.bound)
        return tfops.join(given, (changed + shift) * tf.exp(log_scale)), tfops.sum_per_image(log_scale)

    def inverse(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> Tensor:
        given, changed = tfops.halves(z)
        shift, log_scale = tfops.evens_and_odds(nn(self.network, given))
        return tfops.join(given, changed * tf.exp(-soft_clamp(log_scale, self.bound)) - shift)


class MixtureCoupling(NamedTuple):
    """Sends each value through a mixture of logistics, then shifts and scales it (Flow++, section 3.2)."""

    network: Any
    bound: float
    components: int

    def forward(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        shift, log_scale, mixture = self._parameters(nn(self.network, given))
        changed, log_slope = mixture.forward(changed)
        changed = (changed + shift) * tf.exp(log_scale)
        return tfops.join(given, changed), tfops.sum_per_image(log_slope + log_scale)

    def inverse(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> Tensor:
        given, changed = tfops.halves(z)
        shift, log_scale, mixture = self._parameters(nn(self.network, given))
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


class ClassContext(NamedTuple):
    """A learned picture for each class, which the coupling networks read beside their input.

    A convolution cannot tell where in the image it is, so a vector alone could not show it a class's shape.
    """

    vectors: Tensor  # [classes, channels]
    maps: Tensor  # [classes, CLASS_GRID * CLASS_GRID * channels], whatever the image's size

    def evaluate(self, one_hot: Tensor, height: int, width: int) -> Tensor:
        channels = self.vectors.shape[-1]
        maps = tf.reshape(
            tf.matmul(one_hot, self.maps), [one_hot.shape[0] or -1, CLASS_GRID, CLASS_GRID, channels]
        )
        rows, columns = (
            tf.one_hot((2 * np.arange(size) + 1) * CLASS_GRID // (2 * size), CLASS_GRID, dtype=maps.dtype)
            for size in (height, width)
        )
        stretched = tf.einsum("wj,nhjc->nhwc", columns, tf.einsum("hi,nijc->nhjc", rows, maps))
        return tf.matmul(one_hot, self.vectors)[:, None, None, :] + CLASS_MAP_GAIN * stretched


class GatedBlock(NamedTuple):
    """A residual block whose branch is gated, then layer normalisation (Flow++, section 3.3)."""

    spatial: Any
    value: Any
    gate: Any

    def evaluate(self, hidden: Tensor) -> Tensor:
        branch = self.spatial.convolve(tf.nn.relu(hidden), tf.nn.relu)
        hidden += self.value.convolve(branch) * self.gate.convolve(branch, tf.sigmoid)
        centred = hidden - tf.reduce_mean(hidden, -1, keepdims=True)
        return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-5)


class ResidualNetwork(NamedTuple):
    """Flow++'s coupling network, without its attention: a 3x3 convolution, gated blocks, and another."""

    first: Any
    blocks: list[GatedBlock]
    last: Any

    @classmethod
    def create(cls, new: Any, inputs: int, width: int, outputs: int, blocks: int = 1) -> "ResidualNetwork":
        """Return a network with fresh weights from `new`, a `model.Layers`."""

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
