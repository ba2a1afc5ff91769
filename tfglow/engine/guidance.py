"""Guidance (Ho and Salimans, 2022), as TarFlow (Zhai and others, 2024) applies it to a flow.

Each prediction that reads the class becomes `c + w (c - u)`, from the conditional and the unconditional one.
"No class" is a row of zeros in place of the one-hot row, which is what training gives for a dropped label.
A model that never saw one is guided away from the even blend of its classes instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import tensorflow as tf

from tfglow import tfops
from tfglow.engine.compute import Compute
from tfglow.tfops import Tensor

if TYPE_CHECKING:
    from tfglow.model import Glow


def guided_inverse(
    glow: "Glow", latents: Sequence[Tensor], labels: Tensor, strength: Tensor, compute: Compute
) -> Tensor:
    """Return `glow.inverse`, guided with this scalar strength."""
    given = glow.condition(labels)
    classes = cast(Tensor, given.classes)
    no_class = tf.zeros_like(classes) + (0.0 if glow.config.label_dropout else 1 / glow.config.n_classes)
    dropped = glow.condition(no_class)
    # The top prior is affine in the classes, so guiding them guides it.
    guided = given._replace(classes=classes + strength * (classes - no_class))
    if given.context is None:
        return glow.inverse(latents, guided, compute)
    guided = guided._replace(context=tfops.join(given.context, dropped.context))
    return glow.inverse(latents, guided, _Guiding(**vars(compute), strength=strength))


@dataclass(frozen=True)
class _Guiding(Compute):
    """Runs each coupling network twice: on the first half of the context, and on the second."""

    strength: Tensor = field(kw_only=True)

    def network(self, network: Any, context: Tensor | None) -> Any:
        given, dropped = tfops.halves(context)
        return _Guided(super().network(network, given), super().network(network, dropped), self.strength)


class _Guided(NamedTuple):
    conditional: Any
    unconditional: Any
    strength: Tensor

    def evaluate(self, z: Tensor) -> Tensor:
        c, u = self.conditional.evaluate(z), self.unconditional.evaluate(z)
        return c + self.strength * (c - u)
