"""Flax NNX: modules, optimizers, ``Rngs`` and variables, which are filled in place."""

from typing import Any

from flax import nnx

from .._kinds import Builder, Kind, Later
from .._nodes import Node
from .._restore import Restorer, Turn
from ._trees import nodes_being_rebuilt


def _restore_variable(live: Any, saved: Node, plan: Restorer) -> Later:
    # A State shares its variables with the module that it came from, and may have left it behind.
    in_place = plan.in_place and not plan.shared(nodes_being_rebuilt)
    replaced = plan.replaced_arrays
    later = plan.into(live.get_raw_value(), saved)
    plan.replaced_arrays = replaced + (not in_place)

    def finish() -> Any:
        variable = live if in_place else live.replace()
        variable.set_raw_value(later())
        return variable

    return finish


def _restore_object(live: Any, saved: Node, plan: Restorer) -> Later:
    in_place = plan.in_place and not plan.shared(nodes_being_rebuilt)
    replaced = plan.replaced_arrays
    later = plan.into(nnx.state(live), saved)
    if not in_place:
        return lambda: nnx.merge(nnx.graphdef(live), later())
    plan.replaced_arrays = replaced
    plan.then(Turn.MODULES, lambda: nnx.update(live, later()))
    return lambda: live


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, nnx.Variable):
        return Kind(lambda live, walk: walk.encode(live.get_raw_value()), _restore_variable)
    if issubclass(cls, getattr(nnx, "Pytree", nnx.Module)):
        return Kind(lambda live, walk: walk.encode(nnx.state(live)), _restore_object)
    return None


BUILDERS: dict[str, Builder] = {}
