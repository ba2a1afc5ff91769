"""Repeat figure 3 of the Glow paper at a small size, and draw it.

    python benchmarks/figure_3.py CIFAR [--out docs/images/figure-3.png] [--steps 750] [--folder DIR]

It trains the 2018 model with each way of mixing the channels (reverse, shuffle, 1x1 convolution), with
additive and with affine couplings, for three seeds and the same number of steps. Runs go side by side, on a
core each. The curves are the bits/dim of the averaged weights on 200 validation pictures: their mean over
the seeds, and a band of one standard deviation. With `--folder`, finished runs are not repeated.

CIFAR is a folder as for quality.py, or shards made from it. The plot needs `pip install 'tfglow[plot]'`.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from auto_preset import side_by_side
from matplotlib.figure import Figure
from quality import data_flags, train

from tfglow.training.logs import VALIDATIONS, read_records

COUPLINGS = ("additive", "affine")  # in the order of --flow_coupling's values
PERMUTATIONS = ("reverse", "shuffle", "1x1 convolution")  # and of --flow_permutation's
SEEDS, POINTS = 3, 5
# The paper has width 512, depth 32, three levels, batches of 512 and a rate of 0.001.
SMALL = (
    "--width 32 --depth 8 --n_levels 2 --learntop --global_batch 8 --lr 0.005 --warmup_steps 50 "
    "--n_train 400 --n_test 200 --sample_steps 1000000 --sample_grid 1"
)


def draw(path: Path, steps: np.ndarray, bits: np.ndarray) -> None:
    """Draw `bits`, which is `[coupling, permutation, seed, point]`."""
    figure = Figure(figsize=(9, 3.4), dpi=100, layout="constrained")
    for axes, coupling, panel in zip(figure.subplots(1, 2, sharey=True), COUPLINGS, bits, strict=True):
        for permutation, curves in zip(PERMUTATIONS, panel, strict=True):
            mean, deviation = curves.mean(0), curves.std(0, ddof=1)
            axes.plot(steps, mean, marker=".", label=permutation)
            axes.fill_between(steps, mean - deviation, mean + deviation, alpha=0.2)
        axes.set(title=f"{coupling} coupling", xlabel="steps")
        axes.legend()
    figure.axes[0].set_ylabel("bits/dim on CIFAR-10")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path, metavar="CIFAR")
    parser.add_argument("--out", type=Path, default=Path("figure-3.png"))
    parser.add_argument("--steps", type=int, default=750, help="of each run")
    parser.add_argument("--folder", type=Path, help="for the runs (default: a temporary folder)")
    args = parser.parse_args()
    if args.steps < POINTS or args.steps % POINTS:
        parser.error(f"--steps must be a multiple of {POINTS}")
    folder = args.folder or Path(tempfile.mkdtemp(prefix="figure-3-"))
    steps = args.steps // POINTS * np.arange(1, POINTS + 1)
    common = f"{data_flags(args.cifar)} {SMALL} --max_steps {args.steps} --valid_steps {steps[0]}"

    def curve(case: tuple[int, int, int], cores: list[int]) -> list[float]:
        coupling, permutation, seed = case
        flags = f"{common} --flow_coupling {coupling} --flow_permutation {permutation} --seed {seed}"
        records = read_records(train(flags, folder, cores) / VALIDATIONS)
        by_step = {record.get("step"): record.get("bits_x_ema") for record in records}
        return [by_step[step] or np.nan for step in steps]

    shape = len(COUPLINGS), len(PERMUTATIONS), SEEDS
    cases = list(itertools.product(*map(range, shape)))
    bits = np.reshape(side_by_side(curve, cases, 1), (*shape, POINTS))
    draw(args.out, steps, bits)
    print(f"| coupling | {' | '.join(PERMUTATIONS)} |\n|---|---|---|---|")
    for coupling, row in zip(COUPLINGS, bits[..., -1], strict=True):
        print(f"| {coupling} | {' | '.join(f'{each.mean():.3f} ± {each.std(ddof=1):.3f}' for each in row)} |")


if __name__ == "__main__":
    main()
