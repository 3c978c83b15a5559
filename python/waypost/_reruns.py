"""Tells a finished job that is run again from another job that was given the same folder.

A loop over folds or rates that forgets to change the folder would get the first job's weights each
time. Only jobs of one process are compared, so nothing here has to be the same in two.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ._errors import UsageError
from ._run import Run
from .data._fingerprint import fingerprint
from .data._reach import attributes_of

_ITEMS = 32
_DEPTH = 8

# For each folder, the step at which this process last ended a job there, and the summaries of that
# job's parts at its start and at its end. Training may change them, as by filling a cache.
_ended: dict[str, tuple[int, set[tuple[str, int]]]] = {}


def _parts(value: Any) -> Iterable[Any]:
    """Some of what it holds. None of a dataset's own code runs."""
    if type(value) in (list, tuple, range):
        return [len(value), *value[:: len(value) // _ITEMS or 1]]
    if isinstance(value, dict):
        return itertools.islice(dict.values(value), _ITEMS)
    if hasattr(type(value), "iloc"):  # pandas
        return [value.iloc[:: len(value) // _ITEMS or 1].to_numpy()]
    # A transform is code, and may hold what it drew last.
    return () if callable(value) else [part for _, part in attributes_of(value)]


def _summary(value: Any, seen: dict[int, Any], depth: int = _DEPTH) -> int:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_array = isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "is_sparse")
    if is_array or isinstance(value, str | bytes | int | float):
        return fingerprint(value)
    if not depth or id(value) in seen:
        return 0
    seen[id(value)] = value
    return hash(tuple(_summary(part, seen, depth - 1) for part in _parts(value)))


class Job:
    def __init__(self, parts: Callable[[], Mapping[str, Any]]) -> None:
        """The names of the parts are words for a message."""
        self._parts = parts
        self._at_start = self._summaries()

    def _summaries(self) -> list[tuple[str, int]]:
        return [(name, _summary(part, {})) for name, part in self._parts().items()]

    def note_end(self, run: Run) -> None:
        _ended[os.path.realpath(run.directory)] = run.step, {*self._at_start, *self._summaries()}

    def refuse_another(self, run: Run, setting: str) -> None:
        """For a run that has nothing left to train."""
        step, earlier = _ended.get(os.path.realpath(run.directory), (None, set()))
        other = [name for name, summary in self._at_start if (name, summary) not in earlier]
        if step == run.step and other:
            raise UsageError(
                f"{run.directory} holds a finished job of this process, with other "
                f"{' and '.join(other)}. This one would get that job's weights and train nothing. "
                f"Give each job its own {setting}, as with the number of its fold."
            )
