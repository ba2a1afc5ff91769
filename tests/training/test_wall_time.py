"""The closing line on a run's wall time, and callbacks."""

import json
import sys

import numpy as np
import pytest

import tfglow
from tests.checkpoints.support import job
from tests.support import read_lines
from tfglow.errors import UsageError
from tfglow.training import wall_time
from tfglow.training.wall_time import WallTime


@pytest.mark.quick
def test_the_account_survives_kills_and_counts_what_is_done_twice(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(wall_time.time, "monotonic", lambda: now[0])

    def steps(account, numbers):
        for step in numbers:
            now[0] += 3
            account.step_done(step, waited=1)

    def killed(account):
        account.keep_in(tmp_path, lambda: None)
        account.close()
        now[0] += 1000  # in a queue
        return WallTime(began=now[0] - 7)

    first = WallTime(began=-7)
    steps(first, range(1, 7))
    saved = first.totals["training"]
    with first.spent("saving"):
        now[0] += 4
    steps(first, range(7, 11))
    now[0] += 60  # a hang
    second = killed(first)
    second.resume(tmp_path, 6, saved, last_logged=10)
    third = killed(second)  # before its first step
    third.resume(tmp_path, 6, saved, last_logged=6)
    steps(third, range(7, 13))
    assert third.describe() == (
        "2.2 min in 3 jobs: 20 s training, 27 s starting, 74 s waiting, 4 s saving, "
        "0 s validating and sampling, 8 s on 4 steps done twice"
    )


@pytest.mark.quick
@pytest.mark.parametrize("text", ["", "[1]", '{"training": "long"}'])
def test_a_damaged_account_leaves_the_checkpoints(tmp_path, text):
    with job(tmp_path) as run:
        run.train(10, extra={"train_time": 50.0})
    (tmp_path / wall_time.NAME).write_text(text)
    with job(tmp_path) as run:
        assert "in 2 jobs: 50 s training" in run.wall_time.describe()


@pytest.mark.quick
@pytest.mark.parametrize(("flags", "repeated"), [({}, 30), ({"width": 9}, 0)])
def test_a_job_that_died_before_its_first_checkpoint_counts_if_it_was_the_same_run(tmp_path, flags, repeated):
    with job(tmp_path) as run:
        run.keep_time()
        run.wall_time.step_done(30, waited=0)
    with job(tmp_path, **flags) as run:
        assert f"on {repeated} steps done twice" in run.wall_time.describe()


def test_callbacks_get_every_record_and_cannot_harm_the_run(tmp_path, capsys):
    def meddle(record):
        record.clear()
        raise ConnectionError("the tracker is down")

    def leave(record):
        sys.exit(1)

    seen, images = [], np.random.default_rng(0).integers(0, 99, (40, 8, 8, 1), np.uint8)
    glow = tfglow.create((8, 8, 1), width=8, depth=1, preset="", global_batch=8, n_train=16, sample_grid=1)
    with pytest.raises(UsageError, match="callbacks"):
        glow.fit(images, callbacks=print)
    callbacks = [meddle, leave, seen.append]
    glow.fit(images, max_steps=4, log_steps=1, anchor_size=8, logdir=tmp_path, callbacks=callbacks)
    for kind, name in {"step": "metrics.jsonl", "epoch": "train.txt", "validation": "test.txt"}.items():
        logged = [line for line in read_lines(tmp_path / name) if "step" in line]
        assert logged and [record for record in seen if record["kind"] == kind] == logged
    best = json.loads((tmp_path / "checkpoints/best/checkpoint.json").read_text())["extra"]["best"]
    assert best["step"] == glow.step == 4
    errors = capsys.readouterr().err
    assert (
        errors.count("the tracker is down") == errors.count("leave") == errors.count("steps done twice") == 1
    )
