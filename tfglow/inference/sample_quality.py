"""How far a model's samples lie from real images, in a pretrained network's features.

The ranks take batches in turn, and rank 0 adds them up in their order. So their number changes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfglow.checkpoints.pretrained import Pretrained
from tfglow.engine import overflow
from tfglow.engine.runtime import exact_float32
from tfglow.errors import UsageError
from tfglow.inference.distances import FeatureSet, frechet_distance, kernel_distance
from tfglow.inference.flow import Flow, draw_samples
from tfglow.system.communicator import Communicator
from tfglow.system.progress import Progress
from tfglow.system.threads import prefetch

TEMPERATURE = 1.0
MOST_IMAGES, MOST_VALUES = 256, 2**22  # that a rank takes in one turn
NETWORK_BATCH = 16

Read = Callable[[range], tuple[np.ndarray, np.ndarray]]  # indices -> images, and a number for each


class Samples(NamedTuple):
    """The samples to draw, and the network that judges them."""

    n: int
    network: Pretrained
    temperature: float = TEMPERATURE
    guidance: float = 0.0
    seed: int = 0


def compare(glow: Flow, samples: Samples, read: Read, n_real: int, comm: Communicator) -> dict[str, Any]:
    """Return the distances to the real images and labels that `read` gives, as fields of `Evaluation`."""
    if glow.image_shape[2] not in (1, 3):
        summary = f"the model has {glow.image_shape[2]} channels, and the pretrained network takes 1 or 3"
        raise UsageError(summary, fix="Leave out --samples.")
    if n_real < 2:
        raise UsageError("one real image is too few to compare samples with", fix="Give more.")
    draw_samples(glow, 0, samples.temperature, None, samples.seed, guidance=samples.guidance)  # which checks
    features = feature_function(glow, samples.network)
    real, labels = feature_set(glow, features, read, n_real, comm, "features of the data")
    drawn, scales = feature_set(glow, features, sampler(glow, samples, labels), samples.n, comm, "sampling")
    if scales.min() < 1:
        comm.say(f"{overflow.describe(scales)}.")
    frechet, kernel = comm.from_rank_0(lambda: (frechet_distance(real, drawn), kernel_distance(real, drawn)))
    return {
        "frechet_distance": frechet,
        "kernel_distance": kernel,
        "features": samples.network.name,
        "n_samples": samples.n,
        "temperature": samples.temperature,
        "guidance": samples.guidance,
    }


def sampler(glow: Flow, samples: Samples, real_labels: np.ndarray) -> Read:
    """Return the function that gives samples and their scales, with the classes in the data's proportions."""
    in_order = np.sort(real_labels)

    def draw(part: range) -> overflow.Decoded:
        labels = in_order[(2 * np.array(part) + 1) * len(in_order) // (2 * samples.n)]
        batches = draw_samples(
            glow,
            len(part),
            samples.temperature,
            labels,
            samples.seed,
            guidance=samples.guidance,
            first=part[0],
        )
        return overflow.join(list(batches))

    return draw


def feature_function(glow: Flow, network: Pretrained) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from images in the model's units to their features. It sees the model's bits."""
    streams, units = glow.runner.streams, glow.config.units  # which starts TensorFlow
    import tensorflow as tf

    from tfglow.engine.graphs import Program
    from tfglow.layers import resnet

    program = Program(partial(resnet.features, network))

    def of_part(pictures: np.ndarray) -> np.ndarray:
        padded = pictures[np.arange(NETWORK_BATCH) % len(pictures)]  # so that one graph serves all
        return program(tf.constant(padded)).numpy()[: len(pictures)]

    def features(images: np.ndarray) -> np.ndarray:
        pictures = units.preview(units.rounded(images, glow.config.n_bits))
        parts = np.split(pictures, range(NETWORK_BATCH, len(pictures), NETWORK_BATCH))
        with exact_float32():
            return np.concatenate(list(prefetch(of_part, parts, workers=streams)))

    return features


def feature_set(
    glow: Flow,
    features: Callable[[np.ndarray], np.ndarray],
    read: Read,
    count: int,
    comm: Communicator,
    title: str,
) -> tuple[FeatureSet, np.ndarray]:
    """Return the features of `count` images on rank 0, and on every rank the numbers that came with them."""
    size = max(1, min(MOST_IMAGES, MOST_VALUES // glow.n_values))
    found, numbers = FeatureSet(count), []

    def take(part: range) -> list[tuple[np.ndarray, np.ndarray]]:
        if not part:
            return []
        images, own_numbers = read(part)
        comm.progress()
        return [(features(images), own_numbers)]

    with Progress(title, count, show=comm.rank == 0) as progress:
        for first in range(0, count, size * comm.size):
            mine = range(count)[first + comm.rank * size :][:size]
            for of_rank in comm.allgather(comm.together(partial(take, mine))):
                for of_images, own_numbers in of_rank:
                    if comm.rank == 0:
                        found.add(of_images)
                    numbers.append(own_numbers)
                    progress.advance(len(of_images))
            comm.progress()
    return found, np.concatenate(numbers)
