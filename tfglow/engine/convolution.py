"""Convolutions as matrix products, with their gradients.

A 3x3 kernel has a last input channel that is 1 on the ring of padding around the image and 0 inside, as in
the 2018 program. Its nine positions are its taps. Only the narrower side is repeated for them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfglow.engine import step_loop
from tfglow.errors import UsageError
from tfglow.tfops import Tensor, as_images, as_rows, exact_matmul, on_gpu, pixels, under_xla

Activation: TypeAlias = Callable[[Tensor], Tensor]

# A CPU's own convolution beats a product and a shifted sum up to this width, and from this many images.
# On a single image oneDNN's takes a hundred times as long.
DIRECT_MOST_WIDTH, DIRECT_LEAST_IMAGES = 128, 8
FUSED_RELU = tf.nn.relu


def convolve(z: Tensor, kernel: Tensor) -> Tensor:
    """Apply a `[1, 1, in, out]` or `[3, 3, in + 1, out]` kernel."""
    kernel = tf.convert_to_tensor(kernel)
    bias = tf.zeros(kernel.shape[-1], kernel.dtype)
    return apply(lay_out(kernel, bias, z.shape[1], z.shape[2], z.dtype), z)


def lay_out(kernel: Tensor, bias: Tensor, height: int, width: int, dtype: tf.DType) -> "Convolution":
    """Return a kernel and its bias as the matrices for images of this size. Both may be stacked."""
    *stack, rows, columns, inputs, outputs = kernel.shape
    bias = tf.reshape(bias, [*stack, outputs])
    result: Convolution
    if (rows, columns) == (1, 1):
        result = _Pointwise(tf.reshape(kernel, [*stack, inputs, outputs]), bias)
    elif (rows, columns) != (3, 3):
        raise UsageError(f"a {rows}x{columns} kernel is neither 1x1 nor 3x3", fix="Use tf.nn.conv2d for it.")
    elif inputs <= 2 * outputs:
        # The ring's channel is never 1 at the centre tap, so that row of the matrix can hold the bias.
        is_bias = np.arange(9 * inputs)[:, None] == 5 * inputs - 1
        result = _Widening(tf.where(is_bias, bias[..., None, :], tf.reshape(kernel, [*stack, -1, outputs])))
    else:
        inside, ring = _inside_and_ring(kernel)
        by_tap = tf.reshape(tf.linalg.matrix_transpose(inside), [*stack, 9 * outputs, inputs - 1])
        result = _Narrowing(by_tap, _response(ring, height, width) + bias[..., None, None, None, :])
    return tf.nest.map_structure(lambda each: tf.cast(each, dtype), result)


def ring_response(kernel: Tensor, height: int, width: int) -> Tensor:
    """Return a 3x3 kernel's output on an image of zeros: `[1, height, width, out]`."""
    _, ring = _inside_and_ring(kernel)
    return _response(ring, height, width)


def _inside_and_ring(kernel: Tensor) -> list[Tensor]:
    """Return a 3x3 kernel's taps for the image's channels `[9, in, out]` and the ring's `[9, 1, out]`."""
    *stack, _, _, inputs, outputs = kernel.shape
    return tf.split(tf.reshape(kernel, [*stack, 9, inputs, outputs]), [inputs - 1, 1], axis=-2)


def _response(ring: Tensor, height: int, width: int) -> Tensor:
    *stack, _, _, outputs = ring.shape
    on_ring = tf.constant(_neighbours(height, width) == height * width, ring.dtype)
    product = exact_matmul(on_ring, tf.reshape(ring, [*stack, 9, outputs]))
    return tf.reshape(product, [*stack, 1, height, width, outputs])


class _Pointwise(NamedTuple):
    """A 1x1 convolution: one product."""

    matrix: Tensor
    bias: Tensor

    def forward(self, z: Tensor, rows: Tensor) -> Tensor:
        return tf.nn.bias_add(rows @ self.matrix, self.bias)

    def backward(self, z: Tensor, rows: Tensor, upstream: Tensor) -> list[Tensor]:
        d_rows = as_rows(upstream)
        d_z = tf.matmul(d_rows, self.matrix, transpose_b=True)
        return [d_z, tf.matmul(rows, d_rows, transpose_a=True), _column_sums(d_rows)]


class _Widening(NamedTuple):
    """A 3x3 convolution from few channels to many: each pixel's patch times one matrix."""

    matrix: Tensor  # [9 * (in + 1), out]

    def forward(self, z: Tensor, patches: Tensor) -> Tensor:
        narrow = self.matrix.shape[-1] <= DIRECT_MOST_WIDTH
        if narrow and _direct_suits(z) and not step_loop.is_recording():  # a recording has the patches anyway
            return self._directly(z)
        return _product(patches, self.matrix)

    def _directly(self, z: Tensor) -> Tensor:
        _, height, width, channels = z.shape
        ring = np.zeros((height + 2, width + 2, channels + 1))
        ring[..., -1] = np.pad(np.zeros((height, width)), 1, constant_values=1)
        padded = tf.pad(z, [[0, 0], [1, 1], [1, 1], [0, 1]]) + ring
        kernel = tf.reshape(self.matrix, [3, 3, channels + 1, -1])
        return tf.nn.bias_add(tf.nn.conv2d(padded, kernel, 1, "VALID"), kernel[1, 1, -1])

    def backward(self, z: Tensor, patches: Tensor, upstream: Tensor) -> list[Tensor]:
        d_rows, channels = as_rows(upstream), z.shape[-1]
        if _direct_suits(upstream):
            inside, _ = tf.split(tf.reshape(self.matrix, [9, channels + 1, -1]), [channels, 1], axis=1)
            d_z = _direct(upstream, tf.transpose(tf.reverse(inside, [0]), [0, 2, 1]))
        else:
            d_z = _overlap_add(_product(d_rows, self.matrix, transpose_b=True), z, flipped=True)[..., :-1]
        return [d_z, _product(patches, d_rows, transpose_a=True)]


class _Narrowing(NamedTuple):
    """A 3x3 convolution from many channels to few: one product for all nine taps, then a shifted sum."""

    matrix: Tensor  # [9 * out, in]
    bias: Tensor  # [1, height, width, out], with the ring's share

    def forward(self, z: Tensor, rows: Tensor) -> Tensor:
        if _direct_suits(z):
            by_tap = tf.transpose(tf.reshape(self.matrix, [9, -1, z.shape[-1]]), [0, 2, 1])
            return _direct(z, by_tap) + self.bias
        return _overlap_add(_product(rows, self.matrix, transpose_b=True), z) + self.bias

    def backward(self, z: Tensor, rows: Tensor, upstream: Tensor) -> list[Tensor]:
        d_taps = _patches(upstream, flipped=True)
        d_matrix = _product(d_taps, rows, transpose_a=True)
        return [_product(d_taps, self.matrix), d_matrix, tf.reduce_sum(upstream, 0, keepdims=True)]


Convolution: TypeAlias = _Pointwise | _Widening | _Narrowing


def apply(convolution: Convolution, z: Tensor, activation: Activation | None = None) -> Tensor:
    """Convolve z, then activate. The loop over steps may record the result, and replay it."""
    z, widens = tf.convert_to_tensor(z), isinstance(convolution, _Widening)
    inputs, outputs = convolution.matrix.shape[0], convolution[-1].shape[-1]
    cost = step_loop.Cost(outputs, 2 * pixels(z) * math.prod(convolution.matrix.shape), cheap=widens)
    # A ReLU's gradient follows from its output, so it can be fused in, and needs no replay.
    fused = activation is FUSED_RELU

    def work(z: Tensor, rows: Tensor, convolution: Convolution) -> Tensor:
        result = convolution.forward(z, rows)
        return as_images(FUSED_RELU(result) if fused else result, z, outputs)

    # Outside the custom gradient, so that a second derivative sees how these rows depend on z.
    if widens:
        rows = step_loop.recorded(lambda: _patches(z, ring=True), step_loop.Cost(inputs, 0, cheap=True))
    else:
        rows = as_rows(z)

    @tf.custom_gradient
    def with_gradient(z: Tensor, *weights: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        own = type(convolution)(*weights)
        result = step_loop.recorded(lambda: work(z, tf.stop_gradient(rows), own), cost)

        def gradient(upstream: Tensor) -> list[Tensor]:
            upstream = as_images(upstream, z, outputs)
            if fused and on_gpu() and under_xla():
                # XLA would turn `> 0` into a test of the ReLU's input, which cuBLAS then could not fuse in.
                upstream = tf.where(result == 0, tf.zeros_like(upstream), upstream)
            elif fused:
                upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=tf.stop_gradient(result))
            d_z, *d_weights = own.backward(z, rows, upstream)
            return [as_images(d_z, z, z.shape[-1]), *d_weights]

        return tf.identity(result), gradient

    if step_loop.is_recording():
        result = step_loop.recorded(lambda: work(z, rows, convolution), cost)
    else:
        result = with_gradient(z, *convolution)
    return result if fused or activation is None else activation(result)


def _product(rows: Tensor, other: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Multiply as tf.matmul does. On a GPU, pad the channels to 16 bytes, as cuBLAS's fast kernels need."""
    if not (on_gpu() and under_xla()):
        return tf.matmul(rows, other, transpose_a, transpose_b)

    def padding(channels: int) -> list[int]:
        return [0, -channels % (16 // rows.dtype.size)]

    # With transpose_a, the first axis of both counts pixels.
    first_axis = [0, 0] if transpose_a else padding(other.shape[0])
    left = tf.pad(rows, [[0, 0], padding(rows.shape[1])])
    right = tf.pad(other, [first_axis, padding(other.shape[1])])
    height, width = rows.shape[int(transpose_a)], other.shape[int(not transpose_b)]
    return tf.matmul(left, right, transpose_a, transpose_b)[:height, :width]


def _direct_suits(z: Tensor) -> bool:
    """Return whether the CPU's own convolution is the faster way from these many channels to few."""
    small = z.shape[-1] <= DIRECT_MOST_WIDTH and (z.shape[0] or 0) >= DIRECT_LEAST_IMAGES
    return small and z.dtype != tf.bfloat16 and not on_gpu() and not under_xla()


def _direct(z: Tensor, by_tap: Tensor) -> Tensor:
    return tf.nn.conv2d(z, tf.reshape(by_tap, [3, 3, *by_tap.shape[1:]]), 1, "SAME")


def _column_sums(rows: Tensor) -> Tensor:
    return tf.raw_ops.BiasAddGrad(out_backprop=rows)


def _neighbours(height: int, width: int, flipped: bool = False) -> np.ndarray:
    """Return the numbers `[pixel, tap]` of each pixel's nine neighbours. The ring is `height * width`."""
    numbers = np.arange(height * width, dtype=np.int32).reshape(height, width)
    padded = np.pad(numbers, 1, constant_values=height * width)
    table = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).reshape(-1, 9)
    return table[:, ::-1] if flipped else table


def _patches(z: Tensor, *, ring: bool = False, flipped: bool = False) -> Tensor:
    """Return one row for each pixel, holding its 3x3 neighbourhood (im2col).

    `ring` adds a channel that is 1 outside the image, and at the centre tap.
    """
    _, height, width, channels = z.shape
    size, neighbours = height * width, _neighbours(height, width, flipped)
    padded = tf.pad(tf.reshape(z, [-1, size, channels]), [[0, 0], [0, 1], [0, int(ring)]])
    patches = tf.reshape(tf.gather(padded, neighbours, axis=1), [-1, size, 9 * padded.shape[-1]])
    if ring:
        marker = np.zeros((size, 9, channels + 1), np.float32)
        marker[..., -1] = (neighbours == size) | (np.arange(9) == 4)
        patches += tf.constant(marker.reshape(size, -1), z.dtype)
    return as_rows(patches)


def _overlap_add(taps: Tensor, like: Tensor, *, flipped: bool = False) -> Tensor:
    """Sum tap t of each pixel's neighbour t. It is the transpose of `_patches`, flipped the other way."""
    size, channels = pixels(like), taps.shape[-1] // 9
    neighbours = _neighbours(like.shape[1], like.shape[2], flipped).T
    inside = neighbours < size
    places = np.where(inside, 9 * neighbours + np.arange(9, dtype=np.int32)[:, None], 0)
    parts = tf.gather(tf.reshape(taps, [-1, 9 * size, channels]), places, axis=1)
    mask = tf.constant(np.repeat(inside, channels, axis=1), taps.dtype)
    return as_images(tf.reduce_sum(tf.reshape(parts, [-1, 9, size * channels]) * mask, 1), like, channels)
