"""The metrics of a run's last step, which are read only when a save needs them."""

from collections.abc import Callable
from typing import Any

from ._errors import Error, UsageError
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
