"""What follows from another coupling network, from a context, and from another dequantisation."""

import dataclasses
import runpy
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.model.test_layers import SMALL, flat, noise, perturbed, pixels
from tests.support import GOLDEN, ROOT, TINY, read_lines, run_python
from tfglow import model, tfops
from tfglow.engine.compute import Compute
from tfglow.engine.weights import nth
from tfglow.errors import CheckpointError, UsageError
from tfglow.model import Glow, Network
from tfglow.training.plan import activation_bytes, coupling_weights, forward_flops

EXAMPLE = ROOT / "examples" / "own_network.py"
Residual = runpy.run_path(str(EXAMPLE))["Residual"]


class Gated(NamedTuple):
    """A layer used twice, a weight that is no layer, one that is never read, and a foreign convolution."""

    shared: model.Linear
    last: model.Linear
    gain: tf.Tensor
    unread: tf.Tensor

    @classmethod
    def create(cls, new, inputs, width, outputs):
        gain, unread = new.weight("gain", np.ones([1, 1, width, width]) / width), new.weight("unread", [1.0])
        return cls(new.hidden("shared", inputs, width, 3), new.output("last", width, outputs), gain, unread)

    def evaluate(self, z):
        hidden = tf.nn.relu(self.shared.convolve(z)) * self.shared.convolve(-z, tf.sigmoid)
        return self.last.convolve(tf.nn.conv2d(hidden, self.gain, 1, "SAME"))


def assert_gradient_is_the_slope(objective, sources):
    with tf.GradientTape() as tape:
        value = objective()
    gradients = tape.gradient(value, sources, unconnected_gradients="zero")
    directions, values = [1e-6 * noise(*source.shape) for source in sources], []
    for sign in (1, -2):
        for source, direction in zip(sources, directions, strict=True):
            source.assign_add(sign * direction)
        values.append(float(objective()))
    assert np.dot(flat(gradients), flat(directions)) == pytest.approx((values[0] - values[1]) / 2, rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("network", [Residual, Gated])
def test_another_network_inverts_and_has_the_right_gradient(network, store):
    glow, x = perturbed(network=network), tf.Variable(noise(2, *SMALL.image_shape))
    np.testing.assert_allclose(glow.inverse(glow.forward(x)[0]), x, atol=1e-9)
    assert_gradient_is_the_slope(
        lambda: tf.reduce_sum(model.change_of_variables(*glow.forward(x, compute=Compute(store)))),
        [x, *glow.trainable_variables],
    )


@pytest.mark.quick
def test_an_edit_of_the_network_changes_what_is_trained(monkeypatch):
    def with_tanh(self, z, context=None):
        return self.last.convolve(self.second.convolve(self.first.convolve(z, tf.tanh), tf.tanh))

    images = np.load(GOLDEN / "reverse_affine" / "expected.npz")["x"]
    plain = tfglow.Trainer(tfglow.load(GOLDEN / "reverse_affine")).step(images)
    monkeypatch.setattr(Network, "evaluate", with_tanh)
    glow = tfglow.load(GOLDEN / "reverse_affine")
    _, _, drawn = glow.check_inputs(images, None, None, (glow.settings.seed, 0))
    before = glow.bits_per_dim(images, noise=drawn).mean()
    assert tfglow.Trainer(glow).step(images) == pytest.approx(before, abs=1e-5)
    assert abs(before - plain) > 1e-4


@pytest.mark.quick
def test_initialisation_fits_each_hidden_layer_to_what_reaches_it():
    glow, batch = Glow(dataclasses.replace(SMALL, network=Residual), dtype=tf.float64), pixels(16, 4, 8, 1)
    glow.initialize(*batch)
    x, step = tfops.dequantize(*batch, 8), nth(glow.levels[0].steps.stacked(), 0)
    z, _ = tfops.halves(step.mix.forward(step.actnorm.forward(tfops.squeeze(x))[0])[0])
    for layer in step.coupling.network[:3]:
        z = layer.convolve(z)
        np.testing.assert_allclose(tfops.channel_moments(z), [[0] * 6, [1] * 6], atol=1e-4)
        z = tf.nn.elu(z)


@pytest.mark.quick
def test_the_memory_plan_follows_the_network():
    deeper = dataclasses.replace(SMALL, network=Residual)
    steps_times_pixels, width = SMALL.depth * (8 + 2), SMALL.width
    assert forward_flops(deeper) - forward_flops(SMALL) == 2 * steps_times_pixels * width**2
    assert coupling_weights(deeper) - coupling_weights(SMALL) == 2 * SMALL.depth * (width**2 + 2 * width)
    assert activation_bytes(deeper, True) - activation_bytes(SMALL, True) >= 4 * steps_times_pixels * width


@pytest.mark.quick
def test_a_network_that_draws_random_numbers_is_refused():
    class WithDropout(Network):
        def evaluate(self, z):
            return super().evaluate(tf.nn.dropout(z, 0.1))

    with pytest.raises(UsageError, match="WithDropout draws random numbers"):
        Glow(dataclasses.replace(SMALL, network=WithDropout))


def test_the_example_trains_resumes_samples_and_exports(tmp_path):
    flags = [*TINY, "--n_levels", 2, "--lr", 0.02, "--logdir", tmp_path / "run"]
    for steps in (10, 20):
        result = run_python(EXAMPLE, "train", *flags, "--max_steps", steps)
        assert result.returncode == 0, result.output
    losses = [line["loss"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.05
    assert run_python(EXAMPLE, "sample", tmp_path / "run", tmp_path / "grid.png").returncode == 0
    assert (tmp_path / "grid.png").exists()

    with pytest.raises(CheckpointError, match="give network=Residual"):
        tfglow.load(tmp_path / "run")
    glow = tfglow.load(tmp_path / "run", network=Residual)
    with pytest.raises(UsageError, match="2018 program cannot run"):
        glow.export(tmp_path / "openai", "openai")
    glow.export(tmp_path / "saved", "savedmodel")
    images = glow.sample(2)
    served = tf.saved_model.load(tmp_path / "saved").signatures["encode"](images=tf.constant(images))["z"]
    np.testing.assert_allclose(served, glow.flatten(glow.encode(images)), atol=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(2, 3), (2, 4, 8, 3)], ids=["vector", "picture"])
def test_a_context_reaches_every_step_and_has_a_gradient(shape):
    glow = perturbed(context_channels=3)
    x, context = noise(2, *SMALL.image_shape), tf.Variable(noise(*shape))
    latents, _ = glow.forward(x, context=context)
    np.testing.assert_allclose(glow.inverse(latents, context=context), x, atol=1e-9)
    with tf.GradientTape() as tape:
        log_prob = glow.log_prob(x, context=context)
    for kernel in tape.gradient(
        log_prob, [level.steps.coupling.network.first.kernel for level in glow.levels]
    ):
        assert np.abs(kernel[..., -4:-1, :]).max(axis=(1, 2, 4)).min() > 0  # each step, each context channel
    assert_gradient_is_the_slope(lambda: tf.reduce_sum(glow.log_prob(x, context=context)), [context])


@pytest.mark.quick
def test_a_context_is_never_ignored_or_missing():
    x = noise(2, *SMALL.image_shape)
    with pytest.raises(UsageError, match="read no context"):
        perturbed().log_prob(x, context=noise(2, 3))
    with pytest.raises(UsageError, match="Give one of 3 channels"):
        perturbed(context_channels=3).log_prob(x)


@pytest.mark.quick
def test_the_bound_has_the_dequantisations_own_term():
    class HalfBins(model.UniformDequantization):
        def forward(self, images, noise, compute):
            x, term = super().forward(images, noise / 2)
            return x, term - np.prod(images.shape[1:]) * np.log(2)

    glow, random = perturbed(n_bits=5), np.random.default_rng(0)
    images, drawn = random.integers(0, 256, (2, 4, 8, 1), np.uint8), random.random((2, 4, 8, 1)) / 32
    plain = 5 - glow.log_prob(tfops.dequantize(images, drawn / 2, 5)) / (32 * np.log(2))
    np.testing.assert_allclose(glow.pixel_losses(images, drawn / 2).bits_x, plain, atol=1e-9)
    glow.dequantization = HalfBins(5)
    np.testing.assert_allclose(glow.pixel_losses(images, drawn).bits_x, plain + 1, atol=1e-9)
