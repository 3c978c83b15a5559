"""``waypost.keras.Callback``."""

from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import TracebackType
from typing import Any, Self

import keras

from .._driver import Driver
from .._errors import UsageError
from .._inexact import Inexact
from .._options import Best, PathLike, names
from .._reruns import Job
from .._run import Run
from ._arrays import are_arrays, map_leaves, take_loader
from ._attributes import OPTIMIZER, CallbackMemory, by_label
from ._batches import Batches, is_loader
from ._best import both_ways, with_modes
from ._building import note_inputs
from ._fit import FitCallbacks, intercept, keras_fit
from ._internals import first_batch
from ._progress import Progress
from ._steps import Steps, torch_generators
from ._undo import attributes_kept, undone

_OWN_ENTRIES = ("fit", "model", "optimizer", "data", "callbacks")
_RANDOM_OPS = "model/random_ops"


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Makes ``fit`` save as it goes, and go on from where it was.

        saver = Callback("runs/a", model, every_steps=100)
        model.fit(x, y, epochs=9, callbacks=[saver])

    Making it restores the newest good checkpoint, if there is one. ``state`` gains the model's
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
        self._state = {} if state is None else state
        if taken := [name for name in _OWN_ENTRIES if name in self._state]:
            raise UsageError(f"The callback adds {taken} to the state itself. Use other names.")
        self.set_model(model)
        self._data = Batches()
        if loader is not None:
            self._data.attach(loader)
            if not model.built:
                model(keras.utils.unpack_x_y_sample_weight(loader.peek())[0])
        self._listed = list(callbacks)
        # On JAX, reading self.model brings the variables up to date. So this is saved first.
        self._progress = Progress(lambda: self.model)
        self._memory = CallbackMemory({}, set(), late=True)
        own = self._progress, model, model.optimizer, self._data, self._memory
        entries = {**dict(zip(_OWN_ENTRIES, own, strict=True)), **self._state}
        self._state.clear()
        self._state.update(entries)

        self._inexact = Inexact(options.pop("inexact", None))
        self._rules = with_modes(options.pop("keep_best", None), model, self._listed)
        fresh = names("fresh", options.pop("fresh", None))
        if "fit" in fresh:
            fresh += ["callbacks", *["data"] * (loader is None)]
        optional = [*names("optional", options.pop("optional", None)), "callbacks", "data"]
        self._options = dict(options, directory=directory, fresh=fresh, optional=optional)
        self.run = self._open(both_ways(self._rules))
        self._ended = False

    def _open(self, rules: list[Best]) -> Run:
        inexact = [*self._inexact.patterns, *["random_ops"] * self._inexact.covers(_RANDOM_OPS)]
        self._driver = Driver(self._state, inexact=inexact, keep_best=rules, **self._options)
        self._generators = torch_generators()
        return self._driver.run

    @property
    def epoch(self) -> int:
        """The epoch that ``fit`` goes on with."""
        return self._progress.epoch

    @property
    def data(self) -> Any:
        """The loader's batches from the saved position on: ``fit``'s first argument."""
        if self._data.loader is None:
            raise UsageError("The callback was given no loader, so it has no data.")
        return self._data

    def on_train_begin(self, logs: Any = None) -> None:
        raise UsageError("This callback works only with Keras's own fit, which was not called.")

    def _fit(self, model: Any, others: list[Any], arguments: dict[str, Any]) -> Any:
        if self._ended or model is not self.model:
            raise UsageError("A callback serves one call of fit, on the model that it was given.")
        with self:
            if missing := [type(each).__name__ for each in self._listed if each not in others]:
                raise UsageError(f"{missing[0]} is in callbacks=, so fit needs it too.")
            if any(rule.mode is None for rule in self._rules):
                self.run.abandon()
                self.run = self._open(with_modes(self._rules, model, others))
            self._choose_epoch(arguments.get("initial_epoch", 0))
            data = self._take_data(arguments)
            callbacks = self._gather_callbacks(others, data, arguments)
            self._progress.is_fitting = True
            sample = None if data is None else _sample(model, data, arguments.get("class_weight"))
            self._refuse_random_ops(sample)
            callbacks.around_train_begin = self._beginning(sample)
            if self._progress.batch:
                callbacks.around_epoch_begin = self._undone()
            job = Job(self._job_parts)
            is_over = self.epoch >= callbacks.params["epochs"] or _has_stopped_early(others)
            if is_over and self._progress.was_restored:
                self._driver.tell_finished(job, self.run.step)
                return _finish_again(model, callbacks)
            arguments |= {"callbacks": callbacks, "initial_epoch": self.epoch}
            history = keras_fit(model, **arguments)
            job.note_end(self.run)
            return history

    def _job_parts(self) -> dict[str, Any]:
        return {
            "data": getattr(self._data.loader, "dataset", None),
            "optimizer settings": OPTIMIZER.read(self.model.optimizer),
        }

    def _choose_epoch(self, initial_epoch: int) -> None:
        if not self._progress.was_restored:
            self._progress.epoch = initial_epoch
        elif initial_epoch > self.epoch:
            raise UsageError(
                f"fit starts at epoch {initial_epoch}, but the run is at epoch {self.epoch}. "
                "Leave initial_epoch out."
            )

    def _take_data(self, arguments: dict[str, Any]) -> Batches | None:
        """Puts batches that can be resumed in place of ``fit``'s data, if it can."""
        data, given = self._data, arguments.get("x")
        if data.loader is not None:
            if given is not data and given is not data.loader:
                raise UsageError("fit is training on other data. Pass it the callback's data.")
        elif is_loader(given):
            data.attach(given)
        elif are_arrays([given, arguments.get("y"), arguments.get("sample_weight")]):
            data.attach(take_loader(arguments))
        elif self._inexact.covers("data"):
            return None
        else:
            raise UsageError(
                f"Waypost cannot find its place again in a {type(given).__name__}. Pass fit arrays "
                "or a waypost.data.DataLoader, which takes a PyDataset with batch_size=None. To "
                "have a resume begin its epoch again instead, pass inexact=['data']."
            )
        if steps := arguments.pop("steps_per_epoch", None):
            data.cut_epochs(steps, self._progress.batch)
        arguments |= {"x": data, "shuffle": False}
        return data

    def _gather_callbacks(
        self, others: list[Any], data: Batches | None, arguments: dict[str, Any]
    ) -> FitCallbacks:
        """Gives them their memory back, and adds the one that saves."""
        steps = arguments.get("steps_per_epoch")
        with suppress(TypeError, NotImplementedError):  # data of no known length
            steps = steps or len(arguments["x"])
        verbose = arguments.get("verbose", "auto")
        counter = Steps(
            self._driver, self._state, data, self._generators, saves_epochs=bool(self._rules)
        )
        callbacks = FitCallbacks(
            [*others, counter],
            add_history=True,
            add_progbar=verbose != 0,
            model=self.model,
            verbose=verbose,
            epochs=arguments.get("epochs", 1),
            steps=steps,
        )
        callbacks.callbacks.remove(counter)
        labels = (type(each).__name__ for each in callbacks.callbacks)
        self._memory.callbacks = by_label(callbacks.callbacks, labels)
        callbacks.callbacks.append(counter)
        callbacks.first_batch = 0 if data is None else data.first

        with attributes_kept(self.model):  # the script may have set some since the run opened
            self._driver.search_late()
        self._progress.remind(self._memory.callbacks, self._listed)
        return callbacks

    def _refuse_random_ops(self, sample: Any) -> None:
        model = self.model
        traces = keras.backend.backend() == "tensorflow" and not model.run_eagerly
        if not traces or sample is None or self._inexact.covers(_RANDOM_OPS):
            return
        from ..tensorflow._graphs import random_ops

        if found := random_ops(lambda: model.distribute_strategy.run(model.train_step, (sample,))):
            raise UsageError(
                f"The training step draws from {found[0]}, a tf.random op whose state cannot be "
                "read. Use keras.random instead. If it need not come back exactly, pass "
                f"inexact=[{_RANDOM_OPS!r}]."
            )

    @contextmanager
    def _undone(self) -> Iterator[None]:
        entries = {name: self._state[name] for name in self._state.keys() - _OWN_ENTRIES}
        entries["callbacks"] = CallbackMemory(self._memory.callbacks, self._memory.clocks)
        with self._progress.undone(), undone(self.model, entries, self._inexact.patterns):
            yield
        del entries["callbacks"]
        self._state.update(entries)

    @contextmanager
    def _beginning(self, sample: Any) -> Iterator[None]:
        with self._undone() if self._progress.was_restored else nullcontext():
            yield
            self._memory.leave_out_clocks()
            if sample is not None and self._progress.lacks_metrics():
                self.model.train_step(sample)

    def close(self) -> None:
        """Waits for the save under way and frees the folder. The end of ``fit`` does this."""
        # No save here: fit may have swapped in averaged or earlier weights, or be in mid-step.
        self._ended = True
        self.run.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


intercept(Callback, Callback._fit)


def _sample(model: Any, data: Batches, class_weight: Any) -> Any:
    """A batch as ``train_step`` gets it. On JAX, Keras builds all that it needs by itself."""
    batch = first_batch(data, class_weight=class_weight)
    note_inputs(model, keras.utils.unpack_x_y_sample_weight(batch)[0])
    is_jax = keras.backend.backend() == "jax"
    return None if is_jax else map_leaves(keras.ops.convert_to_tensor, batch)


def _has_stopped_early(callbacks: list[Any]) -> bool:
    """A callback whose patience the script has raised goes on."""
    stopped = [each for each in callbacks if getattr(each, "stopped_epoch", 0)]
    if any(getattr(each, "wait", 0) >= getattr(each, "patience", 0) for each in stopped):
        return True
    for each in stopped:
        each.stopped_epoch = 0
    return False


def _finish_again(model: Any, callbacks: FitCallbacks) -> Any:
    """What ``fit`` does around its epochs. Early releases fail if they have none to run."""
    callbacks.on_train_begin()
    model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end({name: row[-1] for name, row in model.history.history.items()})
    return model.history
