"""`tfglow bench` beside normflows on the same cores, taking turns, as medians with their range.

    .venv/bin/python benchmarks/compare.py [--rounds 3] [--only small paper16]

normflows and PyTorch are installed into an environment of their own, in tfglow's cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from tfglow.runtime import cache_dir

HERE = Path(__file__).resolve().parent
PEER_PACKAGES = ("torch==2.13.0", "normflows==1.7.3")
# width, depth, batch, steps to time
WORK = {"small": (64, 4, 64, 40), "paper16": (512, 32, 16, 3), "paper64": (512, 32, 64, 1)}
FIGURES = {
    "train_images_per_second": "training, images/s",
    "sample_images_per_second": "sampling, images/s",
    "first_step_seconds": "first step done, s",
    "peak_memory_gib": "peak memory, GiB",
}


def peer_python() -> Path:
    folder = cache_dir() / "normflows"
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return python


def figures_of(*command: object) -> dict[str, float]:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def summary(values: list[float]) -> str:
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{each:.0f}" if each >= 100 else f"{each:.3g}" for each in figures))


def compare(name: str, rounds: int, peer: Path) -> None:
    width, depth, batch, steps = WORK[name]
    shared = ["--width", width, "--depth", depth, "--global_batch", batch, "--steps", steps]
    bench = [sys.executable, "-m", "tfglow", "bench", "--json", "--flow_coupling", 1, "--learntop"]
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(figures_of(*bench, *shared, "--n_batch_init", batch))
        theirs.append(figures_of(peer, HERE / "normflows_glow.py", *shared))
    for key, title in FIGURES.items():
        mine, peers = [each[key] for each in ours], [each[key] for each in theirs]
        ratios = [a / b for a, b in zip(mine, peers, strict=True)]
        print(f"| {name} | {title} | {summary(mine)} | {summary(peers)} | {summary(ratios)} |", flush=True)
    shares = summary([100 * each["train_share"] for each in ours])
    print(f"| {name} | training, % of the matrix-product rate | {shares} | | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(WORK), default=list(WORK))
    args = parser.parse_args()
    peer = peer_python()
    print("| work | figure | tfglow | normflows | ratio |\n|---|---|---|---|---|")
    for name in args.only:
        compare(name, args.rounds, peer)


if __name__ == "__main__":
    main()
