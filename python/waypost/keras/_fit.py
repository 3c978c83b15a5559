"""Gets between a script and ``fit``, as Keras lets no callback choose the data or the epoch."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import keras

from ._arrays import leaves


def intercept(kind: type, handler: Callable[..., Any]) -> None:
    """From now on, ``handler`` makes each call of ``fit`` that has a callback of this kind.

    The class's method is replaced, since a script may make the callback among the arguments.
    """
    original = keras.Model.fit
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def fit(model: Any, /, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(names, positional, strict=False)) | named
        given = arguments.pop("callbacks", None)
        callbacks = list(leaves(getattr(given, "callbacks", given)))
        saver = next((each for each in callbacks if isinstance(each, kind)), None)
        if saver is None:
            return keras_fit(model, *positional, **named)
        callbacks.remove(saver)
        return handler(saver, model, callbacks, arguments)

    keras.Model.fit = fit


def keras_fit(model: Any, /, *positional: Any, **named: Any) -> Any:
    return super(keras.Model, model).fit(*positional, **named)


class FitCallbacks(keras.callbacks.CallbackList):  # type: ignore[misc]
    """Hides from callbacks that ``fit`` has begun again."""

    first_batch = 0
    """Keras counts an epoch's batches from the resume."""
    around_train_begin: AbstractContextManager[Any] = nullcontext()
    around_epoch_begin: AbstractContextManager[Any] = nullcontext()
    """For the first epoch only."""

    def on_train_begin(self, logs: Any = None) -> None:
        with self.around_train_begin:
            super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        with self.around_epoch_begin:
            super().on_epoch_begin(epoch, logs)
        self.around_epoch_begin = nullcontext()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.first_batch and self.first_batch + batch >= self.params["steps"]:
            # Keras would find the data at an end only within a step, which may move its seeds.
            raise StopIteration
        super().on_train_batch_begin(self.first_batch + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(self.first_batch + batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.first_batch = 0
        super().on_epoch_end(epoch, logs)
