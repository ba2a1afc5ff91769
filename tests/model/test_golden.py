"""The numbers of the 2018 program: see tests/golden/README.md."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.support import GOLDEN
from tfglow import tfops
from tfglow.data_loaders import Batch
from tfglow.engine import weights
from tfglow.engine.compute import USUAL, Compute
from tfglow.engine.runtime import exact_float32
from tfglow.training.optimizer_names import OPTIMIZERS
from tfglow.training.plan import Plan
from tfglow.training.step import Step

CASES = sorted(path.name for path in GOLDEN.iterdir() if path.is_dir())


@dataclasses.dataclass
class Case:
    name: str

    def __post_init__(self):
        self.loaded = tfglow.load(GOLDEN / self.name)
        self.glow = self.loaded.module
        self.expected = self.read("expected")
        self.batch = Batch(*(self.expected[key] for key in ("x", "y", "noise")))
        self.x = tfops.dequantize(self.batch.images, self.batch.noise, self.glow.config.n_bits)

    def losses(self, compute=USUAL):
        return self.glow.pixel_losses(self.batch.images, self.batch.noise, self.batch.labels, compute)

    def read(self, name):
        with np.load(GOLDEN / self.name / f"{name}.npz") as arrays:
            return dict(arrays)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.quick) for name in CASES])
def case(request):
    with exact_float32():
        yield Case(request.param)


def under(prefix, arrays):
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


def assert_close(actual, expected, tolerance, name=""):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def assert_gradients(gradients, case):
    expected, actual = under("grad/", case.expected), weights.unstack(gradients)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(actual[name], gradient, 5e-5 * np.abs(gradient).max(), name)


def assert_three_steps(losses, case):
    assert_close(losses, case.expected["step_losses"][:3], 2e-5)
    actual = case.glow.named_weights()
    for name, weight in case.read("steps").items():
        assert_close(actual[name], weight, 5e-6, name)


def test_likelihood(case):
    losses = case.losses()
    assert_close(losses.bits_x, case.expected["bits_x"], 2e-5)
    assert_close(np.mean(losses.loss), case.expected["loss"], 2e-5)
    assert_close(losses.bits_y, case.expected.get("bits_y", 0), 5e-5)
    assert_close(losses.pred_loss, case.expected.get("pred_loss", 1), 0)


def test_latents_and_decoding(case):
    expected = [case.expected[f"eps_{level}"] for level in range(case.glow.config.n_levels)]
    for actual, latent in zip(case.glow.forward(case.x, case.batch.labels)[0], expected, strict=True):
        assert_close(actual, latent, 5e-5)
    decoded = case.glow.inverse([0.7 * latent for latent in expected], case.batch.labels)
    assert_close(decoded, case.expected["decoded_float"], 2e-5)
    n_bits = case.glow.config.n_bits
    assert_close(tfops.quantize(case.expected["decoded_float"], n_bits), case.expected["decoded"], 0)


@pytest.mark.parametrize("store", [True, False], ids=["stored", "recomputed"])
def test_every_gradient(case, store):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(case.losses(Compute(store)).loss)
    assert_gradients(tape.gradient(loss, case.glow.store.trained), case)


@pytest.mark.parametrize("least_steps", [1, 100], ids=["graph", "eager"])
def test_actnorm_initialisation(case, least_steps, monkeypatch):
    monkeypatch.setattr("tfglow.engine.walks.LEAST_STEPS_FOR_A_GRAPH", least_steps)
    init = case.read("init")
    case.glow.assign_named(under("before/", init))
    case.glow.initialize(init["x"], init["noise"], np.zeros(len(init["x"]), int))
    actual = case.glow.named_weights()
    for name, weight in (under("before/", init) | under("after/", init)).items():
        assert_close(actual[name], weight, 2e-5, name)


@pytest.mark.parametrize("name", CASES)
def test_three_steps_of_the_trainer(name):
    case = Case(name)
    trainer = tfglow.Trainer(case.loaded)
    batch = case.batch if case.glow.config.n_classes else case.batch._replace(labels=None)
    with exact_float32():
        assert_three_steps([trainer.step(*batch) for _ in range(3)], case)
        assert_close(np.mean(case.losses().loss), case.expected["step_losses"][3], 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_three_steps_compiled_with_xla(name):
    """As on a GPU. The cases take turns at storing and recomputing, and at one pass and two."""
    case, turn = Case(name), CASES.index(name)
    settings = case.loaded.settings
    beta2 = case.loaded.schedule.beta2(settings)
    optimizer = OPTIMIZERS[settings.optimizer](case.glow.store.trained, settings, beta2)
    step = Step(
        case.glow, optimizer, Plan(2 if turn < 2 else 4, store=turn % 2 == 0, bfloat16=False, xla=True)
    )
    with exact_float32():
        losses = [step(step.stage(case.batch, 4), settings.lr).losses["loss"] for _ in range(3)]
    assert_three_steps(losses, case)
