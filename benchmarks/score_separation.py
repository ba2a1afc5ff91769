"""How well do the two columns of `tfglow score` tell Fashion-MNIST from other pictures?

python benchmarks/score_separation.py MODEL [--save FOLDER]

MODEL is a 32x32 model of Fashion-MNIST without classes, such as the quickstart's. The figure is the area
under the ROC curve: how often a foreign picture scores higher than a held-out one. 0.5 is chance.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data as photographs

import tfglow
from tfglow.data_loaders import open_data
from tfglow.images import write_picture
from tfglow.images.resizing import fit_images, pad, with_channels
from tfglow.inference.evaluation import data_settings

COUNT, SIDE = 500, 28
Random = np.random.Generator


def digit(random: Random) -> np.ndarray:
    """A printed digit, white on black, a little bent and moved."""
    canvas = Image.new("L", (4 * SIDE, 4 * SIDE))
    font, centre = ImageFont.load_default(int(random.integers(80, 110))), 2 * SIDE + random.uniform(-8, 8, 2)
    ImageDraw.Draw(canvas).text(tuple(centre), str(random.integers(10)), 255, font, "mm", stroke_width=2)
    return np.asarray(canvas.rotate(random.uniform(-20, 20)))[..., None]


def crops_of(*pictures: np.ndarray) -> Callable[[Random], np.ndarray]:
    def crop(random: Random) -> np.ndarray:
        picture = np.atleast_3d(pictures[random.integers(len(pictures))])
        side = int(random.integers(2 * SIDE, 5 * SIDE))
        top, left = (random.integers(length - side) for length in picture.shape[:2])
        return picture[top : top + side, left : left + side]

    return crop


def foreign_sets(own: np.ndarray) -> dict[str, np.ndarray]:
    """All get the black border that training gives Fashion-MNIST, which would otherwise give them away."""
    makers = {
        "digits": digit,
        "grey squares": lambda random: np.full((SIDE, SIDE, 1), random.integers(256), np.uint8),
        "photographs": crops_of(photographs.astronaut(), photographs.chelsea(), photographs.coffee()),
        "textures": crops_of(photographs.brick(), photographs.grass(), photographs.gravel()),
        "noise": lambda random: random.integers(0, 256, (SIDE, SIDE, 1), np.uint8),
    }
    random = np.random.default_rng(0)
    sets = {
        name: np.stack([fit_images(make(random), (SIDE, SIDE, 1)) for _ in range(COUNT)])
        for name, make in makers.items()
    }
    framed = {name: with_channels(pad(images, 32, 32), own.shape[-1]) for name, images in sets.items()}
    return framed | {"upside-down clothes": own[:, ::-1]}


def area_under_roc(own: np.ndarray, foreign: np.ndarray) -> float:
    foreign = np.nan_to_num(foreign, nan=np.inf)[:, None]
    return float(np.mean(foreign > own) + np.mean(foreign == own) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--save", type=Path, help="also write each set into a subfolder of this")
    args = parser.parse_args()
    glow = tfglow.load(args.model)
    held_out = (
        open_data(data_settings(glow.settings, "fashion_mnist")).validation_batch(range(2 * COUNT)).images
    )
    own = glow.score(held_out[:COUNT])
    print("| pictures | mean bits/dim | area, `bits_per_dim` | area, `corrected` |\n|---|---|---|---|")
    for name, images in ({"Fashion-MNIST": held_out[:COUNT]} | foreign_sets(held_out[COUNT:])).items():
        scores = glow.score(images)
        plain = area_under_roc(own.bits_per_dim, scores.bits_per_dim)
        corrected = area_under_roc(own.corrected, scores.corrected)
        print(f"| {name} | {scores.bits_per_dim.mean():.2f} | {plain:.2f} | {corrected:.2f} |")
        if args.save:
            (args.save / name).mkdir(parents=True)
            for number, image in enumerate(images):
                write_picture(args.save / name / f"{number:06d}.png", image)


if __name__ == "__main__":
    main()
