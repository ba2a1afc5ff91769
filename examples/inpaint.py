"""Fill in the middle of a picture: find the smallest latents whose picture matches what is visible.

python examples/inpaint.py MODEL PICTURES OUT.png

OUT.png has three rows: the pictures, the same with their hole, and the results.
"""

import argparse
import os
import sys

import numpy as np
import tensorflow as tf

import tfglow
from tfglow.errors import DataError, TfglowError
from tfglow.images import grid, write_picture
from tfglow.inference import LoadedGlow

TOLERANCE = 0.05  # the expected misfit of a visible pixel, where black to white is 1


def inpaint(
    glow: LoadedGlow, images: np.ndarray, hole: np.ndarray, labels: int | None = None, steps: int = 150
) -> np.ndarray:
    """Return uint8 `[N, H, W, C]` images with the `hole` (bool `[H, W, 1]`) filled in, without reading it."""
    visible, classes, noise = glow.check_inputs(np.where(hole, np.uint8(0), images), labels)
    known = glow.module.dequantization.forward(visible, noise)[0]
    latents = [tf.Variable(tf.zeros([len(images), *shape])) for shape in glow.latent_shapes]
    optimizer = tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.1, steps))

    @tf.function
    def descend() -> tf.Tensor:
        with tf.GradientTape() as tape:
            x = glow.module.inverse(latents, classes)
            misfit = tf.where(hole, 0.0, x - known) / TOLERANCE
            loss = tf.add_n([tf.nn.l2_loss(part) for part in (misfit, *latents)])
        optimizer.apply_gradients(zip(tape.gradient(loss, latents), latents, strict=True))
        return x

    for _ in range(steps):
        x = descend()
    if not np.isfinite(x).all():
        raise DataError("the model overflows on these pictures", fix="Try fewer --steps, or another model.")
    return np.where(hole, glow.module.dequantization.inverse(x).numpy(), images)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "pictures", "out"):
        parser.add_argument(name)
    parser.add_argument("--label", type=int, help="the picture's class, for a conditional model")
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if os.path.exists(args.out):
        parser.error(f"{args.out} exists")

    glow = tfglow.load(args.model)
    images = glow.read_pictures(args.pictures, fit="crop")
    height, width, _ = glow.image_shape
    hole = np.zeros((height, width, 1), bool)
    hole[height // 3 : height - height // 3, width // 3 : width - width // 3] = True
    filled = inpaint(glow, images, hole, args.label, args.steps)
    rows = np.concatenate([images, np.where(hole, np.uint8(128), images), filled])
    write_picture(args.out, grid(rows, columns=len(images)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except TfglowError as error:
        print(error.report(), file=sys.stderr)
        sys.exit(error.status)
