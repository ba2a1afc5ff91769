"""Measure what --noise and guidance gain in Frechet distance, at equal training time.

    python benchmarks/sample_quality.py train DATA RUNS [--minutes 2.5] [--noise 0 0.025]
    python benchmarks/sample_quality.py choose RUNS [--samples 500]
    python benchmarks/sample_quality.py report RUNS [--samples 2000]

DATA has the folders train/CLASS and test/CLASS, as CIFAR-10 (Krizhevsky, 2009) does when saved as PNGs.
`train` trains a small conditional model for each --noise, side by side on one core each.
`choose` finds each model's best temperature, and then its best guidance, on held-out pictures of train/.
`report` measures those choices on test/. Both compare as many real pictures as samples, drawn at random.
"""

import argparse
import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from auto_preset import side_by_side

import tfglow
from tfglow.checkpoints.pretrained import DEFAULT_FEATURES, read_pretrained
from tfglow.data_loaders import open_data
from tfglow.inference import LoadedGlow
from tfglow.inference.distances import FeatureSet, frechet_distance, kernel_distance
from tfglow.inference.evaluation import data_settings
from tfglow.inference.sample_quality import feature_function

FLAGS = (
    "--ycond --condition couplings --width 32 --depth 8 --n_levels 2 --network glow --conv_init rotations "
    "--optimizer adam --global_batch 8 --lr 0.005 --warmup_steps 66 --polyak_epochs 0.029 "
    "--valid_steps 1000000 --n_test 200 --no-calibrate --sample_grid 2"
)
WITHOUT_NOISE = "--logit 1e-6 --dequantization variational"
CHOICES = "choices.json"


def train(data: Path, runs: Path, minutes: float, deviations: list[float]) -> None:
    def run(noise: float, cores: list[int]) -> float:
        flags = [data, "--logdir", runs / f"noise-{noise:g}", "--noise", noise, "--max_minutes", minutes]
        flags += FLAGS.split() if noise else f"{FLAGS} {WITHOUT_NOISE}".split()
        command = ["taskset", "-c", cores[0], sys.executable, "-m", "tfglow", "train", *flags]
        return subprocess.run(list(map(str, command)), check=True).returncode

    side_by_side(run, deviations, cores_each=1)


def judge(glow: LoadedGlow, split: str, count: int) -> Callable[[np.ndarray], dict[str, float]]:
    """Return the function that gives the distances from some images to `count` of the split."""
    features = feature_function(glow, read_pretrained(DEFAULT_FEATURES))

    def feature_set(images: np.ndarray) -> FeatureSet:
        found = FeatureSet(len(images))
        found.add(features(images))
        return found

    real = feature_set(some_images(glow, split, count))

    def distances(images: np.ndarray) -> dict[str, float]:
        drawn = feature_set(images)
        return {"frechet": frechet_distance(real, drawn), "kernel": kernel_distance(real, drawn)}

    return distances


def some_images(glow: LoadedGlow, split: str, count: int) -> np.ndarray:
    data = open_data(data_settings(glow.settings), trained_on=glow.data_fingerprint)
    indices = np.random.default_rng(0).choice(data.split_size(split), count, replace=False).tolist()
    return np.concatenate([data.split_batch(split, range(index, index + 1)).images for index in indices])


def climb(distance: Callable[[float], float], start: float, step: float) -> float:
    """Return the value, in steps from `start` and not below 0, at which the distance stops falling."""
    best = start
    for direction in (step, -step):
        while best + direction >= 0 and distance(round(best + direction, 3)) < distance(best):
            best = round(best + direction, 3)
    return best


def choose(runs: Path, count: int) -> None:
    """Write each run's choices into its folder, unless it has them."""
    models = {run: tfglow.load(run) for run in sorted(runs.iterdir()) if not (run / CHOICES).exists()}
    distances = judge(next(iter(models.values())), "validation", count)
    for run, glow in models.items():
        choices = best_sampling(glow, count, distances)
        (run / CHOICES).write_text(json.dumps(choices))


def best_sampling(
    glow: LoadedGlow, count: int, distances: Callable[[np.ndarray], dict[str, float]]
) -> list[dict[str, float]]:
    """Return the arguments of `sample` that measure best without guidance, and with it."""

    @functools.cache
    def frechet(temperature: float, guidance: float) -> float:
        found = distances(glow.sample(count, temperature, guidance=guidance))
        print(
            f"noise {glow.settings.noise}, temperature {temperature}, guidance {guidance}: {found}",
            flush=True,
        )
        return found["frechet"]

    temperature = climb(lambda value: frechet(value, 0.0), start=1.0, step=0.05)
    guidance = climb(lambda value: frechet(temperature, value), start=0.0, step=1.0)
    return [{"temperature": temperature, "guidance": each} for each in sorted({0.0, guidance})]


def report(runs: Path, count: int) -> None:
    models = {run: tfglow.load(run) for run in sorted(runs.iterdir())}
    first = next(iter(models.values()))
    distances = judge(first, "test", count)
    print(f"real pictures of train/: {distances(some_images(first, 'train', count))}", flush=True)
    for run, glow in models.items():
        for choice in json.loads((run / CHOICES).read_text()):
            found = distances(glow.sample(count, seed=1, **choice))
            print(f"noise {glow.settings.noise}, step {glow.step}, {choice}: {found}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=("train", "choose", "report"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--minutes", type=float, default=2.5)
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.025])
    parser.add_argument("--samples", type=int)
    args = parser.parse_args()
    if args.stage == "train":
        train(args.data, args.runs, args.minutes, args.noise)
    elif args.stage == "choose":
        choose(args.runs, args.samples or 500)
    else:
        report(args.runs, args.samples or 2000)


if __name__ == "__main__":
    main()
