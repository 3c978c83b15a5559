"""What a value was when the run opened, in a form that keeps no tensor alive."""

import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from operator import is_
from pathlib import PurePath
from typing import Any

from .._attributes import Searched, is_python
from .._handles import is_handle
from .._kinds import Role, role_of
from .._nodes import PLAIN
from .._secrets import is_credential
from .origins import arrays_of

DATA: Any = object()
"""Stands for a value that is always saved, such as a tensor or a list that holds one."""

UNKNOWN = "an object"
"""The summary of what cannot be compared between processes."""

_LONGEST_TEXT = 60


@dataclass(slots=True, eq=False)
class Copy:
    """A container, and what it held."""

    original: Any
    items: list[Any]
    """Snapshots. Those of a dict's keys come first, and then those of its values."""
    flat: bool


@dataclass(slots=True, eq=False)
class Fixed:
    """Training data, which is saved only once it is replaced or is seen to change."""

    original: Any
    version: object

    @classmethod
    def of(cls, value: Any) -> "Fixed":
        if is_collection(value):
            return cls(value, len(value))
        arrays = arrays_of(value)
        return cls(value, arrays and arrays.version(value))


def is_collection(value: Any) -> bool:
    """Among attributes, a dataclass or a namespace is an object like any other."""
    return isinstance(value, dict | list | tuple | set | deque) and role_of(value) is Role.CONTAINER


def contents(collection: Any) -> list[Any]:
    return [*collection, *collection.values()] if isinstance(collection, dict) else list(collection)


class _Extras:
    """Shares a container's ``__dict__``."""


def extras_of(container: Any) -> Searched | None:
    """The attributes that a container of the program's own class has beside its items."""
    cls: type = type(container)
    own = None if is_handle(cls) else getattr(container, "__dict__", None)
    if (
        not own
        or own is container
        or (isinstance(container, dict) and own.keys() <= container.keys())
    ):
        return None
    extras = _Extras()
    extras.__dict__ = own
    return Searched(extras, skip=getattr(cls, "__dataclass_fields__", ()))


def snapshot(value: Any, leaf: Callable[[Any, str], Any], path: str, depth: int = 0) -> Any:
    """``leaf`` is told of all that is neither plain nor a collection, and gives its snapshot."""
    if type(value) in PLAIN:
        return value
    if not is_collection(value):
        return leaf(value, path)
    items = contents(value)
    if extras := extras_of(value):
        leaf(extras, path)
    if PLAIN.issuperset(map(type, items)):
        return Copy(value, items, True)
    if depth > 16:  # it may well hold itself
        return value
    names: list[Any] = list(range(len(value)))
    if isinstance(value, dict):
        keys = [key if type(key) in PLAIN else index for index, key in enumerate(value)]
        names = [f"(key {index})" for index in names] + keys
    pairs = zip(names, items, strict=True)
    items = [snapshot(item, leaf, f"{path}.{name}", depth + 1) for name, item in pairs]
    return DATA if any(item is DATA for item in items) else Copy(value, items, False)


def is_unchanged(start: Any, now: Any) -> bool:
    if type(start) is Fixed:
        return now is start.original and start.version == Fixed.of(now).version
    if type(start) is Copy:
        if type(now) is not type(start.original):
            return False
        items = contents(now)
        return len(items) == len(start.items) and (
            (start.flat and all(map(is_, start.items, items)))
            or all(map(is_unchanged, start.items, items))
        )
    cls: type = type(now)
    if start is now or type(start) is not cls:
        return start is now
    return (cls in PLAIN or role_of(now) is Role.VALUE) and bool(start == now)


def revive(start: Any) -> Any:
    """The value again. A container is refilled, so that other names for it follow."""
    if type(start) is not Copy:
        return start.original if type(start) is Fixed else start
    live, items = start.original, [revive(item) for item in start.items]
    if isinstance(live, tuple) or is_unchanged(start, live):
        return live
    live.clear()
    if isinstance(live, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            live[key] = value
    else:
        (live.update if isinstance(live, set) else live.extend)(items)
    return live


def _text(value: Any, is_private: bool) -> str:
    if is_private and isinstance(value, str | bytes | PurePath):
        return f"a text ({_checksum(repr(value))})"
    if type(value) is not Copy:
        known = type(value) in PLAIN or role_of(value) is Role.VALUE
        return repr(value) if known else UNKNOWN
    texts = [_text(item, is_private) for item in value.items]
    if isinstance(value.original, dict):
        count = len(texts) // 2
        for at in () if is_private else range(count):
            if is_credential(value.items[count + at], value.items[at]):
                texts[count + at] = "a credential"
        texts = [": ".join(pair) for pair in zip(texts, texts[count:], strict=False)]
    if isinstance(value.original, dict | set):
        return f"{{{', '.join(sorted(texts))}}}"
    return f"[{', '.join(texts)}]"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def summary(start: Any, is_private: bool) -> Any:
    """A number or a short text that is the same in every process, to compare and to show.

    A private one does not give away any text in it, which may be a password.
    """
    if type(start) in (bool, int, float) and start == start:
        return start
    text = _text(start, is_private)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... ({_checksum(text)})"


def is_clock_reading(value: object) -> bool:
    """A time that this process has just read, which means nothing to the next."""
    if type(value) is datetime and 2000 < value.year < 3000:
        value = value.timestamp()
    elif type(value) is int and 10**9 < value < 10**19:
        value = value / 10**9
    if type(value) is not float or value == round(value, 3):
        return False
    return any(0 <= now - value < min(now / 8, 3600) for now in (time.time(), time.monotonic()))


def hides_place(value: object) -> bool:
    """Whether it is an iterator, but not a file or one over a loader that restores itself."""
    if not isinstance(value, Iterator) or hasattr(value, "fileno") or role_of(value):
        return False
    cls: type = type(value)
    frame = getattr(value, "gi_frame", None)
    module = frame.f_globals.get("__name__", "") if frame else cls.__module__
    return not module.startswith("waypost.") and (is_handle(cls) or not is_python(cls))
