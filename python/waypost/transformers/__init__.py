"""Waypost for the Hugging Face Trainer. Importing this imports ``transformers``."""

from .._versions import require

require("torch", "transformers")

from ._trainer import Trainer, WaypostMixin

__all__ = ["Trainer", "WaypostMixin"]
