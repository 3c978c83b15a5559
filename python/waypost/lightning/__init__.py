"""Waypost for Lightning, as ``lightning.pytorch`` and as ``pytorch_lightning``."""

from ._callback import WaypostCheckpoint

__all__ = ["WaypostCheckpoint"]
