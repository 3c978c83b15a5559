"""One ``Trainer.fit``: where it is saved, and how it gets back to that very place."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.callbacks import Callback, EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.utilities.model_helpers import is_overridden

from .._options import PathLike
from .._run import Run
from ..torch import DataLoader, _trainers
from ..torch._trainers import Slot, get_generators, set_generators, warn
from . import _state

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class Fit(Callback):  # type: ignore[misc]
    """Runs before all other callbacks, so it sees a batch or an epoch before any has worked on it.

    Lightning calls a module's hooks after the callbacks', and steps plateau schedulers later
    still. So only at the start of the next batch or epoch is a step known to be complete.
    """

    def __init__(self, trainer: Any, directory: PathLike, options: Mapping[str, Any]) -> None:
        self.trainer, self.options = trainer, options
        self.mid_epoch = self.accumulating = self.scored = self.partial_epoch = False
        self.positions: list[Any] = []
        self.metrics: dict[str, Any] = {}
        self.before_validation: dict[str, Any] = {}
        self.validated: set[str] = set()
        self.before_fetch: dict[str, Any] | None = None
        self.transfers = any(
            is_overridden(hook, owner)
            for hook in _TRANSFER_HOOKS
            for owner in (trainer.lightning_module, trainer.datamodule)
        )
        data, progress = Slot(lambda: self.positions), Slot(self._progress)
        state = {
            "model": trainer.strategy.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": [each.scheduler for each in trainer.lr_scheduler_configs],
            "data": data,
            "trainer": progress,
        }
        self.run = Run(directory, state, **options)
        # What is still to be put back once Lightning has reached the place of the save.
        self.resuming: dict[str, Any] | None = progress.saved
        self.generators = get_generators()
        self.limit_val_batches = trainer.limit_val_batches
        if self.resuming:
            self.positions, self.mid_epoch = data.saved or [], self.resuming["mid_epoch"]
            self.validated = self.resuming["validated"]
            try:
                _state.load(
                    trainer, self.resuming["checkpoint"], self.positions if self.mid_epoch else []
                )
            except BaseException as error:
                _trainers.abandon(self.run, error)
                raise
            trainer.should_stop = self.resuming["stopped_early"]
        self.counted = self.stepped = 0
        self.began = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.began = True
        # Only by now has Lightning taken the step from a ckpt_path.
        self.counted = self.stepped = trainer.global_step

    def _progress(self) -> dict[str, Any]:
        trainer = self.trainer
        parameters = trainer.lightning_module.named_parameters() if self.accumulating else ()
        return {
            "checkpoint": _state.dump(trainer, self.mid_epoch),
            "mid_epoch": self.mid_epoch,
            "metrics": self.metrics,
            "validated": self.validated,
            "before_fetch": self.before_fetch if self.mid_epoch else None,
            "gradients": {name: p.grad for name, p in parameters if p.grad is not None},
            # Any other stop is taken to be for this process only.
            "stopped_early": trainer.should_stop
            and any(
                each.stopping_reason is not EarlyStoppingReason.NOT_STOPPED
                for each in trainer.early_stopping_callbacks
            ),
        }

    def _loaders(self) -> list[Any]:
        return list(_state.flatten(self.trainer.train_dataloader))

    def _own_loaders(self) -> list[DataLoader[Any]]:
        return [loader for loader in self._loaders() if isinstance(loader, DataLoader)]

    def _count_step(self) -> None:
        if self.stepped == self.counted:
            return
        self.counted = self.stepped
        before, self.metrics = self.metrics, dict(self.trainer.callback_metrics)
        # Lightning keeps every metric's last value, but an old score is not these weights'.
        new = {name: value for name, value in self.metrics.items() if value is not before.get(name)}
        scored, self.scored = self.scored, False
        _trainers.advance(self.run, self.options, new, scored)

    def prepare_first_fetch(self) -> None:
        for loader in self._loaders():
            if not isinstance(loader, DataLoader):
                warn(_inexact_loader(loader))
        if self.resuming and self.mid_epoch:
            # Until its first batch, Lightning would repeat a part of the work after the last one.
            self.trainer.limit_val_batches = 0
            set_generators(self.resuming["before_fetch"] or self.generators)
            for callback in self.trainer.callbacks:
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self.trainer, self.trainer.lightning_module)

    def note_generators(self) -> None:
        """A batch is transferred before any callback sees it, and may be augmented on the way."""
        if self.transfers:
            self.before_fetch = get_generators()

    def _finish_resuming(self, saved: Mapping[str, Any]) -> None:
        trainer, self.resuming = self.trainer, None
        _state.end_restart(trainer)
        trainer.callback_metrics.update(saved["metrics"])
        self.metrics = dict(trainer.callback_metrics)
        for name, gradient in saved["gradients"].items():
            parameter = trainer.lightning_module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        set_generators(self.generators)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loaders = self._own_loaders()
        if self.resuming:
            for loader, position in zip(loaders, self.positions, strict=False):
                loader.load_state_dict(position)
            self._finish_resuming(self.resuming)
        for loader in loaders:
            # One that was made anew would repeat the order of the first epoch.
            loader.set_epoch(max(loader.epoch, trainer.current_epoch))
        self._between_epochs()

    def _between_epochs(self) -> None:
        self.mid_epoch = self.accumulating = False
        self.positions = [loader.state_dict() for loader in self._own_loaders()]
        self._count_step()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self.resuming:
            trainer.limit_val_batches = self.limit_val_batches
            if self.transfers and get_generators() != self.generators:
                warn(
                    "The generators could not be put back before the first batch was transferred, "
                    "because a hook of the module draws from them between batches. If the batch "
                    "transfer hooks draw too, this one batch differs from the uninterrupted run's."
                )
            self.partial_epoch = True
            self._finish_resuming(self.resuming)
        self._count_step()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.mid_epoch = True
        self.accumulating = trainer.global_step == self.stepped
        self.stepped = trainer.global_step
        # To learn where data of unknown length ends, Lightning fetches one batch ahead.
        ahead = trainer.num_training_batches == math.inf and not trainer.is_last_batch
        self.positions = [
            loader.state_dict(after=loader.batches_taken - ahead)
            if isinstance(loader, DataLoader)
            else loader.state_dict()
            for loader in self._loaders()
            if _is_stateful(loader)
        ]

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self.before_validation = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        before, now = self.before_validation, trainer.callback_metrics
        names = {name for name, value in now.items() if value is not before.get(name)}
        self.validated |= names
        self.scored = not self.accumulating
        if self.accumulating:  # the weights will have changed by the next save
            self.metrics |= {name: now[name] for name in names}

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stopping and not trainer.is_last_batch:
            # Lightning ends this epoch, but a longer run would not: save before it does.
            self._count_step()
            self.run.close()
            return
        if self.partial_epoch:
            self.partial_epoch = False
            self._warn_of_partial_averages()
        self.scored = True
        for loader in self._own_loaders():
            # Lightning counts the batches, and never asks for the one that would end the epoch.
            if loader.batch_index:
                loader.set_epoch(loader.epoch + 1)
        self.mid_epoch = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self.mid_epoch:
            self._between_epochs()
        self.run.close()

    def _warn_of_partial_averages(self) -> None:
        trainer = self.trainer
        watchers = [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]
        watchers += [each for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        for name in sorted({each.monitor for each in watchers} - self.validated):
            warn(
                f"{name} steers training, and Lightning does not save running averages. If it is "
                f"logged with on_epoch=True, its value for epoch {trainer.current_epoch} covers "
                "only the batches since the resume. A validation metric would be exact."
            )


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _inexact_loader(loader: object) -> str:
    effect = (
        "its position is restored, but not the random numbers that it draws while loading"
        if _is_stateful(loader)
        else "the rest of that epoch comes from the start of a new pass over the data, so some "
        "samples repeat and others are missed"
    )
    name = f"{type(loader).__module__}.{type(loader).__qualname__}"
    return (
        f"The training data comes from a {name}. After a resume in mid-epoch, {effect}. "
        "Use waypost.torch.DataLoader to resume exactly."
    )
