"""The matrices at which `--conv_init splits` starts the 1x1 convolutions.

A random rotation blends a block's four pixels and their colours, and training must first undo that. These
matrices only reorder the channels, so that from the first step each coupling predicts pixels from their
neighbours, as in RealNVP (Dinh et al., 2017). They are then learned like any others.
"""

import numpy as np

# From red, green and blue (the rows) to brightness and two differences of colour, which vary far less.
COLOURS = np.array([[1 / 3, 1, 1.5], [1 / 3, 0, -3], [1 / 3, -1, 1.5]])


def splitting_matrices(depth: int, channels: int, image_channels: int) -> np.ndarray:
    """Return `[depth, in, out]` matrices for a squeezed image, whose channel 4c + 2i + j is pixel (i, j).

    Pairs of steps split the pixels as a chessboard, by rows and by columns, in turn. The second step of a
    pair changes the half that the first was given. A colour model's first matrix also separates colours.
    """
    row, column = np.arange(channels) // 2 % 2, np.arange(channels) % 2
    splits = [row ^ column, row, column]
    matrices, before = [], np.eye(channels)
    for step in range(depth):
        is_changed = splits[step // 2 % len(splits)] ^ (step % 2)
        after = np.eye(channels)[:, np.argsort(is_changed, kind="stable")]
        matrices.append(before.T @ after)
        before = after
    if image_channels == 3 and channels == 4 * 3:  # the first level
        matrices[0] = np.kron(COLOURS, np.eye(4)) @ matrices[0]
    return np.stack(matrices)
