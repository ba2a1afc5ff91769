"""Small runs made through `Run`, without a model."""

import dataclasses
import math
from contextlib import contextmanager

import numpy as np

from tfglow.checkpoints import Snapshot
from tfglow.config.architecture import Size
from tfglow.config.schedule import Schedule
from tfglow.config.settings import Settings
from tfglow.system.communicator import SingleProcess
from tfglow.training.run import Run

GROUPS = ("weights", "average", "first_moment", "second_moment")
SETTINGS = Settings(problem="synthetic", image_size=Size(8, 8), channels=3, n_levels=1, anchor_size=8)


def snapshot(step, settings=SETTINGS, schedule=None, **fields):
    random = np.random.default_rng(step)
    arrays = {
        group: {
            "model/a": random.normal(size=(3, 5)).astype("float32"),
            "model/b": np.arange(3, dtype="int32"),
        }
        for group in GROUPS
    }
    plain = Snapshot(
        settings, schedule or Schedule.plan(settings, 1), step, 64 * step, math.inf, "data", {}, arrays
    )
    return dataclasses.replace(plain, **fields)


@contextmanager
def job(logdir, fingerprint="data", comm=None, **flags):
    """An open run, with `run.train(*steps)` to confirm what came before each step and save it."""
    settings = dataclasses.replace(SETTINGS, logdir=str(logdir), **flags)
    run = Run.open(settings, fingerprint, comm or SingleProcess())

    def train(*steps, best=False, finite=True, **fields):
        for step in steps:
            if finite:
                run.confirm(step - 1)
            run.save(snapshot(step, settings, run.schedule, **fields), best=best)
        run.wait()

    run.train = train
    try:
        yield run
    finally:
        run.close()


def trained(logdir, *steps, **flags):
    with job(logdir, **flags) as run:
        run.train(*steps)
    return logdir


def kept(logdir):
    return sorted(path.name.replace("step-000000", "") for path in (logdir / "checkpoints").iterdir())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".tfglow.lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_same_arrays(actual[name], value)
        else:
            np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
