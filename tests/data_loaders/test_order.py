import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data_loaders.helpers import custom, opened
from tests.data_loaders.shards import numbers_of, write_shards
from tfglow.data_loaders import order
from tfglow.system.communicator import share

pytestmark = pytest.mark.quick


@settings(max_examples=25)
@given(count=st.integers(1, 150), shards=st.integers(1, 9), ranks=st.integers(1, 7), batch=st.integers(7, 90))
def test_each_image_is_taken_once_a_pass(count, shards, ranks, batch):
    with tempfile.TemporaryDirectory() as folder:
        data = custom(write_shards(Path(folder), count, 1, (2, 2, 1), shards=(min(shards, count), 1)))
        taken = []
        for start in range(0, 2 * count, batch):
            for rank in range(ranks):
                mine = share(batch, rank, ranks)
                taken += numbers_of(data.train_batch(range(start + mine.start, start + mine.stop)).images)
    assert sorted(taken[:count]) == sorted(taken[count : 2 * count]) == list(range(count))


@settings(max_examples=15)
@given(count=st.integers(1, 4 * order.WINDOW), seed=st.integers(0, 2**32 - 1), number=st.integers(0, 10**6))
def test_any_pass_over_many_windows_is_a_permutation(count, seed, number):
    indices = order.records_at(range(number * count, (number + 1) * count), count, seed)
    np.testing.assert_array_equal(np.sort(indices), np.arange(count))


def test_passes_and_seeds_shuffle_differently():
    first, second = order.records_at(range(2000), 1000, seed=0).reshape(2, -1)
    assert (first == second).mean() < 0.02
    assert (first == order.records_at(range(1000), 1000, seed=1)).mean() < 0.02


def test_three_million_records_are_read_locally_yet_mixed():
    count = 3_033_042
    assert len(set(order.records_at(range(16_000), count, 0) // order.BLOCK)) <= 257
    tenths = np.bincount(order.records_at(range(512), count, 0) * 10 // count)
    assert tenths.min() > 20


def test_the_stream_that_saved_runs_resume_is_fixed():
    assert order.records_at(range(10**9, 10**9 + 4), 50_000, seed=7).tolist() == [3579, 25957, 49088, 717]
    assert (order.noise_at(range(3, 4), (1, 1, 3), 8, seed=7, split=0) * 2**24).ravel().tolist() == [
        50802,
        35526,
        44442,
    ]


@pytest.mark.parametrize("bits", [1, 5, 8])
def test_noise_fills_one_bin_evenly(bits):
    noise = opened("synthetic", "--n_bits_x", bits).train_batch(range(64)).noise * 2**bits
    assert noise.dtype == np.float32 and noise.min() >= 0 and noise.max() < 1
    assert np.histogram(noise, 10, (0, 1))[0] / noise.size == pytest.approx([0.1] * 10, abs=0.005)
