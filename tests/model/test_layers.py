"""One check for every layer, in float64 with perturbed weights: a round trip, and the Jacobian."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tfglow import tfops
from tfglow.config.architecture import ModelConfig, Permutation
from tfglow.engine.compute import USUAL
from tfglow.engine.weights import nth
from tfglow.errors import CheckpointError, UsageError
from tfglow.model import Gaussian, Glow, State

SMALL = ModelConfig((4, 8, 1), width=6, depth=2, n_levels=2, affine=True, learntop=True)


def perturbed(dtype=tf.float64, **changes):
    glow = Glow(dataclasses.replace(SMALL, **changes), seed=1, dtype=dtype)
    random = np.random.default_rng(2)
    for weight in glow.trainable_variables:
        weight.assign_add(random.normal(0, 0.05, weight.shape).astype(dtype.as_numpy_dtype))
    return glow


def noise(*shape):
    return tf.constant(np.random.default_rng(3).normal(0, 0.3, shape))


def pixels(*shape):
    random = np.random.default_rng(3)
    return random.integers(0, 256, shape, np.uint8), random.random(shape) / 256


def flat(tensors):
    return tf.concat([tf.reshape(each, [-1]) for each in tf.nest.flatten(tensors)], 0)


def assert_is_a_flow(forward, inverse, x):
    """A log-determinant that is not one for the whole image is given place by place."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, log_det = forward(x)
        outputs = flat(y)
    jacobian = [flat(tape.gradient(outputs, x, row)) for row in tf.eye(len(outputs), dtype=x.dtype)]
    if np.ndim(log_det) != 1:
        log_det = np.zeros((*x.shape[:3], 1)) + log_det
    np.testing.assert_allclose(np.sum(log_det), np.linalg.slogdet(jacobian)[1], atol=1e-9)
    np.testing.assert_allclose(inverse(y), x, atol=1e-9)


def first_step(**changes):
    steps = perturbed(**changes).levels[0].steps.stacked()
    return nth(steps._replace(mix=steps.mix._replace(inverse_matrix=tfops.invert(steps.mix.matrix))), 0)


LAYERS = {
    "actnorm": lambda: first_step().actnorm,
    **{kind.name.lower(): lambda kind=kind: first_step(permutation=kind).mix for kind in Permutation},
    "additive": lambda: first_step(affine=False).coupling,
    "affine": lambda: first_step().coupling,
    "prior": lambda: Gaussian(noise(1, 2, 3, 4), tf.sin(noise(1, 2, 3, 4))),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    layer = LAYERS[name]()
    assert_is_a_flow(layer.forward, layer.inverse, noise(1, 2, 3, 4))


@pytest.mark.quick
def test_squeeze_and_step():
    assert_is_a_flow(lambda z: (tfops.squeeze(z), 0), tfops.unsqueeze, noise(1, 2, 4, 3))
    step = first_step()
    there, back = lambda z: step.forward(z, None, USUAL), lambda z: step.inverse(z, None, USUAL)[0]
    assert_is_a_flow(there, back, noise(1, 2, 3, 4))


@pytest.mark.quick
@pytest.mark.parametrize(("number", "shape"), [(0, (1, 2, 4, 1)), (1, (1, 2, 4, 2))], ids=["split", "top"])
def test_level(number, shape):
    glow = perturbed(n_classes=3, depth=1)
    level, condition = glow.levels[number], glow.condition([2], None)

    def forward(z):
        kept, log_det, _, (latent,) = level.forward(State(z, 0.0, condition), USUAL)
        return [[] if level.is_top else kept, latent], log_det

    assert_is_a_flow(forward, lambda parts: level.inverse(*parts, condition, USUAL), noise(*shape))


@pytest.mark.parametrize(
    "changes",
    [
        dict(permutation=Permutation.LU_CONVOLUTION, n_classes=3),
        dict(image_shape=(2, 2, 5), n_levels=1, affine=False),
    ],
)
def test_whole_model(changes):
    glow = perturbed(**changes)
    x = noise(1, *glow.config.image_shape).numpy()
    nudges, labels = 1e-6 * np.eye(x.size).reshape(-1, *x.shape[1:]), [1] * x.size
    up, down = (glow.forward(x + sign * nudges, labels)[0] for sign in (1, -1))
    jacobian = np.hstack([np.reshape(a - b, (x.size, -1)) / 2e-6 for a, b in zip(up, down, strict=True)])
    latents, log_det = glow.forward(x, [1])
    np.testing.assert_allclose(log_det, np.linalg.slogdet(jacobian)[1], atol=1e-7)
    np.testing.assert_allclose(glow.inverse(latents, [1]), x, atol=1e-9)


@pytest.mark.parametrize("permutation", [Permutation.CONVOLUTION, Permutation.LU_CONVOLUTION])
def test_both_directions_are_differentiable_in_inputs_and_weights(permutation):
    glow = perturbed(permutation=permutation)
    x = tf.Variable(noise(2, *SMALL.image_shape))
    sources = [x, *glow.trainable_variables]

    def objective():
        cooled = glow.inverse([0.5 * latent for latent in glow.forward(x)[0]])
        return tf.reduce_sum(glow.log_prob(x)) + tf.reduce_sum(tf.sin(cooled))

    with tf.GradientTape() as tape:
        value = objective()
    directions = [1e-7 * noise(*source.shape) for source in sources]
    predicted = np.dot(flat(tape.gradient(value, sources)), flat(directions))
    for source, direction in zip(sources, directions, strict=True):
        source.assign_add(direction)
    assert float(objective() - value) == pytest.approx(predicted, rel=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("permutation", [Permutation.CONVOLUTION, Permutation.LU_CONVOLUTION])
def test_fresh_weights(permutation):
    glow = Glow(dataclasses.replace(SMALL, width=64, permutation=permutation))
    matrix = glow.levels[1].steps.stacked().mix.matrix[1].numpy()
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(8), atol=1e-6)
    named = glow.named_weights()
    assert named["model/0/1/f1/l_2/W"].std() == pytest.approx(0.05, rel=0.05)
    assert not any(
        named[name].any() for name in named if any(key in name for key in ("last", "pool", "prior"))
    )


@pytest.mark.quick
def test_lu_starts_from_the_same_rotation_as_the_plain_matrix():
    plain, lu = (Glow(dataclasses.replace(SMALL, permutation=Permutation(kind))) for kind in (2, 3))
    np.testing.assert_allclose(
        lu.levels[1].steps.stacked().mix.matrix, plain.levels[1].steps.stacked().mix.matrix, atol=1e-6
    )


@pytest.mark.quick
def test_a_constant_channel_does_not_blow_up_actnorm():
    glow = Glow(dataclasses.replace(SMALL, image_shape=(4, 4, 2)))
    images, drawn = pixels(1, 4, 4, 2)  # one image: the 1x1 top level is constant too
    images[..., 1], drawn[..., 1] = 192, 0
    glow.initialize(images, drawn)
    x = tfops.dequantize(images, drawn, 8)
    assert np.abs(flat(glow.forward(x + 0.01)[0])).max() < 10


@pytest.mark.quick
@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_singular_matrix_gives_a_non_finite_loss_and_no_exception(value):
    glow = Glow(SMALL)
    glow.assign_named(glow.named_weights() | {"model/0/1/invconv/W": np.full((4, 4), value)})
    with tf.GradientTape() as tape:
        loss = glow.pixel_losses(*pixels(2, 4, 8, 1)).loss
    assert not np.isfinite(loss).any()
    assert not np.isfinite(flat(tape.gradient(loss, glow.trainable_variables))).all()


@pytest.mark.quick
def test_weights_that_do_not_fit_are_named_and_change_nothing():
    glow, wider = Glow(SMALL), Glow(dataclasses.replace(SMALL, width=7), seed=5)
    before = glow.named_weights()
    with pytest.raises(
        CheckpointError, match=r"l_1/W is stored as \[3, 3, 3, 7\], the model needs \[3, 3, 3, 6\]"
    ):
        glow.assign_named(wider.named_weights())
    np.testing.assert_equal(glow.named_weights(), before)


@pytest.mark.quick
def test_wrong_inputs_are_refused():
    glow = Glow(dataclasses.replace(SMALL, n_classes=3))
    with pytest.raises(UsageError, match=r"floats of shape \[N, 4, 8, 1\], not uint8"):
        glow.log_prob(np.zeros((1, 4, 8, 1), np.uint8), [0])
    with pytest.raises(UsageError, match="Give labels, from 0 to 2"):
        glow.log_prob(noise(1, 4, 8, 1))
    with pytest.raises(UsageError, match="2 latents, not 1"):
        glow.inverse([noise(1, 1, 2, 8)], [0])
