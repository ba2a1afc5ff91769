"""Made-up images of any shape, for tests and benchmarks: a wave whose direction tells the class."""

import numpy as np

from tfglow.config.architecture import Size
from tfglow.data_loaders import order
from tfglow.data_loaders.dataset import NO_PATCHES, SPLITS, DataSettings, Source
from tfglow.system.communicator import Communicator

COUNTS = {"train": 4096, "validation": 256}
DEFAULT_CLASSES = 10
GRAIN = 16  # grey levels of noise on the wave: 4 bits/dim is the least that a model can reach


class SyntheticSplit:
    """A split that draws each image on demand, from its number alone; see `splits.Split`."""

    def __init__(self, split: str, image_shape: tuple[int, int, int], n_classes: int) -> None:
        count, number = COUNTS[split], SPLITS.index(split)
        self._count, self._shape, self._n_classes = count, image_shape, n_classes
        self._draws = order.uniform_at(range(count), 3, order.Stream.SYNTHETIC, number).astype(np.float32)
        size = int(np.prod(image_shape))
        # Every image takes its grain from another place of one long strip.
        strip = order.random_words(range(1), size // 8 + 64 * count, order.Stream.SYNTHETIC, number, 1)
        self._grains = np.lib.stride_tricks.sliding_window_view(strip[0].view(np.uint8) % GRAIN, size)[::509]

    def __len__(self) -> int:
        return self._count

    def read(self, indices: np.ndarray, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width, channels = self._shape
        labels = indices % self._n_classes
        phase, contrast, brightness = self._draws[indices].T[..., None, None]
        direction = (np.pi * labels / self._n_classes).astype(np.float32)[:, None, None]
        down = np.linspace(0, 8, height, dtype=np.float32)[:, None]
        across = np.linspace(0, 8, width, dtype=np.float32)
        wave = np.sin(down * np.cos(direction) + across * np.sin(direction) + 2 * np.pi * phase)
        wave = (30 + 40 * contrast) * wave
        planes = [
            (90 + 60 * brightness + wave * (1 - c / (channels + 1))).astype(np.uint8) for c in range(channels)
        ]
        return np.stack(planes, axis=-1) + self._grains[indices].reshape(-1, *self._shape), labels

    def whole(self, index: int) -> tuple[np.ndarray, int]:
        images, labels = self.read(np.array([index]), np.zeros((1, 2)))
        return images[0], int(labels[0])

    def attributes(self, indices: np.ndarray) -> np.ndarray:
        return self._draws[indices, 1:] > 0.5

    def locate(self, index: int) -> str:
        return f"synthetic image {index}"


def check(settings: DataSettings) -> dict[str, object]:
    return {}


def own_shape(settings: DataSettings, comm: Communicator) -> tuple[int, int, int]:
    return 32, 32, 3


def open_source(settings: DataSettings, comm: Communicator) -> Source:
    if settings.patches:
        comm.say(NO_PATCHES)
    shape = (*(settings.size or Size(32, 32)), settings.channels or 3)
    n_classes = settings.n_y or DEFAULT_CLASSES
    splits = {name: SyntheticSplit(name, shape, n_classes) for name in COUNTS}
    fingerprint = f"synthetic-1-{'x'.join(map(str, shape))}-{n_classes}"
    problem = settings.problem
    return Source(problem.name, splits, shape, fingerprint, n_classes, (), problem.attribute_names)
