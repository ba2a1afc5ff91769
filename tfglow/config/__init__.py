"""The settings of a run: their definition, their flags, the presets, and which value wins."""

from tfglow.config.settings import ModelConfig, Settings

__all__ = ["ModelConfig", "Settings"]
