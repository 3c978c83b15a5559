"""The arrays and containers that the script made, to tell them from those that training put in.

One that training replaced may be another's, such as a row of the dataset. If it is still in use,
the uninterrupted run no longer writes to it, and so neither may a restore.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from .._containers import items_of
from .._kinds import Arrays, Memory, Role, kind_of, role_of
from .._nodes import PLAIN
from .._objects import PerRank

Keys = tuple[Any, ...]

MAX_DEPTH = 24


def arrays_of(value: object) -> Arrays | None:
    cls: type = type(value)
    kind = kind_of(cls)
    return kind.arrays if kind else None


def memory_of(value: object) -> Memory | None:
    arrays = arrays_of(value)
    return arrays.memory(value) if arrays else None


def form_of(value: object) -> tuple[object, ...]:
    """What must be equal for one value to be restored into another."""
    cls: type = type(value)
    role = role_of(value)
    if role is Role.DATA:
        return cls, getattr(value, "dtype", None), memory_of(value) and getattr(value, "shape", 0)
    return (
        (cls, value.maxlen if isinstance(value, deque) else None) if role is Role.CONTAINER else ()
    )


class Origin:
    __slots__ = ("_arrays", "_block", "_container", "_layout", "address", "form", "inner", "keys")

    _container: object

    def __init__(self, value: Any, inner: "list[Origin]", keys: frozenset[Any] | None) -> None:
        memory = memory_of(value)
        self.address, self.form, self.inner, self.keys = id(value), form_of(value), inner, keys
        self._block = memory and weakref.ref(memory.block)
        self._layout = memory and memory.layout
        self._arrays: dict[int, tuple[int, Origin]] | None = None
        # Holding any other would keep its tensors alive.
        is_light = keys is not None and all(each._container is not None for each in inner)
        self._container = value if is_light else None
        if memory and getattr(memory.block, "base", None) is not None:
            self.keys = frozenset()  # only a window on memory that something else owns

    def holds(self, value: object) -> bool:
        if self._block is None:
            return id(value) == self.address
        memory = memory_of(value)
        return bool(memory and memory.block is self._block() and memory.layout == self._layout)

    def find_arrays(self, arrays: list[Any]) -> list[tuple[int, int]]:
        """Those that the script put into this container: the position of each among ``arrays``,
        and among the script's."""
        if self._arrays is None:
            self._arrays = {each.address: (n, each) for n, each in enumerate(self._leaves())}
        known = self._arrays
        return [
            (position, found[0])
            for position, array in enumerate(arrays if known else ())
            if (found := known.get(id(array))) and found[1]._is(array)
        ]

    def _is(self, array: object) -> bool:
        return (self._block is not None and self._block() is array) or self.holds(array)

    def _leaves(self) -> "list[Origin]":
        return [self] if self._block else [leaf for each in self.inner for leaf in each._leaves()]

    def memory(self) -> Memory | None:
        """Where the array lay, if that memory is still there."""
        block = self._block and self._block()
        return Memory(block, self._layout, 0) if block is not None and self._layout else None

    def is_in_use(self) -> bool:
        if self._block is not None:
            return self.keys is not None or self._block() is not None
        if self._container is not None:
            return sys.getrefcount(self._container) > 2
        return any(each.is_in_use() for each in self.inner)


class Origins(dict[Keys, Origin]):
    """By the path at which a walk meets them."""

    def add(self, value: Any, path: Keys, enters: Callable[[Any], bool]) -> Origin:
        if isinstance(value, PerRank):
            return self.add(value.value, path, enters)
        inner, keys = [], None
        if role_of(value) is Role.CONTAINER and enters(value) and len(path) < MAX_DEPTH:
            items = items_of(value)
            keys = frozenset(items)
            inner = [
                self.add(item, (*path, key), enters)
                for key, item in items.items()
                if type(item) not in PLAIN
            ]
        origin = self[path] = Origin(value, inner, keys)
        return origin
