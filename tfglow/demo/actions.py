"""What the page's controls do, apart from how they look."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfglow.images import displayable, grid, read_picture
from tfglow.inference import Attributes, LoadedGlow, editing
from tfglow.inference.faults import naming
from tfglow.inference.outputs import enlarge

MOST_UPLOAD_MB = 25
SHOWN_PIXELS = 256  # pictures are enlarged to about this, so that browsers do not blur them
GRID_PIXELS = 256 * 512  # the most in a grid of samples, which must follow a slider


class Subject(NamedTuple):
    """A picture on the page."""

    image: np.ndarray
    row: np.ndarray  # its flat latents


class Actions:
    """Every method that returns an array returns a picture to show."""

    def __init__(self, glow: LoadedGlow, attributes: Attributes | None = None, fit: str = "crop") -> None:
        self.glow, self.attributes, self._fit = glow, attributes, fit
        height, width, _ = glow.image_shape
        self._zoom = max(1, SHOWN_PIXELS // max(height, width))
        self._rows = next((rows for rows in (3, 2) if 2 * rows**2 * height * width <= GRID_PIXELS), 1)

    def describe(self) -> str:
        glow = self.glow
        shape, weights = "x".join(map(str, glow.image_shape)), "averaged" if glow.ema else "raw"
        return (
            f"{glow.settings.problem}, {shape}, {glow.config.n_bits}-bit, step {glow.step}, {weights} weights"
        )

    def sample(self, temperature: float, seed: int, label: int | None = None) -> np.ndarray:
        images = self.glow.sample(2 * self._rows**2, temperature, label, seed)
        return _shown(grid(images, 2 * self._rows), max(1, self._zoom // 2))

    def first_subjects(self) -> list[Subject]:
        """Two samples, so that every control works before anything is uploaded."""
        images = self.glow.sample(2, seed=1)
        rows = self.glow.flatten(self.glow.encode(images, editing.COMMON_LABEL, verify=False))
        return list(map(Subject, images, rows))

    def upload(self, path: Path) -> Subject:
        image = read_picture(path, self.glow.image_shape, self._fit, name=path.name)
        with naming([path.name]):
            return Subject(image, editing.to_rows(self.glow, image[None])[0])

    def show(self, subject: Subject) -> np.ndarray:
        return _shown(subject.image, self._zoom)

    def reconstruct(self, subject: Subject, label: int | None = None) -> tuple[np.ndarray, str]:
        """The decoded latents, and a line about them."""
        n_bits, decoded = self.glow.config.n_bits, editing.to_images(self.glow, subject.row[None])[0]
        bits = self.glow.bits_per_dim(subject.image[None], label or 0)[0]
        wrong = np.count_nonzero(decoded >> (8 - n_bits) != subject.image >> (8 - n_bits))
        verdict = f"{wrong:,} pixel values differ" if wrong else "identical pixels"
        given = f" as class {label or 0}" if self.glow.config.n_classes else ""
        return _shown(decoded, self._zoom), f"{bits:.3f} bits/dim{given} ({n_bits}-bit); {verdict}"

    def mix(self, first: Subject, second: Subject, share: float) -> np.ndarray:
        return _shown(editing.blend(self.glow, first.row, second.row, np.array([share]))[0], self._zoom)

    def edit(self, subject: Subject, *strengths: float) -> np.ndarray:
        """One strength for each attribute, in their order."""
        assert self.attributes is not None
        shift = self.attributes.shift(dict(zip(self.attributes.names, strengths, strict=False)))
        return _shown(editing.to_images(self.glow, (subject.row + shift)[None])[0], self._zoom)


def _shown(image: np.ndarray, zoom: int) -> np.ndarray:
    return enlarge(displayable(image), zoom)
