"""The objects beside the model whose attributes the hooks of a fit may change."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._attributes import Searched
from ..data._generators import generators_among, generators_in_code
from ..data._reach import reach
from ._packages import is_lightnings

NAMES = ("callbacks", "datamodule", "datasets", "globals")

# Those of the trainer that hooks are known to set.
_SETTINGS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
)


class Datasets:
    """Filled once the loaders are made. A training stream is its loader's to restore."""

    def fill(self, stage: str, loaders: list[Any]) -> None:
        for index, loader in enumerate(loaders):
            for name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                part = getattr(loader, name, None)
                if not isinstance(part, IterableDataset):
                    setattr(self, f"{stage}_{name}_{index}", part)
                elif stage == "val":
                    found = generators_among(reach(part, name, code=False))
                    setattr(self, f"val_generators_{index}", [each.value for each in found])


def entries(saver: Any, trainer: Any, datasets: Datasets) -> dict[str, Any]:
    others = ["_*", *(name for name in vars(trainer) if name not in _SETTINGS), "val_check_batch"]
    callbacks = {"Trainer": Searched(trainer, others, late=True)}
    for callback in trainer.callbacks:
        kind = type(callback)
        if callback is not saver and not is_lightnings(kind):
            name = kind.__name__
            while name in callbacks:
                name += "'"
            callbacks[name] = Searched(callback, _set_by(kind), late=True)
    found = {"callbacks": callbacks, "datasets": Searched(datasets, late=True, data=True)}
    code = [*trainer.lightning_module.modules(), *trainer.callbacks, trainer.datamodule]
    found["globals"] = Searched(generators_in_code(code), late=True)
    if (module := trainer.datamodule) is not None:
        streams = [name for name, part in vars(module).items() if isinstance(part, IterableDataset)]
        found["datamodule"] = Searched(module, [*streams, "trainer"], data=True)
    return found


def has_start_hooks(trainer: Any) -> bool:
    """Whether code of the script's runs between the opening of the run and the first batch."""
    hooks = [each.on_train_start for each in trainer.callbacks]
    hooks += [trainer.lightning_module.on_fit_start, trainer.lightning_module.on_train_start]
    return not all(is_lightnings(hook) for hook in hooks)


def _set_by(kind: type) -> Iterator[str]:
    """What Lightning's own classes keep on a subclass. Their ``state_dict`` has what matters."""
    yield from ("log", "log_dict")
    for base in kind.__mro__:
        if is_lightnings(base):
            for method in vars(base).values():
                method = method.fset if isinstance(method, property) else method
                if inspect.isfunction(method):
                    steps = dis.get_instructions(inspect.unwrap(method))
                    yield from (step.argval for step in steps if step.opname == "STORE_ATTR")
