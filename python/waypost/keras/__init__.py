"""Keras 3: a callback that makes ``fit`` resume exactly."""

from .._versions import require

require("keras")

from ._callback import Callback

__all__ = ["Callback"]
