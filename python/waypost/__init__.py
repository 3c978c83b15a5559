"""Checkpoints that resume a training run bit for bit."""

from . import _credentials, _native
from ._errors import (
    CorruptError,
    Error,
    ExistsError,
    LockedError,
    MismatchError,
    NotFoundError,
    OutOfMemoryError,
    RankTimeoutError,
    StorageError,
    UnsupportedError,
    UsageError,
    WaypostWarning,
)
from ._export import export
from ._files import Entry, Reader, annotate, checkpoints, history, load, open, pin, save, unpin
from ._follow import follow
from ._journal import Proof
from ._load_into import Report, load_into
from ._nodes import Checkpoint
from ._objects import PerRank
from ._options import Best
from ._rules import Rule
from ._run import Run

__version__ = _native.version

if _chain := _credentials.command():
    _native.set_credential_chain(_chain)

__all__ = [
    "Best",
    "Checkpoint",
    "CorruptError",
    "Entry",
    "Error",
    "ExistsError",
    "LockedError",
    "MismatchError",
    "NotFoundError",
    "OutOfMemoryError",
    "PerRank",
    "Proof",
    "RankTimeoutError",
    "Reader",
    "Report",
    "Rule",
    "Run",
    "StorageError",
    "UnsupportedError",
    "UsageError",
    "WaypostWarning",
    "annotate",
    "checkpoints",
    "export",
    "follow",
    "history",
    "load",
    "load_into",
    "open",
    "pin",
    "save",
    "unpin",
]
