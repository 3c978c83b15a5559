"""Checkpoints that resume a training run bit for bit."""

from ._errors import Error, MismatchError

__all__ = ["Error", "MismatchError"]
