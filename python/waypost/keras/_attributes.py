"""How Keras's layers, optimizers and callbacks are searched for what training changed.

Keras keeps much on them for its own ends, so only the names that users choose count: the
arguments of a constructor, and what the code of a subclass mentions.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any

import keras
import numpy as np

from .._attributes import ABSENT, Searched
from .._nodes import PLAIN
from .._variables import Group
from ..search.snapshots import is_clock_reading
from . import _internals
from ._arrays import leaves

RATE = "learning_rate"

_KERAS_OWN = frozenset(
    {"built", "compiled", "dtype", "history", "inputs", "loss", "name", "optimizer", "outputs"}
    | {"seed", "stop_training", "train_function", "training"}
    | {"_model", "min_delta", "monitor_op", "params"}
)


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _code_names(inner)


@cache
def _names(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    """Those that the user's classes mention, and the arguments of Keras's."""
    mentioned: set[str] = set()
    arguments: set[str] = set()
    for base in cls.__mro__:
        is_users = base.__module__.partition(".")[0] not in ("keras", "tensorflow", "torch")
        for name, member in vars(base).items():
            function = getattr(member, "fget", member)
            if not inspect.isfunction(function):
                continue
            if is_users:
                mentioned.update(_code_names(inspect.unwrap(function).__code__))
            elif name == "__init__":
                arguments.update(inspect.signature(function).parameters)
    return frozenset(mentioned - _KERAS_OWN), frozenset(arguments - _KERAS_OWN)


def _is_structure(value: Any) -> bool:
    """Whether it holds a part of a model, or a tensor that tracing left behind."""
    parts = (keras.Layer, keras.Metric, keras.KerasTensor, _internals.Variable)
    traces = keras.backend.backend() != "torch"
    return any(
        isinstance(leaf, (*parts, keras.random.SeedGenerator))
        or getattr(leaf, "is_meta", False) is True
        or (traces and keras.ops.is_tensor(leaf) and not hasattr(leaf, "assign"))
        for leaf in leaves(value)
        if type(leaf) not in PLAIN
    )


def by_label(objects: Iterable[Any], names: Iterable[str]) -> dict[str, Any]:
    """The second ``dense`` is ``dense#2``."""
    labelled, counts = {}, Counter[str]()
    for each, name in zip(objects, names, strict=True):
        counts[name] += 1
        labelled[name if counts[name] == 1 else f"{name}#{counts[name]}"] = each
    return labelled


class _Own(Group):
    def read_one(self, one: Any) -> dict[str, Any]:
        cls: type = type(one)
        mentioned, arguments = _names(cls)
        return {
            name: None if _is_structure(value) else value
            for name, value in vars(one).items()
            if name in mentioned or (name in arguments and type(value) in PLAIN)
        }

    def write_one(self, one: Any, name: str, value: Any) -> None:
        if not _is_structure(vars(one).get(name)):
            super().write_one(one, name, value)


def _carried(layer: Any) -> dict[str, Any]:
    """What a stateful RNN takes from batch to batch. Keras leaves it out of ``variables``."""
    states = layer.states if isinstance(layer, keras.layers.RNN) and layer.stateful else None
    return {f"state {number}": each for number, each in enumerate(leaves(states))}


def _host(variable: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(variable))


class _Layers(_Own):
    _FLAGS = ("trainable", "weights with another flag")

    def group(self, live: Any) -> Mapping[str, Any]:
        inner = _internals.layers_of(live)[1:]
        return {"": live} | by_label(inner, (re.sub(r"_\d+$|\.", "", x.name) for x in inner))

    def _flags(self, layer: Any) -> dict[str, Any]:
        return dict(zip(self._FLAGS, _internals.trainable_flags(layer), strict=True))

    def read_one(self, one: Any) -> dict[str, Any]:
        carried = {name: _host(each).tobytes() for name, each in _carried(one).items()}
        return super().read_one(one) | self._flags(one) | carried

    def write_one(self, one: Any, name: str, value: Any) -> None:
        if (state := _carried(one).get(name)) is not None:
            like = _host(state)
            if isinstance(value, bytes) and len(value) == like.nbytes:  # the same batch size
                state.assign(np.frombuffer(value, like.dtype).reshape(like.shape).copy())
        elif name not in self._FLAGS:
            super().write_one(one, name, value)
        elif value is not ABSENT:
            _internals.set_trainable_flags(one, *(self._flags(one) | {name: value}).values())


class _Optimizer(_Own):
    def group(self, live: Any) -> Mapping[str, Any]:
        rate = _internals.learning_rate(live)
        return {"": live, "schedule": rate} if isinstance(rate, _SCHEDULES) else {"": live}

    def read_one(self, one: Any) -> dict[str, Any]:
        rate = _internals.learning_rate(one)
        if not isinstance(rate, _internals.Variable):
            return super().read_one(one)
        # The shortest number that gives the same bits, which is the one in the script.
        return super().read_one(one) | {RATE: float(str(np.asarray(rate.numpy())[()]))}

    def write_one(self, one: Any, name: str, value: Any) -> None:
        rate = _internals.learning_rate(one)
        if name != RATE or rate is None:
            super().write_one(one, name, value)
        elif isinstance(rate, _internals.Variable) and value is not ABSENT:
            rate.assign(value)

    def settings(self, live: Any) -> Iterable[str]:
        return self.read(live).keys() & {RATE}


class CallbackMemory(_Own, Searched):
    """An entry for the callbacks of a ``fit``, which come after the run has opened."""

    def __init__(
        self, callbacks: dict[str, Any], clocks: set[tuple[int, str]], *, late: bool = False
    ) -> None:
        Searched.__init__(self, self, late=late)
        self.callbacks, self.clocks = callbacks, clocks

    def leave_out_clocks(self) -> None:
        """When ``fit`` began is this process's own, as a time limit must begin again."""
        for callback in self.callbacks.values():
            names = [name for name, value in vars(callback).items() if is_clock_reading(value)]
            self.clocks.update((id(callback), name) for name in names)

    def group(self, live: Any) -> Mapping[str, Any]:
        return self.callbacks

    def read_one(self, one: Any) -> dict[str, Any]:
        memory = {k: v for k, v in vars(one).items() if k in _internals.CALLBACK_MEMORY}
        found = {"(mode)": _internals.monitor_mode(one), **super().read_one(one), **memory}
        return {name: None if (id(one), name) in self.clocks else v for name, v in found.items()}

    def write_one(self, one: Any, name: str, value: Any) -> None:
        if name == "(mode)":
            if value in ("min", "max"):
                _internals.settle_monitor(one, value)
        elif (id(one), name) not in self.clocks:
            super().write_one(one, name, value)


_SCHEDULES = keras.optimizers.schedules.LearningRateSchedule
LAYERS, OPTIMIZER = _Layers(), _Optimizer()
