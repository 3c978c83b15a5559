"""``waypost.keras.Callback``."""

import numbers
import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from types import TracebackType
from typing import Any, Self

import keras

from .._errors import UsageError, WaypostWarning
from .._nodes import Node
from .._options import PathLike
from .._run import Run
from ._batches import Batches
from ._progress import Progress

Logs = Mapping[str, Any] | None


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves while ``fit`` runs. Making it restores the newest good checkpoint, if there is one.

        saver = Callback("runs/a", model, loader, every_steps=100)
        model.fit(saver.data, shuffle=False, initial_epoch=saver.epoch, epochs=9, callbacks=[saver])

    List it last. ``callbacks`` are others whose memory is saved too, ``state`` gains the model's
    entries and may bring more, and the remaining options are those of ``waypost.Run``.
    """

    __module__ = "waypost.keras"

    def __init__(
        self,
        directory: PathLike,
        model: Any,
        loader: Any = None,
        *,
        callbacks: Sequence[Any] = (),
        state: MutableMapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(getattr(model, "optimizer", None), keras.Optimizer):
            raise UsageError("The model has no Keras optimizer. Call compile first.")
        self.set_model(model)
        self._trainee = model
        self._data = None if loader is None else Batches(loader)
        if not model.built and loader is not None:
            model(keras.utils.unpack_x_y_sample_weight(loader.peek())[0])
        # On JAX, reading self.model brings the variables up to date. So this is saved first.
        self._others = list(callbacks)
        self._progress = Progress(lambda: self.model, self._others)
        own = {"fit": self._progress, "model": model, "optimizer": model.optimizer}
        self.run = Run(directory, self._join(own, {} if state is None else state), **options)
        self._judges_epochs = bool(options.get("keep_best"))
        self._first_batch = 0
        self._epoch_is_starting = self._step_is_uncounted = self._ended = False
        self._generators = _torch_generators()

    def _join(
        self, own: dict[str, Any], state: MutableMapping[str, Any]
    ) -> MutableMapping[str, Any]:
        if self._data is not None:
            own["data"] = self._data
        if taken := [name for name in own if name in state]:
            raise UsageError(f"The callback adds {taken} to the state itself. Use other names.")
        entries = own | dict(state)
        state.clear()
        state.update(entries)
        return state

    @property
    def epoch(self) -> int:
        """The epoch to go on with: ``fit``'s ``initial_epoch``."""
        return self._progress.epoch

    @property
    def data(self) -> Any:
        """The loader's batches from the saved position on: ``fit``'s first argument."""
        if self._data is None:
            raise UsageError("The callback was given no loader, so it has no data.")
        return self._data

    def set_params(self, params: Mapping[str, Any]) -> None:
        """``fit`` gives the same dict to its callbacks in turn, which shows their order."""
        super().set_params(params)
        for other in self._others:
            if isinstance(other, keras.callbacks.Callback) and other.params is not params:
                raise UsageError(
                    f"{type(other).__name__} is in callbacks=, so fit needs it too, and before "
                    "this callback: otherwise a resume would lose its memory. List this one last."
                )

    def on_train_begin(self, logs: Logs = None) -> None:
        self._progress.is_fitting = True
        if self._ended or self.model is not self._trainee:
            raise UsageError("A callback serves one call of fit, on the model that it was given.")
        self._progress.remind_callbacks()
        if self._data is None:
            self._warn_of_unknown_position()
        else:
            self._data.fitting = True

    def _warn_of_unknown_position(self) -> None:
        progress = self._progress
        repeat = f" The first {progress.batch} batches of epoch {progress.epoch + 1} are repeated."
        warnings.warn(
            "With no loader, Waypost knows neither the order nor the position of fit's data. A "
            "resume restores the weights, the optimizer and the seeds, but starts the epoch again, "
            "and fit shuffles it differently. For an exact resume, give the callback a "
            "waypost.data.DataLoader." + (repeat if progress.batch else ""),
            WaypostWarning,
            stacklevel=2,
        )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if epoch != self.epoch:
            raise UsageError(
                f"fit starts at epoch {epoch}, but the run is at epoch {self.epoch}. "
                "Pass the callback's epoch to fit as initial_epoch."
            )
        if self._data is not None:
            if self.params["steps"] != self._data.epoch_length:
                raise UsageError(
                    f"fit takes {self.params['steps']} steps in every epoch, but the loader has "
                    f"{self._data.epoch_length}. Pass the callback's data, and no steps_per_epoch."
                )
            self._first_batch = self._data.first
        self._epoch_is_starting = True

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._epoch_is_starting:
            self._epoch_is_starting = False
            self._progress.catch_up(None if self._data is None else lambda: self.data[0])
            self._rewind_generators()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        length = self.params["steps"]
        done = self._first_batch + batch + 1
        self._progress.batch = min(done, length) if length else done
        if self._data is not None:
            self._data.trained(self._progress.batch)
        if self._progress.batch == length:
            # An epoch's last step is counted once validation and the other callbacks have run, so
            # that no checkpoint lies between them and nothing is left to do twice or not at all.
            self._step_is_uncounted = True
            self._generators = _torch_generators()
        else:
            self.run.advance(_numbers(logs))

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._step_is_uncounted:
            self._rewind_generators()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        stopping = self.model.stop_training
        if self._step_is_uncounted or not stopping:
            self._progress.epoch, self._progress.batch = epoch + 1, 0
        wanted = stopping or epoch + 1 == self.params["epochs"] or self._judges_epochs
        if self._step_is_uncounted:
            self._step_is_uncounted = False
            self._rewind_generators()
            if wanted:
                self.run.request_save()
            self.run.advance(_numbers(logs))
        else:
            self._generators = _torch_generators()
            if wanted:
                self.run.save(_numbers(logs))

    def on_train_end(self, logs: Logs = None) -> None:
        self.close()

    def _rewind_generators(self) -> None:
        """Torch's dropout shares a generator with every iterator that ``fit`` makes of its data,
        and a resumed ``fit`` makes another number of those."""
        if self._generators and self._data is not None:
            from ..torch._kinds import restore_globals

            restore_globals(self._generators)

    def close(self) -> None:
        """Waits for the save in flight and frees the folder. The end of ``fit`` does this."""
        # No save here: fit may have swapped in averaged or earlier weights, or be in mid-step.
        self._ended = True
        self.run._end(saving=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def _torch_generators() -> dict[str, Node]:
    if keras.backend.backend() != "torch":
        return {}
    from ..torch._kinds import capture_globals

    return capture_globals()


def _numbers(logs: Logs) -> dict[str, Any]:
    return {name: value for name, value in (logs or {}).items() if isinstance(value, numbers.Real)}
