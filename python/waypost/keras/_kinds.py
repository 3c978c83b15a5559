"""Keras's kinds of state: variables, and the layers, optimizers and metrics that own them."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from .._containers import plan_same_names
from .._encode import Encoder, Walk
from .._kinds import Framework, Kind, Later
from .._nodes import Node, Tagged, untag
from .._restore import Restorer, Turn
from .._variables import plan_assignment, scale_rates
from ..search.recall import Recall
from . import _building
from ._attributes import LAYERS, OPTIMIZER, RATE, by_label
from ._internals import Variable, global_seeds, set_global_seeds, trained_by

_OPTIMIZER = "slots"
_LAYER = "layer"


def _restore_variable(live: Any, saved: Node, plan: Restorer) -> Later:
    # A backend may stand another dtype in for one that it lacks.
    dtype = keras.backend.standardize_dtype(live.value.dtype)
    return plan_assignment(live, dtype, tuple(live.shape), saved, plan)


def _named(owner: Any) -> dict[str, Any]:
    """Its variables by their paths. A layer's include the seed states, unlike its weights."""
    if isinstance(owner, keras.random.SeedGenerator):
        return {"state": owner.state}
    variables = {id(variable): variable for variable in owner.variables}.values()
    return by_label(variables, (each.path.removeprefix(f"{owner.name}/") for each in variables))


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


def _encode_layer(layer: Any, walk: Encoder) -> Node:
    return Tagged(_LAYER, _encode_owner(layer, walk), _building.recipe(layer))


def _restore_layer(live: Any, saved: Node, plan: Restorer) -> Later:
    is_ours = type(saved) is Tagged and saved.tag == _LAYER
    if plan.in_place and is_ours and len(_named(live)) < len(saved.value):
        _building.build(live, saved.detail)
    return _restore_owner(live, saved, plan)


class _Catalog(Encoder):
    """The variables in a state, by addresses that do not depend on Keras's numbered names."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk.root)
        self.variables: dict[str, Any] = {}
        self._variable_types: tuple[type, ...] = (Variable,)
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


def _encode_optimizer(optimizer: Any, walk: Encoder) -> Node:
    addresses = walk.shared(_Catalog).addresses
    trained = [addresses.get(id(variable)) for variable in trained_by(optimizer)]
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
    here, there = list(map(id, trained_by(live))), list(map(id, trained))
    if found and here != there and sorted(here) == sorted(there):
        plan.problem("was built with its variables in another order. Leave it unbuilt")
    return _restore_owner(live, saved, plan)


def _restore_unbuilt(live: Any, saved: Tagged, plan: Restorer) -> Later:
    """The checkpoint is from before the first step, so the slots go back to how they begin."""
    twin = type(live).from_config(live.get_config())
    _restore_owner(twin, saved, plan)

    def reset() -> None:
        twin.build(trained_by(live))
        for variable, initial in zip(live.variables, twin.variables, strict=True):
            variable.assign(initial)

    plan.then(Turn.OPTIMIZERS, reset)
    return lambda: live


def settle_edits(recall: Recall) -> None:
    scale_rates(recall, lambda edit: edit.owner.view is OPTIMIZER and edit.name == RATE)


def capture_globals() -> dict[str, Node]:
    seeds = global_seeds()
    return {"keras": seeds and seeds.state.numpy().tolist()}


def restore_globals(states: dict[str, Node]) -> None:
    if states.get("keras"):
        set_global_seeds(global_seeds() or keras.random.SeedGenerator(0))
        global_seeds().state.assign(np.array(states["keras"], global_seeds().state.dtype))
    elif "keras" in states:
        set_global_seeds(None)


def kind_of(cls: type) -> Kind | None:
    owner = Kind(_encode_owner, _restore_owner)
    table = [
        (Variable, Kind(lambda live, walk: walk.encode(live.value), _restore_variable)),
        (keras.Optimizer, Kind(_encode_optimizer, _restore_optimizer, attributes=OPTIMIZER)),
        (keras.Layer, Kind(_encode_layer, _restore_layer, attributes=LAYERS)),
        (keras.Metric, owner),
        (keras.random.SeedGenerator, owner),
    ]
    return next((kind for base, kind in table if issubclass(cls, base)), None)


FRAMEWORK = Framework(
    kind_of,
    capture_globals=capture_globals,
    restore_globals=restore_globals,
    settle_edits=settle_edits,
)
