"""Waypost's parts for PyTorch. Importing this imports torch."""

from ..data import sample_seed
from ._loader import DataLoader

__all__ = ["DataLoader", "sample_seed"]
