"""Previews come early and ever less often, and change nothing else."""

import numpy as np
import pytest
from PIL import Image

import tfglow
from tests.checkpoints.jobs import records
from tfglow.training import previews
from tfglow.training.logs import read_records
from tfglow.training.metrics import Metrics

IMAGES = np.random.default_rng(0).integers(0, 99, (70, 8, 8, 1), np.uint8)


@pytest.mark.quick
def test_the_intervals_double_and_one_with_a_validation_and_a_grid_needs_no_preview():
    clock = previews.Previews(*[None] * 4)
    clock.start(1000)
    assert [seconds for seconds in range(300) if clock.due(1000 + seconds)] == [30, 60, 120, 240]
    clock.validated()
    clock.sampled()
    assert [seconds for seconds in range(300, 1000) if clock.due(1000 + seconds)] == [960]


def test_previews_change_neither_the_curve_nor_the_best(tmp_path, monkeypatch, capsys):
    def fit(logdir):
        glow = tfglow.create(
            (8, 8, 1), width=8, depth=1, preset="", global_batch=8, n_train=16, sample_grid=2
        )
        glow.fit(IMAGES[:60], validation=IMAGES[60:], max_steps=4, log_steps=1, logdir=logdir)
        return glow

    plain = fit(tmp_path / "plain")
    assert plain.schedule.beta2(plain.settings) >= plain.settings.beta1  # although an epoch has two steps
    monkeypatch.setattr(previews, "FIRST_SECONDS", 0)
    monkeypatch.setattr(previews, "MOST_IMAGES", 4)
    assert fit(tmp_path / "shown").fingerprint() == plain.fingerprint()
    for log in "metrics.jsonl", "test.txt":
        assert records(tmp_path / "shown", log) == records(tmp_path / "plain", log)
    first = read_records(tmp_path / "shown" / "previews.jsonl")[0]
    line = f"preview, step 1: {first['bits_x']:.4f} bits/dim on the first 4 of 10 validation images"
    assert line in capsys.readouterr().out
    assert Image.open(tmp_path / "shown" / "preview_step_1.png").size == (16, 16)


@pytest.mark.quick
def test_the_best_validation_counts_the_averaged_weights():
    metrics = Metrics(schedule=None)
    losses = [(3.0, 3.5), (3.2, 2.9), (2.95, 2.95), (np.nan, 2.0), (2.8, np.nan)]
    found = [metrics.add_validation({"loss": raw, "loss_ema": ema}) for raw, ema in losses]
    assert (found, metrics.best_loss) == ([True, True, False, False, True], 2.8)
    assert not metrics.add_validation({"split": "test", "loss": 2.9, "loss_ema": 2.0})
