"""What a Lightning checkpoint holds besides the model, the optimizers and the schedulers."""

from collections.abc import Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import CombinedLoader


def flatten(loaders: Any) -> Iterator[Any]:
    """The loaders in any nesting that Lightning accepts, in Lightning's order."""
    if loaders is not None:
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
        yield from combined.flattened


def _loops(trainer: Any, mid_epoch: bool) -> dict[str, Any]:
    """The counters, with the batch or epoch that is about to begin taken back."""
    loop = trainer.fit_loop.state_dict()
    loop["state_dict"].pop("combined_loader", None)
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    for span in ("total", "current"):
        if mid_epoch:
            batches[span] = dict.fromkeys(batches[span], batches[span]["completed"])
            batches["is_last_batch"] = False
            epochs[span]["processed"] = epochs[span]["completed"]
        else:
            epochs[span]["ready"] = epochs[span]["started"]
    return {"fit_loop": loop}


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


def dump(trainer: Any, mid_epoch: bool) -> dict[str, Any]:
    """Lightning's checkpoint dict, as its ``on_save_checkpoint`` hooks leave it."""
    module, held = trainer.lightning_module, _held_by_the_run(trainer)
    weights = dict(held["state_dict"])
    callbacks = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    checkpoint = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": pl.__version__,
        "loops": _loops(trainer, mid_epoch),
        "callbacks": {key: state for key, state in callbacks.items() if state},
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


def load(trainer: Any, saved: Mapping[str, Any], positions: list[Any]) -> None:
    """Lightning gives the positions to the loaders once it has made them."""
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
    loop = checkpoint["loops"]["fit_loop"]
    loop["state_dict"]["combined_loader"] = positions
    trainer.fit_loop.load_state_dict(loop)
    # Reading estimated_stepping_batches has made them already, and Lightning would keep those.
    trainer.fit_loop._combined_loader = None


def end_restart(trainer: Any) -> None:
    """While it counts as restarting, Lightning skips plateau schedulers and reuses an iterator."""
    epochs = trainer.fit_loop
    for loop in (epochs, epochs.epoch_loop, epochs.epoch_loop.val_loop):
        loop.on_iteration_done()
