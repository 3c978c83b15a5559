"""Waypost's parts for PyTorch. Importing this imports torch."""

from .._versions import require

require("torch")

from ..data import sample_seed
from ._gradients import Gradients
from ._loader import DataLoader

__all__ = ["DataLoader", "Gradients", "sample_seed"]
