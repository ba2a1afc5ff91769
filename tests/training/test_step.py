"""The step's programs, in one process: as traced for a GPU, and with a stand-in for the other ranks."""

import dataclasses
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfglow
from tests.model.test_later_layers import EVERYTHING
from tests.model.test_layers import SMALL, flat, perturbed
from tests.support import GOLDEN
from tfglow import tfops
from tfglow.config.architecture import Permutation
from tfglow.config.settings import Settings
from tfglow.data_loaders import Batch
from tfglow.training import allreduce
from tfglow.training.optimizer import Adamax
from tfglow.training.plan import Plan
from tfglow.training.step import Step

RANDOM = np.random.default_rng(0)
SHAPE = (6, 8, 8, 1)
BATCH = Batch(
    RANDOM.integers(0, 256, SHAPE, np.uint8), np.zeros(6, np.int32), RANDOM.random(SHAPE, "f") / 256
)
PLAN = Plan(micro_batch=6, store=True, bfloat16=False, xla=False)


def make_step(ranks=None, model=None, clip_norm=0.0, **plan):
    glow = perturbed(tf.float32, **({"width": 16, "image_shape": SHAPE[1:]} | (model or {})))
    return Step(
        glow,
        Adamax(glow.store.trained, Settings(clip_norm=clip_norm), beta2=0.99),
        dataclasses.replace(PLAN, **plan),
        ranks,
    )


def sums_of(step):
    parts = step.gradients(step.stage(BATCH, 6))
    return flat({name: each for (part,) in parts for name, each in part.items()}).numpy()


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        (dict(depth=8, n_levels=3), dict(xla=True)),
        (dict(depth=6, permutation=Permutation.SHUFFLE), dict(xla=True, store=False, micro_batch=4)),
        (dict(depth=3, permutation=Permutation.LU_CONVOLUTION, affine=False), dict(xla=True)),
        (dict(), dict(xla=False)),
        (EVERYTHING, dict(xla=True, store=False, micro_batch=4)),
    ],
)
def test_the_programs_for_a_gpu_give_the_cpus_gradient(model, plan, monkeypatch):
    expected = sums_of(make_step(model=model))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    actual = sums_of(make_step(Twin(), model, **plan))
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_the_later_layers_give_nearly_the_same_gradient_in_bfloat16():
    exact, rounded = (sums_of(make_step(model=EVERYTHING, bfloat16=each)) for each in (False, True))
    assert 0 < np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.quick
def test_a_shuffle_is_held_as_int64_and_stored_as_int32():
    """TensorFlow places an int32 variable on the host, out of a GPU program's reach."""
    glow = perturbed(permutation=Permutation.SHUFFLE)
    assert {variable.dtype for variable in glow.non_trainable_variables} == {tf.int64}
    assert glow.named_weights()["model/0/0/shuffle/indices"].dtype == np.int32


def count_factorisations(monkeypatch, name="factorize"):
    """Counts them when they run, in a graph too."""
    count, factorize = tf.Variable(0), getattr(tfops, name)

    def counted(matrices):
        with tf.control_dependencies([count.assign_add(1)]):
            return factorize(tf.identity(matrices))

    monkeypatch.setattr(tfops, name, counted)
    return count


def test_each_level_is_factorised_once_a_step(monkeypatch):
    count, step = count_factorisations(monkeypatch, "factorize_regular"), make_step(micro_batch=2)
    step(step.stage(BATCH, 6), 1e-3)
    assert count == SMALL.n_levels


@pytest.mark.quick
def test_one_factorisation_gives_the_determinant_and_the_inverse():
    matrices = RANDOM.normal(size=(3, 12, 12)).astype("f")
    log_det, inverse = tfops.factorize_regular(tf.constant(matrices))
    np.testing.assert_allclose(log_det, np.linalg.slogdet(matrices.astype("d"))[1], rtol=1e-6)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices.astype("d")), rtol=1e-5)


def state_of(step):
    optimizer = step._optimizer
    return flat([optimizer.weights, *optimizer.state.values(), optimizer.ema]).numpy()


def test_a_step_that_is_not_finite_changes_nothing():
    step = make_step()
    assert step(step.stage(BATCH, 6), 1e-3).applied
    before = state_of(step)
    for value in (np.nan, np.inf):
        assert not step(step.stage(BATCH._replace(noise=np.full(SHAPE, value, "f")), 6), 1e-3).applied
    np.testing.assert_array_equal(state_of(step), before)
    matrix = step._glow.levels[0].steps.mixer.matrix
    matrix.assign(tf.ones_like(matrix))  # singular
    assert not step(step.stage(BATCH, 6), 1e-3).applied
    assert step._optimizer.updates == 1


@pytest.mark.parametrize("own_norm", [lambda norm: 1.5 * norm, lambda norm: np.inf])
def test_rank_0s_numbers_decide_every_ranks_update(own_norm):
    first, second = Twin(), Twin()
    steps = [make_step(rank, clip_norm=1e-3) for rank in (first, second)]
    measure = steps[1].measure_program

    def summed_in_another_order(*arguments):
        *losses, norm, squares = measure(*arguments).numpy()
        return tf.constant([*losses, own_norm(norm), squares], tf.float32)

    steps[1].measure_program, second.broadcast = summed_in_another_order, lambda numbers: first.sent
    for _ in range(2):
        results = [step(step.stage(BATCH, 12), 1e-3)._replace(seconds_waiting=0) for step in steps]
        assert results[0] == results[1] and results[0].applied and results[0].grad_norm > 1e-3
    np.testing.assert_array_equal(*map(state_of, steps))


def test_a_loaded_model_is_factorised_again_only_after_its_matrices_change(monkeypatch):
    count, glow = count_factorisations(monkeypatch), tfglow.load(GOLDEN / "invconv_affine", batch_size=1)
    images = glow.sample(3)
    glow.decode(glow.encode(images))
    before = glow.bits_per_dim(images)
    assert count == glow.config.n_levels

    matrix = glow.module.levels[0].steps.mixer.matrix
    matrix.assign(1.01 * matrix)
    after = glow.bits_per_dim(images)
    assert count == 2 * glow.config.n_levels
    _, _, drawn = glow.check_inputs(images, seed=(0, 0))
    np.testing.assert_allclose(after, glow.module.pixel_losses(images, drawn).bits_x, atol=1e-5)
    assert np.abs(after - before).min() > 1e-3


class Twin:
    """A second rank that has the same gradient."""

    size = 2

    def __init__(self):
        self.names, self.called = [], threading.Event()

    def broadcast(self, numbers):
        self.sent = numbers
        return numbers

    def sum(self, tensors, name):
        def note():
            self.names.append(name)
            self.called.set()

        with tf.control_dependencies([tf.numpy_function(note, [], [])]):
            return [2 * each for each in tensors]


@pytest.mark.parametrize("overlap", [True, False])
def test_the_first_sum_starts_before_the_last_backward_program(overlap):
    twin, seen = Twin(), []
    step = make_step(twin, micro_batch=2, overlap=overlap)
    (last_program,) = step.level_programs

    def watched(*arguments):
        seen.append(twin.called.wait(30 if overlap and len(seen) == 2 else 0))
        return last_program(*arguments)

    step.level_programs = [watched]
    assert step(step.stage(BATCH, 12), 1e-3).applied
    assert (seen, sorted(twin.names)) == ([False, False, overlap], ["part_0", "part_1"])


def test_float16_measures_its_scales_when_the_momentum_is_no_guide():
    twin, plain = Twin(), make_step(Twin())
    step = make_step(twin, float16=True)
    for resent in (True, False):
        twin.names.clear()
        actual, expected = (each(each.stage(BATCH, 12), 1e-4) for each in (step, plain))
        assert ("peaks" in twin.names) == resent
        assert actual.applied and actual.grad_norm == pytest.approx(expected.grad_norm, rel=1e-3)


@pytest.mark.quick
@pytest.mark.parametrize("magnitude", [1e-25, 1e-9, 1.0, 1e9, 1e30])
def test_float16_neither_overflows_nor_flushes(magnitude):
    tensors = {"wide": magnitude * tf.constant([1, -1e-3, 1e-6, 1e-8]), "zero": tf.zeros(2)}
    halves, scales, peaks = allreduce.compress(tensors, tensors)
    sums = allreduce.decompress({name: 256 * each for name, each in halves.items()}, scales, 256 * peaks)
    np.testing.assert_allclose(sums["wide"][:3], 256 * tensors["wide"][:3], rtol=1e-3)
    assert sums["wide"][3] > 0 and not np.any(sums["zero"])


@pytest.mark.quick
@pytest.mark.parametrize("guess", [1e-4, 1e4])
def test_a_float16_sum_with_an_unfit_scale_is_not_a_number(guess):
    tensors = {"gradient": tf.constant([1.0, 1e-6])}
    compressed = allreduce.compress(tensors, {"gradient": tf.constant(guess)})
    assert np.isnan(allreduce.decompress(*compressed)["gradient"]).all()
