"""The objects beside the model whose attributes the hooks of a fit may change."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._attributes import Searched
from ._packages import package_of

NAMES = ("callbacks", "datamodule", "datasets")


class Datasets:
    """Filled once the loaders are made. A stream's attributes are its loader's to restore."""

    def fill(self, loaders: list[Any]) -> None:
        for index, loader in enumerate(loaders):
            for name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                part = getattr(loader, name, None)
                if not isinstance(part, IterableDataset):
                    setattr(self, f"{name}_{index}", part)


def entries(saver: Any, trainer: Any, datasets: Datasets) -> dict[str, Any]:
    package, callbacks = package_of(trainer).__name__, dict[str, Searched]()
    for callback in trainer.callbacks:
        kind = type(callback)
        if callback is not saver and not kind.__module__.startswith(f"{package}."):
            name = kind.__name__
            while name in callbacks:
                name += "'"
            callbacks[name] = Searched(callback, _set_by(package, kind), late=True)
    found = {"callbacks": callbacks, "datasets": Searched(datasets, late=True, data=True)}
    if (module := trainer.datamodule) is not None:
        streams = [name for name, part in vars(module).items() if isinstance(part, IterableDataset)]
        found["datamodule"] = Searched(module, [*streams, "trainer"], data=True)
    return found


def _set_by(package: str, kind: type) -> Iterator[str]:
    """What Lightning's own classes keep on a subclass. Their ``state_dict`` has what matters."""
    yield from ("log", "log_dict")
    for base in kind.__mro__:
        if base.__module__.startswith(f"{package}."):
            for method in vars(base).values():
                method = method.fset if isinstance(method, property) else method
                if inspect.isfunction(method):
                    steps = dis.get_instructions(inspect.unwrap(method))
                    yield from (step.argval for step in steps if step.opname == "STORE_ATTR")
