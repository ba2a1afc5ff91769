"""Compare `--preset auto` with flags tuned by hand, in the same time, on four sets that differ.

    python benchmarks/auto_preset.py [--minutes 2 10] [--sets NAME ...] [--recipe modern] [--folder DIR]

Runs go side by side, each on `--cores` cores of its own. A figure is the bits/dim of a run's best
checkpoint on the whole validation split, with the raw or the averaged weights, whichever is lower. With
`--folder`, finished runs are not repeated. Exits with 1 if auto diverges or is more than 0.1 behind.

The photographs are scikit-image's samples; Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research).
"""

import argparse
import hashlib
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageDraw
from skimage import data as samples

from tfglow.checkpoints.checkpoint import read_checkpoint
from tfglow.config.presets import RECIPES
from tfglow.config.settings import Settings
from tfglow.data_loaders import open_data
from tfglow.errors import EXIT_DIVERGED
from tfglow.images.pictures import write_picture

MARGIN = 0.1

T = TypeVar("T")
R = TypeVar("R")


def by_hand(width: int, depth: int, levels: int, batch: int, lr: str) -> str:
    """Return the flags of a rival. Auto chooses those that it leaves out."""
    model = f"--width {width} --depth {depth} --n_levels {levels}"
    return f"{model} --global_batch {batch} --lr {lr} --warmup_steps 50"


# The best rivals that were found, by set and minutes.
BY_HAND: dict[tuple[str, float], list[str]] = {
    ("textures", 2): [by_hand(32, 8, 2, 1, ".01"), by_hand(16, 12, 2, 1, ".015")],
    ("photographs", 2): [by_hand(16, 8, 3, 4, ".005"), by_hand(16, 12, 3, 2, ".005")],
    ("drawings", 2): [by_hand(32, 8, 2, 4, ".003"), by_hand(24, 12, 2, 6, ".005")],
    ("clothes", 2): [by_hand(32, 12, 2, 8, ".004"), by_hand(24, 16, 2, 10, ".006")],
    ("textures", 10): [by_hand(32, 16, 2, 1, ".01"), by_hand(24, 16, 2, 2, ".01") + " --patience 0"],
    ("photographs", 10): [by_hand(24, 12, 3, 4, ".005"), by_hand(48, 12, 3, 4, ".006")],
    ("drawings", 10): [by_hand(32, 12, 2, 8, ".004"), by_hand(64, 12, 2, 4, ".002")],
    ("clothes", 10): [by_hand(32, 24, 2, 12, ".005"), by_hand(48, 16, 2, 12, ".005")],
}


class Trial(NamedTuple):
    name: str
    minutes: float
    flags: str  # none for auto
    recipe: str


def tiles(pictures: list[np.ndarray], side: int) -> Iterator[np.ndarray]:
    """Yield squares that do not overlap, so that no validation pixel is trained on."""
    for picture in map(np.atleast_3d, pictures):
        for top in range(0, picture.shape[0] - side + 1, side):
            for left in range(0, picture.shape[1] - side + 1, side):
                yield picture[top : top + side, left : left + side]


def textures() -> Iterator[np.ndarray]:
    return tiles([samples.brick(), samples.grass(), samples.gravel()], 128)


def scenes() -> list[np.ndarray]:
    everyday = [samples.astronaut(), samples.chelsea(), samples.coffee(), samples.rocket()]
    return [*everyday, samples.immunohistochemistry(), samples.stereo_motorcycle()[0]]


def photographs() -> Iterator[np.ndarray]:
    return tiles(scenes(), 48)


def drawings() -> Iterator[np.ndarray]:
    """Yield a few coloured shapes and strokes on white."""
    random = np.random.default_rng(0)
    for _ in range(4000):
        canvas = Image.new("RGB", (128, 128), "white")
        pen = ImageDraw.Draw(canvas)
        for _ in range(random.integers(2, 5)):
            (left, right), (top, bottom) = np.sort(random.integers(4, 124, (2, 2))).tolist()
            shape = (pen.ellipse, pen.rectangle, pen.line)[random.integers(3)]
            shape((left, top, right, bottom), fill=tuple(random.integers(0, 256, 3).tolist()), width=5)
        yield np.asarray(canvas.reduce(4))


def clothes() -> Iterator[np.ndarray]:
    data = open_data(
        Settings.from_json({"problem": "fashion_mnist", "image_size": 28, "n_levels": 2, "channels": 1})
    )
    return iter(data.split_batch("train", range(data.n_train)).images)


SETS: dict[str, Callable[[], Iterator[np.ndarray]]] = {
    make.__name__: make for make in (textures, photographs, drawings, clothes)
}


def write_set(name: str, folder: Path) -> None:
    """Write the set as a user would bring it: a folder of PNG files."""
    if not (folder / name).exists():
        for number, image in enumerate(SETS[name]()):
            write_picture(folder / f".{name}" / f"{number:05d}.png", image)
        (folder / f".{name}").rename(folder / name)


def run(trial: Trial, folder: Path, cores: list[int]) -> dict[str, object]:
    """Train and evaluate on these cores, unless the folder holds the result already."""
    logdir = (
        folder / "runs" / f"{trial.name}-{hashlib.sha256(repr((trial, len(cores))).encode()).hexdigest()[:8]}"
    )
    result = logdir / "result.json"
    if result.exists():
        return json.loads(result.read_text())
    tfglow = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "tfglow"]
    flags = [str(folder / trial.name), "--max_minutes", str(trial.minutes), *trial.flags.split()]
    flags += ["--recipe", trial.recipe]
    training = subprocess.run(
        [*tfglow, "train", *flags, "--logdir", str(logdir)], capture_output=True, text=True
    )
    if training.returncode not in (0, EXIT_DIVERGED):
        sys.exit(training.stderr)
    [chosen] = [
        line.removeprefix("auto: ") for line in training.stderr.splitlines() if line.startswith("auto: ")
    ]
    figures: dict[str, object] = {"chosen": chosen, "bits_per_dim": None}
    if training.returncode == 0:
        best = logdir / "checkpoints" / "best"
        record = read_checkpoint(best, groups=()).extra["best"]
        ema = ["--ema"] if record["bits_x_ema"] < record["bits_x"] else []
        evaluation = json.loads(
            subprocess.check_output(
                [*tfglow, "evaluate", str(best), *ema, "--json"], stderr=subprocess.DEVNULL
            )
        )
        last = read_checkpoint(max(logdir.glob("checkpoints/step-*")), groups=())
        figures |= {
            "bits_per_dim": evaluation["bits_per_dim"],
            "best_step": record["step"],
            "steps": last.step,
        }
        figures |= {"seconds": round(last.extra["elapsed"]), "skipped_steps": last.extra["skipped_steps"]}
    result.write_text(json.dumps(figures))
    return figures


def side_by_side(work: Callable[[T, list[int]], R], cases: list[T], cores_each: int) -> list[R]:
    """Return `work(case, cores)` for each case, with as many at once as there are cores for."""
    cores, idle = sorted(os.sched_getaffinity(0)), queue.SimpleQueue[list[int]]()
    for first in range(0, len(cores) - cores_each + 1, cores_each):
        idle.put(cores[first : first + cores_each])

    def on_idle_cores(case: T) -> R:
        mine = idle.get()
        try:
            return work(case, mine)
        finally:
            idle.put(mine)

    with ThreadPoolExecutor(idle.qsize()) as pool:
        return list(pool.map(on_idle_cores, cases))


def run_all(trials: list[Trial], folder: Path, cores_each: int) -> dict[Trial, float]:
    """Return each trial's bits/dim; infinity if it diverged."""
    for name in dict.fromkeys(trial.name for trial in trials):
        write_set(name, folder)

    def bits_per_dim(trial: Trial, cores: list[int]) -> float:
        figures = run(trial, folder, cores)
        print(json.dumps(trial._asdict() | figures), file=sys.stderr, flush=True)
        return figures["bits_per_dim"] or float("inf")

    return dict(zip(trials, side_by_side(bits_per_dim, trials, cores_each), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, nargs="+", default=[2.0, 10.0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--recipe", choices=RECIPES, default="modern", help="of auto and its rivals alike")
    parser.add_argument("--cores", type=int, choices=range(1, len(os.sched_getaffinity(0)) + 1), default=1)
    parser.add_argument("--folder", type=Path, help="for the sets and the runs (default: a temporary folder)")
    args = parser.parse_args()
    folder = args.folder or Path(tempfile.mkdtemp(prefix="auto-preset-"))
    cases = [(name, minutes) for minutes in args.minutes for name in args.sets]
    trials = [Trial(*case, flags, args.recipe) for case in cases for flags in ["", *BY_HAND.get(case, [])]]
    bits = run_all(trials, folder, args.cores)
    print("| set | minutes | auto | best by hand | auto behind by | its flags |\n|---|---|---|---|---|---|")
    gaps = []
    for case in cases:
        auto = bits[Trial(*case, "", args.recipe)]
        hand, flags = min(
            ((bits[Trial(*case, each, args.recipe)], each) for each in BY_HAND.get(case, [])),
            default=(auto, ""),
        )
        gaps.append(auto - hand)
        print(f"| {case[0]} | {case[1]:g} | {auto:.3f} | {hand:.3f} | {auto - hand:+.3f} | {flags} |")
    return 0 if all(gap <= MARGIN for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
