"""Keras's kinds of state: variables, and the layers, optimizers and metrics that own them."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import keras

from .._containers import plan_same_names
from .._encode import Encoder, Walk
from .._kinds import Builder, Kind, Later
from .._nodes import Node, Tagged, untag
from .._restore import Restorer, Turn
from .._variables import plan_assignment

_OPTIMIZER = "slots"


def _restore_variable(live: Any, saved: Node, plan: Restorer) -> Later:
    return plan_assignment(live, live.dtype, tuple(live.shape), saved, plan)


def _named(owner: Any) -> dict[str, Any]:
    """Its variables by their paths. A layer's include the seed states, unlike its weights."""
    if isinstance(owner, keras.random.SeedGenerator):
        return {"state": owner.state}
    named, counts = {}, Counter[str]()
    for variable in {id(variable): variable for variable in owner.variables}.values():
        name = variable.path.removeprefix(f"{owner.name}/")
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = variable
    return named


def _unnumbered(names: Any) -> list[str]:
    return [re.sub(r"[_#]\d+", "", str(name)) for name in names]


def _encode_owner(owner: Any, walk: Encoder) -> Node:
    return walk.items(_named(owner).items())


def _restore_owner(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    named, items = _named(live), untag(saved)
    if items and not getattr(live, "built", True) and not named:
        plan.problem("is not built yet. Give it an Input, or call it on a batch before restoring")
        return lambda: live
    # Keras numbers layers by how many the process has made: dense_2 here may be dense there.
    renumbered = type(items) is dict and set(items) != set(named)
    if renumbered and _unnumbered(items) == _unnumbered(named):
        saved = dict(zip(named, items.values(), strict=True))
    plan_same_names(named, saved, plan)
    return lambda: live


class _Catalog(Encoder):
    """The variables in a state, by addresses that do not depend on Keras's numbered names."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk.root)
        self.variables: dict[str, Any] = {}
        self._variable_types: tuple[type, ...] = (keras.Variable,)
        self._owner_types: tuple[type, ...] = (Mapping, list, tuple)
        if tf := sys.modules.get("tensorflow"):
            self._variable_types += (tf.Variable,)
            self._owner_types += (tf.Module, tf.train.Checkpoint)
        self.encode(walk.root)
        self.addresses = {id(variable): name for name, variable in self.variables.items()}

    def encode(self, value: object) -> Node:
        if isinstance(value, self._variable_types):
            self.variables[self.where()] = value
        elif isinstance(value, keras.Layer):
            self.sequence(value.variables)
        elif isinstance(value, self._owner_types):
            super().encode(value)
        return None


def _trained_by(optimizer: Any) -> list[Any]:
    """Keras has no public name for this list. Without it, the user has to build the optimizer."""
    return list(getattr(optimizer, "_trainable_variables", []))


def _encode_optimizer(optimizer: Any, walk: Encoder) -> Node:
    addresses = walk.shared(_Catalog).addresses
    trained = [addresses.get(id(variable)) for variable in _trained_by(optimizer)]
    return Tagged(_OPTIMIZER, _encode_owner(optimizer, walk), trained if optimizer.built else None)


def _restore_optimizer(live: Any, saved: Node, plan: Restorer) -> Later:
    if not (plan.in_place and type(saved) is Tagged and saved.tag == _OPTIMIZER):
        return _restore_owner(live, saved, plan)
    if saved.detail is None:
        return (_restore_unbuilt if live.built else _restore_owner)(live, saved, plan)
    trained = [plan.shared(_Catalog).variables.get(address) for address in saved.detail]
    found = bool(trained) and all(variable is not None for variable in trained)
    if not live.built:
        if not found:
            plan.problem(
                "trains variables that are not in the state. Call its build(variables) first"
            )
            return lambda: live
        live.build(trained)
    here, there = list(map(id, _trained_by(live))), list(map(id, trained))
    if found and here != there and sorted(here) == sorted(there):
        plan.problem("was built with its variables in another order. Leave it unbuilt")
    return _restore_owner(live, saved, plan)


def _restore_unbuilt(live: Any, saved: Tagged, plan: Restorer) -> Later:
    """The checkpoint is from before the first step, so the slots go back to how they begin."""
    twin = type(live).from_config(live.get_config())
    _restore_owner(twin, saved, plan)

    def reset() -> None:
        twin.build(_trained_by(live))
        for variable, initial in zip(live.variables, twin.variables, strict=True):
            variable.assign(initial)

    plan.then(Turn.OPTIMIZERS, reset)
    return lambda: live


def kind_of(cls: type) -> Kind | None:
    if not hasattr(keras, "Variable"):  # Keras 2
        return None
    if issubclass(cls, keras.Variable):
        return Kind(lambda live, walk: walk.encode(live.value), _restore_variable)
    if issubclass(cls, keras.Optimizer):
        return Kind(_encode_optimizer, _restore_optimizer)
    owners = (keras.Layer, keras.Metric, keras.random.SeedGenerator)
    return Kind(_encode_owner, _restore_owner) if issubclass(cls, owners) else None


BUILDERS: dict[str, Builder] = {}
