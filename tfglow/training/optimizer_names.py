"""The optimisers that --optimizer names."""

from tfglow.training.optimizer import Adam, Adam2, Adamax, Optimizer
from tfglow.training.soap import Soap

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamax": Adamax, "adam": Adam, "adam2": Adam2, "soap": Soap}
