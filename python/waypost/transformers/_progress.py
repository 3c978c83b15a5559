"""The ``trainer`` entry: what training has changed in the trainer and in its callbacks."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch.utils.data import Dataset, IterableDataset
from transformers.trainer_callback import ExportableState

from .._attributes import Searched
from ..data._generators import generators_in_code
from . import _internals

# The fields of TrainerState that training changes. The others follow the present arguments.
STATE_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


def callbacks_by_name(trainer: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        while name in named:
            name += "'"
        named[name] = callback
    return named


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in ("transformers", "waypost")


def any_handles(trainer: Any, event: str) -> bool:
    """Whether a callback runs code from outside transformers at this event."""
    return any(_is_users(getattr(each, event)) for each in trainer.callback_handler.callbacks)


def searched_entries(trainer: Any) -> dict[str, Any]:
    """The search begins after ``on_train_begin``, so what that sets up counts as the script's."""
    callbacks = {
        name: Searched(callback, _exported(callback), late=True)
        for name, callback in callbacks_by_name(trainer).items()
        if _is_users(type(callback))
    }
    # A callback may change these, as for a curriculum. A stream is its loader's to restore.
    dataset = trainer.train_dataset
    is_indexed = isinstance(dataset, Dataset) and not isinstance(dataset, IterableDataset)
    data = SimpleNamespace(collator=trainer.data_collator, train=dataset if is_indexed else None)
    code = [trainer, *trainer.model.modules(), *trainer.callback_handler.callbacks]
    return {
        "globals": Searched(generators_in_code(code), late=True),
        "attributes": Searched(trainer, _internals.NOT_SEARCHED, late=True),
        "callbacks": callbacks,
        "datasets": Searched(data, late=True, data=True),
    }


def _exported(callback: Any) -> dict[str, Any]:
    return callback.state().get("attributes", {}) if isinstance(callback, ExportableState) else {}


class Progress:
    """The Trainer makes its state anew after the run has opened, so a restore has two halves."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.saved: Mapping[str, Any] = {}
        self.mid_epoch = False
        self.steps_per_epoch: int | None = None
        self.epoch_began: dict[str, Any] | None = None
        """What ``on_epoch_begin`` saw, if a callback has that method."""

    def state_dict(self) -> dict[str, Any]:
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        return {
            "state": {name: getattr(trainer.state, name) for name in STATE_FIELDS},
            "flos": trainer.current_flos,
            "loss": _internals.unlogged_loss(trainer),
            "mid_epoch": self.mid_epoch,
            "steps_per_epoch": self.steps_per_epoch,
            "epoch_began": self.epoch_began,
            "scaler": scaler.state_dict() if scaler else None,
            "callbacks": {
                name: exported
                for name, callback in callbacks_by_name(trainer).items()
                if (exported := _exported(callback))
            },
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.saved = saved

    def restore_trainer(self) -> None:
        trainer, saved = self.trainer, self.saved
        vars(trainer.state).update({"epoch": 0, "global_step": 0}, **saved.get("state", {}))
        trainer.state.log_history = list(trainer.state.log_history)
        trainer.current_flos = saved.get("flos", 0)
        if saved.get("scaler") and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        _internals.resume_counters(trainer, saved.get("loss"))

    def restore_callbacks(self) -> None:
        for name, callback in callbacks_by_name(self.trainer).items():
            for attribute, value in self.saved.get("callbacks", {}).get(name, {}).items():
                setattr(callback, attribute, value)
