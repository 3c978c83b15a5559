"""Reading a step's metrics without waiting for a device."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from ._kinds import Reading, frameworks_in_use

_MOST_WAITING_STEPS = 10_000
_GATHERING_SECONDS = 0.05
_IDLE_ROUNDS = 20


def _read(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _read_later(value: Any) -> Reading:
    return partial(_read, value)


@cache
def _reader_of(cls: type) -> Callable[[Any], float | Reading]:
    for framework in frameworks_in_use():
        if reader := framework.scalar_reader(cls):
            return reader
    is_array = any(hasattr(cls, name) for name in ("item", "numpy", "asnumpy"))
    is_variable = hasattr(cls, "assign")  # which will have changed by then
    on_host = issubclass(cls, np.ndarray | np.generic)
    return _read_later if is_array and not (is_variable or on_host) else _read


def sort(values: dict[str, Any]) -> tuple[dict[str, float], dict[str, Reading]]:
    """Those that are known now, and those that are not. What is no number is left out."""
    now: dict[str, float] = {}
    later: dict[str, Reading] = {}
    for name, value in values.items():
        cls: type = type(value)
        try:
            number = _reader_of(cls)(value)
        except Exception:  # the next save says so
            continue
        if callable(number):
            later[name] = number
        else:
            now[name] = number
    return now, later


class LateReader:
    """Reads steps' values in order, on a thread that lives while there are any."""

    def __init__(self, record: Callable[[int, dict[str, float]], None]) -> None:
        self._record = record
        self._steps: deque[tuple[int, dict[str, Reading]]] = deque()
        self._changed = threading.Condition()
        self._is_running = False
        self._process = os.getpid()

    def add(self, step: int, readings: dict[str, Reading]) -> None:
        with self._changed:
            if not self._is_running:
                with suppress(RuntimeError):  # no thread can be had
                    threading.Thread(target=self._work, name="waypost", daemon=True).start()
                    self._is_running = True
            if self._is_running and len(self._steps) < _MOST_WAITING_STEPS:
                self._steps.append((step, readings))
                return
        self._record(step, {})

    def wait(self, seconds: float) -> None:
        """Until all are recorded. A device that has failed may never answer."""
        deadline = time.monotonic() + seconds
        while self._steps and self._process == os.getpid() and time.monotonic() < deadline:
            with self._changed:
                self._changed.notify()
            time.sleep(0.001)

    def _work(self) -> None:
        idle_rounds = 0
        while True:
            with self._changed:
                self._changed.wait(_GATHERING_SECONDS)
                idle_rounds = 0 if self._steps else idle_rounds + 1
                if idle_rounds == _IDLE_ROUNDS:
                    self._is_running = False
                    return
            while self._steps:
                step, readings = self._steps[0]
                numbers = {}
                for name, reading in readings.items():
                    with suppress(Exception):
                        numbers[name] = reading()
                self._record(step, numbers)
                self._steps.popleft()
