"""Layers between the pixels and the first level: learned dequantisation, and the logit."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfglow import tfops
from tfglow.config.architecture import BIN_MARGIN
from tfglow.engine.compute import USUAL, Compute
from tfglow.tfops import Tensor

LOGISTIC_DEVIATION = math.pi / math.sqrt(3)
NOISE_MARGIN = 2.0**-17  # keeps the logit of noise finite: half the step between its values in training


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
        return log_p - log_q + (x - inside) * self._end_slope(), log_slope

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
    flow: Any  # a `model.Steps`

    @property
    def bin_width(self) -> float:
        return 2.0**-self.uniform.n_bits

    def forward(self, images: Tensor, noise: Tensor, compute: Compute = USUAL) -> tuple[Tensor, Tensor]:
        """Return the flow's input x, and this layer's term of the bound, -log q(x | images), in nats."""
        corner, log_volume = self.uniform.forward(images, tf.zeros_like(noise))
        before = self._logits(noise)
        squeezed = tfops.squeeze(before / LOGISTIC_DEVIATION)
        after, log_det = self.flow.forward(squeezed, self._context(corner), compute)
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
