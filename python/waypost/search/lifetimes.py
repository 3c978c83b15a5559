"""What a run leaves for the next one in this process that is given the same objects.

Those are no longer as the script made them. Only plain values are kept, and only for as long as
the listed object lives.
"""

import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from .._attributes import ABSENT
from .._kinds import Role, role_of
from .._nodes import PLAIN
from .origins import memory_of
from .snapshots import Copy, is_unchanged, snapshot


class Ending(NamedTuple):
    changes: dict[str, tuple[Any, Any]]
    """The snapshots of each changed attribute, at the start and at the end."""
    layout: Any


# By the id of a listed object, and the path of what it owns.
_endings: dict[int, dict[str, Ending]] = {}
_made: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_UNTOLD = object()


def _is_light(start: Any) -> bool:
    return type(start) in PLAIN or start is ABSENT or (type(start) is Copy and start.flat)


def leave(
    listed: object, path: str, start: dict[str, Any], changed: dict[str, Any], layout: Any
) -> None:
    changes = {}
    for name, value in changed.items():
        if _is_light(first := start.get(name, ABSENT)):
            last = snapshot(value, lambda *_: _UNTOLD, "")
            changes[name] = first, last if _is_light(last) else _UNTOLD
    if id(listed) not in _endings:
        weakref.finalize(listed, _endings.pop, id(listed))
    _endings.setdefault(id(listed), {})[path] = Ending(changes, layout)


def inherit(listed: object, path: str, now: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The starts of the attributes that the script has not touched since, and of the layout."""
    changes, layout = _endings.get(id(listed), {}).get(path, ({}, None))
    return {
        name: first
        for name, (first, last) in changes.items()
        if last is _UNTOLD or is_unchanged(last, now.get(name, ABSENT))
    }, layout


def note_made(value: object) -> None:
    with suppress(TypeError):  # it takes no weak references
        _made[id(value)] = _witness(value)


def was_made(value: object) -> bool:
    """Whether training made it, so that it belongs in no stock."""
    return id(value) in _made and _made.get(id(value)) is _witness(value)


def _witness(value: object) -> object:
    """torch cannot swap a tensor that has a weak reference, so its memory stands in for it."""
    memory = memory_of(value)
    return memory.block if memory else None if role_of(value) is Role.DATA else value
