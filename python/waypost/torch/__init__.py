"""Waypost's parts for PyTorch. Importing this imports torch."""

from .._versions import require

require("torch")

from ..data import ShuffledStream, sample_seed
from ._gradients import Gradients
from ._loader import DataLoader

__all__ = ["DataLoader", "Gradients", "ShuffledStream", "sample_seed"]
