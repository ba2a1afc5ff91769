"""SOAP (Vyas et al., 2024): Adam, in the basis in which a kernel's gradients are uncorrelated.

Neighbouring pixels are much alike, and so are the gradients of the weights that read them. Adam scales each
weight by itself, and is slow to learn from the small differences between them. SOAP treats a kernel as a
matrix, and keeps for its rows and for its columns the covariance of the gradient, and a basis that follows
that covariance's eigenvectors. All of its state but the bases is held in those bases.
"""

import math

import tensorflow as tf

from tfglow.engine.weights import STEP
from tfglow.training.optimizer import EPSILON, Adam, Tensors, blend

DECAY = 0.99  # of the covariances and of the second moment in their bases
# The share of --lr for scales, biases and the layers that start at zero. At first these move the same way in
# every step of flow, so their changes multiply, and at the full rate a deep model can overflow.
GENTLE = 0.3
REFRESH_STEPS = 20
EARLY_REFRESHES = (1, 2, 3, 5, 8, 12, 16, 30, 50)  # while the bases are still far from the eigenvectors
# A basis costs the cube of its size. A matrix's shorter side may have a large one, as a wide network needs.
MOST_LONGER_SIDE, MOST_SHORTER_SIDE = 256, 1024
RIDGE = 1e-7  # of the largest variance, so that a direction with no gradient stays where it is
TINY = 1e-30
ROWS, COLUMNS = "row", "column"


class Soap(Adam):
    """SOAP for kernels and for the matrices of the 1x1 convolutions, and Adam for all other weights."""

    elementwise = False

    def new_state(self, name: str, weight: tf.Variable) -> Tensors:
        if not _is_matrix(name, weight):
            return super().new_state(name, weight)
        matrices = _to_matrices(weight)
        *stack, rows, columns = matrices.shape
        state = {"first_moment": tf.zeros_like(matrices), "second_moment": tf.zeros_like(matrices)}
        most = max(MOST_LONGER_SIDE, min(rows, columns, MOST_SHORTER_SIDE))
        for side, size in ((ROWS, rows), (COLUMNS, columns)):
            if size <= most:
                state[f"{side}_basis"] = tf.eye(size, batch_shape=stack)
                state[f"{side}_covariance"] = tf.zeros([*stack, size, size])
        return state

    def rates(self, lr: float) -> dict[str, float]:
        t = self.updates + 1
        return super().rates(GENTLE * lr) | {
            "matrix_step_size": lr * math.sqrt(1 - DECAY**t) / (1 - self.settings.beta1**t),
            "refresh": float(t % REFRESH_STEPS == 0 or t in EARLY_REFRESHES),
        }

    def update(self, name: str, gradient: tf.Tensor, rates: Tensors) -> None:
        weight = self.weights[name]
        if not _is_matrix(name, weight):
            super().update(name, gradient, rates)
            return
        first, second = self.state["first_moment"][name], self.state["second_moment"][name]
        sides = [side for side in (ROWS, COLUMNS) if name in self.state.get(f"{side}_basis", {})]
        gradient = _to_matrices(gradient)
        for side in sides:
            gradient = _into(self.state[f"{side}_basis"][name], side, gradient)
        blend(first, gradient, self.settings.beta1)
        blend(second, tf.square(gradient), DECAY)
        is_output = f"{name.removesuffix('/W')}/logs" in self.weights  # see `Layers.output`
        step_size = rates["matrix_step_size"] * (GENTLE if is_output else 1.0)
        change = step_size * first * tf.math.rsqrt(second + EPSILON**2)
        for side in sides:
            product = tf.matmul(gradient, gradient, transpose_a=side == COLUMNS, transpose_b=side == ROWS)
            blend(self.state[f"{side}_covariance"][name], product, DECAY)
            change = _out_of(self.state[f"{side}_basis"][name], side, change)
        weight.assign_sub(_from_matrices(change, weight.shape), read_value=False)
        tf.cond(rates["refresh"] > 0, lambda: self._refresh(name, sides), lambda: None)

    def _refresh(self, name: str, sides: list[str]) -> None:
        """Move the bases towards the eigenvectors by one step of orthogonal iteration, and the state too."""
        first, second = self.state["first_moment"][name], self.state["second_moment"][name]
        for side in sides:
            basis, covariance = self.state[f"{side}_basis"][name], self.state[f"{side}_covariance"][name]
            variances = tf.linalg.diag_part(covariance)
            largest = tf.reduce_max(variances, -1)[..., None, None]
            scaled = covariance / (largest + TINY) + RIDGE * tf.eye(variances.shape[-1])
            order = tf.argsort(-variances, stable=True)
            in_order = tf.gather(scaled, order, axis=-1, batch_dims=order.shape.rank - 1)
            # The new basis is orthogonal by construction, so that rounding cannot add up over a long run.
            new_basis = tf.linalg.qr(basis @ in_order).q
            turn = tf.matmul(basis, new_basis, transpose_a=True)
            basis.assign(new_basis)
            covariance.assign(_into(turn, ROWS, _into(turn, COLUMNS, covariance)))
            first.assign(_into(turn, side, first))
            second.assign(_into(tf.square(turn), side, second))  # as variances of uncorrelated terms add


def _into(basis: tf.Tensor, side: str, matrices: tf.Tensor) -> tf.Tensor:
    if side == ROWS:
        return tf.matmul(basis, matrices, transpose_a=True)
    return tf.matmul(matrices, basis)


def _out_of(basis: tf.Tensor, side: str, matrices: tf.Tensor) -> tf.Tensor:
    if side == ROWS:
        return tf.matmul(basis, matrices)
    return tf.matmul(matrices, basis, transpose_b=True)


def _is_matrix(name: str, weight: tf.Variable) -> bool:
    """Return whether a weight is a 1x1 convolution's matrix, or a kernel that reads the image."""
    if not name.endswith("/W") or name.startswith("model/prior/"):
        return False
    rank = weight.shape.rank - (STEP in name)
    return rank == 4 or name.endswith("/invconv/W")


def _to_matrices(weight: tf.Tensor) -> tf.Tensor:
    """Return a matrix for each step. A kernel's taps join its side with fewer channels."""
    if weight.shape.rank == 3:
        return weight
    *stack, height, width, inputs, outputs = weight.shape
    if inputs > outputs:
        weight = tf.linalg.matrix_transpose(weight)
    return tf.reshape(weight, [*stack, height * width * min(inputs, outputs), max(inputs, outputs)])


def _from_matrices(matrices: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """Undo `_to_matrices` for a weight of this shape."""
    if shape.rank == 3:
        return matrices
    *outer, inputs, outputs = shape
    if inputs > outputs:
        return tf.linalg.matrix_transpose(tf.reshape(matrices, [*outer, outputs, inputs]))
    return tf.reshape(matrices, shape)
