"""SOAP's update. tests/training/test_recipe.py resumes it, and runs it on two ranks."""

import numpy as np
import pytest
import tensorflow as tf

from tfglow.config.settings import Settings
from tfglow.engine.graphs import Program
from tfglow.training.optimizer import Adam
from tfglow.training.soap import Soap

pytestmark = pytest.mark.quick
NAME = "model/0/*/f1/l_1/W"


def minimize(kind, start, gradient_at, steps, xla=False):
    weight = tf.Variable(start, dtype=tf.float32)
    optimizer = kind({NAME: weight}, Settings(), 0.99)
    apply = Program(lambda gradient, numbers: optimizer.apply({NAME: gradient}, {}, numbers), xla)
    for step in range(steps):
        gradient = tf.constant(gradient_at(weight.numpy()), tf.float32)
        apply(gradient, optimizer.numbers(lr=0.1 * (1 - step / steps), norm=0.0))
        optimizer.updates += 1
    return weight.numpy(), optimizer


@pytest.mark.parametrize("xla", [False, True])
def test_it_fits_correlated_inputs_better_than_adam(xla):
    random = np.random.default_rng(0)
    inputs = np.linalg.qr(random.normal(size=(8, 8)))[0] * np.logspace(0, -1, 8)
    truth = random.normal(size=(2, 1, 1, 8, 8))

    def noisy_regression(weight):
        return inputs @ (inputs.T @ (weight - truth) + 0.3 * random.normal(size=truth.shape))

    def error(kind):
        found, _ = minimize(kind, 0 * truth, noisy_regression, 200, xla)
        return np.abs(found - truth).mean()

    assert error(Soap) < 0.75 * error(Adam)


@pytest.mark.parametrize(("inputs", "outputs", "bases"), [(2, 5, 2), (5, 2, 2), (30, 40, 1)])
def test_every_weight_of_a_kernel_reaches_its_own_target(inputs, outputs, bases):
    truth = np.random.default_rng(0).normal(0, 0.3, (2, 3, 3, inputs, outputs))
    found, optimizer = minimize(Soap, 0 * truth, lambda w: w - truth, 200)
    np.testing.assert_allclose(found, truth, atol=0.02)
    kept = [state[NAME].numpy() for kind, state in optimizer.state.items() if kind.endswith("_basis")]
    assert len(kept) == bases
    for basis in kept:
        np.testing.assert_allclose(basis[0].T @ basis[0], np.eye(basis.shape[-1]), atol=1e-5)


def test_a_weight_with_no_gradient_stays_as_it_is():
    found, _ = minimize(Soap, np.ones((2, 3, 3, 2, 4)), np.zeros_like, 25)
    np.testing.assert_array_equal(found, 1)
