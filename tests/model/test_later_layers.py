"""The layers of the options: each against its Jacobian, and the whole bound by enumeration."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.model.test_layers import assert_is_a_flow, first_step, flat, noise, perturbed
from tfglow.config.architecture import Permutation
from tfglow.engine.compute import Compute
from tfglow.layers.pixels import Logit

EVERYTHING = dict(
    logit=0.01, scale_bound=2.0, components=3, residual_blocks=2, noise_depth=2, n_classes=3, class_channels=2
)
COUPLINGS = {
    "bounded": dict(scale_bound=0.1),
    "mixture": dict(components=3),
    "residual": dict(residual_blocks=2),
    "shortcut": dict(shortcut=True),
}


@pytest.mark.quick
@pytest.mark.parametrize("spread", [1, 20])  # the second reaches past the range of a mixture
@pytest.mark.parametrize("name", COUPLINGS)
def test_coupling(name, spread):
    layer = first_step(**COUPLINGS[name]).coupling
    assert_is_a_flow(layer.forward, layer.inverse, spread * noise(1, 2, 3, 4))


@pytest.mark.quick
@pytest.mark.parametrize("alpha", [1e-4, 0.05])
def test_logit_inside_the_range_and_past_it(alpha):
    layer, x = Logit(alpha), noise(1, 3, 3, 2)
    assert np.abs(x).max() > 0.5 > np.abs(x).min()
    assert_is_a_flow(layer.forward, layer.inverse, x)
    p = alpha + (1 - 2 * alpha) * 0.75
    np.testing.assert_allclose(layer.forward(np.full((1, 1, 1, 1), 0.25))[0], np.log(p / (1 - p)))


@pytest.mark.quick
@pytest.mark.parametrize("changes", [dict(scale_bound=2.0), dict(components=4)])
def test_no_output_of_the_network_makes_a_coupling_overflow_or_forget(changes):
    layer, random = first_step(dtype=tf.float32, **changes).coupling, np.random.default_rng(0)
    output = random.normal(0, 30, (50, 8, 8, 2 * (14 if "components" in changes else 2))).astype(np.float32)
    output[..., 0 :: output.shape[-1] // 2] = 0  # a large shift costs digits, whatever the scale
    z = tf.constant(random.normal(0, 4, (50, 8, 8, 4)), tf.float32)
    output = tf.constant(output)
    layer = layer._replace(network=SimpleNamespace(evaluate=lambda _: output))
    with tf.GradientTape() as tape:
        tape.watch([z, output])
        y, log_det = layer.forward(z)
    assert np.isfinite(flat([y, log_det, tape.gradient([y, log_det], [z, output])])).all()
    np.testing.assert_allclose(layer.inverse(y), z, atol=1e-3)


def test_variational_noise_stays_in_its_bin_and_its_term_is_its_jacobian():
    layer, random = perturbed(noise_depth=2, n_bits=3).dequantization, np.random.default_rng(0)
    images = random.integers(0, 256, (1, 4, 8, 1), np.uint8)
    uniform = random.random(images.shape) / 8
    nudges = 1e-7 * np.eye(32).reshape(-1, 4, 8, 1)
    up, down = (layer.forward(images.repeat(32, 0), tf.constant(uniform + s * nudges))[0] for s in (1, -1))
    x, term = layer.forward(images, tf.constant(uniform))
    log_det = np.linalg.slogdet(np.reshape(up - down, (32, 32)) / 2e-7)[1]
    assert abs(log_det) > 0.01
    np.testing.assert_allclose(term, log_det - 32 * np.log(8), atol=1e-5)
    np.testing.assert_array_equal(layer.inverse(x), images >> 5 << 5)


def test_whole_model():
    glow = perturbed(**EVERYTHING, permutation=Permutation.LU_CONVOLUTION, context_channels=1)
    x, context = noise(1, 4, 8, 1).numpy(), noise(1, 4, 8, 1)
    nudges, many = 1e-7 * np.eye(32).reshape(-1, 4, 8, 1), dict(context=np.repeat(context, 32, 0))
    up, down = (glow.forward(x + sign * nudges, [1] * 32, **many)[0] for sign in (1, -1))
    jacobian = np.hstack([np.reshape(a - b, (32, -1)) / 2e-7 for a, b in zip(up, down, strict=True)])
    latents, log_det = glow.forward(x, [1], context=context)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobian)[1], atol=1e-5)
    np.testing.assert_allclose(glow.inverse(latents, [1], context=context), x, atol=1e-9)
    assert not np.allclose(glow.forward(x, [2], context=context)[0][0], latents[0])


@pytest.mark.parametrize("store", [False, True])
def test_the_bound_and_the_inverse_are_differentiable_in_every_weight(store):
    glow, compute = perturbed(**EVERYTHING), Compute(store=store)
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 8, 1), np.uint8)
    uniform, latents = tf.sigmoid(noise(2, 4, 8, 1)) / 256, [noise(2, *each) for each in glow.latent_shapes]

    def objective():
        loss = glow.pixel_losses(images, uniform, [0, 2], compute).loss
        return tf.reduce_sum(loss) + tf.reduce_sum(glow.inverse(latents, [0, 2], compute))

    with tf.GradientTape() as tape:
        value = objective()
    directions = [1e-8 * noise(*weight.shape) for weight in glow.trainable_variables]
    predicted = np.dot(flat(tape.gradient(value, glow.trainable_variables)), flat(directions))
    for weight, direction in zip(glow.trainable_variables, directions, strict=True):
        weight.assign_add(direction)
    assert float(objective() - value) == pytest.approx(predicted, rel=1e-3)


@pytest.mark.parametrize(
    "flags", [{}, dict(flow_coupling=2, network="residual", ycond=True, n_y=2, condition="couplings")]
)
def test_the_probabilities_of_all_pictures_sum_to_one(flags):
    every = (64 * np.array(list(itertools.product(range(4), repeat=4)), np.uint8)).reshape(256, 2, 2, 1)
    random = np.random.default_rng(0)
    truth = np.exp(-(every / 64).var((1, 2, 3)) * 4)  # flat pictures are the common ones
    truth /= truth.sum()
    glow = tfglow.create(
        (2, 2, 1), recipe="modern", n_bits_x=2, width=16, depth=4, polyak_epochs=0.1, **flags
    )
    trainer = tfglow.Trainer(glow)
    for _ in range(300):
        trainer.step(every[random.choice(256, 128, p=truth)], 1 if glow.config.n_classes else None, lr=0.005)

    glow.batch_size = 256
    one_draw = np.mean([glow.bits_per_dim(every, 1, seed=seed) for seed in range(50)], 0)
    assert truth @ one_draw < 1.9  # so it has learned something
    assert np.sum(2 ** (-4 * one_draw)) <= 1
    assert np.sum(2 ** (-4 * glow.bits_per_dim(every, 1, draws=500))) == pytest.approx(1, abs=0.02)
