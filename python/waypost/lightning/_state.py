"""What a Lightning checkpoint holds besides the model, the optimizers and the schedulers."""

from collections.abc import Callable, Mapping
from typing import Any

from .._files import load as load_tree
from .._load_into import load_into
from ._internals import Loops
from ._packages import callbacks, package_of


class Slot:
    """An entry for what can go back only once Lightning has reached the place of the save."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self.saved: Any = None

    def state_dict(self) -> Any:
        return self._read()

    def load_state_dict(self, saved: Any) -> None:
        self.saved = saved


def _held_by_the_run(trainer: Any) -> dict[str, Any]:
    """The parts that hooks may look at, but that need no second copy."""
    return {
        "state_dict": trainer.lightning_module.state_dict(),
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        "hyper_parameters": dict(trainer.lightning_module.hparams),
    }


def _plugins(trainer: Any) -> dict[str, Any]:
    parts = (trainer.precision_plugin, trainer.datamodule)
    return {type(part).__qualname__: part for part in parts if part is not None}


def dump(loops: Loops) -> dict[str, Any]:
    """Lightning's checkpoint dict, as its ``on_save_checkpoint`` hooks leave it."""
    trainer = loops.trainer
    module, held = trainer.lightning_module, _held_by_the_run(trainer)
    weights = dict(held["state_dict"])
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    for averager in callbacks(trainer, "StochasticWeightAveraging"):
        # In older releases of torch, its scheduler's state holds a function.
        (states[averager.state_key]["scheduler_state"] or {}).pop("anneal_func", None)
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": package_of(trainer).__version__,
        "loops": {"fit_loop": loops.counters()},
        "callbacks": {key: state for key, state in states.items() if state},
        **{name: part.state_dict() for name, part in _plugins(trainer).items()},
        **held,
    }
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    # Weight averaging puts other tensors in place of the model's.
    if any(
        value is not weights.get(key) for key, value in checkpoint.get("state_dict", {}).items()
    ):
        del held["state_dict"]
    return {key: value for key, value in checkpoint.items() if key not in held}


def load(loops: Loops, saved: Mapping[str, Any]) -> None:
    trainer = loops.trainer
    module, checkpoint = trainer.lightning_module, {**_held_by_the_run(trainer), **saved}
    module.on_load_checkpoint(checkpoint)
    for name, part in _plugins(trainer).items():
        if checkpoint.get(name):
            part.load_state_dict(checkpoint[name])
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
    for callback in trainer.callbacks:
        if state := checkpoint["callbacks"].get(callback.state_key):
            callback.load_state_dict(state)
    loops.set_counters(checkpoint["loops"]["fit_loop"])


def load_weights(module: Any, path: str) -> None:
    """As Lightning loads a file of its own for testing: with the average, where there is one."""
    load_into(module, path, subtree="model")
    checkpoint = {**_held_by_the_run(module.trainer), **load_tree(path)["trainer"]["checkpoint"]}
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
