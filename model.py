"""Glow (Kingma and Dhariwal, 2018). Section and equation numbers are the paper's.

Each layer is a tuple of its weights. `forward` maps towards the latents and also returns the
log-determinant of its Jacobian; `inverse` undoes it. A level stacks the weights of its steps along a first
axis, so that one loop runs them all. Weights have the names and shapes of the 2018 program. The layers that
options add from other papers are in tfglow/layers/later_layers.py.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfglow import tfops
from tfglow.config.settings import CLASS_GRID, USUAL_SCALE_BOUND, ModelConfig, Permutation
from tfglow.config.units import PICTURES, Units
from tfglow.engine import step_loop, weights
from tfglow.engine.graphs import Program
from tfglow.engine.weights import STEP, Weights
from tfglow.errors import UsageError
from tfglow.layers import later_layers
from tfglow.system.host import require_memory
from tfglow.tfops import Activation, Compute, Evaluate, Factors, Tensor

KERNEL_DEVIATION = 0.05
LEAST_STEPS_FOR_A_GRAPH = 8  # fewer are initialised sooner than a graph is built
GATE_OFFSET = 2.0  # a fresh affine coupling scales by sigmoid(2) = 0.88
CONSTANT_BELOW = 1e-5  # actnorm leaves a channel with less deviation than this unscaled


class Linear(NamedTuple):
    """A convolution or a dense layer, then a bias and a scale for each output channel."""

    kernel: Tensor
    bias: Tensor
    logs: Tensor

    def convolve(self, z: Tensor, activation: Activation | None = None) -> Tensor:
        """Apply the layer as a convolution that keeps the size, then the activation."""
        return tfops.apply(self.fold(z.shape[1], z.shape[2], z.dtype), z, activation)

    def dense(self, z: Tensor) -> Tensor:
        return self.finish(tfops.exact_matmul(z, self.kernel))

    def finish(self, product: Tensor) -> Tensor:
        return (product + self.bias) * tfops.scale(self.logs)

    def fold(self, height: int, width: int, dtype: tf.DType) -> tfops.Convolution:
        """Return the convolution and `finish` as one operation, with the scale in the kernel and bias."""
        factor = tfops.scale(tf.reshape(self.logs, self.bias.shape))
        return tfops.lay_out(self.kernel * factor, self.bias * factor, height, width, dtype)


class Hidden(Linear):
    """A convolution whose bias and scale are an actnorm: `Glow.initialize` fits them to the data."""


class Network(NamedTuple):
    """The coupling network, NN() of table 1: 3x3, 1x1 and 3x3 convolutions.

    This is its only definition: training, initialisation, checkpoints and the memory plan follow it.
    """

    first: Linear
    second: Linear
    last: Linear

    @classmethod
    def create(cls, new: "Layers", inputs: int, width: int, outputs: int) -> "Network":
        """Return a network with fresh weights. `inputs` counts the context's channels too."""
        return cls(
            first=new.hidden("l_1", inputs, width, size=3),
            second=new.hidden("l_2", width, width, size=1),
            last=new.output("l_last", width, outputs),
        )

    def evaluate(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        if context is not None:
            z = tfops.join(z, context)
        hidden = self.first.convolve(z, tf.nn.relu)
        hidden = self.second.convolve(hidden, tf.nn.relu)
        return self.last.convolve(hidden)


class UniformDequantization(NamedTuple):
    """From pixels to reals: each value is spread evenly over its bin (equation 2)."""

    n_bits: int
    units: Units = PICTURES

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flow's input x, and this layer's term of the bound, -log q(x | images), in nats."""
        x = tfops.dequantize(images, noise, self.n_bits, self.units)
        return x, self.log_volume(x)

    def inverse(self, x: Tensor) -> Tensor:
        return tfops.quantize(x, self.n_bits, self.units)

    def log_volume(self, x: Tensor) -> Tensor:
        """Return the log-volume of one image's bin."""
        return tf.constant(-math.prod(x.shape[1:]) * self.n_bits * math.log(2), x.dtype)


class ActNorm(NamedTuple):
    """Activation normalisation: a bias and a scale for each channel (section 3.1)."""

    bias: Tensor
    logs: Tensor

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        log_det = tfops.pixels(z) * tfops.LOGS_FACTOR * tf.reduce_sum(self.logs)
        return (z + self.bias) * tfops.scale(self.logs), log_det

    def inverse(self, z: Tensor) -> Tensor:
        return z * tfops.scale(-self.logs) - self.bias


class InvertibleConv1x1(NamedTuple):
    """The invertible 1x1 convolution (section 3.2). Reversing and shuffling are its special cases."""

    matrix: Tensor
    log_abs_det: Tensor
    inverse_matrix: Tensor | None = None  # worked out only for decoding

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return tfops.mix_channels(z, self.matrix), tfops.pixels(z) * self.log_abs_det

    def inverse(self, z: Tensor) -> Tensor:
        return tfops.mix_channels(z, self.inverse_matrix)

    def with_inverse(self, factors: Factors | None = None) -> "InvertibleConv1x1":
        return self._replace(inverse_matrix=tfops.invert(self.matrix, factors))


Mix = InvertibleConv1x1  # its name in the first release


class Reordering(NamedTuple):
    """A fixed permutation of the channels: output channel n is input channel `indices[n]`."""

    indices: Tensor
    dtype: tf.DType

    def mix(self) -> InvertibleConv1x1:
        matrix = tf.one_hot(self.indices, self.indices.shape[-1], axis=1, dtype=self.dtype)
        return InvertibleConv1x1(matrix, tf.zeros(self.indices.shape[:-1], self.dtype))


class PlainMatrix(NamedTuple):
    """The 1x1 convolution's matrix W, learned as it is (equation 9)."""

    matrix: Tensor

    def mix(self, factors: Factors | None = None) -> InvertibleConv1x1:
        matrix = tf.convert_to_tensor(self.matrix)
        return InvertibleConv1x1(matrix, tfops.log_abs_det(matrix, factors))


class LUMatrix(NamedTuple):
    """W learned as P L (U + diag(s)), whose determinant is the product of s (equations 10 and 11)."""

    permutation: Tensor
    lower: Tensor
    upper: Tensor
    sign_s: Tensor
    log_s: Tensor

    def mix(self) -> InvertibleConv1x1:
        lower = tf.linalg.set_diag(tf.linalg.band_part(self.lower, -1, 0), tf.ones_like(self.log_s))
        upper = tf.linalg.set_diag(tf.linalg.band_part(self.upper, 0, -1), self.sign_s * tf.exp(self.log_s))
        matrix = tfops.exact_matmul(self.permutation, tfops.exact_matmul(lower, upper))
        return InvertibleConv1x1(matrix, tf.reduce_sum(self.log_s, -1))


class AdditiveCoupling(NamedTuple):
    """Shifts the second half of the channels by a function of the first (section 3.3)."""

    network: Network

    def forward(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        return tfops.join(given, changed + nn(self.network, given)), tf.zeros([], z.dtype)

    def inverse(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> Tensor:
        given, changed = tfops.halves(z)
        return tfops.join(given, changed - nn(self.network, given))


class AffineCoupling(NamedTuple):
    """Shifts and scales the second half. The scale is a sigmoid, as in 2018's code; the paper writes exp."""

    network: Network

    def forward(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> tuple[Tensor, Tensor]:
        given, changed = tfops.halves(z)
        shift, gate = tfops.evens_and_odds(nn(self.network, given))
        scale, log_scale = tfops.sigmoid_and_log(gate + GATE_OFFSET)
        return tfops.join(given, (changed + shift) * scale), tfops.sum_per_image(log_scale)

    def inverse(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> Tensor:
        given, changed = tfops.halves(z)
        shift, gate = tfops.evens_and_odds(nn(self.network, given))
        return tfops.join(given, changed / tf.sigmoid(gate + GATE_OFFSET) - shift)


Coupling = AdditiveCoupling | AffineCoupling | later_layers.BoundedCoupling | later_layers.MixtureCoupling


class FlowStep(NamedTuple):
    """One step of flow (figure 2a)."""

    actnorm: ActNorm
    mix: InvertibleConv1x1
    coupling: Coupling

    def forward(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> tuple[Tensor, Tensor]:
        z, from_actnorm = self.actnorm.forward(z)
        z, from_mix = self.mix.forward(z)
        z, from_coupling = self.coupling.forward(z, nn)
        return z, from_actnorm + from_mix + from_coupling

    def inverse(self, z: Tensor, nn: Evaluate = tfops.evaluate) -> Tensor:
        return self.actnorm.inverse(self.mix.inverse(self.coupling.inverse(z, nn)))


class Gaussian(NamedTuple):
    """A diagonal Gaussian prior, as the flow that standardises its variable."""

    mean: Tensor
    log_std: Tensor

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return (z - self.mean) * tf.exp(-self.log_std), -tfops.sum_per_image(self.log_std)

    def inverse(self, latent: Tensor) -> Tensor:
        return self.mean + latent * tf.exp(self.log_std)

    def within(self, bound: float) -> "Gaussian":
        """Return the prior with its log-deviation held within a bound, unless that is 0."""
        return self._replace(log_std=later_layers.soft_clamp(self.log_std, bound)) if bound else self


class Split(NamedTuple):
    """Sets half of the channels aside as a latent, whose prior the other half predicts (figure 2b)."""

    predictor: Linear
    scale_bound: float = 0.0

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kept, aside = tfops.halves(z)
        return kept, *self.prior(kept).forward(aside)

    def inverse(self, kept: Tensor, latent: Tensor) -> Tensor:
        return tfops.join(kept, self.prior(kept).inverse(latent))

    def prior(self, kept: Tensor) -> Gaussian:
        return Gaussian(*tfops.evens_and_odds(self.predictor.convolve(kept))).within(self.scale_bound)


class Level:
    """A squeeze, then `depth` steps of flow. Every step's network gets the `context`, at this size."""

    def __init__(self, store: Weights, name: str, config: ModelConfig, channels: int) -> None:
        self.name = name = f"{name}/{STEP}"
        self.depth = config.depth
        self.actnorm = _new_actnorm(store, name, config.depth, channels)
        self.mixer = _new_permutation(store, name, config, channels)
        self.coupling = _new_coupling(_new_network(store, name, config, channels), config)

    def steps(self, factors: Factors | None = None) -> FlowStep:
        """Return all the steps, stacked."""
        mix = self.mixer.mix(factors) if isinstance(self.mixer, PlainMatrix) else self.mixer.mix()
        return FlowStep(self.actnorm, mix, self.coupling)

    def forward(self, z: Tensor, compute: Compute, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        z, steps = tfops.squeeze(z), self.steps(self._factors(compute))
        steps = tfops.fold_ahead(steps, Linear, z, compute)
        return tfops.run_steps(FlowStep.forward, steps, z, compute, context=_at_size_of(z, context))

    def inverse(self, z: Tensor, compute: Compute, context: Tensor | None = None) -> Tensor:
        def undo(step: FlowStep, z: Tensor, nn: Evaluate) -> tuple[Tensor, Tensor]:
            return step.inverse(z, nn), tf.zeros([], z.dtype)

        factors = self._factors(compute) or self.factorize()
        steps = self.steps(factors)
        steps = tfops.fold_ahead(steps._replace(mix=steps.mix.with_inverse(factors)), Linear, z, compute)
        z, _ = tfops.run_steps(undo, steps, z, compute, last_first=True, context=_at_size_of(z, context))
        return tfops.unsqueeze(z)

    def initialize(self, z: Tensor, context: Tensor | None = None) -> Tensor:
        """Go forward, first fitting each actnorm to what reaches it."""
        z, steps = tfops.squeeze(z), self.steps()
        nn = partial(tfops.evaluate, context=_at_size_of(z, context))

        def fit_step(index: Tensor, z: Tensor) -> Tensor:
            _fit_actnorm(self.actnorm, index, z)
            fitting = tfops.replace_layers(steps, Hidden, partial(_Fitting, index=index))
            return tfops.nth(fitting, index).forward(z, nn)[0]

        fit = Program(fit_step) if self.depth >= LEAST_STEPS_FOR_A_GRAPH else fit_step
        for index in range(self.depth):
            z = fit(tf.constant(index), z)
        return z

    def factorize(self) -> Factors:
        return tfops.factorize(self.matrices())

    def matrices(self) -> Tensor:
        """Return the matrices of the steps' 1x1 convolutions."""
        return self.mixer.matrix if isinstance(self.mixer, PlainMatrix) else self.mixer.mix().matrix

    def _factors(self, compute: Compute) -> Factors | None:
        return compute.factors[self.name] if compute.factors else None


class State(NamedTuple):
    """The values that one level hands to the next."""

    z: Tensor
    log_det: Tensor  # so far, with the dequantisation's term if the input was pixels
    context: Tensor | None
    latents: tuple[Tensor, ...] = ()  # one for each level so far


class Losses(NamedTuple):
    """The losses of a batch, each with one value for each image."""

    loss: Tensor  # bits_x + weight_y * bits_y
    bits_x: Tensor  # for each dimension
    bits_y: Tensor  # the classifier's cross-entropy, for the whole image
    pred_loss: Tensor  # 1 where the classifier is wrong, or where there is none


class Glow(tf.Module):
    """The multi-scale flow (figure 2b), over float images `[N, height, width, channels]` in [-0.5, 0.5).

    `labels` are class numbers `[N]`; only a conditional model reads them. A model with `context_channels`
    needs a `context` for its coupling networks: `[N, channels]`, or `[N, height, width, channels]`.
    """

    def __init__(self, config: ModelConfig, seed: int = 0, dtype: tf.DType = tf.float32) -> None:
        super().__init__(name="glow")
        require_memory(4 * config.estimate_weights(), "the weights", "Use a smaller width or depth.")
        self.config = config
        self.store = store = Weights(seed, dtype)
        levels, splits, shapes = [], [], []
        for index, (height, width, channels) in enumerate(config.level_shapes()):
            network_cost(config, height, width, channels)  # which refuses a network that cannot be replayed
            levels.append(Level(store, f"model/{index}", config, channels))
            if index < config.n_levels - 1:
                predictor = _new_conv(store, f"model/pool{index}/conv", channels // 2, channels)
                splits.append(Split(predictor, config.scale_bound))
                channels //= 2
            shapes.append((height, width, channels))
        self.levels, self.splits, self.latent_shapes = levels, splits, shapes

        classes, both = config.n_classes, 2 * channels
        self.learned_top = _new_conv(store, "model/prior/p", both, both) if config.learntop else None
        self.class_embedding = _new_dense(store, "model/prior/y_emb", classes, both) if classes else None
        classifies = classes and config.weight_y > 0
        self.classifier = _new_dense(store, "model/classifier", channels, classes) if classifies else None
        self.uniform = UniformDequantization(config.n_bits, config.units)
        self.dequantization = _new_dequantization(store, config, self.uniform)
        self.logit = later_layers.Logit(config.logit) if config.logit else None
        self.class_context = _new_class_context(store, config) if config.class_channels else None
        leaves = tf.nest.flatten([level.mixer for level in levels])
        self._factor_cache = weights.Cached(self.factorize, [leaf for leaf in leaves if tf.is_tensor(leaf)])

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None = None,
        compute: Compute | None = None,
        context: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        """Return the latents, standardised by their priors and finest first, and the log-determinant."""
        state = self._to_the_top(self.enter(x, 0.0, context, labels), labels, compute or Compute())
        return list(state.latents), state.log_det

    def inverse(
        self,
        latents: Sequence[Tensor],
        labels: Tensor | None = None,
        compute: Compute | None = None,
        context: Tensor | None = None,
    ) -> Tensor:
        """Return the images whose standardised latents these are."""
        if len(latents) != len(self.levels):
            raise UsageError(f"the model has {len(self.levels)} latents, not {len(latents)}")
        compute, context = compute or Compute(), self._whole_context(context, labels)
        *finer, top = map(self._checked, latents, self.latent_shapes)
        z = self.levels[-1].inverse(self.top_prior(labels).inverse(top), compute, context)
        for level, split, latent in reversed(list(zip(self.levels, self.splits, finer, strict=False))):
            z = level.inverse(split.inverse(z, latent), compute, context)
        return z if self.logit is None else self.logit.inverse(z)

    def log_prob(self, x: Tensor, labels: Tensor | None = None, context: Tensor | None = None) -> Tensor:
        """Return the log-density of each image, in nats."""
        return _change_of_variables(*self.forward(x, labels, context=context))

    def losses(
        self,
        x: Tensor,
        labels: Tensor | None = None,
        compute: Compute | None = None,
        context: Tensor | None = None,
    ) -> Losses:
        """Return the losses of float images that have been dequantised uniformly."""
        x = self._checked(x, self.config.image_shape)
        state = self.enter(x, self.uniform.log_volume(x), context, labels)
        return self.finish_losses(state, labels, compute or Compute())

    def pixel_losses(
        self,
        images: Tensor,
        noise: Tensor,
        labels: Tensor | None = None,
        compute: Compute | None = None,
        context: Tensor | None = None,
    ) -> Losses:
        """Return the losses of pixels, which training lowers. `noise` lies in [0, 2^-bits)."""
        state = self.start_losses(images, noise, context, labels, compute)
        return self.finish_losses(state, labels, compute or Compute())

    # Training takes the bound in parts, to sum one level's gradient while it computes the next one's.

    def start_losses(
        self,
        images: Tensor,
        noise: Tensor,
        context: Tensor | None = None,
        labels: Tensor | None = None,
        compute: Compute | None = None,
    ) -> State:
        if isinstance(self.dequantization, later_layers.VariationalDequantization):
            return self.enter(*self.dequantization.forward(images, noise, compute), context, labels)
        return self.enter(*self.dequantization.forward(images, noise), context, labels)

    def next_level(self, state: State, compute: Compute) -> State:
        """Run one more level and its split."""
        number = len(state.latents)
        z, from_level = self.levels[number].forward(state.z, compute, state.context)
        z, latent, from_split = self.splits[number].forward(z)
        return State(z, state.log_det + from_level + from_split, state.context, (*state.latents, latent))

    def finish_losses(self, state: State, labels: Tensor | None, compute: Compute) -> Losses:
        """Run the levels that are left, the top prior and the classifier."""
        config = self.config
        top, log_det, _, latents = self._to_the_top(state, labels, compute)
        bits_x = -_change_of_variables(latents, log_det) / (math.prod(config.image_shape) * math.log(2))
        if self.classifier is None:
            return Losses(bits_x, bits_x, tf.zeros_like(bits_x), tf.ones_like(bits_x))
        logits, truth = self.classifier.dense(tf.reduce_mean(top, [1, 2])), self._one_hot(labels)
        bits_y = -tf.reduce_sum(truth * tf.nn.log_softmax(logits), -1) / math.log(2)
        wrong = tf.cast(tf.argmax(logits, -1) != tf.argmax(truth, -1), bits_x.dtype)
        return Losses(bits_x + config.weight_y * bits_y, bits_x, bits_y, wrong)

    def factorize(self) -> dict[str, Factors]:
        """Return the 1x1 convolutions' determinants and inverses, for `Compute` until the weights change."""
        return {level.name: level.factorize() for level in self.levels}

    def cached_factors(self) -> dict[str, Factors]:
        """Return `factorize()`, computed again only if the matrices have changed since. Call it eagerly."""
        return self._factor_cache.get()

    def top_prior(self, labels: Tensor | None) -> Gaussian:
        """Return the top latent's prior: standard normal, moved by a learned convolution and the class."""
        height, width, channels = self.latent_shapes[-1]
        moments = tf.zeros([1, height, width, 2 * channels], self.store.dtype)
        if self.learned_top is not None:
            moments += self.learned_top.finish(tfops.ring_response(self.learned_top.kernel, height, width))
        if self.class_embedding is not None:
            moments += self.class_embedding.dense(self._one_hot(labels))[:, None, None, :]
        return Gaussian(*tfops.halves(moments)).within(self.config.scale_bound)

    def initialize(self, x: Tensor, context: Tensor | None = None, labels: Tensor | None = None) -> None:
        """Give every actnorm's output zero mean and unit deviation on this batch (section 3.1)."""
        z, _, context, _ = self.enter(x, 0.0, context, labels)
        if isinstance(self.dequantization, later_layers.VariationalDequantization):
            self.dequantization.initialize(self._checked(x, self.config.image_shape))
        for level in self.levels:
            z, _ = tfops.halves(level.initialize(z, context))

    def layer_outputs(
        self, x: Tensor, labels: Tensor | None = None, context: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each layer's name, output and log-determinant. Slow: for finding an overflow."""
        z, _, context, _ = self.enter(x, 0.0, context, labels)
        for number, level in enumerate(self.levels):
            z, steps = tfops.squeeze(z), level.steps()
            nn = partial(tfops.evaluate, context=_at_size_of(z, context))
            for index in range(level.depth):
                for kind, layer in tfops.nth(steps, index)._asdict().items():
                    z, log_det = layer.forward(z, nn) if kind == "coupling" else layer.forward(z)
                    yield f"level {number}, step {index}, {kind}", z, log_det
            if number < len(self.splits):
                z, latent, log_det = self.splits[number].forward(z)
                yield f"level {number}, split prior", latent, log_det
        yield "top prior", *self.top_prior(labels).forward(z)

    def named_weights(self) -> dict[str, np.ndarray]:
        """Return copies of the weights, under their names in the 2018 program."""
        return weights.unstack(self.store.by_name)

    def assign_named(self, named: Mapping[str, np.ndarray]) -> None:
        """Set the weights from arrays under their 2018 names."""
        weights.assign(self.store.by_name, named)

    def enter(self, x: Tensor, term: Tensor | float, context: Tensor | None, labels: Tensor | None) -> State:
        """Return what the first level takes. `term` is the dequantisation's share of the bound."""
        x = self._checked(x, self.config.image_shape)
        z, log_det = (x, 0.0) if self.logit is None else self.logit.forward(x)
        return State(z, tf.cast(term, x.dtype) + log_det, self._whole_context(context, labels))

    def _whole_context(self, context: Tensor | None, labels: Tensor | None) -> Tensor | None:
        """Return what the coupling networks read beside z: the caller's context, then the class's."""
        context = self._checked_context(context)
        if self.class_context is None:
            return context
        height, width, _ = self.latent_shapes[0]
        of_class = self.class_context.evaluate(self._one_hot(labels), height, width)
        return of_class if context is None else tfops.join(tfops.to_size(context, height, width), of_class)

    def _to_the_top(self, state: State, labels: Tensor | None, compute: Compute) -> State:
        while len(state.latents) < len(self.splits):
            state = self.next_level(state, compute)
        z, from_level = self.levels[-1].forward(state.z, compute, state.context)
        latent, from_prior = self.top_prior(labels).forward(z)
        return State(z, state.log_det + from_level + from_prior, state.context, (*state.latents, latent))

    def _one_hot(self, labels: Tensor | None) -> Tensor:
        classes = self.config.n_classes
        if labels is None:
            raise UsageError("this model is conditional", fix=f"Give labels, from 0 to {classes - 1}.")
        if tf.convert_to_tensor(labels).shape.rank == 2:  # each class's share, as in a blend of two
            return tf.cast(labels, self.store.dtype)
        return tf.one_hot(labels, classes, dtype=self.store.dtype)

    def _checked_context(self, context: Tensor | None) -> Tensor | None:
        channels = self.config.context_channels
        if context is None and not channels:
            return None
        if context is None:
            raise UsageError("this model's networks read a context", fix=f"Give one of {channels} channels.")
        if not channels:
            raise UsageError("this model's networks read no context", fix="Build it with context_channels.")
        context = tf.convert_to_tensor(context)
        size = () if context.shape.rank == 2 else self.config.image_shape[:2]
        return self._checked(context, (*size, channels))

    def _checked(self, batch: Tensor, shape: Sequence[int]) -> Tensor:
        batch = tf.convert_to_tensor(batch)
        if not batch.dtype.is_floating or not batch.shape.is_compatible_with([None, *shape]):
            raise UsageError(
                f"expected floats of shape [N, {str(list(shape))[1:]}, not {batch.dtype.name} {batch.shape}"
            )
        return tf.ensure_shape(tf.cast(batch, self.store.dtype), [None, *shape])


def _change_of_variables(latents: Sequence[Tensor], log_det: Tensor) -> Tensor:
    """log p(x) = log p(z) + log |det dz/dx| (equation 6)."""
    return tf.add_n([tfops.standard_normal_log_prob(latent) for latent in latents]) + log_det


def _at_size_of(z: Tensor, context: Tensor | None) -> Tensor | None:
    return None if context is None else tfops.to_size(context, *z.shape[1:3])


# Initialising and measuring a network, both by running its own `evaluate`.


class _Fitting:
    """A hidden layer of one step, which first fits its actnorm to the batch that it is given."""

    def __init__(self, stacked: Hidden, index: Tensor) -> None:
        self._stacked, self._index, self._fitted = stacked, index, False
        self._layer = tfops.nth(stacked, index)

    def convolve(self, z: Tensor, activation: Activation | None = None) -> Tensor:
        product = tfops.convolve(z, self.kernel)
        if not self._fitted:
            _fit_actnorm(self._stacked, self._index, product)
            self._layer, self._fitted = tfops.nth(self._stacked, self._index), True
        return activation(self.finish(product)) if activation else self.finish(product)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._layer, name)


def _fit_actnorm(stacked: ActNorm | Linear, index: Tensor, z: Tensor) -> None:
    mean, deviation = tfops.channel_moments(z)
    logs = -tf.math.log(deviation + 1e-6) / tfops.LOGS_FACTOR
    logs = tf.where(deviation < CONSTANT_BELOW, tf.zeros_like(logs), logs)
    weights.assign_step(stacked.bias, index, -mean)
    weights.assign_step(stacked.logs, index, logs)


class NetworkCost(NamedTuple):
    """The size of one step's coupling network: its weights, and the cost of each operation."""

    weights: int
    operations: list[step_loop.Cost]


@cache
def network_cost(config: ModelConfig, height: int, width: int, channels: int) -> NetworkCost:
    """Trace the network of a level of this shape, to measure it and to check that it is a pure function."""
    with tf.Graph().as_default() as graph, step_loop.using(step_loop.Recording()) as recording:
        store = weights.Placeholders(0, tf.float32)
        network = tfops.nth(_new_network(store, "", config, channels), 0)
        z = tf.zeros([1, height, width, channels // 2])
        extra = config.context_channels + config.class_channels
        context = tf.zeros([1, height, width, extra]) if extra else None
        tfops.evaluate(network, z, context)
    if random := [op.type for op in graph.get_operations() if op.op_def.is_stateful and "Random" in op.type]:
        raise UsageError(
            f"the coupling network {type(network).__name__} draws random numbers ({random[0]})",
            "the inverse and the backward pass run it again, and would draw other ones",
            fix="Leave out dropout and noise, or pass the noise in as a context.",
        )
    return NetworkCost(sum(math.prod(each.shape[1:]) for each in store.by_name.values()), recording.costs)


# Fresh weights. Output layers start at zero, so that a fresh coupling or prior ignores its input.


class Layers(NamedTuple):
    """Makes the layers of a coupling network, stacked for the `depth` steps of a level."""

    store: Weights
    name: str
    depth: int

    def hidden(self, name: str, inputs: int, outputs: int, size: int) -> Hidden:
        """Return a random 1x1 or 3x3 convolution, followed by actnorm."""
        name, ring = f"{self.name}/{name}", int(size > 1)
        kernel = self.store.normal(
            f"{name}/W", KERNEL_DEVIATION, self.depth, size, size, inputs + ring, outputs
        )
        return Hidden(kernel, *_new_actnorm(self.store, name, self.depth, outputs))

    def output(self, name: str, inputs: int, outputs: int) -> Linear:
        """Return a 3x3 convolution that starts at zero."""
        return _new_conv(self.store, f"{self.name}/{name}", inputs, outputs, self.depth)

    def weight(self, name: str, value: np.ndarray) -> Tensor:
        """Return any other weight, which starts at this value in every step."""
        return self.store.add(f"{self.name}/{name}", np.stack([np.asarray(value, float)] * self.depth))


def _new_network(store: Weights, name: str, config: ModelConfig, channels: int) -> Network:
    # Another class's weights go under its own name, so that they never load into the wrong network.
    kind: Any = config.network or (later_layers.ResidualNetwork if config.residual_blocks else Network)
    new = Layers(store, f"{name}/{'f1' if kind is Network else kind.__name__}", config.depth)
    inputs = channels // 2 + config.context_channels + config.class_channels
    blocks = [config.residual_blocks] if config.residual_blocks else []
    return kind.create(new, inputs, config.width, channels // 2 * config.outputs_per_channel, *blocks)


def _new_coupling(network: Network, config: ModelConfig) -> Coupling:
    if config.components:
        return later_layers.MixtureCoupling(
            network, config.scale_bound or USUAL_SCALE_BOUND, config.components
        )
    if config.affine and config.scale_bound:
        return later_layers.BoundedCoupling(network, config.scale_bound)
    return AffineCoupling(network) if config.affine else AdditiveCoupling(network)


def _new_class_context(store: Weights, config: ModelConfig) -> later_layers.ClassContext:
    classes, channels = config.n_classes, config.class_channels
    return later_layers.ClassContext(
        store.normal("model/class_context/vectors", 1.0, classes, channels),
        store.normal("model/class_context/maps", 0.1, classes, CLASS_GRID**2 * channels),
    )


def _new_dequantization(
    store: Weights, config: ModelConfig, uniform: UniformDequantization
) -> UniformDequantization | later_layers.VariationalDequantization:
    if not config.noise_depth:
        return uniform
    flow = Level(store, "model/dequantization", config.noise_config(), 4 * config.image_shape[2])
    return later_layers.VariationalDequantization(uniform, flow)


def _new_actnorm(store: Weights, name: str, depth: int, channels: int) -> ActNorm:
    shape = (depth, 1, 1, 1, channels)
    return ActNorm(
        store.zeros(f"{name}/actnorm_center/b", *shape), store.zeros(f"{name}/actnorm_scale/logs", *shape)
    )


def _new_conv(store: Weights, name: str, inputs: int, outputs: int, *depth: int) -> Linear:
    return Linear(
        store.zeros(f"{name}/W", *depth, 3, 3, inputs + 1, outputs),
        store.zeros(f"{name}/b", *depth, 1, 1, 1, outputs),
        store.zeros(f"{name}/logs", *depth, 1, outputs),
    )


def _new_dense(store: Weights, name: str, inputs: int, outputs: int) -> Linear:
    return Linear(
        store.zeros(f"{name}/W", inputs, outputs),
        store.zeros(f"{name}/b", 1, outputs),
        store.zeros(f"{name}/logs", 1, outputs),
    )


def _new_permutation(
    store: Weights, name: str, config: ModelConfig, channels: int
) -> Reordering | PlainMatrix | LUMatrix:
    in_order = np.tile(np.arange(channels), (config.depth, 1))
    if config.permutation == Permutation.REVERSE:
        return Reordering(in_order[:, ::-1], store.dtype)
    if config.permutation == Permutation.SHUFFLE:
        shuffled = store.random.permuted(in_order, axis=1)
        indices = store.add(f"{name}/shuffle/indices", shuffled, trainable=False)
        store.add(f"{name}/shuffle/indices_inverse", np.argsort(shuffled), trainable=False)
        return Reordering(indices, store.dtype)
    rotations = store.rotations(config.depth, channels)
    if config.permutation == Permutation.CONVOLUTION:
        return PlainMatrix(store.add(f"{name}/invconv/W", rotations))
    with tf.device("CPU"):  # so that a seed gives the same weights on any device
        factors, rows = (each.numpy() for each in tf.linalg.lu(rotations))
    s = np.diagonal(factors, axis1=1, axis2=2)
    return LUMatrix(
        store.add(f"{name}/invconv/P", np.eye(channels)[rows].swapaxes(1, 2), trainable=False),
        store.add(f"{name}/invconv/L", np.tril(factors, -1)),
        store.add(f"{name}/invconv/U", np.triu(factors, 1)),
        store.add(f"{name}/invconv/sign_S", np.sign(s), trainable=False),
        store.add(f"{name}/invconv/log_S", np.log(np.abs(s))),
    )
