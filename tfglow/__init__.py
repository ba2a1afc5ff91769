"""Glow (Kingma and Dhariwal, 2018) on TensorFlow 2 and Horovod.

Importing this package does not import TensorFlow; using a model does.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfglow.inference import create, load
    from tfglow.training.trainer import Trainer

__version__ = "0.2.0"
__all__ = ["Trainer", "__version__", "create", "load"]

_LAZY = {"create": "tfglow.inference", "load": "tfglow.inference", "Trainer": "tfglow.training.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tfglow' has no attribute {name!r}")
    if name == "Trainer":
        import_module("tfglow.engine.runtime").start_tensorflow()
    return getattr(import_module(_LAZY[name]), name)
