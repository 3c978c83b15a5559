"""What ``fit`` knows besides its model, and forgets when it is called anew."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from .._errors import MismatchError, UsageError
from .._log import logger


def values_of(variables: Sequence[Any]) -> list[Any]:
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class Progress:
    def __init__(self, model: Callable[[], Any]) -> None:
        self.epoch = 0
        self.batch = 0
        self.is_fitting = False
        self.was_restored = False
        self._model = model
        self._callbacks: Mapping[str, Any] = {}
        self._pending: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        model = self._model()
        return self._pending or {
            "epoch": self.epoch,
            "batch": self.batch,
            "metrics": values_of(model.metrics_variables if self.batch else []),
            "callbacks": {label: each.state_dict() for label, each in self._callbacks.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_fitting:
            raise UsageError(
                "A running fit cannot go back to a checkpoint. Make a new callback with "
                "resume=STEP, and call fit again."
            )
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._pending, self.was_restored = dict(state), True

    def remind(self, callbacks: Mapping[str, Any], listed: Sequence[Any]) -> None:
        """Restores the callbacks that have a ``state_dict``."""
        self._callbacks = {k: v for k, v in callbacks.items() if hasattr(v, "state_dict")}
        saved = self._pending.get("callbacks", {})
        if not isinstance(saved, list):
            for label in saved.keys() & self._callbacks.keys():
                self._callbacks[label].load_state_dict(saved[label])
            return
        # The first release saved the memory of those in callbacks=, in their order.
        if len(saved) != len(listed):
            raise MismatchError(
                f"The checkpoint holds {len(saved)} callbacks, but callbacks= lists {len(listed)}."
            )
        for callback, memory in zip(listed, saved, strict=True):
            getattr(callback, "load_state_dict", vars(callback).update)(memory)

    def lacks_metrics(self) -> bool:
        """Some metrics get their variables only when they first see a batch."""
        return len(self._model().metrics_variables) < len(self._pending.get("metrics", ()))

    @contextmanager
    def undone(self) -> Iterator[None]:
        """For what the callbacks with a ``state_dict`` do meanwhile."""
        before = [(each, copy.deepcopy(each.state_dict())) for each in self._callbacks.values()]
        yield
        for callback, state in before:
            callback.load_state_dict(state)

    def begin_epoch(self, batch: int) -> None:
        """In mid-epoch, puts back the running metrics, which Keras has just reset."""
        saved, self._pending = self._pending.get("metrics", []), {}
        if self.batch != batch:
            logger.warning("Epoch %d goes on from batch %d, not %d.", self.epoch, batch, self.batch)
        self.batch = batch
        variables = self._model().metrics_variables if batch else []
        if [tuple(each.shape) for each in variables] == [each.shape for each in saved]:
            assign(variables, saved)
        elif batch:
            logger.warning("The metrics have changed, so this epoch's cover only its last batches.")
