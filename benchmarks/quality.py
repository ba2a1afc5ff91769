"""Measure what each option beside the 2018 model gains in the same training time.

    python benchmarks/quality.py options [--minutes 1] [--seeds 2] [--cores 1] [--folder DIR]
    python benchmarks/quality.py classify [--minutes 10]
    python benchmarks/quality.py preset

`options` trains one width and depth on Fashion-MNIST and on colour patches of photographs, side by side on
`--cores` cores each. `classify` and `preset` (fashion-mnist) train one model on all cores. A figure is the
one-draw bound of the last weights, at 8 bits, on held-out images. With `--folder`, finished runs are not
repeated.

The photographs are scikit-image's samples; Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research).
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from auto_preset import scenes, side_by_side

import tfglow
from tfglow.data_loaders import open_data
from tfglow.inference import OverflowWarning
from tfglow.training.logs import VALIDATIONS, read_records

SIDE, SAMPLES = 28, 10_000
FASHION = f"--problem fashion_mnist --image_size {SIDE} --channels 1"
# All runs share these, so the 2018 model too has a rate and a warm-up that suit a short run.
COMMON = (
    "--width 32 --depth 8 --n_levels 2 --global_batch 16 --lr 0.005 --warmup_steps 50 --n_train 1200 "
    "--valid_steps 1000000 --sample_steps 1000000 --sample_grid 1"
)
MODERN = "--recipe modern"
OPTIONS = [
    "--recipe 2018",
    "--recipe 2018 --flow_coupling 1 --learntop --optimizer adam --clip_norm 5 --lr_schedule cosine",
    MODERN,
    f"{MODERN} --logit 0",
    f"{MODERN} --scale_bound 0",
    f"{MODERN} --dequantization uniform",
    f"{MODERN} --flow_coupling 2",
    f"{MODERN} --network residual",
]
CLASSIFIER = f"--preset auto {FASHION} --ycond --condition couplings"


def write_patches(path: Path) -> None:
    """Save random patches. Those for validation are from a band of each photograph that is not trained on."""
    random = np.random.default_rng(0)

    def patches(pictures: list[np.ndarray], count: int) -> np.ndarray:
        views = [np.lib.stride_tricks.sliding_window_view(each, (SIDE, SIDE, 3)) for each in pictures]
        chosen = (views[number % len(views)] for number in range(count))
        return np.array([view[tuple(random.integers(view.shape[:3]))] for view in chosen])

    bands = [np.array_split(picture, 5) for picture in scenes()]
    outer = [np.concatenate(part) for band in bands for part in (band[:2], band[3:])]
    np.savez(path, x_train=patches(outer, 30_000), x_test=patches([band[2] for band in bands], 3_000))


def train(flags: str, folder: Path, cores: list[int]) -> Path:
    """Train on these cores, unless the folder holds the run already, and return the run's folder."""
    logdir = folder / hashlib.sha256(f"{flags} {len(cores)}".encode()).hexdigest()[:8]
    if not (logdir / "finished").exists():
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "tfglow", "train"]
        result = subprocess.run(
            [*command, *flags.split(), "--logdir", logdir], capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(f"{flags}\n{result.stderr}")
        (logdir / "finished").write_text(flags)
    return logdir


def compare_options(args: argparse.Namespace) -> None:
    if not (args.folder / "patches.npz").exists():
        write_patches(args.folder / "patches.npz")
    sets = [FASHION, f"--problem custom --data_dir {args.folder / 'patches.npz'}"]
    cases = [(seed, data, option) for seed in range(args.seeds) for option in args.flags for data in sets]

    def bits_per_dim(case: tuple[int, str, str], cores: list[int]) -> float:
        seed, data, option = case
        flags = f"{data} {COMMON} {option} --seed {seed} --max_minutes {args.minutes}"
        last = read_records(train(flags, args.folder, cores) / VALIDATIONS)[-1]
        print(f"{case}: {last['bits_x']} after {last['step']} steps", file=sys.stderr, flush=True)
        return last["bits_x"] or np.inf

    bits = np.reshape(side_by_side(bits_per_dim, cases, args.cores), (args.seeds, -1, len(sets)))
    print("| flags | Fashion-MNIST | colour patches |\n|---|---|---|")
    for option, row in zip(args.flags, bits.transpose(1, 2, 0), strict=True):
        cells = (f"{each.mean():.3f} ± {np.ptp(each) / 2:.3f}" for each in row)
        print(f"| `{option}` | {' | '.join(cells)} |")


def measure_one(flags: str, folder: Path) -> None:
    glow = tfglow.load(train(flags, folder, sorted(os.sched_getaffinity(0))))
    print(glow.evaluate())
    if glow.class_names:
        data = open_data(glow.settings)
        images, labels, _ = data.split_batch("validation", range(data.split_size("validation")))
        print(f"classified rightly: {np.mean(glow.classify(images).argmax(1) == labels):.1%}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OverflowWarning)
        glow.sample(SAMPLES, temperature=1.0)
    overflowed = sum(getattr(each.message, "n_images", 0) for each in caught)
    print(f"not finite: {overflowed} of {SAMPLES:,} samples at temperature 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=("options", "classify", "preset"))
    parser.add_argument("--minutes", type=float, help="of training in each run")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--flags", nargs="+", default=OPTIONS, help="the rows to compare, each in quotes")
    parser.add_argument("--cores", type=int, choices=range(1, len(os.sched_getaffinity(0)) + 1), default=1)
    parser.add_argument("--folder", type=Path, help="for the runs (default: a temporary folder)")
    args = parser.parse_args()
    args.folder = args.folder or Path(tempfile.mkdtemp(prefix="quality-"))
    args.folder.mkdir(parents=True, exist_ok=True)
    args.minutes = args.minutes or {"options": 1, "classify": 10, "preset": 30}[args.work]
    if args.work == "options":
        compare_options(args)
    else:
        flags = CLASSIFIER if args.work == "classify" else "--preset fashion-mnist"
        measure_one(f"{flags} --max_minutes {args.minutes}", args.folder)


if __name__ == "__main__":
    main()
