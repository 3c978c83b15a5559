"""Counts the steps of one ``fit`` in its run, and checks that Keras counts the same."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import keras

from .._driver import Driver
from .._errors import UnsupportedError
from .._nodes import Node
from ._batches import Batches
from ._progress import Progress

Logs = Mapping[str, Any] | None


class Steps(keras.callbacks.Callback):  # type: ignore[misc]
    """It comes after all other callbacks. ``data`` is None if ``fit`` reads data of its own."""

    def __init__(
        self,
        driver: Driver,
        state: MutableMapping[str, Any],
        data: Batches | None,
        generators: dict[str, Node],
        *,
        saves_epochs: bool,
    ) -> None:
        super().__init__()
        self._driver, self._state, self._data = driver, state, data
        self._progress: Progress = state["fit"]
        self._generators, self._saves_epochs = generators, saves_epochs
        self._epoch_is_starting = self._step_is_uncounted = False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._trainee = model  # on JAX, self.model would copy the variables back at every step

    def _check(self, agrees: bool, what: str) -> None:
        if not agrees:
            progress = self._progress
            raise UnsupportedError(
                f"Keras {keras.__version__} {what}, but Waypost is at batch {progress.batch} of "
                f"epoch {progress.epoch}, so a resume would go wrong. Remove any callback that "
                "moves the position, or use a release of Keras that Waypost is tested with."
            )

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._data is not None:
            self._data.fitting = True

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._check(epoch == self._progress.epoch, f"begins epoch {epoch}")
        self._progress.begin_epoch(self._data.first if self._data is not None else 0)
        self._epoch_is_starting = True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._check(self._data is None or batch == self._progress.batch, f"begins batch {batch}")
        if self._epoch_is_starting:
            self._epoch_is_starting = False
            self._rewind_generators()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        length, done = (
            self.params["steps"],
            self._progress.batch + self._trainee.steps_per_execution,
        )
        self._progress.batch = done = min(done, length or done)
        if self._data is not None:
            self._check(self._data.has_served(done), "has read fewer batches")
            self._data.trained(done)
        if done == length:
            # An epoch's last step is counted once validation and the other callbacks have run, so
            # that no checkpoint lies between them and nothing is left to do twice or not at all.
            self._step_is_uncounted = True
            self._generators = torch_generators()
        else:
            self._advance(logs, saving=self._trainee.stop_training)

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._step_is_uncounted:
            self._rewind_generators()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        stopping = self._trainee.stop_training
        if stopping and self._progress.batch < (self.params["steps"] or 0):
            return
        self._check(self._data is None or self._step_is_uncounted, "ends the epoch")
        self._progress.epoch, self._progress.batch = epoch + 1, 0
        saving = stopping or epoch + 1 == self.params["epochs"] or self._saves_epochs
        if self._step_is_uncounted:
            self._step_is_uncounted = False
            self._rewind_generators()
            self._advance(logs, saving=saving)
        elif saving:
            self._driver.settle(logs or {}, stepped=False, must_save=True)

    def _advance(self, logs: Logs, *, saving: bool) -> None:
        self._state["optimizer"] = self._trainee.optimizer  # a callback may have compiled anew
        self._driver.settle(logs or {}, stepped=True, must_save=saving)

    def _rewind_generators(self) -> None:
        """Torch's dropout shares a generator with every iterator that ``fit`` makes of its data,
        and a resumed ``fit`` makes another number of those."""
        if self._generators and self._data is not None:
            from ..torch._kinds import restore_globals

            restore_globals(self._generators)


def torch_generators() -> dict[str, Node]:
    if keras.backend.backend() != "torch":
        return {}
    from ..torch._kinds import capture_globals

    return capture_globals()
