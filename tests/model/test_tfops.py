"""Each trick for speed against the plain form."""

import numpy as np
import pytest
import tensorflow as tf

from tests.model.test_layers import flat, noise, perturbed
from tfglow import tfops
from tfglow.engine import convolution
from tfglow.engine.compute import USUAL, Compute
from tfglow.engine.weights import nth
from tfglow.model import FlowStep, Linear

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (4, 2), (5, 6)])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 5), (9, 2)], ids=["widening", "narrowing"])
def test_convolve_equals_conv2d_over_a_marked_ring(size, inputs, outputs):
    z, kernel = noise(3, *size, inputs), noise(3, 3, inputs + 1, outputs)
    margins = [(0, 0), (1, 1), (1, 1), (0, 0)]
    ring = np.pad(np.zeros((3, *size, 1)), margins, constant_values=1)
    plain = tf.nn.conv2d(np.concatenate([np.pad(z, margins), ring], -1), kernel, 1, "VALID")
    np.testing.assert_allclose(convolution.convolve(z, kernel), plain, atol=1e-12)


@pytest.mark.parametrize("images", [3, convolution.DIRECT_LEAST_IMAGES], ids=["products", "direct"])
@pytest.mark.parametrize("activation", [None, tf.nn.relu, tf.tanh])
@pytest.mark.parametrize("shape", [(3, 3, 3, 5), (3, 3, 10, 2), (1, 1, 4, 3)], ids=str)
def test_a_layer_and_its_gradient_equal_conv2d_and_autodiff(shape, activation, images):
    margins = [(0, 0), *2 * [(shape[0] // 2,) * 2], (0, 0)]
    z = noise(images, 3, 4, shape[2] - shape[0] // 2)
    layer = Linear(noise(*shape), noise(1, 1, 1, shape[3]), noise(1, shape[3]))

    def plain():
        ring = np.pad(np.zeros((images, 3, 4, shape[0] // 2)), margins, constant_values=1)
        product = tf.nn.conv2d(tf.concat([tf.pad(z, margins), ring], -1), layer.kernel, 1, "VALID")
        return (activation or tf.identity)(layer.finish(product))

    results = []
    for convolve in (plain, lambda: layer.convolve(z, activation)):
        with tf.GradientTape() as tape:
            tape.watch([z, layer])
            value = tf.sin(convolve())
        results.append(flat([value, tape.gradient(value, [z, layer])]))
    np.testing.assert_allclose(*results, atol=1e-10)


def test_squeeze_orders_channels_as_in_2018():
    z = np.arange(2 * 4 * 6 * 3).reshape(2, 4, 6, 3)
    squeezed = tfops.squeeze(tf.constant(z)).numpy()
    for c, i, j in np.ndindex(3, 2, 2):
        np.testing.assert_array_equal(squeezed[..., 4 * c + 2 * i + j], z[:, i::2, j::2, c])


def value_and_gradients(run, level, z):
    with tf.GradientTape() as tape:
        tape.watch(z)
        result, log_det = run(level.steps.stacked(), z)
        value = tf.reduce_sum(tf.sin(result)) + tf.reduce_sum(log_det + tf.zeros(len(z), z.dtype))
    sources = [z, *tf.nest.flatten([level.steps.actnorm, level.steps.mixer, level.steps.coupling])]
    return flat([value, tape.gradient(value, sources)]).numpy()


def plain_loop(steps, z):
    total = 0
    for index in range(len(steps.mix.matrix)):
        z, log_det = nth(steps, index).forward(z, None, USUAL)
        total += log_det
    return z, total


def fast_loop(**compute):
    return lambda steps, z: Compute(**compute).steps(FlowStep.forward, steps, z, None)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("images", [3, convolution.DIRECT_LEAST_IMAGES], ids=["products", "direct"])
def test_the_loop_and_its_backward_pass_equal_plain_autodiff(affine, store, images):
    level, z = perturbed(affine=affine, depth=3, width=12).levels[0], noise(images, 2, 4, 4)
    plain = value_and_gradients(plain_loop, level, z)
    np.testing.assert_allclose(value_and_gradients(fast_loop(store=store), level, z), plain, atol=1e-10)


@pytest.mark.parametrize("store", [False, True])
def test_bfloat16_is_near_float32_but_not_it(store):
    level, z = perturbed(tf.float32).levels[0], tf.cast(noise(3, 2, 4, 4), tf.float32)
    plain = value_and_gradients(plain_loop, level, z)
    rounded = value_and_gradients(fast_loop(store=store, bfloat16=True), level, z)
    assert 1e-6 < np.linalg.norm(rounded - plain) / np.linalg.norm(plain) < 0.02


@pytest.mark.parametrize("batch", [1, 2, None])
def test_a_graph_keeps_the_batch_size_that_it_was_given(batch):
    glow = perturbed(n_levels=1)

    def there_and_back(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            latents, log_det = glow.forward(x)
        return tape.gradient(log_det, x), glow.inverse(latents)

    spec = tf.TensorSpec([batch, *glow.config.image_shape], tf.float64)
    graph = tf.function(there_and_back, autograph=False).get_concrete_function(spec)
    assert [each.shape.as_list() for each in graph.outputs] == [spec.shape.as_list()] * 2


@pytest.mark.parametrize(("batch", "direct"), [(1, False), (None, False), (8, True)])
def test_the_cpus_own_convolution_never_meets_a_single_image(batch, direct):
    glow = perturbed(n_levels=1, width=12)
    spec = tf.TensorSpec([batch, *glow.config.image_shape], tf.float64)
    graph = tf.function(glow.forward, autograph=False).get_concrete_function(spec).graph
    assert ('"Conv2D"' in str(graph.as_graph_def())) == (direct and not tfops.on_gpu())


def test_products_go_through_float64_where_a_gpu_is_visible(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    product = tfops.exact_matmul(tf.constant([[1e8, 1.0, -1e8]]), tf.ones([3, 1]))
    assert (product.dtype, product.numpy().item()) == (tf.float32, 1.0)


@pytest.mark.parametrize("n_bits", range(1, 9))
def test_quantize_undoes_dequantize(n_bits):
    images = np.arange(256, dtype=np.uint8)
    x = tfops.dequantize(images, np.full(256, 2.0 ** -(n_bits + 1), np.float32), n_bits)
    np.testing.assert_array_equal(tfops.quantize(x, n_bits), images >> (8 - n_bits) << (8 - n_bits))


def test_quantize_limits_what_overflowed():
    assert tfops.quantize(tf.constant([np.nan, np.inf, -np.inf, 9.0]), 8).numpy().tolist() == [0, 255, 0, 255]
