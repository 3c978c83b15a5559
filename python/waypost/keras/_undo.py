"""Takes back what callbacks do when a resumed ``fit`` begins its training, or an epoch, again."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._attributes import Attributes, Searched
from .._run import Run
from ._attributes import LAYERS, OPTIMIZER
from ._internals import trained_by
from ._progress import assign, values_of


class _AttributesOnly(Searched):
    """Spares the variables their way over the disk."""

    def __init__(self, target: Any, view: Attributes) -> None:
        super().__init__(target)
        self._view = view

    def read(self, live: Any) -> dict[str, Any]:
        return self._view.read(live)

    def write(self, live: Any, name: str, value: Any) -> None:
        self._view.write(live, name, value)


def _views(model: Any) -> dict[str, _AttributesOnly]:
    return {
        "model": _AttributesOnly(model, LAYERS),
        "optimizer": _AttributesOnly(model.optimizer, OPTIMIZER),
    }


@contextmanager
def attributes_kept(model: Any) -> Iterator[None]:
    before = [(view, view.read(view.target)) for view in _views(model).values()]
    yield
    for view, values in before:
        for name, value in view.read(view.target).items():
            if values.get(name, value) is not value:
                view.write(view.target, name, values[name])


@contextmanager
def undone(model: Any, entries: dict[str, Any], inexact: list[str]) -> Iterator[None]:
    """For the model and its optimizer, the global generators, and these entries."""
    optimizer, state = model.optimizer, _views(model) | entries
    values = values_of([*model.variables, *optimizer.variables])
    state["fit"] = np.zeros(1)  # a run refuses a state with no tensor
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(folder, state, inexact=inexact, group=False, signals=False) as scratch,
    ):
        scratch.save()
        yield
        scratch.restore()
    if optimizer.built and not model.optimizer.built:  # a callback has compiled it anew
        model.optimizer.build(trained_by(optimizer))
    assign([*model.variables, *model.optimizer.variables], values)
    entries.update((name, state[name]) for name in entries)
