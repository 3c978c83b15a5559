"""Tells whether the script has changed a dataset since its workers took their copies."""

import gc
import mmap
import pickle
import sys
import types
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from ._reach import attributes_of, code_of, is_dead_end, is_library_code

# A larger tensor may be a mapped file, and goes by the count of writes that torch keeps.
_MOST_BYTES = 256 << 20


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
        return tuple, (), (id(value), _content(value))


def _of_tensor(tensor: Any) -> Any:
    with suppress(TypeError, RuntimeError):  # NumPy lacks its dtype or its layout
        if tensor.is_cpu and tensor.nbytes <= _MOST_BYTES:
            return _of_array(tensor.numpy(force=True))
    from ..torch._internals import version

    return version(tensor)


def _of_array(array: Any) -> Any:
    base = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    if isinstance(base, mmap.mmap):
        return None
    return array.tolist() if array.dtype.hasobject else zlib.crc32(array.ravel().view("B"))


def _content(value: Any) -> Any:
    cls, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(cls, torch.Tensor):
        return _of_tensor(value)
    if issubclass(cls, np.ndarray | np.generic):
        return _of_array(np.asarray(value))
    is_function = cls is types.FunctionType
    if (
        issubclass(cls, types.ModuleType)
        or is_dead_end(cls)
        or (is_function and is_library_code(value))
    ):
        return None
    named = [*attributes_of(value), *code_of(value)]
    # The collector also sees into containers' subclasses, and extension types such as pandas'.
    is_code = cls.__module__ == "builtins" or issubclass(cls, type)
    return named, None if is_code else gc.get_referents(value)


def checksum(root: Any) -> int | None:
    """Of all that ``root`` leads to, or None if that is nested too deeply to tell."""
    sink = _Checksum()
    try:
        _Walker(sink, 4).dump(root)
    except RecursionError:
        return None
    return sink.value
