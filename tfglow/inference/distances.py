"""The Fréchet distance (Heusel et al., 2017) and the kernel distance (Bińkowski et al., 2018) of features."""

import numpy as np

MOST_KEPT = 10_000  # feature vectors of each side, for the kernel distance
ROWS = 500  # of the kernel's matrix at a time


class FeatureSet:
    """Takes `count` feature vectors in batches. It keeps their moments, and a bounded random choice."""

    def __init__(self, count: int) -> None:
        self._chosen = np.random.default_rng(0).choice(count, min(count, MOST_KEPT), replace=False)
        self._kept: list[np.ndarray] = []
        self._count, self._sum, self._products = 0, np.zeros(()), np.zeros(())

    def add(self, features: np.ndarray) -> None:
        self._kept.append(features[np.isin(self._count + np.arange(len(features)), self._chosen)])
        features = features.astype(np.float64)
        self._count += len(features)
        self._sum = self._sum + features.sum(axis=0)
        self._products = self._products + features.T @ features

    def mean(self) -> np.ndarray:
        return self._sum / self._count

    def covariance(self) -> np.ndarray:
        return (self._products - np.outer(self._sum, self.mean())) / (self._count - 1)

    def kept(self) -> np.ndarray:
        return np.concatenate(self._kept, dtype=np.float64)


def frechet_distance(one: FeatureSet, other: FeatureSet) -> float:
    """Return the squared Fréchet distance between the Gaussians that fit two sets, as FID does."""
    first, second = one.covariance(), other.covariance()
    # With first = root root^T, the product of the two has the eigenvalues of a symmetric matrix.
    variances, axes = np.linalg.eigh(first)
    root = axes * np.sqrt(variances.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ second @ root).clip(0)).sum()
    return float(np.square(one.mean() - other.mean()).sum() + first.trace() + second.trace() - 2 * shared)


def kernel_distance(one: FeatureSet, other: FeatureSet) -> float:
    """Return the unbiased estimate of the squared maximum mean discrepancy, with KID's cubic kernel."""
    x, y = one.kept(), other.kept()
    return _mean_within(x) + _mean_within(y) - 2 * _kernel_sum(x, y) / (len(x) * len(y))


def _kernel(products: np.ndarray, n_features: int) -> np.ndarray:
    return (products / n_features + 1) ** 3


def _kernel_sum(x: np.ndarray, y: np.ndarray) -> float:
    parts = (x[first : first + ROWS] for first in range(0, len(x), ROWS))
    return float(sum(_kernel(part @ y.T, x.shape[1]).sum() for part in parts))


def _mean_within(x: np.ndarray) -> float:
    """Return the kernel's mean over the pairs of different rows."""
    with_itself = _kernel(np.square(x).sum(axis=1), x.shape[1]).sum()
    return float(_kernel_sum(x, x) - with_itself) / (len(x) * (len(x) - 1))
