"""The classes of images, by Bayes' rule."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from tfglow.errors import DataError, UsageError, short_list
from tfglow.images.tiles import TILE
from tfglow.inference.flow import Flow, batch_ranges
from tfglow.inference.framing import Frames, frame_means
from tfglow.inference.inputs import as_array


def class_shares(glow: Flow, prior: ArrayLike | None) -> np.ndarray:
    """Return how common each class is, or numbers in proportion to that."""
    count = glow.config.n_classes
    if not count:
        raise UsageError("this model has no classes", fix="Train it with --ycond --condition couplings.")
    shares = np.ones(count) if prior is None else as_array(prior, "the prior's shares").astype(float)
    if shares.shape != (count,) or not (np.isfinite(shares) & (shares >= 0)).all() or not shares.any():
        fix = f"Give a share or a count for each of the {count} classes: none negative, and not all 0."
        raise UsageError(f"the prior is {short_list(shares.flat)}", fix=fix)
    return shares


def bits_by_class(glow: Flow, images: np.ndarray, seed: int = 0, draws: int = 1) -> np.ndarray:
    """Return each image's bits/dim as each class, `[N, classes]`. Every class gets the same noise."""
    bits = np.empty((len(images), glow.config.n_classes))
    for part in batch_ranges(glow, bits.size):
        rows, labels = np.divmod(part, glow.config.n_classes)
        bits[rows, labels] = glow.bits_per_dim(images[rows], labels, seed=seed, draws=draws)
    return bits


def classify(
    glow: Flow, frames: Frames, fit: str, shares: np.ndarray, seed: int = 0, draws: int = 1
) -> tuple[list[int], np.ndarray]:
    """Return the frames' numbers, and their probabilities: NaN if the model overflows under every class."""
    numbers, bits, areas = frame_means(
        glow, frames, fit, lambda views: bits_by_class(glow, views.images, seed, draws)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        log2_joint = np.log2(shares) - glow.n_values * areas[:, None] * bits
        joint = np.exp2(log2_joint - log2_joint.max(axis=1, keepdims=True))
        return numbers, (joint / joint.sum(axis=1, keepdims=True)).astype(np.float32)


def likeliest(glow: Flow, frames: Iterable[np.ndarray], fit: str = TILE) -> np.ndarray:
    """Return the class under which each frame is most likely, as int32 `[N]`."""
    _, probabilities = classify(glow, enumerate(frames), fit, class_shares(glow, None))
    if np.isnan(probabilities).any():
        summary = "the model overflows on a picture under every class, so it cannot choose one"
        raise DataError(summary, fix="Give the picture's class.")
    return probabilities.argmax(axis=1).astype(np.int32)
