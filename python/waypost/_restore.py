"""Brings an encoded tree back: into live objects, or as new ones.

A restore has three stages. Planning compares the whole tree with the live objects and changes
nothing. Then all tensors are read in one call. Only then do values and state_dicts go in.
"""

import math
from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

from . import _arrays, _native, _rows
from ._encode import Walk
from ._errors import MismatchError
from ._kinds import Later, builder_of, find_class, kind_of
from ._nodes import KEEP, Members, Node, Stored, Tagged, View, untag
from ._printable import printable

_SHOWN_PROBLEMS = 12


class Turn(IntEnum):
    """The order in which objects take their state, however the user listed them."""

    RESETS = 0
    MODULES = 1
    OPTIMIZERS = 2
    OTHERS = 3
    ATTRIBUTES = 4
    SCHEDULES = 5
    GENERATORS = 6  # last, since a load hook may draw from one


class Origin(NamedTuple):
    """What a tensor was before the rename rules, and what they did to its values."""

    name: str
    key: object
    stored: Stored
    axes: bytes | None
    dtype: str


def ready(value: object) -> Later:
    return lambda: value


class Restorer(Walk):
    def __init__(self, reader: _native.Reader, root: object = None) -> None:
        super().__init__(root)
        self.reader = reader
        self.problems: list[str] = []
        self.reads: list[tuple[int, View]] = []
        self.in_place = True
        """False below an object's state_dict, where live values are only a pattern."""
        self.rolling_back = False
        """The live state comes from the saved one, so a container may have grown or shrunk."""
        self.replaced_arrays = 0
        """Counts immutable arrays, whose containers are rebuilt and not changed."""
        self.made: dict[object, Later] = {}
        """New tensors by where they are stored, so that tied ones stay tied."""
        self.filled: dict[object, Any] = {}
        """The live arrays that are read into, by their framework and where they are stored."""
        self.find_class = cache(find_class)
        self.origins: dict[str, Origin] = {}
        """By the tensor's live name. Empty unless there are rules."""
        self.laid_out: set[int] = set()
        """The ids of the objects that have just been given the layout that training gave them."""
        self.renamed: dict[str, str] = {}
        """The new path of each thing that the rules moved."""
        self.marks: dict[int, tuple[Node, dict[str, Any]]] = {}
        """Facts about nodes, by their ids."""
        self._changes: list[tuple[int, bytes | None]] = []
        self._changed: dict[object, int] = {}
        self._actions: list[tuple[Turn, Callable[[], object]]] = []

    def into(self, live: object, saved: Node) -> Later:
        if saved is KEEP:
            return ready(live)
        cls: type = type(live)
        kind = kind_of(cls)
        if kind is None or kind.restore is None:
            return self.build(saved)
        return kind.restore(live, saved, self)

    def child(self, key: object, live: object, saved: Node) -> Later:
        self.path.append(key)
        later = self.into(live, saved)
        self.path.pop()
        return later

    def like(self, pattern: object, saved: Node) -> Later:
        """New values, on the devices and in the shards that ``pattern`` has."""
        before, self.in_place = self.in_place, False
        later = self.into(pattern, saved)
        self.in_place = before
        return later

    def build(self, saved: Node) -> Later:
        kind = type(saved)
        if kind is Tagged:
            builder = builder_of(saved.tag)
            return builder(saved, self) if builder else self.build(saved.value)
        if kind is Stored:
            return _arrays.build(Tagged("numpy", saved), self)
        if kind is dict:
            items = [(self.value(key), self.build(value)) for key, value in saved.items()]
            return lambda: {key: later() for key, later in items}
        if kind in (list, tuple, Members):
            laters = [self.build(item) for item in saved]
            return lambda: (set if kind is Members else kind)(later() for later in laters)
        return ready(saved)

    def may_resize(self, saved: Node) -> bool:
        """Whether a live container may hold other tensors than this one."""
        return self.rolling_back

    def alias(self, saved: Node, later: Later) -> Later:
        """A new array gives way to the live one, if that was saved as the very same."""
        if type(saved) is not Tagged or type(saved.value) is not Stored:
            return later
        key = (saved.tag, saved.value.stored_as)
        return lambda: self.filled[key] if key in self.filled else later()

    def place_stacked(self, live: object, saved: Tagged, made: Later) -> Later:
        """The arrays of a table's rows: those that ``made`` gives, or live ones in their place."""
        own = _rows.like_arrays(live, saved) if self.in_place else []
        return lambda: _rows.fill_own(made(), enumerate(own))

    def namedtuple_class(self, name: object, fields: tuple[str, ...]) -> Any:
        """The program's own, or else one like it."""
        cls = self.find_class(name)
        if cls and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
            return cls
        return _stand_in(str(name), fields)

    def value(self, saved: Node) -> Any:
        """A node with no tensors, at once."""
        return saved if type(saved) is str else self.build(saved)()

    def mapping(self, saved: Node) -> dict[Any, Node] | None:
        """A dict node's items under their own keys. Notes a problem if it is something else."""
        items = untag(saved)
        if type(items) is dict and not _rows.is_table(saved):
            return {self.value(key): value for key, value in items.items()}
        self.problem(f"is {describe(saved)} in the checkpoint, which does not fit the live object")
        return None

    def change(self, stored: Stored, axes: bytes | None, dtype: str | None) -> Stored:
        """The tensor as it will be read: permuted and cast. Its index is negative, to say so."""
        if not axes and dtype in (None, stored.dtype):
            return stored
        index = self._changed.setdefault((stored.stored_as, axes, dtype), ~len(self._changes))
        self._changes.append((stored.index, axes))
        shape = tuple(stored.shape[axis] for axis in axes) if axes else stored.shape
        dtype = dtype or stored.dtype
        return replace(
            stored,
            index=index,
            stored_as=index,
            dtype=dtype,
            shape=shape,
            order=None if axes else stored.order,
            nbytes=math.prod(shape) * _native.dtype_bytes(dtype),
        )

    def fits(self, stored: Stored, dtype: str, shape: tuple[int, ...]) -> bool:
        if (stored.dtype, stored.shape) == (dtype, shape):
            return True
        if self.in_place:
            self.problem(f"is {describe(stored)} in the checkpoint, but {dtype}{list(shape)} here")
        return False

    def instead_of_tensor(self, saved: Node) -> Later:
        """For a live tensor where something else was saved."""
        if self.in_place and isinstance(untag(saved), dict | list | tuple | str):
            self.problem(f"is {describe(saved)} in the checkpoint, but a tensor here")
        return self.build(saved)

    def problem(self, text: str, *below: object) -> None:
        self.problems.append(f"{self.where(*below)} {text}")

    def then(self, turn: Turn, action: Callable[[], object]) -> None:
        self._actions.append((turn, action))

    @contextmanager
    def unless(self, is_void: Callable[[], bool]) -> Iterator[None]:
        """What is planned in here is left undone if, at its turn, it has become void."""
        first = len(self._actions)
        yield
        self._actions[first:] = [
            (turn, partial(_unless, is_void, action)) for turn, action in self._actions[first:]
        ]

    def check(self, advice: str = "") -> None:
        if not self.problems:
            return
        lines = self.problems[:_SHOWN_PROBLEMS]
        if more := len(self.problems) - len(lines):
            lines.append(f"and {more} more")
        path = self.reader.describe()[0]
        listed = "".join(f"\n  {printable(line)}" for line in lines)
        raise MismatchError(
            f"{path} does not fit the state, so nothing was restored:{listed}\n{advice}".strip()
        )

    def read(self) -> None:
        self.check()
        self.reader.read([read for read in self.reads if read[0] >= 0])
        if changed := [(*self._changes[~index], view) for index, view in self.reads if index < 0]:
            self.reader.read_as([(entry, view, axes) for entry, axes, view in changed])
        self.reads = []

    def apply(self) -> None:
        for _, action in sorted(self._actions, key=lambda pair: pair[0]):
            action()
        self._actions = []


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """It has the lost class's full name, so that the next save takes it for that class."""
    module, _, path = name.partition(":") if ":" in name else name.rpartition(".")
    short = path.rpartition(".")[2]
    make: Any = namedtuple
    cls = make(short if short.isidentifier() else "Record", fields, rename=True)
    cls.__module__, cls.__qualname__ = module, path
    return cls


def _unless(is_void: Callable[[], bool], action: Callable[[], object]) -> None:
    if not is_void():
        action()


def describe(saved: Node) -> str:
    node = untag(saved)
    if isinstance(node, Stored):
        return f"{node.dtype}{list(node.shape)}"
    if _rows.is_table(saved):
        return f"a sequence of {saved.detail['count']} rows"
    return f"a {saved.tag if isinstance(saved, Tagged) else type(node).__name__}"
