"""Validation and sample grids during training. Every rank calls these, and does its share of the images."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfglow.config.settings import ModelConfig
from tfglow.data_loaders import Batch
from tfglow.engine import overflow
from tfglow.engine.runner import Graph, Runner, standard_normal_rows
from tfglow.images.pictures import grid
from tfglow.model import Losses
from tfglow.system.communicator import Communicator, share
from tfglow.system.progress import Progress
from tfglow.training.plan import forward_flops

TEMPERATURES = (0.0, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
CPU_FLOPS_FOR_GRIDS = 4e12  # about a minute of two cores


def mean_losses(
    runner: Runner,
    comm: Communicator,
    read: Callable[[range], Batch],
    images: range,
    title: str,
    stop: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """Return the mean of each field of `Losses` over `read(images)`, with each image counted once.

    A rank leaves off once `stop` returns True. The result then means nothing.
    """
    mine = share(len(images), comm.rank, comm.size)

    def add_up() -> np.ndarray:
        sums = np.zeros(len(Losses._fields))
        with Progress(title, len(mine), show=comm.rank == 0) as progress:
            for losses in runner.map("losses", images[mine.start : mine.stop], read):
                sums += np.sum(losses, axis=1, dtype=np.float64)
                progress.advance(len(losses.loss))
                comm.progress()
                if stop():
                    break
        return sums

    means = np.sum(comm.allgather(comm.together(add_up)), axis=0) / len(images)
    return dict(zip(Losses._fields, means.tolist(), strict=True))


class Grids(NamedTuple):
    """A grid of samples for each temperature."""

    pictures: list[np.ndarray]
    overflows: list[int]  # samples that overflowed, and are shown at a lower temperature


def default_side(config: ModelConfig, on_gpu: bool) -> int:
    """Return the number of samples along a grid's side: as in 2018, or fewer where a CPU would take long."""
    side = 10 if max(config.image_shape[:2]) <= 64 else 4
    affordable = math.isqrt(int(CPU_FLOPS_FOR_GRIDS / (len(TEMPERATURES) * forward_flops(config))))
    return side if on_gpu else max(1, min(side, affordable))


def sample_grids(
    runner: Runner,
    comm: Communicator,
    side: int,
    seed: int,
    bfloat16: bool = False,
    temperatures: Sequence[float] = TEMPERATURES,
) -> Grids:
    """Draw the grids, from the same noise every time. A conditional model gets one class to a column."""
    mine = share(len(temperatures) * side * side, comm.rank, comm.size)
    drawn: list[overflow.Decoded] = []

    def draw() -> None:
        with Progress("sampling", len(mine), show=comm.rank == 0) as progress:
            for batch in sample_cells(runner, mine, side, seed, bfloat16, temperatures):
                drawn.append(batch)
                progress.advance(len(batch.images))
                comm.progress()

    comm.together(draw)
    samples = overflow.join([batch for part in comm.allgather(drawn) for batch in part])
    previews = runner.glow.config.units.preview(samples.images)
    pictures = [grid(part, side) for part in np.split(previews, len(temperatures))]
    overflowed = samples.scales.reshape(len(pictures), -1) < 1
    return Grids(pictures, overflowed.sum(axis=1).tolist())


def sample_cells(
    runner: Runner,
    cells: range,
    side: int,
    seed: int,
    bfloat16: bool = False,
    temperatures: Sequence[float] = TEMPERATURES,
) -> Iterator[overflow.Decoded]:
    """Yield the images of these cells, which are numbered through all the grids."""
    config = runner.glow.config

    def latents_and_labels(part: range) -> list[np.ndarray]:
        grids, places = np.divmod(part, side * side)
        latents = standard_normal_rows([[seed, place] for place in places], math.prod(config.image_shape))
        latents *= np.array(temperatures, np.float32)[grids, None]
        return [latents, places % side % max(1, config.n_classes)]

    graph: Graph = "decode_bfloat16" if bfloat16 else "decode"
    return overflow.decode_batches(runner, graph, cells, latents_and_labels)
