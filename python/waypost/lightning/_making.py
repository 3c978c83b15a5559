"""Calls ``train_dataloader`` and ``val_dataloader`` in a resume as they were called before it."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._driver import get_generators, set_generators
from .._errors import UnsupportedError
from .._inexact import Inexact
from ..data._reach import reach
from ._internals import STAGES, Loops
from ._packages import flatten

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Making:
    def __init__(self, loops: Loops, inexact: Inexact) -> None:
        self.loops, self.inexact = loops, inexact
        # For each stage, what its last call may have depended on.
        self.calls: dict[str, Any] = {}
        self._first_values: dict[str, dict[str, Any]] = {}
        # Those that the source of the training loaders held after its last call.
        self._datasets: Mapping[str, Any] | None = None
        self._first_limits = self._limits()
        for stage in STAGES:
            loops.wrap(f"ask for {stage}", partial(self._ask, stage))

    def _limits(self) -> dict[str, Any]:
        names = [f"limit_{stage}_batches" for stage in STAGES]
        return {name: getattr(self.loops.trainer, name) for name in names}

    def note_first_values(self) -> None:
        """Before the first call, and before the run restores any attribute."""
        for stage in STAGES:
            self._first_values.setdefault(stage, _plain_values(self.loops.source(stage)))

    def _ask(self, stage: str, method: Callable[[], Any]) -> Any:
        self.note_first_values()
        source = self.loops.source(stage)
        self.calls[stage] = {
            "counters": self.loops.counters(),
            "limits": changed(self._first_limits, self._limits()),
            "generators": get_generators(),
            "values": changed(self._first_values[stage], _plain_values(source)),
        }
        with ExitStack() as hooks:
            if stage == "train" and not self.inexact.covers("data"):
                for layer in filter(_trains, self.loops.trainer.lightning_module.modules()):
                    hooks.enter_context(layer.register_forward_pre_hook(_refuse_use_of_weights))
            before, loaders = _datasets(source), method()
        if stage == "train" and not self.inexact.covers("data"):
            self._refuse_replaced(before, loaders)
            self._datasets = _datasets(source)
        return loaders

    def _refuse_replaced(self, datasets: Mapping[str, Any], loaders: Any) -> None:
        """A dataset is not saved, so a resume would have the one that the script starts with."""
        last = datasets if self._datasets is None else self._datasets
        if replaced := {
            id(new): name for name, new in datasets.items() if new is not last.get(name)
        }:
            used = [getattr(each, "dataset", None) for each in flatten(self.loops.trainer, loaders)]
            for part in reach(used, "", code=False):
                if name := replaced.get(id(part.value)):
                    raise UnsupportedError(
                        f"A hook has replaced the dataset {name}, and a resume would not have the "
                        "new one. Keep what it is made from, such as its indices, in an attribute "
                        'and make it in train_dataloader, or pass inexact="data".'
                    )

    def repeat(self, calls: Mapping[str, Any]) -> None:
        loops, counters = self.loops, self.loops.counters()
        for stage, call in calls.items():
            values = self._first_values[stage] | call["values"]
            loops.set_counters(call["counters"])
            set_generators(call["generators"])
            with _lent(loops.source(stage), values), _lent(loops.trainer, call["limits"]):
                loops.make_loaders(stage)
        loops.set_counters(counters)


@contextmanager
def _lent(owner: Any, values: Mapping[str, Any]) -> Iterator[None]:
    attributes = getattr(owner, "__dict__", {})
    before = {name: value for name, value in attributes.items() if name in values}
    attributes.update(copy.deepcopy(values))
    yield
    attributes.update(before)


def _datasets(source: Any) -> dict[str, Any]:
    held = getattr(source, "__dict__", {})
    return {name: value for name, value in held.items() if isinstance(value, Dataset)}


def _trains(layer: torch.nn.Module) -> bool:
    takes_hooks = not isinstance(layer, torch.jit.ScriptModule)
    return takes_hooks and any(each.requires_grad for each in layer.parameters(recurse=False))


def _refuse_use_of_weights(layer: torch.nn.Module, inputs: Any) -> None:
    raise UnsupportedError(
        "train_dataloader runs the model, whose weights will be others when a resume calls it "
        "again. Compute that in a hook such as on_train_epoch_end and keep it in an attribute, or "
        'pass inexact="data".'
    )


def changed(first: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if value != first.get(name)}


def _plain_values(source: Any) -> dict[str, Any]:
    """Copies of its numbers, text and generators. Flags are left out: they guard lazy set-up."""

    def is_plain(value: Any) -> bool:
        items = value if type(value) in (list, tuple, set) else [value]
        return all(type(item) in (int, float, str) for item in items)

    return {
        name: copy.deepcopy(value) if isinstance(value, _GENERATORS) else copy.copy(value)
        for name, value in getattr(source, "__dict__", {}).items()
        if is_plain(value) or isinstance(value, _GENERATORS)
    }
