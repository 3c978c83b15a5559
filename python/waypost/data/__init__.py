"""A loader of NumPy batches that resumes exactly, and needs no framework."""

from ._loader import DataLoader, default_collate
from ._seeding import sample_seed
from ._shuffled import ShuffledStream

__all__ = ["DataLoader", "ShuffledStream", "default_collate", "sample_seed"]
