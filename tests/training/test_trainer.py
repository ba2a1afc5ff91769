import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.support import GOLDEN
from tfglow.engine.graphs import Program
from tfglow.errors import UsageError


def test_fine_tuning_changes_the_loaded_model_in_place():
    glow = tfglow.load(GOLDEN / "reverse_affine")
    images = np.load(GOLDEN / "reverse_affine" / "expected.npz")["x"]
    before = glow.bits_per_dim(images).mean()
    trainer = tfglow.Trainer(glow)
    losses = [trainer.step(images, lr=0.01) for _ in range(20)]
    assert losses[0] == pytest.approx(before, abs=0.05)
    assert glow.bits_per_dim(images).mean() < before - 0.2

    with pytest.raises(UsageError, match="lr is -1"):
        trainer.step(images, lr=-1)
    with pytest.raises(UsageError, match="lr is 'a'"):
        trainer.step(images, lr="a")
    with pytest.raises(UsageError, match=r"tfglow\.load"):
        tfglow.Trainer("run")
    assert np.isfinite(trainer.step(images, lr=tf.constant(1e-4)))
    with pytest.raises(UsageError, match="at least one image"):
        trainer.step(images[:0])


@pytest.mark.quick
@pytest.mark.parametrize("failure", [tf.errors.ResourceExhaustedError(None, None, "OOM"), MemoryError()])
def test_running_out_of_memory_names_the_flags_that_help(failure, monkeypatch):
    def exhausted(*_):
        raise failure

    glow = tfglow.load(GOLDEN / "reverse_affine")
    monkeypatch.setattr(Program, "__call__", exhausted)
    with pytest.raises(UsageError, match=r"(?s)out of memory in a training step.*smaller --micro_batch"):
        tfglow.Trainer(glow).step(np.zeros((1, 8, 8, 3), np.uint8))
