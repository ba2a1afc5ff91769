"""Anomaly maps: how far the terms of the log-density around each place lie from those of good images.

The likelihood alone would miss many defects, since a flat or a blurred patch is more likely than a
normal one. So the score is a Mahalanobis distance, which grows on both sides of the usual values.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tfglow.config.units import Units
from tfglow.errors import DataError

if TYPE_CHECKING:
    from tfglow.engine.runner import Runner

METHOD = 1  # a stored calibration suits only the features that it was made with
CALIBRATION_PIXELS, FEWEST_TILES, MOST_TILES = 2**18, 16, 256
BLURS, LAST_BLUR = (0.5, 1.5, 4.0), 2.0  # standard deviations, in places of 2x2 pixels
GRID = 16  # the usual values are kept for at most this many places a side
PRIOR_TILES = 8  # a place's own mean counts as much as the mean of all places, after this many tiles
RIDGE, LEAST_SQUARE = 0.01, 0.05
MOST_SQUARE = 25.0  # for each channel: a defect can give millions, which a blur would spread over the tile
MOST_SCORE = 1e6  # also of a place at which the model overflows


@dataclass(frozen=True, eq=False)
class Calibration:
    """The features of good images: their mean at each place, and a matrix that whitens them."""

    means: np.ndarray  # [rows, columns, features]
    whitening: np.ndarray  # [blurs, features of a blur, the same]
    n_tiles: int

    @classmethod
    def fit(cls, runner: "Runner", tiles: np.ndarray, labels: np.ndarray) -> Self:
        """Return the calibration on these good images, of the model's size."""
        size = runner.micro_batch * runner.streams
        parts = (slice(first, first + size) for first in range(0, len(tiles), size))
        found = np.concatenate([features(runner, tiles[part], labels[part]) for part in parts])
        found = found[np.isfinite(found).all(axis=(1, 2, 3))]
        if not len(found):
            raise DataError("the model overflows on all the good pictures", fix="Try another checkpoint.")
        _, height, width, count = found.shape
        overall = found.mean(axis=(0, 1, 2), dtype=np.float64)
        by_place = (found.sum(axis=0, dtype=np.float64) + PRIOR_TILES * overall) / (len(found) + PRIOR_TILES)
        means = _resized(by_place, min(height, GRID), min(width, GRID))
        residuals = (found - _resized(means, height, width)).reshape(-1, len(BLURS), count // len(BLURS))
        whitening = [_whitening(each) for each in residuals.swapaxes(0, 1)]
        return cls(means.astype(np.float32), np.array(whitening, np.float32), len(found))

    def maps(self, runner: "Runner", tiles: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the maps `[N, H, W]` of images of the model's size. Good ones are about 1 on average."""
        found = features(runner, tiles, labels)
        with np.errstate(invalid="ignore", over="ignore"):
            residuals = np.split(found - _resized(self.means, *found.shape[1:3]), len(BLURS), axis=-1)
            squares = [
                np.square(each @ matrix) for each, matrix in zip(residuals, self.whitening, strict=True)
            ]
            scores = np.fmin(np.sqrt(np.mean(squares, axis=-1, keepdims=True)).mean(axis=0), MOST_SCORE)
        to_pixels = (_gaussian(size, size // 2, LAST_BLUR) for size in tiles.shape[1:3])
        return _mixed(scores, *to_pixels)[..., 0]

    def to_json(self) -> dict[str, Any]:
        arrays = {"means": self.means.tolist(), "whitening": self.whitening.tolist()}
        return {"method": METHOD, "n_tiles": self.n_tiles, **arrays}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self | None:
        """Return the stored calibration, or None if there is none for this method."""
        if stored.get("method") != METHOD:
            return None
        return cls(np.array(stored["means"], "f"), np.array(stored["whitening"], "f"), stored["n_tiles"])


def calibration_size(image_shape: Sequence[int]) -> int:
    """Return how many good images of the model's size a calibration takes."""
    return min(max(CALIBRATION_PIXELS // (image_shape[0] * image_shape[1]), FEWEST_TILES), MOST_TILES)


def features(runner: "Runner", tiles: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `[N, H/2, W/2, features]`: for each of BLURS, the brightness and three terms of each level.

    Those are the log-determinant, the squared latent, which tells large ones, and its log, which tells small.
    """
    config = runner.glow.config
    height, width, _ = config.level_shapes()[0]
    noise = _fixed_noise(config.image_shape, config.n_bits)
    with np.errstate(invalid="ignore", over="ignore"):
        planes = [_brightness(tiles, config.units, config.n_bits)]
        levels = runner.run("places", tiles, labels, np.broadcast_to(noise, tiles.shape))
        for terms, (_, _, channels) in zip(levels, config.level_shapes(), strict=True):
            terms[..., 1] = np.minimum(terms[..., 1], MOST_SQUARE * channels)
            planes += [terms, np.log(terms[..., 1:] + LEAST_SQUARE)]
        joined = np.concatenate([_resized(each, height, width) for each in planes], axis=-1)
        blurs = ((_gaussian(height, height, blur), _gaussian(width, width, blur)) for blur in BLURS)
        return np.concatenate([_mixed(joined, *blur) for blur in blurs], axis=-1)


def _fixed_noise(shape: Sequence[int], n_bits: int) -> np.ndarray:
    """Return the dequantisation noise of every tile. Stored calibrations depend on these very values."""
    size = math.prod(shape)
    words = np.random.PCG64([0, 2, 0]).random_raw(size).astype("<u8").view("<u2")
    return words[:size].reshape(shape) * np.float32(2.0 ** -(16 + n_bits))


def _brightness(tiles: np.ndarray, units: Units, n_bits: int) -> np.ndarray:
    """Return the mean level of each pixel. The levels go on beyond the model's range."""
    beyond = (tiles.astype(np.float64) - units.clip(tiles)) / units.step(n_bits)
    return (units.levels(tiles, n_bits) + beyond).mean(axis=-1, keepdims=True).astype(np.float32)


def _whitening(residuals: np.ndarray) -> np.ndarray:
    """Return the matrix that gives rows like these unit covariance."""
    deviations = np.sqrt(np.mean(np.square(residuals), axis=0)) + 1e-6
    correlation = (residuals / deviations).T @ (residuals / deviations) / len(residuals)
    precision = np.linalg.inv(correlation + RIDGE * np.eye(len(correlation)))
    return np.linalg.cholesky(precision) / deviations[:, None]


def _resized(planes: np.ndarray, height: int, width: int) -> np.ndarray:
    rows, columns = planes.shape[-3:-1]
    if (rows, columns) == (height, width):
        return planes
    pairs = (height, rows), (width, columns)
    return _mixed(planes, *(_gaussian(new, old, 0.5 * max(1, old / new)) for new, old in pairs))


def _mixed(planes: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Multiply the rows and the columns of `[..., h, w, planes]` by these matrices."""
    return np.moveaxis(rows @ np.moveaxis(planes, -1, -3) @ columns.T, -3, -1)


@functools.lru_cache(maxsize=64)
def _gaussian(new: int, old: int, deviation: float) -> np.ndarray:
    """Return the weights `[new, old]` of a Gaussian mean. The deviation is in old places."""
    distances = (np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5)
    weights = np.exp(-0.5 * np.square(distances / deviation)) * (np.abs(distances) <= 4 * deviation)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
