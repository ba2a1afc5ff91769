"""The settings of a run: their definition, their flags, the presets, and which value wins."""

from tfglow.config.architecture import ModelConfig
from tfglow.config.settings import Settings

__all__ = ["ModelConfig", "Settings"]
