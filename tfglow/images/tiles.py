"""Cutting large pictures into overlapping tiles of a model's size, and joining results without seams."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

TILE = "tile"  # the value of --fit


def holds_a_tile(shape: Sequence[int], tile: Sequence[int]) -> bool:
    """Return whether a picture of this height and width holds a whole tile."""
    return shape[0] >= tile[0] and shape[1] >= tile[1]


class Tiling:
    """The numbered tiles of pictures `[N, H, W, ...]`. Neighbours share at least half of a side."""

    def __init__(self, shape: Sequence[int], tile: Sequence[int]) -> None:
        self._height, self._width = tile[:2]
        self._tops = starts(shape[1], self._height, overlap=0.5)
        self._lefts = starts(shape[2], self._width, overlap=0.5)
        self._row_weights = _weights(self._tops, self._height)
        self._column_weights = _weights(self._lefts, self._width)
        self._counts = shape[0], len(self._tops), len(self._lefts)

    def __len__(self) -> int:
        return math.prod(self._counts)

    def batches(self, size: int) -> Iterator[np.ndarray]:
        """Yield the tiles' numbers, `size` at a time."""
        return (np.arange(first, min(first + size, len(self))) for first in range(0, len(self), size))

    def spread(self, count: int) -> np.ndarray:
        """Return the numbers of at most `count` tiles, from all over the pictures."""
        count = min(count, len(self))
        return np.arange(count) * len(self) // count

    def owners(self, numbers: np.ndarray) -> np.ndarray:
        """Return which picture each of these tiles is of."""
        return np.unravel_index(numbers, self._counts)[0]

    def cut(self, pictures: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return copies of these tiles, stacked."""
        return np.stack([pictures[place] for place, _, _ in self._places(numbers)])

    def blend(self, total: np.ndarray, tiles: np.ndarray, numbers: np.ndarray) -> None:
        """Add these tiles to `total`, fading towards their edges. In the end a pixel's weights sum to 1."""
        for (place, row, column), tile in zip(self._places(numbers), tiles, strict=True):
            weights = np.outer(self._row_weights[row], self._column_weights[column])
            total[place] += tile * (weights if tile.ndim == 2 else weights[..., None])

    def _places(self, numbers: np.ndarray) -> Iterator[tuple[tuple[int, slice, slice], int, int]]:
        for owner, row, column in np.transpose(np.unravel_index(numbers, self._counts)).tolist():
            top, left = self._tops[row], self._lefts[column]
            yield (owner, slice(top, top + self._height), slice(left, left + self._width)), row, column


def starts(length: int, tile: int, overlap: float) -> list[int]:
    """Return where tiles begin along one side. The last one ends at the edge."""
    return [*range(0, length - tile, max(1, int(tile * (1 - overlap)))), length - tile]


def _weights(starts: list[int], tile: int) -> np.ndarray:
    """Return each tile's share of its rows, `[tiles, tile]`: a Hann window, divided by the sum of all."""
    window, total = np.sin(np.pi * (np.arange(tile) + 0.5) / tile) ** 2, np.zeros(starts[-1] + tile)
    for start in starts:
        total[start : start + tile] += window
    return np.array([window / total[start : start + tile] for start in starts], np.float32)
