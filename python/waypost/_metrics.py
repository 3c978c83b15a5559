"""The metrics of a run's last step, which are read only when a save needs them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from ._errors import Error, UsageError
from ._nodes import Checkpoint
from ._options import metric_pairs


class StepMetrics:
    def __init__(self, refuse_later: Callable[[Error], None]) -> None:
        self.values: dict[str, Any] = {}
        self._refuse_later = refuse_later

    def __call__(self) -> list[tuple[str, float]]:
        """A bad metric must not cost the save, which may be the last before a preemption."""
        pairs = []
        for name, value in self.values.items():
            try:
                pairs += metric_pairs({name: value})
            except UsageError as error:
                self._refuse_later(UsageError(f"{error} The save went ahead without it."))
        # A later save of this step must not read a running sum that has been reset since.
        self.values = dict(pairs)
        return pairs

    def clear(self) -> None:
        self.values = {}


class Scores:
    """Picks the values under ``keep_best`` that the engine may see with no save due.

    The engine tells an evaluation's score from a value that is new at every step. Reading a tensor
    may wait for a device, so that is done only if it is new at this step and was not at the last.
    """

    def __init__(self, names: list[str], restored: Checkpoint | None) -> None:
        self._last: dict[str, Any] = dict.fromkeys(names)
        self._was_new = {name: not restored or name in restored.metrics for name in names}

    def readable(self, values: Mapping[str, Any]) -> list[tuple[str, float]]:
        scores = []
        for name, last in self._last.items():
            value = self._last[name] = values.get(name)
            new = value is not None and value is not last
            if isinstance(value, float):
                scores.append((name, value))
            elif isinstance(value, Real) or (new and not self._was_new[name]):
                with suppress(UsageError):  # the next save that meets it says so
                    scores += metric_pairs({name: value})
            self._was_new[name] = new
        return scores
