"""Checksums of samples, to tell whether a resume found the same ones."""

import dataclasses
import marshal
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

# Of a long text, list or array, this many items at each end and between them tell it from another.
# The ends are there for a short sample that is padded.
_ITEMS = 16
_DEPTH = 6
_SCALARS = frozenset([type(None), bool, int, float])


def _pieces(items: Any, most: int = _ITEMS) -> list[Any]:
    if len(items) <= 3 * most:
        return [items]
    return [items[:most], items[:: len(items) // most], items[-most:]]


def _outline(value: Any, depth: int) -> Any:
    """The value's length and some of its content, in types that ``marshal`` takes."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, str | bytes):
        return len(value), ascii(_pieces(value, 8 * _ITEMS))
    if not depth:
        return None
    if isinstance(value, Mapping):
        # WebDataset adds where the sample was read from, which may be a cache of this machine's.
        return [_outline(v, depth - 1) for k, v in value.items() if not _is_location(k)]
    if isinstance(value, list | tuple):
        some = [item for piece in _pieces(value) for item in piece]
        return len(value), [v if type(v) in _SCALARS else _outline(v, depth - 1) for v in some]
    if isinstance(value, np.ndarray | np.generic) or _is_dense_tensor(value):
        return [_outline(piece.tolist(), depth) for piece in _pieces(value.reshape(-1))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _outline([getattr(value, f.name) for f in dataclasses.fields(value)], depth)
    return _outline(value.tobytes(), depth) if hasattr(value, "tobytes") else None


def _is_location(key: Any) -> bool:
    return isinstance(key, str) and key in ("__url__", "__local_path__")


def _is_dense_tensor(value: Any) -> bool:
    return str(getattr(value, "layout", None)) == "torch.strided" and not value.is_nested


def fingerprint(sample: Any, earlier: int = 0) -> int:
    """Goes on from the fingerprint of the earlier samples. Saved, so it must never change."""
    return zlib.crc32(marshal.dumps(_outline(sample, _DEPTH), 2), earlier)
