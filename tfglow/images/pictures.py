"""Reading a picture at a given shape, and writing pictures and grids of them."""

import math
import os
from pathlib import Path

import numpy as np
from PIL import Image

from tfglow.errors import UsageError
from tfglow.images.decoding import Picture, read_pixels
from tfglow.images.resizing import Shape, fit_images
from tfglow.system.files import atomic_file
from tfglow.system.host import require_memory


def read_picture(picture: Picture, image_shape: Shape, fit: str = "crop", name: str = "") -> np.ndarray:
    """Return a file, its bytes or a PIL image as uint8 `[H,W,C]`. `name` stands for it in errors."""
    return fit_images(read_pixels(picture, max(image_shape[:2]), name), image_shape, fit)


def grid(images: np.ndarray, columns: int = 0) -> np.ndarray:
    """Lay `[N,H,W,C]` out in rows, as one picture; by default a square one."""
    count, height, width, channels = np.shape(images)
    columns = columns or max(1, math.ceil(math.sqrt(count)))
    rows = -(-count // columns)
    require_memory(rows * columns * height * width * channels, "the grid", "Use fewer columns or images.")
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = images
    cells = cells.reshape(rows, columns, height, width, channels)
    return cells.swapaxes(1, 2).reshape(rows * height, columns * width, channels)


def write_picture(path: str | os.PathLike[str], image: np.ndarray) -> None:
    """Write uint8 `[H,W,C]` in the format that the name asks for, whole or not at all."""
    path = Path(path)
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE:
        raise UsageError(f"{path} is not the name of a picture", fix="End it in .png or .jpg.")
    with atomic_file(path, durable=False) as file:
        Image.fromarray(displayable(image)).save(file, kind)


def displayable(image: np.ndarray) -> np.ndarray:
    """Return RGB `[H,W,3]` or grey `[H,W]`, whatever the number of channels."""
    return image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
