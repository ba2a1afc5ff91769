"""The tensor operations under model.py. Images are `[N, height, width, channels]`.

Those with a trick for speed are tested against their plain form. The larger tricks are in tfglow/engine/.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfglow.config.units import PICTURES, Units
from tfglow.errors import UsageError

Tensor: TypeAlias = tf.Tensor

LOGS_FACTOR = 3.0  # every `logs` is stored at a third of its effect
CONSTANT_BELOW = 1e-5  # actnorm leaves a channel with less deviation than this unscaled


def on_gpu() -> bool:
    """Return whether TensorFlow sees a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


def under_xla() -> bool:
    """Return whether XLA will compile the graph being built. TensorFlow has no public way to ask."""
    return tf.__internal__.get_enclosing_xla_context() is not None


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


def standard_normal_log_prob(z: Tensor) -> Tensor:
    """Return each image's log-density under N(0, I), in nats."""
    return -0.5 * (sum_per_image(tf.square(z)) + math.prod(z.shape[1:]) * math.log(2 * math.pi))


def scale(logs: Tensor) -> Tensor:
    """Return the scale that a stored `logs` stands for."""
    return tf.exp(LOGS_FACTOR * logs)


def soft_clamp(value: Tensor, bound: float) -> Tensor:
    """Return about the value near zero, and never more than `bound` either way (Ardizzone et al., 2019)."""
    return bound * tf.tanh(value / bound)


def channel_moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the population deviation of each channel, in float64."""

    def mean_of(values: Tensor) -> Tensor:
        # Summing image by image, and those sums in float64, keeps a large batch accurate.
        return tf.reduce_mean(tf.cast(tf.reduce_mean(values, [1, 2]), tf.float64), 0)

    mean = mean_of(z)
    return mean, tf.sqrt(mean_of(tf.math.squared_difference(z, tf.cast(mean, z.dtype))))


def standardizing(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bias and the `logs` that give each channel of z zero mean and unit deviation."""
    mean, deviation = channel_moments(z)
    logs = -tf.math.log(deviation + 1e-6) / LOGS_FACTOR
    return -mean, tf.where(deviation < CONSTANT_BELOW, tf.zeros_like(logs), logs)


# Shapes


def checked(batch: Tensor, shape: Sequence[int], dtype: tf.DType) -> Tensor:
    """Return a batch of floats in this type, or raise UsageError if its items have another shape."""
    batch = tf.convert_to_tensor(batch)
    if not batch.dtype.is_floating or not batch.shape.is_compatible_with([None, *shape]):
        sizes = ", ".join(map(str, shape))
        raise UsageError(f"expected floats of shape [N, {sizes}], not {batch.dtype.name} {batch.shape}")
    return tf.ensure_shape(tf.cast(batch, dtype), [None, *shape])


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
    return [as_images(half, z, z.shape[-1] // 2) for half in pairs]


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


def as_rows(z: Tensor) -> Tensor:
    """Reshape images to one row of channels for each pixel."""
    return tf.reshape(z, [-1, z.shape[-1]])


def as_images(rows: Tensor, like: Tensor, channels: int) -> Tensor:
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

    rows = (product if on_gpu() else tf.matmul)(as_rows(z), tf.convert_to_tensor(matrix))
    return as_images(rows, z, matrix.shape[-1])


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
