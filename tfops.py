"""The tensor operations under model.py, and its tricks for speed.

Images are `[N, height, width, channels]`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from tfglow.config.units import PICTURES, Units
from tfglow.engine import step_loop
from tfglow.engine.graphs import on_gpu as on_gpu
from tfglow.engine.graphs import under_xla
from tfglow.engine.scan import repeat as repeat
from tfglow.engine.step_loop import Compute as Compute
from tfglow.engine.step_loop import Evaluate as Evaluate
from tfglow.engine.step_loop import evaluate as evaluate
from tfglow.engine.step_loop import nth as nth
from tfglow.engine.step_loop import run_steps as run_steps
from tfglow.errors import UsageError

Tensor: TypeAlias = tf.Tensor
Activation: TypeAlias = Callable[[Tensor], Tensor]
Steps = TypeVar("Steps")

LOGS_FACTOR = 3.0  # every `logs` is stored at a third of its effect
# A CPU's own convolution beats a product and a shifted sum up to this width, and from this many images.
# On a single image oneDNN's takes a hundred times as long.
DIRECT_MOST_WIDTH, DIRECT_LEAST_IMAGES = 128, 8
FUSED_RELU = tf.nn.relu
MAX_FOLDED_ON_A_CPU = 2**20  # values of a level's kernel


# Pixels and densities


def dequantize(images: Tensor, noise: Tensor, n_bits: int, units: Units = PICTURES) -> Tensor:
    """Map pixels, by default uint8, to the flow's input in [-0.5, 0.5). `noise` lies in [0, 2^-bits)."""
    noise = tf.convert_to_tensor(noise)
    if units == PICTURES:
        levels = tf.floor(tf.cast(images, noise.dtype) / 2 ** (8 - n_bits))
    else:  # in float64, as the range may be narrow and far from zero
        levels = tf.floor((tf.cast(images, tf.float64) - units.low) / units.step(n_bits))
        # The range's own ends belong to its outer levels. Values beyond it get levels beyond them.
        levels = tf.where(in_range(images, units), tf.clip_by_value(levels, 0, 2**n_bits - 1), levels)
        levels = tf.cast(levels, noise.dtype)
    return levels / 2**n_bits - 0.5 + noise


def in_range(images: Tensor, units: Units) -> Tensor:
    """Return which values lie in the model's range, whose ends are rounded to the data's own type."""
    values = tf.cast(images, tf.float64)
    low, high = np.array([units.low, units.high]).astype(units.dtype).astype(np.float64)
    return (values >= low) & (values <= high)


def quantize(x: Tensor, n_bits: int, units: Units = PICTURES) -> Tensor:
    """Map the flow's output to pixels, by default uint8. NaN becomes black, and a float its bin's centre."""
    levels = tf.floor((x + 0.5) * 2**n_bits)
    levels = tf.where(tf.math.is_nan(levels), tf.zeros_like(levels), levels)
    if units == PICTURES:
        return tf.cast(tf.clip_by_value(levels * 2 ** (8 - n_bits), 0, 255), tf.uint8)
    values = units.low + units.step(n_bits) * (tf.cast(levels, tf.float64) + (0.5 if units.is_float else 0.0))
    return tf.cast(tf.clip_by_value(values, np.float64(units.low), np.float64(units.high)), units.dtype)


def bits_per_dim(log_prob: Tensor, image_shape: Sequence[int], n_bits: int) -> Tensor:
    """Convert the log-density of a dequantised image from nats to bits/dim (equation 2)."""
    return n_bits - log_prob / (math.prod(image_shape) * math.log(2))


def standard_normal_log_prob(z: Tensor) -> Tensor:
    """Return each image's log-density under N(0, I), in nats."""
    return -0.5 * (sum_per_image(tf.square(z)) + math.prod(z.shape[1:]) * math.log(2 * math.pi))


def scale(logs: Tensor) -> Tensor:
    """Return the scale that a stored `logs` stands for."""
    return tf.exp(LOGS_FACTOR * logs)


def sigmoid_and_log(logit: Tensor) -> tuple[Tensor, Tensor]:
    return tf.sigmoid(logit), tf.math.log_sigmoid(logit)


def channel_moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the population deviation of each channel, in float64."""

    def mean_of(values: Tensor) -> Tensor:
        # Summing image by image, and those sums in float64, keeps a large batch accurate.
        return tf.reduce_mean(tf.cast(tf.reduce_mean(values, [1, 2]), tf.float64), 0)

    mean = mean_of(z)
    return mean, tf.sqrt(mean_of(tf.math.squared_difference(z, tf.cast(mean, z.dtype))))


# Shapes


def squeeze(z: Tensor) -> Tensor:
    """Fold 2x2 blocks into channels: channel c at (i, j) of a block becomes channel 4c + 2i + j."""
    _, height, width, channels = z.shape
    blocks = tf.reshape(z, [-1, 2, width // 2, 2, channels])
    return tf.reshape(tf.transpose(blocks, [0, 2, 4, 1, 3]), [-1, height // 2, width // 2, 4 * channels])


def unsqueeze(z: Tensor) -> Tensor:
    """Undo `squeeze`."""
    _, height, width, channels = z.shape
    blocks = tf.reshape(z, [-1, width, channels // 4, 2, 2])
    return tf.reshape(tf.transpose(blocks, [0, 3, 1, 4, 2]), [-1, 2 * height, 2 * width, channels // 4])


def halves(z: Tensor) -> list[Tensor]:
    """Split the channels into their first and second half."""
    return tf.split(z, 2, axis=-1)


def join(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate along the channels."""
    return tf.concat([first, second], axis=-1)


def evens_and_odds(z: Tensor) -> list[Tensor]:
    """Split the channels into the even and the odd ones."""
    if under_xla():
        return [z[..., 0::2], z[..., 1::2]]
    pairs = tf.unstack(tf.transpose(tf.reshape(z, [-1, 2])))
    return [_as_images(half, z, z.shape[-1] // 2) for half in pairs]


def deal(z: Tensor, count: int) -> Tensor:
    """Deal the channels in turn to `count` images, which are stacked along a new first axis."""
    _, height, width, channels = z.shape
    dealt = tf.transpose(tf.reshape(z, [-1, count]))
    return tf.reshape(dealt, [count, z.shape[0] or -1, height, width, channels // count])


def to_size(context: Tensor, height: int, width: int) -> Tensor:
    """Repeat a context `[N, channels]` at each pixel, or average a larger picture down to this size."""
    if context.shape.rank == 2:
        return tf.tile(context[:, None, None, :], [1, height, width, 1])
    _, rows, columns, channels = context.shape
    blocks = tf.reshape(context, [-1, rows // height, width, columns // width, channels])
    return tf.reshape(tf.reduce_mean(blocks, [1, 3]), [context.shape[0] or -1, height, width, channels])


def pixels(z: Tensor) -> int:
    return z.shape[1] * z.shape[2]


def sum_per_image(z: Tensor) -> Tensor:
    return tf.reduce_sum(z, [1, 2, 3])


def _as_rows(z: Tensor) -> Tensor:
    return tf.reshape(z, [-1, z.shape[-1]])


def _as_images(rows: Tensor, like: Tensor, channels: int) -> Tensor:
    """Reshape rows to images. A known batch size stays known, or a graph loop's shapes would change."""
    return tf.reshape(rows, [like.shape[0] or -1, like.shape[1], like.shape[2], channels])


# Matrices


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply small matrices in full precision, even on a GPU that has TF32 switched on."""
    if not on_gpu():
        return tf.matmul(a, b)
    if under_xla():  # which fuses the product into the sum
        return tf.reduce_sum(tf.expand_dims(a, -1) * tf.expand_dims(b, -3), -2)
    if not tf.config.experimental.tensor_float_32_execution_enabled():
        return tf.matmul(a, b)
    return tf.cast(tf.matmul(tf.cast(a, tf.float64), tf.cast(b, tf.float64)), a.dtype)


def mix_channels(z: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each pixel's row of channels by an `[in, out]` matrix."""

    @tf.custom_gradient
    def product(rows: Tensor, matrix: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            # Like every other weight's gradient, the matrix's may be rounded to TF32.
            return exact_matmul(upstream, tf.transpose(matrix)), tf.matmul(rows, upstream, transpose_a=True)

        return exact_matmul(rows, matrix), gradient

    rows = (product if on_gpu() else tf.matmul)(_as_rows(z), tf.convert_to_tensor(matrix))
    return _as_images(rows, z, matrix.shape[-1])


class Factors(NamedTuple):
    """The log-determinants and inverses of some matrices. Neither is finite for a singular one."""

    log_abs_det: Tensor
    inverse: Tensor


def factorize(matrices: Tensor) -> Factors:
    """Return the `Factors`, computed in float64 and with no gradient. It is fastest outside XLA."""
    wide = tf.cast(tf.stop_gradient(matrices), tf.float64)
    if under_xla():  # not every release of TensorFlow compiles slogdet
        log_det = tf.reduce_sum(tf.math.log(tf.abs(tf.linalg.diag_part(tf.linalg.qr(wide).r))), -1)
    else:
        log_det = tf.linalg.slogdet(wide).log_abs_determinant
    # A GPU's LU can lose a NaN. `solve` raises on a singular matrix; unlike `inv`, it is batched on a GPU.
    log_det += 0 * tf.reduce_sum(wide, [-2, -1])
    regular = tf.math.is_finite(log_det)[..., None, None]
    identity = tf.eye(wide.shape[-1], batch_shape=wide.shape[:-2], dtype=tf.float64)
    inverse = tf.where(
        regular, tf.linalg.solve(tf.where(regular, wide, identity), identity), np.float64("nan")
    )
    return Factors(tf.cast(log_det, matrices.dtype), tf.cast(inverse, matrices.dtype))


def factorize_regular(matrices: Tensor) -> Factors:
    """Return the `Factors` from one LU factorisation, not two. It raises if a matrix is singular."""
    wide = tf.cast(matrices, tf.float64)
    packed, rows = tf.linalg.lu(wide, tf.int64)
    diagonal = tf.raw_ops.MatrixDiagPart(input=packed)  # tf.linalg's would copy an argument to the host
    log_det = tf.reduce_sum(tf.math.log(tf.abs(diagonal)), -1)
    log_det += 0 * tf.reduce_sum(wide, [-2, -1])  # a GPU's LU can lose a NaN
    lower = tf.linalg.set_diag(packed, tf.ones(rows.shape, tf.float64))  # a solve reads only its triangle
    inverse = tf.linalg.triangular_solve(lower, tf.one_hot(rows, rows.shape[-1], dtype=tf.float64))
    inverse = tf.linalg.triangular_solve(packed, inverse, lower=False)
    return Factors(tf.cast(log_det, matrices.dtype), tf.cast(inverse, matrices.dtype))


def invert(matrices: Tensor, factors: Factors | None = None) -> Tensor:
    """Return the inverses, differentiable. `factors`, if given, are those of these matrices."""
    known = factors or factorize(matrices)

    @tf.custom_gradient
    def differentiable(matrices: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def gradient(upstream: Tensor) -> Tensor:
            transposed = tf.linalg.matrix_transpose(invert(matrices, known))
            return -exact_matmul(transposed, exact_matmul(upstream, transposed))

        return tf.identity(known.inverse), gradient

    return differentiable(tf.convert_to_tensor(matrices))


def log_abs_det(matrices: Tensor, factors: Factors | None = None) -> Tensor:
    """Return the log of each determinant's magnitude, differentiable. `factors` are as for `invert`."""
    known = factors or factorize(matrices)

    @tf.custom_gradient
    def differentiable(matrices: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def gradient(upstream: Tensor) -> Tensor:
            return upstream[..., None, None] * tf.linalg.matrix_transpose(invert(matrices, known))

        return tf.identity(known.log_abs_det), gradient

    return differentiable(tf.convert_to_tensor(matrices))


# Convolutions, as matrix products. A 3x3 kernel has a last input channel that is 1 on the ring of padding
# around the image and 0 inside. Its nine positions are its taps. Only the narrower side is repeated for them.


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
        d_rows = _as_rows(upstream)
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
        d_rows, channels = _as_rows(upstream), z.shape[-1]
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
        return _as_images(FUSED_RELU(result) if fused else result, z, outputs)

    # Outside the custom gradient, so that a second derivative sees how these rows depend on z.
    if widens:
        rows = step_loop.recorded(lambda: _patches(z, ring=True), step_loop.Cost(inputs, 0, cheap=True))
    else:
        rows = _as_rows(z)

    @tf.custom_gradient
    def with_gradient(z: Tensor, *weights: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        own = type(convolution)(*weights)
        result = step_loop.recorded(lambda: work(z, tf.stop_gradient(rows), own), cost)

        def gradient(upstream: Tensor) -> list[Tensor]:
            upstream = _as_images(upstream, z, outputs)
            if fused and on_gpu() and under_xla():
                # XLA would turn `> 0` into a test of the ReLU's input, which cuBLAS then could not fuse in.
                upstream = tf.where(result == 0, tf.zeros_like(upstream), upstream)
            elif fused:
                upstream = tf.raw_ops.ReluGrad(gradients=upstream, features=tf.stop_gradient(result))
            d_z, *d_weights = own.backward(z, rows, upstream)
            return [_as_images(d_z, z, z.shape[-1]), *d_weights]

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
    return _as_rows(patches)


def _overlap_add(taps: Tensor, like: Tensor, *, flipped: bool = False) -> Tensor:
    """Sum tap t of each pixel's neighbour t. It is the transpose of `_patches`, flipped the other way."""
    size, channels = pixels(like), taps.shape[-1] // 9
    neighbours = _neighbours(like.shape[1], like.shape[2], flipped).T
    inside = neighbours < size
    places = np.where(inside, 9 * neighbours + np.arange(9, dtype=np.int32)[:, None], 0)
    parts = tf.gather(tf.reshape(taps, [-1, 9 * size, channels]), places, axis=1)
    mask = tf.constant(np.repeat(inside, channels, axis=1), taps.dtype)
    return _as_images(tf.reduce_sum(tf.reshape(parts, [-1, 9, size * channels]) * mask, 1), like, channels)


# Laying out all steps' kernels at once, ahead of the loop. It saves operations, and costs a copy.


def fold_ahead(steps: Steps, kind: Any, z: Tensor, compute: Compute) -> Steps:
    """Return the stacked steps, with each layer of this class folded for inputs of z's size."""
    dtype = tf.bfloat16 if compute.bfloat16 else z.dtype

    def fold(layer: Any) -> Any:
        worth_it = on_gpu() or math.prod(layer.kernel.shape) <= MAX_FOLDED_ON_A_CPU
        if not worth_it or type(layer).convolve is not kind.convolve:
            return layer
        return _Folded(layer, layer.fold(z.shape[1], z.shape[2], dtype), _kind_of(z, dtype))

    return replace_layers(steps, kind, fold)


class _Folded(NamedTuple):
    """Stands in for a layer whose `fold` has been taken."""

    layer: Any
    convolution: Convolution
    suits: str  # the input that it was folded for

    def convolve(self, z: Tensor, activation: Activation | None = None) -> Tensor:
        if _kind_of(z, z.dtype) != self.suits:
            return self.layer.convolve(z, activation)
        return apply(self.convolution, z, activation)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.layer, name)


def _kind_of(z: Tensor, dtype: tf.DType) -> str:
    return f"{z.shape[1]}x{z.shape[2]} {dtype.name}"


def replace_layers(structure: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return nested tuples, lists and dicts with `replace(layer)` in place of each layer of this kind."""
    if isinstance(structure, kind):
        return replace(structure)
    if isinstance(structure, Mapping):
        return {name: replace_layers(each, kind, replace) for name, each in structure.items()}
    if isinstance(structure, tuple | list):
        parts = [replace_layers(each, kind, replace) for each in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else parts
    return structure
