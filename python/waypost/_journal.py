"""Python's side of a run's journal: a step's values and fingerprint, and the proof."""

import ctypes
import random
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from . import _native, _scalars
from ._kinds import Probe, Reading, frameworks_in_use
from .data._cursor import Cursor

_GENERATORS = _native.GENERATORS_KEY
_PATIENCE_SECONDS = 60
_MT19937 = ctypes.c_uint32 * 625


@dataclass(frozen=True)
class Proof:
    """How the steps that a resumed job has repeated compare with the first time."""

    __module__ = "waypost"

    verdict: Literal["exact", "close", "diverged", "unproven"]
    steps: int
    """How many were compared."""
    step: int | None
    """The first that diverged."""
    cause: str | None
    """Why the verdict is not "exact"."""


def _of_python(generator: Any) -> int:
    words = generator.getstate()[1]
    return zlib.crc32(b"%d %d" % (words[1], words[-1]))


def _of_numpy(generator: Any) -> int:
    bits = generator._bit_generator
    if type(bits) is np.random.MT19937:  # whose state takes 40 µs to copy: 624 words and a place
        words = _MT19937.from_address(bits.ctypes.state_address)
        return zlib.crc32(b"%d %d" % (words[1], words[624]))
    state = bits.state
    return zlib.crc32(repr([state["state"], state.get("buffer_pos")]).encode())


def _of_position(loader: Cursor) -> int:
    return zlib.crc32(b"%d %d" % (loader._place.epoch, loader.batch_index))


def _probes_of(value: object) -> dict[str, Callable[[Any], float]]:
    """By the ending of their names, from which the engine tells what differs."""
    cls = type(value)
    if issubclass(cls, Cursor):
        return {
            "position": _of_position,
            "batch_size": lambda loader: loader._source.plan.batch_size or 0,
        }
    if cls is random.Random:
        return {"rng": _of_python}
    if issubclass(cls, np.random.Generator | np.random.RandomState):
        return {"rng": _of_numpy}
    return next((found for each in frameworks_in_use() if (found := each.probes_of(cls))), {})


def _probe_entry(probe: Callable[[Any], float], entries: Mapping[Any, Any], name: Any) -> float:
    return probe(entries[name])


class Recorder:
    """The extension calls ``sort`` for a step that has more than plain numbers."""

    def __init__(self, entries: Mapping[Any, Any], engine: _native.Run) -> None:
        self._entries, self._engine = entries, engine
        self._late = _scalars.LateReader(engine.record_late)
        self.unread: tuple[int, dict[str, Reading]] | None = None
        """Of the step that is being counted."""
        self._probes: dict[str, Probe] | None = None

    def sort(self, values: dict[str, Any]) -> tuple[dict[str, float], bool]:
        self.hand_over()
        now, later = _scalars.sort(values)
        self.unread = (self._engine.step() + 1, later) if later else None
        return now, bool(later)

    def hand_over(self) -> None:
        """Once the step has its record."""
        unread, self.unread = self.unread, None
        if unread:
            self._late.add(*unread)

    def catch_up(self, seconds: float = _PATIENCE_SECONDS) -> None:
        self.hand_over()
        self._late.wait(seconds)

    def _find_probes(self) -> dict[str, Probe]:
        probes: dict[str, Probe] = {
            f"{_GENERATORS}/python": partial(_of_python, random),
            f"{_GENERATORS}/numpy": partial(_of_numpy, np.random.mtrand._rand),
        }
        for framework in frameworks_in_use():
            probes |= {f"{_GENERATORS}/{k}": v for k, v in framework.global_probes.items()}
        for entry, value in self._entries.items():
            for ending, probe in _probes_of(value).items():
                probes[f"{entry}/{ending}"] = partial(_probe_entry, probe, self._entries, entry)
        return probes

    def fingerprint(self) -> dict[str, float]:
        self._probes = self._probes or self._find_probes()
        numbers = {}
        for name, probe in self._probes.items():
            try:
                numbers[name] = float(probe())
            except Exception:  # such as an entry that the loop has replaced
                continue
        return numbers
