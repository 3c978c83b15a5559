"""Flax NNX: modules, optimizers, ``Rngs`` and variables, which are filled in place."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from .._attributes import ABSENT, Attributes
from .._kinds import Framework, Kind, Later
from .._nodes import PLAIN, Node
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


class _Flags(Attributes):
    """The plain attributes of a module and of those in it, such as what ``eval`` sets."""

    def _places(self, live: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
        for path, node in nnx.iter_graph(live):
            for name in vars(node) if isinstance(node, nnx.Module) else ():
                yield "/".join(map(str, (*path, name))), vars(node), name

    def read(self, live: Any) -> dict[str, Any]:
        places = self._places(live)
        return {key: own[name] for key, own, name in places if type(own[name]) in PLAIN}

    def write(self, live: Any, name: str, value: Any) -> None:
        for key, own, attribute in self._places(live):
            if key == name and value is not ABSENT:
                own[attribute] = value

    def can_make(self, cls: type) -> bool:
        return False


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, nnx.Variable):
        return Kind(lambda live, walk: walk.encode(live.get_raw_value()), _restore_variable)
    if issubclass(cls, getattr(nnx, "Pytree", nnx.Module)):
        return Kind(
            lambda live, walk: walk.encode(nnx.state(live)), _restore_object, attributes=_Flags()
        )
    return None


FRAMEWORK = Framework(kind_of)
