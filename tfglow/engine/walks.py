"""The other uses of the model's walk: initialisation, the search for an overflow, and anomaly maps.

Each is a `Compute`, which `Glow.walk` hands every layer to. So a layer that is added reaches them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfglow import tfops
from tfglow.engine import convolution
from tfglow.engine.compute import Compute, Step, is_scalar
from tfglow.engine.graphs import Program
from tfglow.engine.weights import assign_step, count_steps, nth, replace_layers
from tfglow.tfops import Tensor

if TYPE_CHECKING:
    from tfglow.model import Glow

LEAST_STEPS_FOR_A_GRAPH = 8  # fewer are initialised sooner than a graph is built


class Fitting(Compute):
    """Takes the steps one by one. A layer that has a method `fitted` is first fitted to what reaches it."""

    def steps(
        self, apply: Step, stacked: Any, z: Tensor, context: Tensor | None, last_first: bool = False
    ) -> tuple[Tensor, Tensor]:
        def fit_step(index: Tensor, z: Tensor) -> Tensor:
            fitting = replace_layers(stacked, lambda each: hasattr(each, "fitted"), partial(_Fitter, index))
            return apply(nth(fitting, index), z, context, self)[0]

        depth = count_steps(stacked)
        fit = Program(fit_step) if depth >= LEAST_STEPS_FOR_A_GRAPH else fit_step
        for index in range(depth):
            z = fit(tf.constant(index), z)
        return z, tf.zeros([], z.dtype)


class _Fitter:
    """Stands in for one step's layer, and sets its weights from the first batch that it is given."""

    def __init__(self, index: Tensor, stacked: Any) -> None:
        self._index, self._stacked = index, stacked
        self._layer, self._is_fitted = nth(stacked, index), False

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        self._fit(z)
        return self._layer.forward(z)

    def convolve(self, z: Tensor, activation: convolution.Activation | None = None) -> Tensor:
        product = convolution.convolve(z, self._layer.kernel)
        self._fit(product)
        result = self._layer.finish(product)
        return activation(result) if activation else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._layer, name)

    def _fit(self, z: Tensor) -> None:
        if self._is_fitted:
            return
        layers = self._stacked, self._layer, self._layer.fitted(z)
        for variable, old, new in zip(*map(tf.nest.flatten, layers), strict=True):
            if new is not old:
                assign_step(variable, self._index, new)
        self._layer, self._is_fitted = nth(self._stacked, self._index), True


def first_overflow(
    glow: "Glow", images: Tensor, noise: Tensor, labels: Tensor, progress: Callable[[], None]
) -> str:
    """Return the name of the first layer whose result is not finite on this batch, or "" if none is."""
    x, log_volume = glow.dequantization.forward(images, noise)
    try:
        _require_finite("dequantisation", x, log_volume)
        glow.forward(x, labels, _Watching(progress=progress))
    except OverflowError as error:
        return str(error)
    return ""


@dataclass(frozen=True)
class _Watching(Compute):
    """Takes the steps one by one, and raises OverflowError with the name of a layer that overflows."""

    progress: Callable[[], None] = field(kw_only=True)
    levels: list[str] = field(default_factory=list)  # those that have been entered
    where: str = ""

    def layer(self, name: str, layer: Any, z: Tensor) -> tuple[Tensor, Tensor]:
        z, log_det = super().layer(name, layer, z)
        self.progress()
        _require_finite(self.where + name, z, log_det)
        return z, log_det

    def steps(
        self, apply: Step, stacked: Any, z: Tensor, context: Tensor | None, last_first: bool = False
    ) -> tuple[Tensor, Tensor]:
        self.levels.append(f"level {len(self.levels)}")
        for index in range(count_steps(stacked)):
            in_step = replace(self, where=f"{self.levels[-1]}, step {index}, ")
            z, _ = apply(nth(stacked, index), z, context, in_step)
        return z, tf.zeros([], z.dtype)


def _require_finite(name: str, z: Tensor, log_det: Tensor) -> None:
    # The loss squares the latents, so an output whose square overflows is already too large.
    if not np.isfinite(tfops.sum_per_image(tf.square(z)) + log_det).all():
        raise OverflowError(name)


def local_terms(glow: "Glow", x: Tensor, labels: Tensor, compute: Compute) -> list[Tensor]:
    """Return the terms that `Glow.log_prob` sums, before they are summed over the places.

    Each level gives `[N, h, w, 2]`: log |det| and the squared latent, both summed over the channels.
    """
    by_place = _ByPlace(factors=compute.factors, image_height=glow.config.image_shape[0])
    glow.forward(x, labels, by_place)
    return by_place.terms


@dataclass(frozen=True)
class _ByPlace(Compute):
    """Keeps the log-determinants apart, place by place and level by level."""

    image_height: int = field(kw_only=True)
    terms: list[Tensor] = field(default_factory=list)

    def layer(self, name: str, layer: Any, z: Tensor) -> tuple[Tensor, Tensor]:
        z, log_det = layer.forward(z)
        if not is_scalar(log_det, layer):
            log_det = tf.reduce_sum(log_det, -1, keepdims=True)
        log_det = tf.zeros_like(z[..., :1]) + log_det
        if z.shape[1] == self.image_height:  # a layer before the first squeeze counts for the first level
            log_det = tf.reduce_sum(tfops.squeeze(log_det), -1, keepdims=True)
        return z, log_det

    def after_level(self, state: Any) -> Any:
        squares = tf.reduce_sum(tf.square(state.latents[-1]), -1, keepdims=True)
        self.terms.append(tfops.join(state.log_det, squares))
        return state._replace(log_det=0.0)
