"""What ``fit`` knows besides its model, and forgets or does again when it is called anew."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from .._errors import MismatchError, UsageError, WaypostWarning

# Where EarlyStopping, ReduceLROnPlateau and ModelCheckpoint keep what they have seen.
_MEMORY = ("best", "best_epoch", "best_weights", "cooldown_counter", "stopped_epoch", "wait")


def _values(variables: Sequence[Any]) -> list[Any]:
    return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]


def _assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _memory(callback: Any) -> Any:
    if hasattr(callback, "state_dict"):
        return callback.state_dict()
    return {name: getattr(callback, name) for name in _MEMORY if hasattr(callback, name)}


class Progress:
    def __init__(self, model: Callable[[], Any], callbacks: Sequence[Any]) -> None:
        self.epoch = 0
        self.batch = 0
        self.is_fitting = False
        self._model = model
        self._callbacks = callbacks
        self._pending: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        if self._pending:
            return self._pending
        model = self._model()
        rate = model.optimizer.learning_rate
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "learning_rate": _values([rate] if isinstance(rate, keras.Variable) else []),
            "metrics": _values(model.metrics_variables if self.batch else []),
            "callbacks": [_memory(callback) for callback in self._callbacks],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_fitting:
            raise UsageError(
                "A running fit cannot go back to a checkpoint. Make a new callback with "
                "resume=STEP, and call fit again."
            )
        if len(state["callbacks"]) != len(self._callbacks):
            raise MismatchError(
                f"The checkpoint holds {len(state['callbacks'])} callbacks, "
                f"but callbacks= lists {len(self._callbacks)}."
            )
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._pending = dict(state)

    def remind_callbacks(self) -> None:
        """The start of ``fit`` resets them, and its end needs them even if no epoch is left."""
        if not self._pending:
            return
        for callback, memory in zip(self._callbacks, self._pending["callbacks"], strict=True):
            if hasattr(callback, "load_state_dict"):
                callback.load_state_dict(memory)
            else:
                vars(callback).update((name, memory[name]) for name in _MEMORY if name in memory)

    def catch_up(self, sample: Callable[[], Any] | None) -> None:
        """Undoes what starting the epoch again has changed. ``sample`` gives a batch."""
        state, self._pending = self._pending, {}
        if not state:
            return
        for callback in self._callbacks:
            if isinstance(callback, keras.callbacks.EarlyStopping) and callback.stopped_epoch:
                warnings.warn(
                    f"EarlyStopping ended this run in epoch {callback.stopped_epoch + 1}, but a "
                    "callback cannot keep fit from starting. It trains until it is stopped again.",
                    WaypostWarning,
                    stacklevel=2,
                )
                callback.stopped_epoch = 0
        if self.batch and state["learning_rate"]:
            # A scheduler has just made this epoch's change for the second time.
            self._model().optimizer.learning_rate.assign(state["learning_rate"][0])
        if self.batch and sample:
            self._put_metrics(state["metrics"], sample)

    def _put_metrics(self, values: list[Any], sample: Callable[[], Any]) -> None:
        model = self._model()
        try:
            if len(model.metrics_variables) != len(values):
                # On TensorFlow, metrics get their variables only when they first see a batch.
                before = _values(model.non_trainable_variables)
                model.test_on_batch(*keras.utils.unpack_x_y_sample_weight(sample()))
                _assign(model.non_trainable_variables, before)
            _assign(model.metrics_variables, values)
        except Exception as error:  # a model's own test_step may raise anything
            model.reset_metrics()
            warnings.warn(
                f"The running metrics could not be restored ({error}), so this epoch's logs cover "
                "only the batches from here on. The weights are exact.",
                WaypostWarning,
                stacklevel=2,
            )
