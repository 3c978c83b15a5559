"""What a run leaves for the next one in this process that is given the same objects.

Those are no longer as the script made them. Only plain values are kept, so that nothing here
keeps an object alive.
"""

import contextlib
import weakref
from typing import Any, NamedTuple

from .._attributes import ABSENT
from .._nodes import PLAIN
from .snapshots import Copy, is_unchanged, snapshot


class Ending(NamedTuple):
    reference: "weakref.ref[Any]"
    changes: dict[str, tuple[Any, Any]]
    """The snapshots of each changed attribute, at the start and at the end."""
    layout: Any


_endings: dict[int, Ending] = {}
_UNTOLD = object()


def _is_light(start: Any) -> bool:
    return type(start) in PLAIN or start is ABSENT or (type(start) is Copy and start.flat)


def leave(live: object, start: dict[str, Any], changed: dict[str, Any], layout: Any) -> None:
    changes = {}
    for name, value in changed.items():
        if _is_light(first := start.get(name, ABSENT)):
            last = snapshot(value, lambda *_: _UNTOLD, "")
            changes[name] = first, last if _is_light(last) else _UNTOLD
    key = id(live)
    with contextlib.suppress(TypeError):  # it has __slots__, and none for weak references
        _endings[key] = Ending(weakref.ref(live, lambda _: _endings.pop(key, 0)), changes, layout)


def inherit(live: object, start: dict[str, Any], now: dict[str, Any]) -> Any:
    """Puts back the starts of what the script has not touched since, and gives the layout's."""
    ending = _endings.get(id(live))
    if ending is None:
        return None
    for name, (first, last) in ending.changes.items():
        if last is _UNTOLD or is_unchanged(last, now.get(name, ABSENT)):
            start[name] = first
            if first is ABSENT:
                del start[name]
    return ending.layout
