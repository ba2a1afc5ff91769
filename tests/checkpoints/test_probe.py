"""An edit of the coupling network is noticed, and another device's rounding is not."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import tfglow
from tfglow.checkpoints import probe
from tfglow.config.architecture import ModelConfig
from tfglow.errors import CheckpointError

pytestmark = pytest.mark.usefixtures("tf")

PLAIN = ModelConfig((8, 8, 3), width=16, depth=2, n_levels=2)
AFFINE = dataclasses.replace(PLAIN, affine=True, width=512)
MODERN = dataclasses.replace(PLAIN, components=2, residual_blocks=1, n_classes=3, class_channels=4)


def with_activation(tf, name):
    def evaluate(self, z, context=None):
        hidden = self.first.convolve(z, tf.nn.relu)
        return self.last.convolve(self.second.convolve(hidden, getattr(tf.nn, name)))

    return evaluate


@pytest.fixture(autouse=True)
def measure_afresh():
    yield
    probe._output.cache_clear()


@pytest.mark.parametrize("config", [PLAIN, AFFINE])
@pytest.mark.parametrize("activation", ["elu", "gelu", "leaky_relu"])
def test_another_activation_is_refused(tf, monkeypatch, config, activation):
    from tfglow.model import Network

    stored = probe.measure(config)
    probe._output.cache_clear()
    monkeypatch.setattr(Network, "evaluate", with_activation(tf, activation))
    with pytest.raises(CheckpointError, match=r"(?s)weights in run were trained with other code.*Network"):
        probe.check(stored, config, "run")
    probe.check({}, config, "a file without a probe")


@pytest.mark.parametrize("config", [PLAIN, MODERN])
def test_rounding_and_another_image_size_pass(config):
    stored = probe.measure(config)
    output = np.array(stored["output"])
    assert np.isfinite(output).all() and output.std() > 0.01
    rounded = stored | {"output": output.astype(np.float16).tolist()}
    probe.check(rounded, dataclasses.replace(config, image_shape=(16, 32, 3)), "run")
    with pytest.raises(CheckpointError):
        probe.check(stored | {"output": (output * 1.01).tolist()}, config, "run")


@pytest.mark.parametrize(("name", "config"), [("plain", PLAIN), ("affine", AFFINE), ("modern", MODERN)])
def test_the_probes_that_users_have_stored_still_pass(name, config):
    """Never regenerate probes.json: if this fails, every stored model is refused."""
    stored = json.loads(Path(__file__).with_name("probes.json").read_text())[name]
    assert stored["method"] == probe.METHOD
    probe.check(stored, config, name)


def test_a_run_neither_loads_nor_resumes_after_an_edit(tf, tmp_path, monkeypatch):
    from tfglow.model import Network

    images = np.random.default_rng(0).integers(0, 99, (20, 4, 4, 1), np.uint8)
    glow = tfglow.create((4, 4, 1), width=8, depth=1)
    glow.fit(images, max_steps=1, logdir=tmp_path / "run")
    glow.save(tmp_path / "saved.safetensors")
    probe._output.cache_clear()
    monkeypatch.setattr(Network, "evaluate", with_activation(tf, "elu"))
    for name in "run", "saved.safetensors":
        with pytest.raises(CheckpointError, match="other code"):
            tfglow.load(tmp_path / name)
    with pytest.raises(CheckpointError, match="other code"):
        tfglow.create((4, 4, 1), width=8, depth=1).fit(images, max_steps=2, logdir=tmp_path / "run")
