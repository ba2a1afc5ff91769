import numpy as np
import pytest
import tensorflow as tf

from tfglow.config.settings import Settings
from tfglow.errors import UsageError
from tfglow.training.optimizer import Optimizer
from tfglow.training.optimizer_names import OPTIMIZERS

pytestmark = pytest.mark.quick
START, BETA2, LR = np.array([1.0, -2.0, 0.5]), 0.9, 0.1


def optimizer_for(beta2=BETA2, **flags):
    settings = Settings(**flags)
    return OPTIMIZERS[settings.optimizer]({"w": tf.Variable(START, dtype=tf.float32)}, settings, beta2)


def take(optimizer, gradient, square=None):
    squares = {} if square is None else {"w": tf.constant(square, tf.float32)}
    numbers = optimizer.numbers(LR, np.linalg.norm(gradient))
    optimizer.apply({"w": tf.constant(gradient, tf.float32)}, squares, numbers)
    optimizer.update_ema()
    optimizer.updates += 1


def state(optimizer):
    groups = optimizer.weights, *optimizer.state.values(), optimizer.ema
    return np.stack([group["w"].numpy() for group in groups])


@pytest.mark.parametrize("rule", ["adamax", "adam", "adam2"])
@pytest.mark.parametrize(("decay", "clip"), [(1.0, 0.0), (0.9, 1.0)])
def test_the_rule_of_2018(rule, decay, clip):
    optimizer = optimizer_for(optimizer=rule, weight_decay=decay, clip_norm=clip)
    w, m, u, average = START, 0, 0, START
    for t, by_rank in enumerate(np.random.default_rng(0).normal(size=(4, 2, 3)), 1):
        g, mean_square = by_rank.mean(0), (by_rank**2).mean(0)
        take(optimizer, g, mean_square if rule == "adam2" else None)
        norm = np.linalg.norm(g)
        shrink = min(1, clip / norm) if clip else 1
        g, square = g * shrink, (mean_square if rule == "adam2" else g**2) * shrink**2
        m = 0.9 * m + 0.1 * g
        u = np.maximum(BETA2 * u, abs(g)) if rule == "adamax" else BETA2 * u + (1 - BETA2) * square
        d = u if rule == "adamax" else np.sqrt(u)
        w = decay * w - LR * np.sqrt(1 - BETA2**t) / (1 - 0.9**t) * m / (d + 1e-8)
        average = BETA2 * average + (1 - BETA2) * w
        np.testing.assert_allclose(state(optimizer), [w, m, u, average], atol=1e-6)


def test_the_average_is_lent_and_taken_back():
    optimizer = optimizer_for()
    take(optimizer, [1, 2, 3])
    before = state(optimizer)
    with optimizer.ema_weights():
        np.testing.assert_array_equal(optimizer.weights["w"], before[3])
    np.testing.assert_array_equal(state(optimizer), before)


@pytest.mark.parametrize(
    ("rule", "beta2", "warned"),
    [("adamax", 1 - 1 / 10, False), ("adamax", 0.85, True), ("adam", 0.85, False), ("adam", 0.5, True)],
)
def test_a_rule_whose_steps_can_grow_without_bound_is_warned_of(rule, beta2, warned):
    optimizer = optimizer_for(beta2, optimizer=rule)
    take(optimizer, [1, 1, 1])
    for _ in range(50):  # as when a unit has gone quiet
        before = state(optimizer)[0]
        take(optimizer, [0, 0, 0])
    assert (abs(state(optimizer)[0] - before).max() > LR) == warned
    assert ("--polyak_epochs" in optimizer.warning()) == warned


@pytest.mark.parametrize(
    ("kept", "words"),
    [
        ({"weights": np.zeros(3, "f")}, "has a name that"),
        ({"../m": np.zeros(3, "f")}, "has a name that"),
        ({"count": np.zeros(3, int)}, "is int64"),
        ({"count": np.float32(0)}, "Stack it for 3 steps"),
    ],
)
def test_state_that_no_checkpoint_could_hold_is_refused_at_the_start(kept, words):
    class Odd(Optimizer):
        def new_state(self, name, weight):
            return kept

    with pytest.raises(UsageError, match=words):
        Odd({"model/0/*/W": tf.Variable(START, dtype=tf.float32)}, Settings(), BETA2)
