"""Settings, presets and config files. Internal."""

from mabn_fast.config.settings import Settings, resolve

__all__ = ["Settings", "resolve"]
