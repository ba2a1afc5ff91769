"""A layer that a user adds reaches every use of the one walk through the flow."""

import dataclasses
import runpy
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.model.test_layers import SMALL, assert_is_a_flow, first_step, noise, perturbed, pixels
from tests.model.test_network import assert_gradient_is_the_slope
from tests.support import ROOT, TINY, read_lines, run_python
from tfglow import tfops
from tfglow.checkpoints import probe
from tfglow.engine.compute import USUAL
from tfglow.engine.walks import first_overflow, local_terms
from tfglow.errors import CheckpointError, UsageError
from tfglow.model import Glow

EXAMPLE = ROOT / "examples" / "own_layer.py"
Bend = runpy.run_path(str(EXAMPLE))["Bend"]


class Scale(NamedTuple):
    """It is fitted to the first batch, and its log-determinant has no extent in height and width."""

    logs: tf.Tensor

    @classmethod
    def create(cls, new, channels):
        return cls(new.weight("logs", np.zeros((1, 1, 1, channels))))

    def forward(self, z):
        return z * tf.exp(self.logs), self.logs

    def inverse(self, z):
        return z * tf.exp(-self.logs)

    def fitted(self, z):
        return Scale(tf.math.log(3 / tfops.channel_moments(z)[1]))


class Negate(NamedTuple):
    @classmethod
    def create(cls, new, channels):
        return cls()

    def forward(self, z):
        return -z, 0.0

    def inverse(self, z):
        return -z


@pytest.mark.quick
@pytest.mark.parametrize("kind", [Bend, Scale, Negate])
def test_it_counts_in_the_density_the_inverse_the_gradient_and_the_maps(kind):
    layer = first_step(layer=kind).layer
    assert_is_a_flow(layer.forward, layer.inverse, noise(1, 2, 3, 4))
    glow, x = perturbed(layer=kind), noise(2, *SMALL.image_shape)
    assert np.abs(glow.log_prob(x) - perturbed().log_prob(x)).min() > 1e-3
    np.testing.assert_allclose(glow.inverse(glow.forward(x)[0]), x, atol=1e-9)
    terms = local_terms(glow, x, None, USUAL)
    total = sum(np.sum(each[..., 0] - each[..., 1] / 2, axis=(1, 2)) for each in terms)
    np.testing.assert_allclose(total - 16 * np.log(2 * np.pi), glow.log_prob(x))
    assert_gradient_is_the_slope(lambda: tf.reduce_sum(glow.log_prob(x)), list(glow.trainable_variables))


@pytest.mark.quick
def test_it_is_fitted_to_the_first_batch_and_named_when_it_overflows():
    glow = Glow(dataclasses.replace(SMALL, layer=Scale), dtype=tf.float64)
    batch = pixels(16, *SMALL.image_shape)
    glow.initialize(*batch)
    top = glow.forward(tfops.dequantize(*batch, 8))[0][-1]
    np.testing.assert_allclose(tfops.channel_moments(top)[1], 3)
    assert first_overflow(glow, *batch, None, lambda: None) == ""
    glow.assign_named(glow.named_weights() | {"model/1/1/layer/Scale/logs": np.full((1, 1, 1, 8), 1e3)})
    assert first_overflow(glow, *batch, None, lambda: None) == "level 1, step 1, layer"


@pytest.mark.quick
def test_weights_do_not_load_without_it_even_if_it_has_none():
    with_it, without = perturbed(layer=Negate), perturbed()
    with pytest.raises(CheckpointError, match="give layer=Negate"):
        without.assign_named(with_it.named_weights())
    with pytest.raises(CheckpointError, match="give no layer"):
        with_it.assign_named(without.named_weights())


@pytest.mark.quick
def test_an_edit_of_it_is_noticed():
    class Edited(Bend):
        def _multiple(self):
            return tf.tanh(self.amount)

    Edited.__name__ = "Bend"
    stored = probe.measure(dataclasses.replace(SMALL, layer=Bend))
    with pytest.raises(CheckpointError, match="or Bend"):
        probe.check(stored, dataclasses.replace(SMALL, layer=Edited), "run")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, z: (z, tfops.sum_per_image(z)), "Return it place by place"),
        (lambda self, z: (tf.nn.dropout(z, 0.1), 0.0), "the layer Wrong draws random numbers"),
    ],
)
def test_a_wrong_layer_is_refused_when_the_model_is_built(forward, message):
    with pytest.raises(UsageError, match=message):
        Glow(dataclasses.replace(SMALL, layer=type("Wrong", (Negate,), {"forward": forward})))


def test_the_example_trains_resumes_and_samples(tmp_path):
    flags = [*TINY, "--lr", 0.02, "--logdir", tmp_path / "run"]
    for steps in (10, 20):
        result = run_python(EXAMPLE, "train", *flags, "--max_steps", steps)
        assert result.returncode == 0, result.output
    losses = [line["loss"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.05
    assert run_python(EXAMPLE, "sample", tmp_path / "run", tmp_path / "grid.png").returncode == 0
    assert (tmp_path / "grid.png").exists()

    with pytest.raises(CheckpointError, match="give layer=Bend"):
        tfglow.load(tmp_path / "run")
    glow = tfglow.load(tmp_path / "run", layer=Bend)
    assert glow.weights()["model/0/0/layer/Bend/amount"].any()
    with pytest.raises(UsageError, match="2018 program cannot run"):
        glow.export(tmp_path / "openai", "openai")
