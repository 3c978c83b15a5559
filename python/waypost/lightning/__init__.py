"""Waypost for Lightning. Importing this imports ``lightning.pytorch``."""

from ._callback import WaypostCheckpoint

__all__ = ["WaypostCheckpoint"]
