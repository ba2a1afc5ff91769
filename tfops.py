"""The tensor operations under model.py, and its tricks for speed.

Images are `[N, height, width, channels]`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

Tensor: TypeAlias = tf.Tensor
Steps = TypeVar("Steps")
Evaluate = Callable[[Any, Tensor], Tensor]  # (a coupling network, its input) -> its output
Reader = Callable[[Tensor], Tensor]  # a turn of a loop -> what it kept

LOGS_FACTOR = 3.0  # every `logs` is stored at a third of its effect
# A CPU's own convolution beats a product and a shifted sum up to this width, and from this many images.
# On a single image oneDNN's takes a hundred times as long.
DIRECT_MOST_WIDTH, DIRECT_LEAST_IMAGES = 128, 8


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


# Pixels and densities


def dequantize(images: Tensor, noise: Tensor, n_bits: int) -> Tensor:
    """uint8 pixels to the flow's input in [-0.5, 0.5). `noise` lies in [0, 2^-bits)."""
    noise = tf.convert_to_tensor(noise)
    levels = tf.floor(tf.cast(images, noise.dtype) / 2 ** (8 - n_bits))
    return levels / 2**n_bits - 0.5 + noise


def quantize(x: Tensor, n_bits: int) -> Tensor:
    """The flow's output to uint8 pixels. NaN becomes black."""
    values = tf.floor((x + 0.5) * 2**n_bits) * 2 ** (8 - n_bits)
    values = tf.where(tf.math.is_nan(values), tf.zeros_like(values), values)
    return tf.cast(tf.clip_by_value(values, 0, 255), tf.uint8)


def bits_per_dim(log_prob: Tensor, image_shape: Sequence[int], n_bits: int) -> Tensor:
    """The log-density of a dequantised image, in nats, as bits for each of its values (equation 2)."""
    return n_bits - log_prob / (math.prod(image_shape) * math.log(2))


def standard_normal_log_prob(z: Tensor) -> Tensor:
    return -0.5 * (sum_per_image(tf.square(z)) + math.prod(z.shape[1:]) * math.log(2 * math.pi))


def scale(logs: Tensor) -> Tensor:
    return tf.exp(LOGS_FACTOR * logs)


def sigmoid_and_log(logit: Tensor) -> tuple[Tensor, Tensor]:
    return tf.sigmoid(logit), tf.math.log_sigmoid(logit)


def channel_moments(z: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the population deviation of each channel."""
    # Summing image by image, and those sums in float64, keeps a large batch accurate.
    mean = tf.reduce_mean(z, [1, 2]).numpy().mean(0, np.float64)
    squares = tf.math.squared_difference(z, tf.constant(mean, z.dtype))
    return mean, np.sqrt(tf.reduce_mean(squares, [1, 2]).numpy().mean(0, np.float64))


# Shapes


def squeeze(z: Tensor) -> Tensor:
    """Fold 2x2 blocks into channels: channel c at (i, j) of a block becomes channel 4c + 2i + j."""
    _, height, width, channels = z.shape
    blocks = tf.reshape(z, [-1, 2, width // 2, 2, channels])
    return tf.reshape(tf.transpose(blocks, [0, 2, 4, 1, 3]), [-1, height // 2, width // 2, 4 * channels])


def unsqueeze(z: Tensor) -> Tensor:
    _, height, width, channels = z.shape
    blocks = tf.reshape(z, [-1, width, channels // 4, 2, 2])
    return tf.reshape(tf.transpose(blocks, [0, 3, 1, 4, 2]), [-1, 2 * height, 2 * width, channels // 4])


def halves(z: Tensor) -> list[Tensor]:
    return tf.split(z, 2, axis=-1)


def join(first: Tensor, second: Tensor) -> Tensor:
    return tf.concat([first, second], axis=-1)


def evens_and_odds(z: Tensor) -> list[Tensor]:
    pairs = tf.unstack(tf.reshape(z, [-1, 2]), axis=1)
    return [_as_images(half, z, z.shape[-1] // 2) for half in pairs]


def pixels(z: Tensor) -> int:
    return z.shape[1] * z.shape[2]


def sum_per_image(z: Tensor) -> Tensor:
    return tf.reduce_sum(z, [1, 2, 3])


def _as_rows(z: Tensor) -> Tensor:
    return tf.reshape(z, [-1, z.shape[-1]])


def _as_images(rows: Tensor, like: Tensor, channels: int) -> Tensor:
    """A batch size that is known must stay known, or a graph loop's shapes would change."""
    return tf.reshape(rows, [like.shape[0] or -1, like.shape[1], like.shape[2], channels])


# Matrices


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product that a GPU cannot round to TF32. That switch is process-wide, so go through float64."""
    if not on_gpu():
        return tf.matmul(a, b)
    return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), a.dtype)


def mix_channels(z: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each pixel's row of channels by an `[in, out]` matrix."""
    return _as_images(exact_matmul(_as_rows(z), matrix), z, matrix.shape[-1])


def invert(matrices: Tensor) -> Tensor:
    return tf.cast(_inverse_from_qr(*tf.linalg.qr(tf.cast(matrices, tf.float64))), matrices.dtype)


@tf.custom_gradient
def log_abs_det(matrices: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """By QR, which XLA compiles, and which gives infinity for a singular matrix where LU would raise."""
    q, r = tf.linalg.qr(tf.cast(matrices, tf.float64))
    result = tf.reduce_sum(tf.math.log(tf.abs(tf.linalg.diag_part(r))), -1)

    def gradient(upstream: Tensor) -> Tensor:
        inverse = tf.cast(_inverse_from_qr(q, r), matrices.dtype)
        return upstream[..., None, None] * tf.linalg.matrix_transpose(inverse)

    return tf.cast(result, matrices.dtype), gradient


def _inverse_from_qr(q: Tensor, r: Tensor) -> Tensor:
    return tf.linalg.triangular_solve(r, tf.linalg.matrix_transpose(q), lower=False)


# Convolutions, as matrix products. A 3x3 kernel has a last input channel that is 1 on the ring of padding
# around the image and 0 inside. Its nine positions are its taps.


def convolve(z: Tensor, kernel: Tensor) -> Tensor:
    """Apply a `[1, 1, in, out]` or `[3, 3, in + 1, out]` kernel, repeating only the narrower side."""
    if kernel.shape[0] == 1:
        return mix_channels(z, kernel[0, 0])
    if kernel.shape[2] <= 2 * kernel.shape[3]:
        return _as_images(exact_matmul(_patches(z, ring=True), _as_rows(kernel)), z, kernel.shape[3])
    taps = exact_matmul(_as_rows(z), _by_tap(_inside_and_ring(kernel)[0]))
    return _overlap_add(taps, z) + ring_response(kernel, *z.shape[1:3])


def ring_response(kernel: Tensor, height: int, width: int) -> Tensor:
    """What a 3x3 kernel makes of an image of zeros: `[1, height, width, out]`."""
    on_ring = tf.constant(_neighbours(height, width) == height * width, kernel.dtype)
    return tf.reshape(exact_matmul(on_ring, _inside_and_ring(kernel)[1]), [1, height, width, -1])


def _inside_and_ring(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """A 3x3 kernel without the ring's channel, and that channel as `[tap, out]`."""
    inputs, outputs = kernel.shape[2] - 1, kernel.shape[3]
    inside, ring = tf.split(tf.reshape(kernel, [9, -1]), [inputs * outputs, outputs], axis=1)
    return tf.reshape(inside, [3, 3, inputs, outputs]), ring


def _neighbours(height: int, width: int) -> np.ndarray:
    """`[pixel, tap]`: the number of each pixel's nine neighbours. The ring is `height * width`."""
    numbers = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padded = np.pad(numbers, 1, constant_values=height * width)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).reshape(-1, 9)


def _patches(z: Tensor, *, ring: bool = False) -> Tensor:
    """One row for each pixel, holding its 3x3 neighbourhood."""
    _, height, width, channels = z.shape
    padded = tf.pad(tf.reshape(z, [-1, height * width, channels]), [[0, 0], [0, 1], [0, int(ring)]])
    if ring:
        marker = np.zeros(padded.shape[1:], np.float32)
        marker[-1, -1] = 1
        padded += tf.constant(marker, z.dtype)
    return tf.reshape(tf.gather(padded, _neighbours(height, width), axis=1), [-1, 9 * padded.shape[-1]])


def _overlap_add(taps: Tensor, like: Tensor) -> Tensor:
    """Sum tap t of each pixel's neighbour t."""
    size, channels = pixels(like), taps.shape[-1] // 9
    neighbours = _neighbours(*like.shape[1:3]).T
    inside = neighbours < size
    places = np.where(inside, 9 * neighbours + np.arange(9, dtype=np.int32)[:, None], 0)
    parts = tf.gather(tf.reshape(taps, [-1, 9 * size, channels]), places, axis=1)
    mask = tf.constant(np.repeat(inside, channels, axis=1), taps.dtype)
    return _as_images(tf.reduce_sum(tf.reshape(parts, [-1, 9, size * channels]) * mask, 1), like, channels)


def _on_plain_cpu() -> bool:
    return not on_gpu() and tf.__internal__.get_enclosing_xla_context() is None


def _by_tap(kernel: Tensor) -> Tensor:
    """A 3x3 kernel as the `[in, 9 * out]` matrix whose products `_overlap_add` sums."""
    inputs = kernel.shape[2]
    return tf.reshape(tf.transpose(tf.reshape(kernel, [9, inputs, -1]), [1, 0, 2]), [inputs, -1])


def _adjoint(kernel: Tensor) -> Tensor:
    """The kernel that takes a convolution's gradient back to its input."""
    taps = tf.gather(tf.reshape(kernel, [9, *kernel.shape[2:]]), np.arange(9)[::-1])
    return tf.reshape(tf.transpose(taps, [0, 2, 1]), [3, 3, kernel.shape[3], kernel.shape[2]])


def _narrowing(hidden: Tensor, kernel: Tensor, like: Tensor) -> Tensor:
    """Convolve rows of hidden channels with a 3x3 kernel that has no ring."""
    width = hidden.shape[-1]
    suits = width <= DIRECT_MOST_WIDTH and (like.shape[0] or 0) >= DIRECT_LEAST_IMAGES
    if suits and hidden.dtype != tf.bfloat16 and _on_plain_cpu():
        return tf.nn.conv2d(_as_images(hidden, like, width), kernel, 1, "SAME")
    return _overlap_add(tf.cast(hidden @ _by_tap(kernel), like.dtype), like)


# The coupling network and the loop over steps, with hand-written backward passes


@dataclass(frozen=True)
class Compute:
    """How the coupling networks are run."""

    store: bool = False  # keep their hidden activations for the backward pass, instead of recomputing them
    bfloat16: bool = False


class _Network:
    """One coupling network with its scales folded into its kernels.

    Only matrix products and ReLUs touch the wide tensors.
    """

    def __init__(self, network: Any, z: Tensor, compute: Compute) -> None:
        folded = [(kernel * (factor := scale(logs)), bias * factor) for kernel, bias, logs in network]
        (first, first_bias), (second, second_bias), (last, last_bias) = folded
        self._given = z
        self._bias_map = ring_response(last, *z.shape[1:3]) + last_bias
        inputs = [z, first, tf.reshape(first_bias, [-1])]
        inputs += [_as_rows(second), tf.reshape(second_bias, [-1]), _inside_and_ring(last)[0]]
        self._inputs = [tf.cast(each, tf.bfloat16 if compute.bfloat16 else z.dtype) for each in inputs]

    def run(self) -> tuple[Tensor, list[Tensor]]:
        """The output, and the activations that `replay` can use."""
        hidden = self._hidden()
        return _narrowing(hidden[-1], self._inputs[-1], self._given) + self._bias_map, hidden

    def replay(self, output: Tensor, hidden: list[Tensor]) -> Tensor:
        """A known output, connected to the input and the weights for differentiation."""

        @tf.custom_gradient
        def connected(*_: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
            return tf.identity(output), lambda upstream: self._backward(upstream, hidden or self._hidden())

        return connected(*self._inputs, self._bias_map)

    def _hidden(self) -> list[Tensor]:
        z, first, first_bias, second, second_bias, _ = self._inputs
        patches = _patches(z, ring=True)
        h1 = tf.nn.relu(tf.nn.bias_add(patches @ _as_rows(first), first_bias))
        return [patches, h1, tf.nn.relu(tf.nn.bias_add(h1 @ second, second_bias))]

    def _backward(self, d_output: Tensor, hidden: list[Tensor]) -> list[Tensor]:
        z, first, _, second, _, last = self._inputs
        patches, h1, h2 = hidden
        d_patches, back = _patches(tf.cast(d_output, z.dtype)), _adjoint(last)
        d_h2 = tf.raw_ops.ReluGrad(gradients=d_patches @ _as_rows(back), features=h2)
        d_h1 = tf.raw_ops.ReluGrad(gradients=tf.matmul(d_h2, second, transpose_b=True), features=h1)
        return [
            _narrowing(d_h1, _adjoint(_inside_and_ring(first)[0]), z),
            tf.reshape(tf.matmul(patches, d_h1, transpose_a=True), first.shape),
            tf.raw_ops.BiasAddGrad(out_backprop=d_h1),
            tf.matmul(h1, d_h2, transpose_a=True),
            tf.raw_ops.BiasAddGrad(out_backprop=d_h2),
            _adjoint(tf.reshape(tf.matmul(d_patches, h2, transpose_a=True), back.shape)),
            tf.reduce_sum(d_output, 0, keepdims=True),
        ]


def nth(steps: Steps, index: int | Tensor) -> Steps:
    """One step out of a structure of weights that are stacked along their first axis."""
    return tf.nest.map_structure(lambda weight: None if weight is None else weight[index], steps)


def run_steps(
    apply: Callable[[Steps, Tensor, Evaluate], tuple[Tensor, Tensor]],
    steps: Steps,
    z: Tensor,
    compute: Compute,
    *,
    last_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Pass `z` through `apply(step, z, nn)` for each of the stacked steps, summing the log-determinants.

    This is one graph loop, so the graph does not grow with the depth. For the backward pass it keeps each
    step's input and its network's output, which are narrow, and the wide activations if `compute.store`.
    """
    weights = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(steps) if leaf is not None]

    @tf.custom_gradient
    def differentiable(*inputs: Tensor) -> tuple[tuple[Tensor, Tensor], Callable[..., list[Tensor]]]:
        z, *weights = map(tf.stop_gradient, inputs)  # or a tape would record the loop as well
        loop = _Loop(apply, steps, weights, compute, last_first)
        result, log_det, memory = loop.forward(z)
        return (result, log_det), lambda d_z, d_log_det: loop.backward(
            tf.ensure_shape(d_z, z.shape), d_log_det, memory
        )

    return differentiable(z, *weights)


@dataclass
class _Loop:
    apply: Callable[[Any, Tensor, Evaluate], tuple[Tensor, Tensor]]
    structure: Any
    weights: list[Tensor]  # the leaves of `structure` that are not None
    compute: Compute
    last_first: bool

    @property
    def depth(self) -> int:
        return self.weights[0].shape[0]

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor, list[Reader]]:
        def turn(count: Tensor, z: Tensor, log_det: Tensor, memory: list[tf.TensorArray]) -> tuple:
            kept = [z]

            def run_and_keep(network: Any, given: Tensor) -> Tensor:
                output, hidden = _Network(network, given, self.compute).run()
                kept.extend([output, *hidden] if self.compute.store else [output])
                return output

            z, change = self.apply(self._step(nth(self.weights, self._place(count))), z, run_and_keep)
            memory = [array.write(count, value) for array, value in zip(memory, kept, strict=True)]
            return count + 1, z, log_det + change, memory

        wide = tf.bfloat16 if self.compute.bfloat16 else z.dtype
        memory = _arrays(self.depth, [z.dtype] * 2 + [wide] * 3 * self.compute.store)
        _, z, log_det, memory = repeat(self.depth, turn, (0, z, tf.zeros(tf.shape(z)[:1], z.dtype), memory))
        return z, log_det, [_reader(array) for array in memory]

    def backward(self, d_z: Tensor, d_log_det: Tensor, memory: list[Reader]) -> list[Tensor]:
        """Redo each step's cheap, narrow part under a tape, with its network replayed."""

        def turn(count: Tensor, d_z: Tensor, d_weights: list[tf.TensorArray]) -> tuple:
            z, output, *hidden = [read(count) for read in memory]

            def replay(network: Any, given: Tensor) -> Tensor:
                return _Network(network, given, self.compute).replay(output, hidden)

            place = self._place(count)
            sources = [z, *nth(self.weights, place)]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                result, log_det = self.apply(self._step(sources[1:]), z, replay)
                results = result, log_det + tf.zeros_like(d_log_det)
            d_z, *d_step = tape.gradient(results, sources, (d_z, d_log_det), unconnected_gradients="zero")
            d_weights = [array.write(place, d) for array, d in zip(d_weights, d_step, strict=True)]
            return count - 1, tf.ensure_shape(d_z, z.shape), d_weights

        d_weights = _arrays(self.depth, [weight.dtype for weight in self.weights])
        _, d_z, d_weights = repeat(self.depth, turn, (self.depth - 1, d_z, d_weights))
        return [d_z, *(array.stack() for array in d_weights)]

    def _place(self, count: Tensor) -> Tensor:
        return self.depth - 1 - count if self.last_first else count

    def _step(self, weights: list[Tensor]) -> Any:
        remaining = iter(weights)
        leaves = [None if leaf is None else next(remaining) for leaf in tf.nest.flatten(self.structure)]
        return tf.nest.pack_sequence_as(self.structure, leaves)


def _arrays(size: int, dtypes: list[tf.DType]) -> list[tf.TensorArray]:
    return [tf.TensorArray(dtype, size, clear_after_read=False) for dtype in dtypes]


def _reader(array: tf.TensorArray) -> Reader:
    if tf.executing_eagerly():
        return array.read
    # Under a persistent tape, tf.function would otherwise take derivatives of this memory without end.
    detached = tf.TensorArray(array.dtype, flow=tf.stop_gradient(array.flow))
    return lambda index: tf.ensure_shape(detached.read(index), array.element_shape)


def repeat(times: int, body: Callable[..., tuple], state: tuple, at_once: int = 1) -> tuple:
    """A graph loop. Turns that may run at once also hold their memory at once."""
    return tf.while_loop(lambda *_: True, body, state, maximum_iterations=times, parallel_iterations=at_once)
