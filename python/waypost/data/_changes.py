"""Tells whether the script has changed a dataset since its workers took their copies."""

import pickle
import sys
import types
import zlib
from collections import deque
from typing import Any

import numpy as np

from ._reach import attributes_of, code_of, is_library_code


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)


class _Walker(pickle.Pickler):
    """Pickle's walk is fast on millions of samples. Nothing loads what this one writes."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        # As a state, what it holds is written after it, and so may lead back to it.
        return tuple, (), (id(value), self._content(value))

    @staticmethod
    def _content(value: Any) -> Any:
        cls, torch = type(value), sys.modules.get("torch")
        if torch and issubclass(cls, torch.Tensor):
            is_plain = cls is torch.Tensor and value.is_cpu and value.layout == torch.strided
            if not is_plain or value.is_quantized or value.is_shared():
                return None if value.is_inference() else value._version
            return zlib.crc32(value.detach().contiguous().view(-1).view(torch.uint8).numpy())
        if issubclass(cls, np.ndarray | np.generic):
            if issubclass(cls, np.memmap) or (cls is np.ndarray and not value.flags.writeable):
                return None
            return value.tolist() if value.dtype.hasobject else zlib.crc32(value.ravel().view("B"))
        if cls is types.ModuleType or (cls is types.FunctionType and is_library_code(value)):
            return None
        items = [list(kind.__iter__(value)) for kind in _CONTAINERS if issubclass(cls, kind)]
        if issubclass(cls, dict):
            items.append(list(dict.values(value)))
        return items, list(attributes_of(value)), list(code_of(value))


_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, deque)


def checksum(root: Any) -> int | None:
    """Of all that ``root`` leads to, or None if that is nested too deeply to tell."""
    sink = _Checksum()
    try:
        _Walker(sink, 4).dump(root)
    except RecursionError:
        return None
    return sink.value
