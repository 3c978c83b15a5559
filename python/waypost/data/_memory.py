"""What a stream or a sampler with no ``state_dict`` carries from one epoch into the next.

That may be a count of its passes, a list that it shuffles in place, or weights that the script
changes. A resume needs them as they were when the epoch began.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ._libraries import is_of_datasets, stage_seeds
from ._reach import reach

# A flag may guard set-up that a new process has to do again, so it is not among them.
_SCALARS = (int, float, str)
# Anything larger is taken to be the data itself.
_MOST_ITEMS = 10_000
_MOST_BYTES = 16 << 20


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return len(value) <= _MOST_ITEMS and all(type(item) in _SCALARS for item in value)
    if type(value) is np.ndarray or type(value).__name__ == "Tensor":
        is_numbers = value.dtype.kind in "biuf" if type(value) is np.ndarray else value.is_leaf
        return bool(is_numbers and len(value.shape) == 1 and value.nbytes <= _MOST_BYTES)
    return type(value) in _SCALARS


def _fits(value: Any, other: Any) -> bool:
    return type(value) is type(other) and (type(value) in _SCALARS or len(value) == len(other))


def _same(value: Any, other: Any) -> bool:
    return _fits(value, other) and bool(np.all(np.asarray(value == other)))


class Memory:
    """The plain attributes of the iterables within an object."""

    def __init__(self, root: Any, *, skip: Any = None) -> None:
        parts = reach(root, "", skip=skip, code=False)
        self._seeds = stage_seeds(parts)
        self._slots = self._seeds | {
            f"{path}.{name}": (vars(holder), name)
            for path, holder, *_ in parts
            if hasattr(type(holder), "__iter__") and hasattr(holder, "__dict__")
            if not hasattr(holder, "state_dict") and not is_of_datasets(holder)
            for name, value in vars(holder).items()
            if value is not skip and _is_plain(value)
        }
        self._first = copy.deepcopy(self._values())
        self._recalled: Mapping[str, Any] = {}
        self._begun: tuple[int, Mapping[str, Any]] | None = None

    def _values(self) -> dict[str, Any]:
        return {path: held.get(name) for path, (held, name) in self._slots.items()}

    def changes(self) -> dict[str, Any]:
        """What differs from how it was first seen. A list that grows is a log or a cache."""
        return {
            path: copy.deepcopy(value)
            for path, value in self._values().items()
            if _fits(value, self._first[path]) and _is_plain(value)
            if path in self._seeds or not _same(value, self._first[path])
        }

    def put(self, changes: Mapping[str, Any]) -> None:
        """Goes back to when ``changes`` was taken. The script may hold the lists and arrays too."""
        for path in self.changes().keys() | (changes.keys() & self._slots.keys()):
            held, name = self._slots[path]
            value = changes.get(path, self._first[path])
            if type(value) not in _SCALARS and _fits(value, held.get(name)):
                held[name][:] = value
            else:
                held[name] = copy.deepcopy(value)

    def _at_start(self, epoch: int) -> Mapping[str, Any]:
        """As it is now, unless that epoch has begun, as it does for ``peek``."""
        return self._begun[1] if self._begun and self._begun[0] == epoch else self.changes()

    def describe(self, epoch: int, start: Mapping[str, Any] | None) -> dict[str, Any]:
        return {"start": start, "now": self._at_start(epoch) if start is None else self.changes()}

    def recall(self, saved: Mapping[str, Any] | None) -> Any:
        """Takes what ``describe`` gave, and returns its start. The first release saved None."""
        self._recalled, self._begun = saved["now"] if saved else {}, None
        self.put(self._recalled)
        return saved["start"] if saved else None

    def begin(self, epoch: int, start: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """Goes back to how the epoch began, if it has, and returns that."""
        if start is None:
            start = self._at_start(epoch)
        now = {} if self._begun else self.changes()
        self.put({path: now[path] for path in now.keys() - self._recalled.keys()} | dict(start))
        self._begun = epoch, start
        return start

    @contextmanager
    def borrowed(self, epoch: int, start: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
        """As ``begin``, but what does not change within is afterwards as it is now."""
        now, start = self.changes(), self.begin(epoch, start)
        self.put(start)
        before = self._first | dict(start)
        yield start
        changed = {
            path: value for path, value in self._values().items() if not _same(value, before[path])
        }
        self.put(now | changed)
