"""Optimisers from outside the package."""

import json

import pytest
from PIL import Image

from tests.checkpoints.jobs import arrays, newest, records
from tests.checkpoints.support import assert_same_arrays, contents, kept
from tests.support import ROOT, TINY, run_python, run_tfglow, run_train

LION = ROOT / "examples/own_optimizer.py"
FLAGS = [*TINY, "--deterministic", "--keep_checkpoints", 1, "--checkpoint_steps", 4]

# Its state has other shapes than the weights, and its update differs between ranks, as on two kinds of GPU.
UNEQUAL = """
import os, sys
import tensorflow as tf
from tfglow import train
from tfglow.training.optimizer import Optimizer

class Whitened(Optimizer):
    def new_state(self, name, weight):
        return {"gram": tf.zeros([weight.shape[0], 2, 2])} if name.endswith("/W") else {}

    def rates(self, lr):
        return {"lr": lr, "count": self.updates}

    def update(self, name, gradient, rates):
        if name in self.state["gram"]:
            gram = self.state["gram"][name]
            gram.assign(tf.zeros_like(gram) + rates["count"])
        rounding = 1 + 0.01 * int(os.environ["OMPI_COMM_WORLD_RANK"])
        self.weights[name].assign_sub(rates["lr"] * gradient * rounding)

train.main(sys.argv[1:], optimizer=Whitened)
"""


def test_the_example_trains_resumes_exactly_and_samples(tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    for folder, steps in (whole, 12), (cut, 5), (cut, 12):
        result = run_python(LION, *FLAGS, "--logdir", folder, "--max_steps", steps)
        assert result.returncode == 0, result.output
    assert set(arrays(newest(cut))) == {"weights", "average", "momentum"}
    assert_same_arrays(arrays(newest(cut)), arrays(newest(whole)))
    losses = [line["loss"] for line in records(cut, "metrics.jsonl")]
    assert losses[-1] < losses[0]
    assert kept(cut) == ["12", "best"]
    assert json.loads((newest(cut) / "checkpoint.json").read_text())["version"] == 3

    before = contents(cut)
    for result, words in [
        (run_train("--logdir", cut), "give optimizer=Lion"),
        (run_train("--logdir", cut, "--optimizer", "adam"), "the run has 'own:Lion', this job 'adam'"),
        (
            run_python(LION, "--logdir", cut, "--optimizer", "adam"),
            "both --optimizer adam and the class Lion",
        ),
    ]:
        assert result.returncode == 2 and words in result.output, result.output
    assert contents(cut) == before

    result = run_tfglow("sample", cut, "--out", tmp_path / "grid.png")
    assert result.returncode == 0 and Image.open(tmp_path / "grid.png").width > 8, result.output


@pytest.mark.mpi
def test_ranks_whose_updates_round_differently_keep_equal_weights(tmp_path):
    flags = [*FLAGS, "--n_levels", 2, "--gradient_compression", "float16", "--logdir", tmp_path]
    result = run_python("-c", UNEQUAL, *flags, "--max_steps", 6, ranks=2)
    assert result.returncode == 0, result.output  # each save compares the ranks' weights
    saved = arrays(newest(tmp_path))
    assert saved["gram"]["model/0/1/invconv/W"].tolist() == [[5, 5], [5, 5]]
    assert (saved["average"]["model/0/0/f1/l_last/W"] != 0).any()

    edited = UNEQUAL.replace("2, 2]", "3, 3]")
    result = run_python("-c", edited, *flags, "--max_steps", 7)
    assert result.returncode == 2 and "the state that Whitened keeps" in result.output, result.output
