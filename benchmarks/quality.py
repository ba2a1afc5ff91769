"""Measure how good a model some minutes of training buy, and what each option adds.

    python benchmarks/quality.py cifar CIFAR [--minutes 3.3 10] [--preset_minutes 60]
    python benchmarks/quality.py options CIFAR [--minutes 1] [--seeds 2] [--cores 1] [--flags "..." ...]
    python benchmarks/quality.py classify [--minutes 10]
    python benchmarks/quality.py preset [--minutes 30]

CIFAR is a folder with CIFAR-10 as lossless PNGs, in train/CLASS and test/CLASS; github.com/cyizhuo/
CIFAR-10-dataset is one. Copies in JPEG give bits/dim that mean nothing.

`cifar` trains the auto preset for each of `--minutes`, then the preset cifar10-hour, on all cores.
`classify` (the auto preset with classes) and `preset` (fashion-mnist) do so on Fashion-MNIST. Each model's
last weights are measured on the whole test set, at 8 bits with one draw. Then it draws 10,000 samples at
temperature 1, and the command exits with 1 if any of them overflows or is black.

`options` trains one width and depth for each row of flags, side by side on `--cores` cores each. Its
figures are of 2,000 pictures held out of each set's training pictures, so they may be used to choose.

With `--folder`, finished runs are not repeated. CIFAR-10 is by Krizhevsky (2009), and Fashion-MNIST by Xiao,
Rasul and Vollgraf (Zalando Research).
"""

import argparse
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from auto_preset import side_by_side

import tfglow
from tfglow.data_loaders import open_data
from tfglow.inference import OverflowWarning
from tfglow.training.logs import VALIDATIONS, read_records

SAMPLES = 10_000
BLACK = 1  # a sample whose mean pixel is below this, of 255
FASHION = "--problem fashion_mnist --image_size 28 --channels 1"
CLASSIFIER = f"--preset auto {FASHION} --ycond --condition couplings"
# All rows share these, so the 2018 model too has a rate and a warm-up that suit a short run.
# --patience holds out training pictures where the test set would otherwise validate.
COMMON = (
    "--width 32 --depth 8 --n_levels 2 --global_batch 8 --lr 0.005 --warmup_steps 50 --n_train 800 "
    "--patience 1 --n_test 2000 --valid_steps 1000000 --sample_steps 1000000 --sample_grid 1"
)
MODERN = "--recipe modern"
OPTIONS = [
    "--recipe 2018",
    "--recipe 2018 --flow_coupling 1 --learntop --optimizer adam --clip_norm 5 --lr_schedule cosine",
    MODERN,
    f"{MODERN} --optimizer adam",
    f"{MODERN} --network glow",
    f"{MODERN} --conv_init rotations",
    f"{MODERN} --logit 0 --dequantization uniform",
    f"{MODERN} --logit 0",
    f"{MODERN} --dequantization uniform",
    f"{MODERN} --scale_bound 0",
    f"{MODERN} --flow_coupling 2",
    f"{MODERN} --network residual",
    f"{MODERN} --flow_permutation 3",
    f"{MODERN} --augment flip",
]


def data_flags(folder: Path) -> str:
    """Return the flags that name a folder of pictures or shards."""
    return f"--problem custom --data_dir {shlex.quote(str(folder.resolve()))}"


def train(flags: str, folder: Path, cores: list[int]) -> Path:
    """Train on these cores, unless the folder holds the run already, and return the run's folder."""
    logdir = folder / hashlib.sha256(f"{flags} {len(cores)}".encode()).hexdigest()[:8]
    if not (logdir / "finished").exists():
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "tfglow", "train"]
        result = subprocess.run(
            [*command, *shlex.split(flags), "--logdir", logdir], capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(f"{flags}\n{result.stderr}")
        (logdir / "finished").write_text(flags)
    return logdir


def compare_options(args: argparse.Namespace) -> None:
    sets = [data_flags(args.cifar / "train"), FASHION]
    cases = [(seed, data, option) for seed in range(args.seeds) for option in args.flags for data in sets]

    def bits_per_dim(case: tuple[int, str, str], cores: list[int]) -> float:
        seed, data, option = case
        flags = f"{data} {COMMON} {option} --seed {seed} --max_minutes {args.minutes}"
        last = read_records(train(flags, args.folder, cores) / VALIDATIONS)[-1]
        print(f"{case}: {last['bits_x']} after {last['step']} steps", file=sys.stderr, flush=True)
        return last["bits_x"] or np.inf

    bits = np.reshape(side_by_side(bits_per_dim, cases, args.cores), (args.seeds, -1, len(sets)))
    print("| flags | CIFAR-10 | Fashion-MNIST |\n|---|---|---|")
    for option, row in zip(args.flags, bits.transpose(1, 2, 0), strict=True):
        cells = (f"{each.mean():.3f} ± {np.ptp(each) / 2:.3f}" for each in row)
        print(f"| `{option}` | {' | '.join(cells)} |")


def measure(run: Path) -> bool:
    """Print the figures of a run's last weights, and return whether all its samples are sound."""
    # Not the best checkpoint: where the data has only a test set to validate on, that chose it.
    glow = tfglow.load(max(run.glob("checkpoints/step-*")))
    data = open_data(glow.settings)
    split = "test" if "test" in data.splits else "validation"
    print(f"  {glow.evaluate(split)}")
    if glow.settings.ycond:
        images, labels, _ = data.split_batch(split, range(data.split_size(split)))
        print(f"  classified rightly: {np.mean(glow.classify(images).argmax(1) == labels):.1%}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OverflowWarning)
        samples = glow.sample(SAMPLES, temperature=1.0)
    overflowed = sum(getattr(each.message, "n_images", 0) for each in caught)
    black = np.count_nonzero(samples.mean(axis=(1, 2, 3)) < BLACK)
    print(f"  of {SAMPLES:,} samples at temperature 1, {overflowed} overflowed and {black} are black")
    return overflowed + black == 0


def runs_to_measure(args: argparse.Namespace) -> list[str]:
    if args.work == "classify":
        return [f"{CLASSIFIER} --max_minutes {args.minutes}"]
    if args.work == "preset":
        return [f"--preset fashion-mnist --max_minutes {args.minutes}"]
    runs = [("auto", minutes) for minutes in args.minutes] + [("cifar10-hour", args.preset_minutes)]
    data = data_flags(args.cifar)
    return [f"--preset {preset} {data} --max_minutes {minutes}" for preset, minutes in runs if minutes]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    works = parser.add_subparsers(dest="work", required=True)
    cifar, options, classify, preset = map(works.add_parser, ("cifar", "options", "classify", "preset"))
    for work in (cifar, options):
        work.add_argument("cifar", type=Path, metavar="CIFAR")
    for work in (cifar, options, classify, preset):
        work.add_argument("--folder", type=Path, help="for the runs (default: a temporary folder)")
    for work, minutes in ((options, 1.0), (classify, 10.0), (preset, 30.0)):
        work.add_argument("--minutes", type=float, default=minutes, help="of training in each run")
    cifar.add_argument("--minutes", type=float, nargs="*", default=[3.3, 10.0], help="of the auto preset")
    cifar.add_argument("--preset_minutes", type=float, default=60.0, help="0 leaves the preset out")
    options.add_argument("--seeds", type=int, default=2)
    options.add_argument("--flags", nargs="+", default=OPTIONS, help="the rows to compare, each in quotes")
    options.add_argument("--cores", type=int, choices=range(1, len(os.sched_getaffinity(0)) + 1), default=1)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    args.folder = args.folder or Path(tempfile.mkdtemp(prefix="quality-"))
    if args.work == "options":
        compare_options(args)
        return 0
    sound = []
    for flags in runs_to_measure(args):
        print(flags, flush=True)
        sound.append(measure(train(flags, args.folder, sorted(os.sched_getaffinity(0)))))
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
