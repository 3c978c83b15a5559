"""Every private name of Lightning's that Waypost uses. Tested with 2.4, 2.5 and 2.6.

No hook runs at the places where a fit has nothing half done: before a batch is fetched, and before
an epoch makes its loaders. And each release restarts its loops in its own way, none of them exact.
So Waypost wraps a few methods of one trainer's loops, and sets their counters itself.
"""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune

from .._errors import UnsupportedError
from ._packages import callbacks, package_of

STAGES = ("train", "val")

_METHODS = {
    "read file": "_checkpoint_connector._restore_modules_and_callbacks",
    "apply file": "_checkpoint_connector.restore_training_state",
    "take signals": "_signal_connector.register_signal_handlers",
    "sanity check": "_run_sanity_check",
    "prepare loader": "_data_connector._prepare_dataloader",
    "ask for train": "fit_loop._data_source.dataloader",
    "ask for val": "fit_loop.epoch_loop.val_loop._data_source.dataloader",
    "set up train": "fit_loop.setup_data",
    "set up val": "fit_loop.epoch_loop.val_loop.setup_data",
    "load positions": "fit_loop._load_combined_loader_states",
    "fit": "fit_loop.run",
    "begin fit": "fit_loop.on_run_start",
    "begin epoch": "fit_loop.on_advance_start",
    "reset batches": "fit_loop.epoch_loop.reset",
    "begin batches": "fit_loop.epoch_loop.on_run_start",
    "batch": "fit_loop.epoch_loop.advance",
    "validate": "fit_loop.epoch_loop.val_loop.run",
    "end epoch": "fit_loop.on_advance_end",
    "end fit": "fit_loop.on_run_end",
}

_LOG_OPTIONS = (
    "fx",
    "name",
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "add_dataloader_idx",
    "dataloader_idx",
    "metric_attribute",
)


class _Wrapped:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self.owner, self.name = owner, name
        self.call = partial(wrapper, getattr(owner, name))

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.call(*args, **named)

    def __reduce__(self) -> Any:
        """A loader's worker may be sent the trainer, as a part of the data module."""
        return partial, (getattr(type(self.owner), self.name), self.owner)


class Loops:
    """The insides of one trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._epochs = trainer.fit_loop
        self._batches = self._epochs.epoch_loop
        self._stages = {"train": self._epochs, "val": self._batches.val_loop}
        self._wrapped: dict[str, tuple[Any, str]] = {}

    def _module(self, name: str) -> Any:
        return import_module(f"{package_of(self.trainer).__name__}.trainer.connectors.{name}")

    def _method(self, place: str) -> tuple[Any, str]:
        path, _, name = _METHODS[place].rpartition(".")
        try:
            owner = attrgetter(path)(self.trainer) if path else self.trainer
            getattr(owner, name)
        except AttributeError:
            raise UnsupportedError(
                f"Lightning {package_of(self.trainer).__version__} has no {_METHODS[place]}, which "
                "Waypost relies on. Use Lightning 2.4 to 2.6, or a later Waypost."
            ) from None
        return owner, name

    def wrap(self, place: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is called in place of the method, with the method as its first argument."""
        owner, name = self._wrapped[place] = self._method(place)
        setattr(owner, name, _Wrapped(owner, name, wrapper))

    def call(self, place: str) -> None:
        getattr(*self._method(place))()

    def unwrap(self, *places: str) -> None:
        """These places, or else all."""
        for place in places or list(self._wrapped):
            delattr(*self._wrapped.pop(place))

    @property
    def file(self) -> Any:
        """The path of the file that Lightning has read and is about to go on from, if any."""
        return self.trainer._checkpoint_connector._loaded_checkpoint and self.trainer.ckpt_path

    @property
    def validates_by_time(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    @property
    def done(self) -> bool:
        return bool(self._epochs.done)

    @property
    def stops_in_mid_epoch(self) -> bool:
        trainer = self.trainer
        told = trainer.should_stop and self._epochs._can_stop_early
        return not trainer.is_last_batch and (told or 0 <= trainer.max_steps <= trainer.global_step)

    # The counters

    def counters(self) -> dict[str, Any]:
        # Lightning would add the loaders' states, and torchdata's starts workers to give one.
        combined, self._epochs._combined_loader = self._epochs._combined_loader, None
        counters: dict[str, Any] = self._epochs.state_dict()
        self._epochs._combined_loader = combined
        return counters

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        self._epochs.load_state_dict(dict(counters))
        self.end_restart()

    def end_restart(self) -> None:
        """While it counts as restarting, Lightning skips hooks and plateau schedulers."""
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop._restarting = False
            if hasattr(loop, "on_iteration_done"):  # from 2.5
                loop.on_iteration_done()

    @property
    def batch_index(self) -> int:
        """How many batches of this epoch have begun."""
        return int(self._batches.batch_progress.current.ready)

    @batch_index.setter
    def batch_index(self, index: int) -> None:
        current = self._batches.batch_progress.current
        current.ready = current.started = current.processed = current.completed = index

    # The loaders

    def source(self, stage: str) -> Any:
        """The module or data module that makes the loaders, if one does."""
        source = self._stages[stage]._data_source
        return source.instance if source.is_module() else None

    def make_loaders(self, stage: str) -> None:
        self._stages[stage]._combined_loader = None
        self.trainer.validating = stage == "val"
        self.trainer.training = stage == "train"
        self._stages[stage].setup_data()
        self.trainer.training = True
        self._batches.val_loop._has_run |= stage == "val"

    def reload_epochs(self) -> dict[str, float]:
        stages = self._stages.items()
        return {name: getattr(loop, f"_last_{name}_dl_reload_epoch") for name, loop in stages}

    def set_reload_epochs(self, epochs: Mapping[str, float]) -> None:
        for name, epoch in epochs.items():
            setattr(self._stages[name], f"_last_{name}_dl_reload_epoch", epoch)

    @property
    def adds_samplers(self) -> bool:
        """Whether Lightning puts a distributed sampler into the loaders."""
        settings = self.trainer._accelerator_connector
        return bool(settings.use_distributed_sampler and settings.is_distributed)

    @property
    def share(self) -> tuple[int, int]:
        """This rank's place among those that get different data, and their number."""
        ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return ranks["rank"], ranks["num_replicas"]

    def distributed_sampler(self, loader: Any) -> Any:
        """The sampler that Lightning would add, for one rank."""
        make = self._module("data_connector")._get_distributed_sampler
        return make(loader, True, self.trainer.overfit_batches, num_replicas=1, rank=0)

    def show_loaders(self, loaders: list[Any]) -> None:
        """Sets what ``trainer.train_dataloader`` holds."""
        self._epochs._combined_loader.flattened = loaders

    def take_positions_of_file(self) -> list[Any]:
        positions: list[Any] = self._epochs._combined_loader_states_to_load
        self._epochs._combined_loader_states_to_load = []
        return positions

    def begin_fetching(self, loaders: list[Any], fetched: int, cycled: list[bool]) -> None:
        """``cycled`` tells which loaders have run out once already in this epoch."""
        combined, fetcher = self._epochs._combined_loader, self._epochs._data_fetcher
        shown, combined.flattened = combined.flattened, loaders
        try:
            iter(fetcher)
        finally:
            combined.flattened = shown
        fetcher.fetched += fetched
        fetcher._start_profiler = self._batches._on_before_fetch
        fetcher._stop_profiler = self._batches._on_after_fetch
        if self.cycles:
            iterator = combined._iterator
            iterator._consumed = [a or b for a, b in zip(iterator._consumed, cycled, strict=True)]

    @property
    def cycles(self) -> bool:
        return bool(self._epochs._combined_loader._mode == "max_size_cycle")

    @property
    def fetched_ahead(self) -> int:
        """To learn where data of unknown length ends, Lightning fetches one batch ahead."""
        return len(getattr(self._epochs._data_fetcher, "batches", ()))

    @property
    def fetched(self) -> int:
        """How many batches of this epoch were handed to the training step."""
        return int(self._epochs._data_fetcher.fetched) - self.fetched_ahead

    @property
    def step_fetches(self) -> bool:
        """Whether the training step takes a ``dataloader_iter``, and any number of batches."""
        return not hasattr(self._epochs._data_fetcher, "batches")

    # What self.log has gathered

    def averages(self) -> dict[str, Any]:
        """The running values of the training metrics that are logged with ``on_epoch=True``."""
        return {
            key: {
                "options": {name: getattr(result.meta, name) for name in _LOG_OPTIONS},
                "reduce_fx": result.meta.reduce_fx.__name__,
                "sync": (result.meta.sync.should, result.meta.sync.rank_zero_only),
                "values": result.metric_state if result.is_tensor else None,
            }
            for key, result in self._batches._results.items()
            if result.meta.on_epoch and not result.has_reset
        }

    def set_averages(self, averages: Mapping[str, Any]) -> None:
        results, module = self._module("logger_connector.result"), self.trainer.lightning_module

        class Metadata(results._Metadata):  # type: ignore[misc, name-defined]
            def __ne__(self, logged: object) -> bool:
                """Lightning compares a call's options with the first's. The script's count."""
                self.__dict__.update(vars(logged))
                return False

        for key, saved in averages.items():
            # What it takes for an epoch's first batch would reset them.
            self.trainer._logger_connector._first_loop_iter = False
            options, values, (should, zero_only) = saved["options"], saved["values"], saved["sync"]
            meta = Metadata(reduce_fx=saved["reduce_fx"], **options)
            meta.sync = results._Sync(self.trainer.strategy.reduce, should, zero_only)
            result = results._ResultMetric(meta, values is not None)
            values = values or {"value": module.get_submodule(options["metric_attribute"])}
            vars(result).update(values, _update_count=1)
            self._batches._results[key] = result.to(module.device)


class BuiltinCallbacks:
    """What Lightning's own callbacks need for a resume, besides their ``state_dict``."""

    def __init__(self, loops: Loops) -> None:
        self.loops, self.trainer = loops, loops.trainer
        self.averagers = callbacks(self.trainer, "StochasticWeightAveraging")
        modules = self.trainer.lightning_module.modules()
        self.momenta = {each: each.momentum for each in modules if isinstance(each, _BatchNorm)}
        for pruner in callbacks(self.trainer, "ModelPruning"):
            # Masks of ones give the model from the start the names that pruning would give it.
            for module, name in pruner._parameters_to_prune:
                prune.identity(module, name)

    def _tickets(self) -> list[tuple[Any, Any]]:
        """The first weights that a lottery ticket goes back to, each with its live parameter."""
        return [
            (
                getattr(layer["data"], name),
                getattr(pruner._parameters_to_prune[i][0], f"{name}_orig"),
            )
            for pruner in callbacks(self.trainer, "ModelPruning")
            for layer in (pruner._original_layers or {}).values()
            for i, name in layer["names"]
        ]

    def tickets(self) -> list[Any]:
        """None for those that Lightning has made one with the live parameter."""
        return [
            None if first.data_ptr() == live.data_ptr() else first.data
            for first, live in self._tickets()
        ]

    def resume(self, mid_epoch: bool, tickets: list[Any]) -> None:
        trainer = self.trainer
        for (first, live), saved in zip(self._tickets(), tickets, strict=False):
            first.data = live.data if saved is None else saved
        for averager in self.averagers:
            if averager._scheduler_state is not None:
                self._resume_averaging(averager)
        for name in ("GradientAccumulationScheduler", "ProgressBar") if mid_epoch else ():
            for callback in callbacks(trainer, name):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def _resume_averaging(self, averager: Any) -> None:
        """It puts its scheduler in place when an epoch starts, and that changes the rates."""
        trainer, counters = self.trainer, self.loops.counters()
        groups = [(group, dict(group)) for group in trainer.optimizers[0].param_groups]
        trainer.fit_loop.epoch_progress.current.completed = averager._latest_update_epoch
        averager.on_train_epoch_start(trainer, trainer.lightning_module)
        self.loops.set_counters(counters)
        for group, before in groups:
            group.update(before)
        # With these it undoes its extra epoch for batch norms, if that is over.
        averager.momenta = self.momenta
        averager._accumulate_grad_batches = trainer.accumulate_grad_batches

    def have_stopped_early(self) -> bool:
        """Only from 2.6 does an ``EarlyStopping`` record that it has."""
        for stopper in callbacks(self.trainer, "EarlyStopping"):
            patient, score = copy.copy(stopper), self.trainer.callback_metrics.get(stopper.monitor)
            patient.patience = math.inf
            if stopper.wait_count >= max(stopper.patience, 1) or (
                score is not None and patient._evaluate_stopping_criteria(score.squeeze())[0]
            ):
                return True
        return False


def schedule_of(saver: Any) -> tuple[int, Any, int]:
    """The steps, the time and the epochs after which a ``ModelCheckpoint`` saves."""
    return saver._every_n_train_steps, saver._train_time_interval, saver.every_n_epochs


def hyperparameters_name(module: Any) -> str | None:
    """The one argument of the constructor that holds all the hyperparameters, if there is one."""
    return getattr(module, "_hparams_name", None)
