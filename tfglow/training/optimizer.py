"""Adamax and Adam as the 2018 program defines them, with its EMA (Polyak average) of the weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfglow.config.settings import Schedule, Settings

EPSILON = 1e-8
Tensors = Mapping[str, tf.Tensor]


class UpdateRule(NamedTuple):
    """The optimiser's hyperparameters."""

    name: str  # adamax, adam or adam2
    beta1: float
    beta2: float
    weight_decay: float = 1.0
    clip_norm: float = 0.0

    @classmethod
    def of(cls, settings: Settings, schedule: Schedule) -> Self:
        beta2 = schedule.beta2(settings)
        return cls(settings.optimizer, settings.beta1, beta2, settings.weight_decay, settings.clip_norm)


class Optimizer:
    """The moments and the EMA of some weights, and their update."""

    def __init__(self, weights: Mapping[str, tf.Variable], rule: UpdateRule) -> None:
        self.weights, self.rule = dict(weights), rule
        self.first_moment = {name: _zeros_like(weight) for name, weight in weights.items()}
        self.second_moment = {name: _zeros_like(weight) for name, weight in weights.items()}
        self.ema = {name: tf.Variable(weight, trainable=False) for name, weight in weights.items()}
        self.updates = 0  # skipped steps do not count
        self.updating = False  # stays True if an update fails midway, which leaves the weights unsound

    def instability(self) -> str:
        """Return a warning if the divisor fades faster than the momentum, which unbounds the step."""
        fading = self.rule.beta2 if self.rule.name == "adamax" else math.sqrt(self.rule.beta2)
        if fading >= self.rule.beta1:
            return ""
        return (
            f"an epoch has so few steps that beta2 is {self.rule.beta2:.2f}, against --beta1 "
            f"{self.rule.beta1:g}, so training may diverge. Raise --n_train or --polyak_epochs."
        )

    def step_size(self, lr: float) -> float:
        """Return the next update's rate, with Adam's bias correction. As in 2018, Adamax has the same."""
        t = self.updates + 1
        return lr * math.sqrt(1 - self.rule.beta2**t) / (1 - self.rule.beta1**t)

    def clip_factor(self, norm: float) -> float:
        """Return what a gradient of this norm is multiplied by."""
        limit = np.float32(self.rule.clip_norm)
        return float(limit / max(np.float32(norm), limit)) if limit else 1.0

    def update(self, gradients: Tensors, squares: Tensors, step_size: tf.Tensor, clip: tf.Tensor) -> None:
        """Take a step. It sums over nothing, so equal arguments give every rank equal weights.

        `squares` is adam2's mean over the ranks of their squared gradients, and otherwise empty.
        """
        for name, weight in self.weights.items():
            if self.rule.weight_decay != 1:
                weight.assign(self.rule.weight_decay * weight, read_value=False)
            gradient = gradients[name] * clip if self.rule.clip_norm else gradients[name]
            if self.rule.name == "adamax":
                self._adamax(name, gradient, step_size)
            else:
                square = squares[name] * clip**2 if squares else tf.square(gradient)
                self._adam(name, gradient, square, step_size)
            _blend(self.ema[name], weight, self.rule.beta2)

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Swap the EMA into the model for this block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _adamax(self, name: str, gradient: tf.Tensor, step_size: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyAdaMax(
            var=self.weights[name].handle,
            m=self.first_moment[name].handle,
            v=self.second_moment[name].handle,
            beta1_power=0.0,  # `step_size` holds the correction
            lr=step_size,
            beta1=self.rule.beta1,
            beta2=self.rule.beta2,
            epsilon=EPSILON,
            grad=gradient,
        )

    def _adam(self, name: str, gradient: tf.Tensor, square: tf.Tensor, step_size: tf.Tensor) -> None:
        first, second = self.first_moment[name], self.second_moment[name]
        _blend(first, gradient, self.rule.beta1)
        _blend(second, square, self.rule.beta2)
        self.weights[name].assign_sub(step_size * first / (tf.sqrt(second) + EPSILON), read_value=False)

    def _swap(self) -> None:
        for name, weight in self.weights.items():
            held = weight.read_value()
            weight.assign(self.ema[name])
            self.ema[name].assign(held)


def _blend(average: tf.Variable, value: tf.Tensor, decay: float) -> None:
    """average = decay * average + (1 - decay) * value, in two passes over memory."""
    share = np.float32(1) - np.float32(decay)
    tf.raw_ops.ResourceApplyGradientDescent(var=average.handle, alpha=share, delta=average - value)


def _zeros_like(weight: tf.Variable) -> tf.Variable:
    return tf.Variable(tf.zeros(weight.shape, weight.dtype), trainable=False)
