"""An image's log-density, place by place: the terms that `Glow.log_prob` sums, before they are summed."""

from collections.abc import Callable

import tensorflow as tf

from tfglow import tfops
from tfglow.model import FlowStep, Gaussian, Glow, Level, Linear
from tfglow.tfops import Compute, Evaluate, Tensor


def local_terms(glow: Glow, x: Tensor, labels: Tensor, compute: Compute) -> list[Tensor]:
    """Return `[N, h, w, 2]` for each level: log |det| and the squared latent, summed over the channels."""
    z, _, context, _ = glow.enter(x, 0.0, None, labels)
    terms = []
    for number, level in enumerate(glow.levels):
        z, log_det = _through_level(level, z, compute, context)
        if number == 0 and glow.logit is not None:
            log_det += _at_each_place(glow.logit.forward, tfops.squeeze(x))[1]
        prior: Gaussian
        if number < len(glow.splits):
            z, aside = tfops.halves(z)
            prior = glow.splits[number].prior(z)
        else:
            aside, prior = z, glow.top_prior(labels)
        log_det -= tf.reduce_sum(prior.log_std, -1, keepdims=True)
        squares = tf.reduce_sum(tf.square(prior.forward(aside)[0]), -1, keepdims=True)
        terms.append(tfops.join(log_det, squares))
    return terms


def _through_level(level: Level, z: Tensor, compute: Compute, context: Tensor | None) -> list[Tensor]:
    """Return the level's output, and its log-determinant at each place, which travels as one more channel."""

    def step_with_total(step: FlowStep, joined: Tensor, nn: Evaluate) -> tuple[Tensor, Tensor]:
        z, total = tf.split(joined, [joined.shape[-1] - 1, 1], -1)
        z, from_actnorm = step.actnorm.forward(z)
        z, from_mix = step.mix.forward(z)
        output = _as_single_pixels(nn(step.coupling.network, tfops.halves(z)[0]))
        z, from_coupling = _at_each_place(lambda pixels: step.coupling.forward(pixels, lambda *_: output), z)
        total += from_coupling + (from_actnorm + from_mix) / tfops.pixels(z)
        return tfops.join(z, total), tf.zeros([], z.dtype)

    z = tfops.squeeze(z)
    steps = tfops.fold_ahead(level.steps(compute.factors[level.name]), Linear, z, compute)
    context = None if context is None else tfops.to_size(context, *z.shape[1:3])
    joined = tfops.join(z, tf.zeros_like(z[..., :1]))
    joined, _ = tfops.run_steps(step_with_total, steps, joined, compute, context=context)
    return tf.split(joined, [z.shape[-1], 1], -1)


def _at_each_place(forward: Callable[[Tensor], tuple[Tensor, Tensor]], z: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a layer that treats each place by itself, and return its log-determinants `[N, h, w, 1]`."""
    pixels, log_det = forward(_as_single_pixels(z))
    log_det += tf.zeros(pixels.shape[:1], z.dtype)
    return tf.reshape(pixels, z.shape), tf.reshape(log_det, [*z.shape[:3], 1])


def _as_single_pixels(z: Tensor) -> Tensor:
    return tf.reshape(z, [-1, 1, 1, z.shape[-1]])
