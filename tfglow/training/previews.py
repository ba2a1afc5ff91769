"""Previews: a small sample grid and a held-out figure, soon after a job starts and then ever less often.

They come by the clock, so nothing that a rerun must repeat depends on them: they choose no best checkpoint,
count for no patience, and have files of their own.
"""

import math
from contextlib import suppress

from tfglow.cluster import World
from tfglow.config.settings import Settings
from tfglow.data_loaders import Dataset
from tfglow.errors import UsageError
from tfglow.system.communicator import Phase
from tfglow.training import evaluation
from tfglow.training.learner import Learner
from tfglow.training.logs import Logs
from tfglow.training.plan import forward_flops

SHOWN_TEMPERATURE = 0.7
FIRST_SECONDS = 30.0  # of training; each later preview comes after twice the time of the one before
CPU_FLOPS, GPU_FLOPS = 5e11, 5e13  # for a rank's share of the figure: some ten seconds of a CPU
MOST_IMAGES, MOST_SIDE = 500, 6


class Previews:
    """Says when a preview is due, and makes it. All ranks make the same calls."""

    def __init__(self, learner: Learner, data: Dataset, world: World, logs: Logs, settings: Settings) -> None:
        self._learner, self._data, self._world, self._logs = learner, data, world, logs
        self._settings = settings
        self._began, self._wait = 0.0, FIRST_SECONDS
        self._validated = self._sampled = False  # since the last preview was due

    def start(self, elapsed: float) -> None:
        """Count the time from this reading of the run's clock."""
        self._began = elapsed

    def validated(self) -> None:
        self._validated = True

    def sampled(self) -> None:
        self._sampled = True

    def due(self, elapsed: float) -> bool:
        """Return, once for each interval, whether it has ended without both a validation and a grid."""
        if elapsed - self._began < self._wait:
            return False
        self._wait = 2 * (elapsed - self._began)
        is_due = not (self._validated and self._sampled)
        self._validated = self._sampled = False
        return is_due

    def show(self, step: int) -> list[str]:
        """Make and log a preview, and return the lines that tell of it. A lack of memory only shortens it."""
        data, world, runner = self._data, self._world, self._learner.runner
        on_gpu = world.collectives is not None and world.collectives.has_gpu
        each_rank = (GPU_FLOPS if on_gpu else CPU_FLOPS) / max(1, forward_flops(runner.glow.config))
        affordable = world.size * max(1, int(min(world.allgather(each_rank))))
        count = min(affordable, MOST_IMAGES, data.n_validation)
        side = min(max(1, math.isqrt(affordable // 2)), self._settings.sample_grid or MOST_SIDE, MOST_SIDE)

        record: dict[str, object] = {"step": step}
        lines, grid = [], None
        if count:
            with suppress(UsageError), world.phase(Phase.VALIDATING):
                bits = self._learner.mean_losses(data.validation_batch, range(count), "previewing")["bits_x"]
                record |= {"bits_x": bits, "split": data.validation_name, "n_examples": count}
                part = f"the first {count:,} of " if count < data.n_validation else ""
                images = f"{part}{data.validation_count} ({self._settings.n_bits_x}-bit)"
                lines.append(f"preview, step {step}: {bits:.4f} bits/dim on {images}")
        with suppress(UsageError), world.phase(Phase.SAMPLING):
            seed, temperatures = self._settings.seed, [SHOWN_TEMPERATURE]
            [grid] = evaluation.sample_grids(runner, world, side, seed, temperatures=temperatures).pictures
        path = self._logs.preview(record, grid)
        return [*lines, f"samples: {path}"] if path else lines
