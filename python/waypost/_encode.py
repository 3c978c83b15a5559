"""Walks live objects into an encoded tree."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from ._errors import UsageError
from ._inexact import Inexact
from ._kinds import kind_of
from ._nodes import AUTO, PLAIN, Node

T = TypeVar("T")

_MAX_DEPTH = 150


class Walk:
    """Where a walk over a tree stands, and what its kinds have worked out about the whole."""

    def __init__(self, root: object) -> None:
        self.root = root
        self.path: list[object] = []
        self._shared: dict[object, Any] = {}

    def where(self, *below: object) -> str:
        return "/".join(map(str, [*self.path, *below])) or "The state"

    def shared(self, make: Callable[["Walk"], T]) -> T:
        """What ``make`` gives for this walk, worked out once."""
        result: T | None = self._shared.get(make)
        if result is None:
            result = self._shared[make] = make(self)
        return result


class Encoder(Walk):
    is_target = False
    """Whether the tree only outlines what is to be filled."""
    training = False
    """Whether the walk is for a run that is open already."""

    def __init__(self, root: object, *, overlap: bool = False) -> None:
        super().__init__(root)
        self.overlap = overlap
        self.placement = AUTO
        self.inexact = Inexact(None)
        self.saved_by_kind: set[int] = set()
        """The ids of objects that another was saved as, such as the optimizer in a wrapper."""
        self.checks: list[Callable[[], str | None]] = []
        """Each names a deferred tensor that has changed since it was encoded, if one has."""

    def encode(self, value: object) -> Node:
        if type(value) in PLAIN:
            return value
        cls: type = type(value)
        kind = kind_of(cls)
        if kind is None:
            self.refuse(
                f"it is a {type(value).__qualname__}",
                "Leave it out, or give it state_dict and load_state_dict methods.",
            )
        return kind.encode(value, self)

    def child(self, key: object, value: object) -> Node:
        if type(value) in PLAIN:
            return value
        if len(self.path) >= _MAX_DEPTH:
            del self.path[8:]
            self.refuse(f"it contains itself, or is nested over {_MAX_DEPTH} levels deep")
        self.path.append(key)
        node = self.encode(value)
        self.path.pop()
        return node

    def items(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Node, Node]:
        return {self.child(key, key): self.child(key, value) for key, value in pairs}

    def sequence(self, values: Iterable[object]) -> list[Node]:
        return [self.child(index, value) for index, value in enumerate(values)]

    def note_stacked(self, arrays: list[Any], node: Node) -> None:
        """Is told of the arrays that were stacked into a node, and so never walked."""

    def refuse_later(self, cause: str) -> None:
        """For what can be saved but cannot resume exactly. Only a run minds, unless ``inexact``
        covers it, and it refuses as it opens or once the save has been taken."""

    def refuse(self, cause: str, advice: str = "") -> NoReturn:
        raise UsageError(f"{self.where()} cannot be saved: {cause}. {advice}".strip())
