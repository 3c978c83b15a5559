"""Objects with ``state_dict`` and ``load_state_dict``, and ``PerRank``."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ._attributes import stateful_view
from ._encode import Encoder
from ._kinds import Framework, Kind, Later, Role, find_class
from ._nodes import OWN, Node, Tagged
from ._restore import Restorer, Turn

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """State that each rank has its own of. Read and assign ``value``.

    Values that differ are found without it too, by comparing them at each save.
    """

    __module__ = "waypost"

    value: T


def _encode_per_rank(wrapper: PerRank[Any], walk: Encoder) -> Node:
    before, walk.placement = walk.placement, OWN
    node = walk.encode(wrapper.value)
    walk.placement = before
    return node


def _restore_per_rank(wrapper: PerRank[Any], saved: Node, plan: Restorer) -> Later:
    later = plan.into(wrapper.value, saved)

    def finish() -> PerRank[Any]:
        wrapper.value = later()
        return wrapper

    return finish


def refuses_pickled(saved: Node, plan: Restorer) -> bool:
    """``torch.save`` of the object itself gives its attributes, which only look like its state."""
    is_record = type(saved) is Tagged and saved.tag == "record"
    if is_record and hasattr(find_class(saved.detail), "load_state_dict"):
        plan.problem(
            f"is a whole pickled {saved.detail} in the checkpoint: "
            "load that with torch, and save its state_dict() instead"
        )
        return True
    return False


def _encode_stateful(live: Any, walk: Encoder) -> Node:
    return walk.encode(live.state_dict())


def restore_stateful(live: Any, saved: Node, plan: Restorer) -> Later:
    """The object gets new tensors: what its ``state_dict`` returns may alias anything."""
    if refuses_pickled(saved, plan):
        return lambda: live
    try:
        pattern = live.state_dict()
    except Exception:  # some objects have no state to give until they are loaded or used
        pattern = None
    later = plan.like(pattern, saved)
    plan.then(Turn.OTHERS, lambda: live.load_state_dict(later()))
    return lambda: live


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, PerRank):
        return Kind(_encode_per_rank, _restore_per_rank, Role.CONTAINER)
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return Kind(_encode_stateful, restore_stateful, attributes=stateful_view(cls))
    return None


FRAMEWORK = Framework(kind_of)
