"""The graphs that take one batch through a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfglow import tfops
from tfglow.config import ModelConfig
from tfglow.model import Glow
from tfglow.runtime import exact_float32

# (values in the widest tensor, images). A CPU is fastest when a pass stays in its cache.
CPU_PASS_LIMITS = (2**21, 64)
GPU_PASS_LIMITS = (2**25, 256)


def pass_size(config: ModelConfig) -> int:
    """How many images to take through the model at a time on this device."""
    most_values, most_images = GPU_PASS_LIMITS if tfops.on_gpu() else CPU_PASS_LIMITS
    height, width, _ = config.image_shape
    return max(1, min(most_images, most_values // (height * width // 4 * config.width)))


class Passes:
    """NumPy in and out, for any batch size. They read the variables at each call, so fine-tuning shows."""

    def __init__(self, config: ModelConfig, dtype: type[np.floating]) -> None:
        self.module = Glow(config, dtype=tf.as_dtype(dtype))
        flow_input = tf.TensorSpec([None, *config.image_shape], dtype)
        latents = [tf.TensorSpec([None, *shape], dtype) for shape in self.module.latent_shapes]
        labels = tf.TensorSpec([None], tf.int32)
        pixels = tf.TensorSpec(flow_input.shape, tf.uint8)
        noise = tf.TensorSpec(flow_input.shape, tf.float32)
        self._dtype = dtype
        self.bits_per_dim = _numpy_function(self._bits_per_dim, pixels, labels, noise)
        self.encode = _numpy_function(self._encode, pixels, labels, noise)
        self.decode = _numpy_function(self._decode, latents, labels)

    def _bits_per_dim(self, images: tf.Tensor, labels: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        config = self.module.config
        log_prob = self.module.log_prob(self._flow_input(images, noise), self._classes(labels))
        return tfops.bits_per_dim(log_prob, config.image_shape, config.n_bits)

    def _encode(
        self, images: tf.Tensor, labels: tf.Tensor, noise: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """The latents, and the flow's input that they stand for."""
        x = self._flow_input(images, noise)
        return list(self.module.forward(x, self._classes(labels))[0]), x

    def _decode(self, latents: list[tf.Tensor], labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The pixels, and the flow's output that they were rounded from."""
        x = self.module.inverse(latents, self._classes(labels))
        return tfops.quantize(tf.cast(x, tf.float32), self.module.config.n_bits), x

    def _flow_input(self, images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return tf.cast(tfops.dequantize(images, noise, self.module.config.n_bits), self._dtype)

    def _classes(self, labels: tf.Tensor) -> tf.Tensor | None:
        return labels if self.module.config.n_classes else None


def _numpy_function(function: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
    graph = tf.function(function, input_signature=signature, autograph=False)

    def call(*arrays: Any) -> Any:
        with exact_float32():
            return tf.nest.map_structure(lambda tensor: tensor.numpy(), graph(*arrays))

    return call
