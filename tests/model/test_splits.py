"""The matrices of --conv_init splits."""

import numpy as np
import pytest

from tfglow.layers.splits import splitting_matrices

pytestmark = pytest.mark.quick


def test_steps_are_given_each_half_of_a_chessboard_of_the_rows_and_of_the_columns():
    pixels, given = np.tile(np.arange(4), 2), []  # a block's pixels 0 1 / 2 3, in two channels
    for matrix in splitting_matrices(depth=7, channels=8, image_channels=2):
        pixels = pixels @ matrix
        given.append(set(pixels[:4]))
    assert given == [{0, 3}, {1, 2}, {0, 1}, {2, 3}, {0, 2}, {1, 3}, {0, 3}]


def test_only_a_colour_models_first_matrix_separates_the_colours():
    first, second = splitting_matrices(depth=2, channels=12, image_channels=3)
    assert sorted((np.ones(12) @ first).round(6)) == [0] * 8 + [1] * 4  # grey has only a brightness
    assert np.linalg.matrix_rank(first) == 12
    for reordering in (second, splitting_matrices(depth=1, channels=24, image_channels=3)[0]):
        np.testing.assert_array_equal(reordering @ reordering.T, np.eye(len(reordering)))
