"""The classes of images, by Bayes' rule."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from tfglow.errors import DataError, UsageError
from tfglow.images.tiles import TILE
from tfglow.inference import inputs
from tfglow.inference.flow import Flow
from tfglow.inference.framing import frame_means, view_batches


def class_shares(glow: Flow, prior: ArrayLike | None) -> np.ndarray:
    """Return how common each class is, after checking that the model has classes."""
    if not glow.config.n_classes:
        raise UsageError("this model has no classes", fix="Train it with --ycond --condition couplings.")
    return inputs.check_prior(prior, glow.config.n_classes)


def bits_by_class(glow: Flow, images: np.ndarray, seed: int = 0, draws: int = 1) -> np.ndarray:
    """Return each image's bits/dim as each class, `[N, classes]`. Every class gets the same noise."""
    bits = np.empty((len(images), glow.config.n_classes))
    for first in range(0, bits.size, glow.batch_size):
        rows, labels = np.divmod(range(first, min(first + glow.batch_size, bits.size)), bits.shape[1])
        bits[rows, labels] = glow.bits_per_dim(images[rows], labels, seed=seed, draws=draws)
    return bits


def classify(
    glow: Flow, frames: Iterable[np.ndarray], fit: str, shares: np.ndarray, seed: int, draws: int
) -> np.ndarray:
    """Return float32 probabilities `[frames, classes]`. A row is NaN if the model overflows under all."""
    batches = view_batches(frames, glow.image_shape, fit, glow.batch_size)
    bits, areas = frame_means(batches, lambda views: bits_by_class(glow, views.images, seed, draws))
    with np.errstate(divide="ignore", invalid="ignore"):
        log2_joint = np.log2(shares) - glow.n_values * areas[:, None] * bits
        joint = np.exp2(log2_joint - log2_joint.max(axis=1, keepdims=True))
        return (joint / joint.sum(axis=1, keepdims=True)).astype(np.float32)


def likeliest(glow: Flow, frames: Iterable[np.ndarray], fit: str = TILE) -> np.ndarray:
    """Return the class under which each frame is most likely, as int32 `[N]`."""
    probabilities = classify(glow, frames, fit, class_shares(glow, None), seed=0, draws=1)
    if np.isnan(probabilities).any():
        summary = "the model overflows on a picture under every class, so it cannot choose one"
        raise DataError(summary, fix="Give the picture's class.")
    return probabilities.argmax(axis=1).astype(np.int32)
