"""Values of the standard library that are replaced whole."""

import enum
from array import array
from collections.abc import Callable, Hashable
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

from ._encode import Encoder
from ._kinds import Builder, Framework, Kind, Later, Role, class_name, find_class
from ._nodes import Members, Node, Tagged, holds_tensor
from ._restore import Restorer


def _sort_key(node: Node) -> str:
    if type(node) is Tagged:
        return f"{node.tag}({_sort_key(node.value)}, {_sort_key(node.detail)})"
    if isinstance(node, dict):
        node = tuple(node.items())
    if isinstance(node, tuple | list):
        return f"({', '.join(map(_sort_key, node))})"
    return hex(node) if type(node) is int else repr(node)


def _members(values: set[Any] | frozenset[Any], walk: Encoder) -> Members:
    nodes = walk.sequence(values)
    if holds_tensor(nodes):
        walk.refuse("it is a set of tensors, which have no order to be named by", "Use a list.")
    return Members(sorted(nodes, key=_sort_key))


def _encode_enum(member: enum.Enum, walk: Encoder) -> Node:
    return Tagged("enum", [walk.encode(member.value)], class_name(type(member)))


def _build_enum(saved: Tagged, plan: Restorer) -> Later:
    cls, value = find_class(saved.detail), plan.value(saved.value[0])
    members: list[enum.Enum] = list(cls) if isinstance(cls, enum.EnumType) else []
    return lambda: next((member for member in members if member.value == value), value)


def _restore_enum(live: enum.Enum, saved: Node, plan: Restorer) -> Later:
    if type(saved) is Tagged and saved.tag == "enum" and saved.detail == class_name(type(live)):
        return lambda: type(live)(plan.value(saved.value[0]))
    return plan.build(saved)


# A type, its tag, how it becomes a plain value, and how it comes back.
_SIMPLE: list[tuple[type, str, Callable[[Any], Node], Callable[[Any], object]]] = [
    (complex, "complex", lambda z: (z.real, z.imag), lambda parts: complex(*parts)),
    (bytearray, "bytearray", bytes, bytearray),
    (array, "array", lambda a: (a.typecode, a.tobytes()), lambda parts: array(*parts)),
    (Fraction, "Fraction", Fraction.as_integer_ratio, lambda parts: Fraction(*parts)),
    (Decimal, "Decimal", str, Decimal),
    (range, "range", lambda r: (r.start, r.stop, r.step), lambda parts: range(*parts)),
    (PurePath, "path", str, Path),
    (datetime, "datetime", datetime.isoformat, datetime.fromisoformat),
    (
        timedelta,
        "timedelta",
        lambda t: (t.days, t.seconds, t.microseconds),
        lambda p: timedelta(*p),
    ),
]


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, enum.Enum):
        return Kind(_encode_enum, _restore_enum, Role.VALUE)
    if issubclass(cls, set):
        return Kind(_members, _restore_set, Role.CONTAINER)
    if issubclass(cls, frozenset):
        return Kind(lambda values, walk: Tagged("frozenset", _members(values, walk)))
    for base, tag, flatten, _ in _SIMPLE:
        if issubclass(cls, base):
            return _simple_kind(
                tag, flatten, Role.VALUE if issubclass(base, Hashable) else Role.DATA
            )
    # The extension reads a subclass of these as the plain value.
    return Kind(lambda value, walk: value) if issubclass(cls, int | float | str | bytes) else None


def _simple_kind(tag: str, flatten: Callable[[Any], Node], role: Role) -> Kind:
    return Kind(lambda value, walk: Tagged(tag, flatten(value)), None, role)


def _restore_set(live: set[Any], saved: Node, plan: Restorer) -> Later:
    made = plan.build(saved)
    if type(saved) is not Members or not plan.in_place:
        return made

    def refill() -> set[Any]:
        live.clear()
        live.update(made())
        return live

    return refill


def converter(make: Callable[[Any], object]) -> Builder:
    """A builder that passes the plain value to ``make``."""

    def build(saved: Tagged, plan: Restorer) -> Later:
        later = plan.build(saved.value)
        return lambda: make(later())

    return build


FRAMEWORK = Framework(
    kind_of,
    {
        "enum": _build_enum,
        "frozenset": converter(frozenset),
        **{tag: converter(make) for _, tag, _, make in _SIMPLE},
    },
)
