"""The second step of non-local Bayes (Lebrun, Buades and Morel, 2013), which refines a denoised picture.

A model sees one tile at a time, so it cannot use a pattern that repeats across the picture. This step does:
it groups the patches that are alike in the model's estimate, fits a Gaussian to each group, and takes the
noisy patches' posterior mean under it.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfglow.images.tiles import starts
from tfglow.system.progress import Progress

SIDE, GROUP, REACH = 10, 96, 40
OVERLAP = 0.5  # of the patches that each start a group
NOISE_SHARE = 0.8  # below 1, since an estimate varies less than the clean picture


def refine(noisy: np.ndarray, estimate: np.ndarray, deviation: float) -> np.ndarray:
    """Return a better estimate of a picture `[H, W, C]` whose noise has this standard deviation."""
    side = min(SIDE, *noisy.shape[:2])
    seen, guessed = (
        sliding_window_view(each, (side, side, each.shape[2]))[:, :, 0] for each in (noisy, estimate)
    )
    total, counts = np.zeros(noisy.shape), np.zeros((*noisy.shape[:2], 1))
    tops, lefts = (starts(length, side, OVERLAP) for length in noisy.shape[:2])
    with Progress("refining", len(tops) * len(lefts), "patches") as progress:
        for top, left in itertools.product(tops, lefts):
            group = _most_alike(guessed, top, left)
            means = _posterior_means(seen[group], guessed[group], NOISE_SHARE * deviation**2)
            for row, column, patch in zip(*group, means, strict=True):
                total[row : row + side, column : column + side] += patch
                counts[row : row + side, column : column + side] += 1
            progress.advance(1)
    return total / counts


def _most_alike(patches: np.ndarray, top: int, left: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the patch at this place, and of the nearby ones most like it."""
    first_row, first_column = max(0, top - REACH), max(0, left - REACH)
    differences = patches[first_row : top + REACH + 1, first_column : left + REACH + 1] - patches[top, left]
    distances = np.einsum("ijhwc,ijhwc->ij", differences, differences)
    distances[top - first_row, left - first_column] = -1  # in a flat area, it would tie with all
    rows, columns = np.unravel_index(np.argsort(distances, axis=None)[:GROUP], distances.shape)
    return first_row + rows, first_column + columns


def _posterior_means(noisy: np.ndarray, estimates: np.ndarray, variance: float) -> np.ndarray:
    """Return the noisy patches after a Wiener filter with the covariance of the estimates."""
    count = len(noisy)
    seen, spread = (each.reshape(count, -1).astype(np.float64) for each in (noisy, estimates))
    centre, spread = seen.mean(0), spread - spread.mean(0)
    # Solving among the patches, not among their values, keeps the cost low with many channels.
    gain = np.linalg.solve(spread @ spread.T + count * variance * np.eye(count), spread)
    return (centre + (seen - centre) @ spread.T @ gain).reshape(noisy.shape)
