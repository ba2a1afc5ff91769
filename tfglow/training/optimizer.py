"""The optimisers' base class, and Adamax and Adam as the 2018 program defines them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from tfglow.config.settings import Settings
from tfglow.engine.weights import STEP
from tfglow.errors import UsageError

EPSILON = 1e-8
Tensors = Mapping[str, tf.Tensor]


class Optimizer:
    """Updates some weights, and keeps their EMA (Polyak average).

    A subclass writes `new_state` and `update`. Clipping, weight decay, the EMA and checkpoints are done
    for it. `self.settings` holds the run's flags, and `self.beta2` the decay that --polyak_epochs gives.
    """

    # Set this if `update` has no sum, matrix product or decomposition. Devices may round those differently,
    # so otherwise all ranks take rank 0's weights after each step, which doubles what they send.
    elementwise = False

    def __init__(self, weights: Mapping[str, tf.Variable], settings: Settings, beta2: float) -> None:
        self.weights, self.settings, self.beta2 = dict(weights), settings, beta2
        self.updates = 0  # skipped steps do not count
        self.updating = False  # stays True if an update fails midway, which leaves the weights unsound
        self.state: dict[str, dict[str, tf.Variable]] = {}  # by its own name, then by the weight's
        for name, weight in weights.items():
            for kind, value in self.new_state(name, weight).items():
                self.state.setdefault(kind, {})[name] = self._state_variable(kind, name, value)
        self.ema = {name: tf.Variable(weight, trainable=False) for name, weight in weights.items()}

    def new_state(self, name: str, weight: tf.Variable) -> Tensors:
        """Return the float32 tensors to keep for one weight, by names of your choice, at their start values.

        They may have any shape. But a weight with "*" in its name stacks a level's steps along its first
        axis, and so must its state.
        """
        return {}

    def rates(self, lr: float) -> dict[str, float]:
        """Return the numbers that change with the step, for `update`. `self.updates` counts the steps."""
        return {"lr": lr}

    def update(self, name: str, gradient: tf.Tensor, rates: Tensors) -> None:
        """Assign to `self.weights[name]` and to each `self.state[KIND][name]`. It is traced into a graph."""
        raise UsageError(f"{type(self).__name__} has no update method", fix="Write one.")

    def typical_gradients(self) -> Tensors | None:
        """Return tensors as large as the gradients, and equal on all ranks, by which to scale float16 sums.

        Without them the ranks measure each step's gradients before they send them.
        """
        return None

    def warning(self) -> str:
        """Return a sentence if the settings do not suit this optimiser."""
        return ""

    def state_bytes(self) -> int:
        """Return the memory that the state takes, without the EMA."""
        return sum(4 * math.prod(each.shape) for kind in self.state.values() for each in kind.values())

    def numbers(self, lr: float, norm: float) -> tf.Tensor:
        """Return the next step's rates, and last the factor that clips a gradient of this norm."""
        limit = np.float32(self.settings.clip_norm)
        clip = float(limit / max(np.float32(norm), limit)) if limit else 1.0
        return tf.constant([*self.rates(lr).values(), clip], tf.float32)

    def apply(self, gradients: Tensors, squares: Tensors, numbers: tf.Tensor) -> None:
        """Decay and update every weight. `squares` is empty except for `Adam2`."""
        *values, clip = tf.unstack(numbers)
        rates = dict(zip(self.rates(0.0), values, strict=True))
        for name, weight in self.weights.items():
            if self.settings.weight_decay != 1:
                weight.assign(self.settings.weight_decay * weight, read_value=False)
            self.update(name, gradients[name] * clip if self.settings.clip_norm else gradients[name], rates)

    def update_ema(self) -> None:
        """Move the EMA towards the weights."""
        for name, weight in self.weights.items():
            blend(self.ema[name], weight, self.beta2)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Swap the EMA into the model for this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self.weights.items():
            held = weight.read_value()
            weight.assign(self.ema[name])
            self.ema[name].assign(held)

    def _state_variable(self, kind: str, name: str, value: tf.Tensor) -> tf.Variable:
        """Return a variable of the state, or refuse now what no checkpoint could hold."""
        variable, steps = tf.Variable(value, trainable=False), self.weights[name].shape[:1]
        what = f"{type(self).__name__}'s state {kind!r} of {name}"
        if not kind.isidentifier() or kind in ("weights", "average"):
            raise UsageError(f"{what} has a name that its file cannot have", fix="Use one like 'momentum'.")
        if variable.dtype != tf.float32:
            raise UsageError(f"{what} is {variable.dtype.name}", fix="Make it float32.")
        if STEP in name and variable.shape[:1] != steps:
            raise UsageError(f"{what} has the shape {variable.shape}", fix=f"Stack it for {steps[0]} steps.")
        return variable


class Adam(Optimizer):
    """Divides the gradient's running mean by the root of its square's (Kingma and Ba, 2015)."""

    elementwise = True

    def new_state(self, name: str, weight: tf.Variable) -> Tensors:
        return {"first_moment": tf.zeros_like(weight), "second_moment": tf.zeros_like(weight)}

    def rates(self, lr: float) -> dict[str, float]:
        t = self.updates + 1
        return {"step_size": lr * math.sqrt(1 - self.beta2**t) / (1 - self.settings.beta1**t)}

    def update(self, name: str, gradient: tf.Tensor, rates: Tensors) -> None:
        first, second = self.state["first_moment"][name], self.state["second_moment"][name]
        blend(first, gradient, self.settings.beta1)
        blend(second, self._square(name, gradient), self.beta2)
        change = rates["step_size"] * first / (tf.sqrt(second) + EPSILON)
        self.weights[name].assign_sub(change, read_value=False)

    def typical_gradients(self) -> Tensors | None:
        return self.state["first_moment"] if self.elementwise else None

    def warning(self) -> str:
        """Warn if the divisor fades faster than the momentum, which unbounds the step."""
        if self.beta2 >= self.settings.least_beta2:
            return ""
        return (
            f"an epoch has so few steps that beta2 is {self.beta2:.2f}, against --beta1 "
            f"{self.settings.beta1:g}, so training may diverge. Raise --n_train or --polyak_epochs."
        )

    def _square(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        return tf.square(gradient)


class Adam2(Adam):
    """Adam whose second moment follows the mean of the ranks' own squared gradients."""

    def apply(self, gradients: Tensors, squares: Tensors, numbers: tf.Tensor) -> None:
        self._squares = {name: square * numbers[-1] ** 2 for name, square in squares.items()}
        super().apply(gradients, squares, numbers)

    def _square(self, name: str, gradient: tf.Tensor) -> tf.Tensor:
        return self._squares[name] if self._squares else tf.square(gradient)


class Adamax(Adam):
    """Adam with a fading maximum as its divisor. As in 2018, it keeps Adam's bias correction."""

    def update(self, name: str, gradient: tf.Tensor, rates: Tensors) -> None:
        tf.raw_ops.ResourceApplyAdaMax(
            var=self.weights[name].handle,
            m=self.state["first_moment"][name].handle,
            v=self.state["second_moment"][name].handle,
            beta1_power=0.0,  # `step_size` holds the correction
            lr=rates["step_size"],
            beta1=self.settings.beta1,
            beta2=self.beta2,
            epsilon=EPSILON,
            grad=gradient,
        )


def blend(average: tf.Variable, value: tf.Tensor, decay: float) -> None:
    """Set average = decay * average + (1 - decay) * value, in two passes over memory."""
    share = np.float32(1) - np.float32(decay)
    tf.raw_ops.ResourceApplyGradientDescent(var=average.handle, alpha=share, delta=average - value)
