"""Code that a user gives from Python. Code is never stored, so each job must be given it again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tfglow.config.settings import OWN_PREFIX, Flags, Settings
from tfglow.errors import UsageError

Callback = Callable[[dict[str, Any]], object]

METHODS = {"network": "create", "layer": "create", "optimizer": "new_state"}  # one that each class must have


@dataclass(frozen=True)
class OwnCode:
    """A coupling network, one more layer for each step of flow, and an optimiser. None means ours."""

    network: type | None = None
    layer: type | None = None
    optimizer: type | None = None
    callbacks: Sequence[Callback] = ()  # rank 0 calls each with every record of the logs

    def __post_init__(self) -> None:
        for name, method in METHODS.items():
            given = getattr(self, name)
            if given is not None and not (isinstance(given, type) and hasattr(given, method)):
                raise UsageError(f"{name} is {given!r}", fix=f"Give a class as in examples/own_{name}.py.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise UsageError(
                f"callbacks is {self.callbacks!r}", fix="Give a list of functions of one record."
            )

    def flags(self, given: Flags) -> Flags:
        """Return the flags that go with the classes, beside those that were given.

        A network's class sets a recipe's network aside, and a run remembers its optimiser's class by name.
        """
        flags = {"network": given.get("network", "glow")} if self.network else {}
        if self.optimizer is None:
            return flags
        name = OWN_PREFIX + self.optimizer.__name__
        if given.get("optimizer", name) != name:
            both = f"--optimizer {given['optimizer']} and the class {self.optimizer.__name__}"
            raise UsageError(f"both {both} are given", fix="Give one.")
        return flags | {"optimizer": name}

    def require_optimizer(self, settings: Settings) -> None:
        """Raise UsageError if the settings name an optimiser's class that was not given."""
        if settings.optimizer.startswith(OWN_PREFIX) and self.optimizer is None and not settings.inference:
            name = settings.optimizer.removeprefix(OWN_PREFIX)
            raise UsageError(
                f"these settings train with {name}, an optimiser that is not part of tfglow",
                fix=f"From Python, give optimizer={name}, as the first job did. "
                "--restore_path starts a new run from the weights, with any optimiser.",
            )


NO_OWN_CODE = OwnCode()
