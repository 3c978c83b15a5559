"""What passes between Python and the extension.

An encoded tree is made of None, bool, int, float, str, bytes, list, tuple and dict, and of the
classes here. A tensor is a ``View`` on its way to a file, and a ``Stored`` on its way back.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

from ._urls import path_or_url

Node: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

# The flags and placements of wp_tensor. FRESH marks memory that was just allocated to read into.
FROZEN, DEFERRED, INDIRECT, SPARE, FRESH = 1, 2, 4, 8, 1 << 16
AUTO, REPLICATED, SHARDED, OWN = range(4)

PLAIN = frozenset([type(None), bool, int, float, str, bytes])


@dataclass(slots=True, eq=False)
class Tagged:
    """A node that stands for a type which the format itself does not know."""

    tag: str
    value: Node
    detail: Node = None


KEEP: Node = object()
"""Stands in a saved tree where the live value is to stay as it is."""


class Members(tuple[Node, ...]):
    """A set's members, in an order that is the same in every process."""

    __slots__ = ()


class Lane(Protocol):
    """Where a device copies while the host goes on."""

    def queueing(self) -> AbstractContextManager[None]:
        """The copies that begin in here come after all that the device has been given so far."""

    def wait(self) -> None: ...


class Mover(Protocol):
    """Copies boxes of a tensor that C cannot address. ``host`` holds the box in C order.

    It may also have a ``lane`` and a ``fingerprint``, for ``waypost._transfers``.
    """

    def fetch(self, start: Shape, shape: Shape, host: memoryview) -> None: ...

    def store(self, start: Shape, shape: Shape, host: memoryview) -> None: ...

    def settle(self) -> None:
        """Waits until the copies that were begun are complete."""


class View(NamedTuple):
    """A live tensor. ``source`` is a buffer, a DLPack capsule or, if INDIRECT, a ``Mover``."""

    source: object
    dtype: str
    shape: Shape
    strides: Shape | None = None  # in elements; a buffer brings its own
    flags: int = 0
    placement: int = AUTO
    full_shape: Shape | None = None
    start: Shape | None = None


@dataclass(slots=True, frozen=True)
class Stored:
    """A tensor in a file, not yet read."""

    index: int
    name: str
    dtype: str
    shape: Shape
    order: Shape | None  # its dimensions from slowest to fastest, unless that was C order
    nbytes: int
    stored_as: int


@dataclass(frozen=True)
class Checkpoint:
    """One committed checkpoint. It can be passed wherever a path can."""

    __module__ = "waypost"

    step: int
    path: Path
    time: float = field(repr=False)
    """Seconds since 1970."""
    metrics: dict[str, float] = field(compare=False)
    commit: int = field(repr=False)
    world_size: int = field(repr=False)
    size_bytes: int = field(repr=False)
    new_bytes: int = field(repr=False)
    """Less the files that are links to an earlier checkpoint's."""
    pinned: bool = field(repr=False, compare=False)
    damage: str | None = field(repr=False, compare=False)
    """What is known to be wrong without reading every byte."""
    reason: str = field(repr=False, compare=False)
    """The rules that keep it."""
    poisoned: bool = field(default=False, repr=False, compare=False)
    """Whether a tensor that had no NaN has gained one."""
    abandoned: bool = field(default=False, repr=False, compare=False)
    """Whether a rollback left it off the live line."""
    trimmed: bool = field(default=False, repr=False, compare=False)
    """Whether ``keep_only`` has cut it down, so that training cannot go on from it."""

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def _from_native(cls, step: int, path: str, time_ns: int, *rest: Any) -> Self:
        return cls(step, path_or_url(path), time_ns / 1e9, *rest)


def untag(node: Node) -> Node:
    return node.value if type(node) is Tagged else node


def holds_tensor(node: Node) -> bool:
    node = untag(node)
    if isinstance(node, Stored | View):
        return True
    if isinstance(node, dict):
        node = list(node.values())
    return isinstance(node, list | tuple) and any(map(holds_tensor, node))
