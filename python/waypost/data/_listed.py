"""The loaders in a run's state: how the run takes them in, and their kind of state."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from .._encode import Encoder
from .._errors import UsageError
from .._inexact import Inexact
from .._kinds import Framework, Kind, Later
from .._nodes import Node
from .._objects import restore_stateful
from .._restore import Restorer, ready
from .._versions import is_too_old
from ._cursor import Cursor

# A longer list is data, not a list of loaders.
_MOST_ITEMS = 1000
_DEPTH = 4


def _foreign() -> Any:
    """The code for other libraries' loaders, which all build on torch, if the program uses that."""
    if sys.modules.get("torch") is None or is_too_old("torch"):
        return None
    return import_module("waypost.torch._foreign")


@cache
def _is_loader(cls: type) -> bool:
    return issubclass(cls, Cursor) or bool(_foreign() and _foreign().is_foreign(cls))


def _loaders_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    cls: type = type(value)
    if _is_loader(cls):
        yield path, value
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _loaders_in(item, f"{path}/{key}", depth - 1)


def enlist(entries: Mapping[Any, Any], inexact: Inexact) -> dict[str, Cursor]:
    """Before a run resumes or trains. Refuses a loader that could not be exact."""
    seeds: set[int] = set()
    cursors: dict[str, Cursor] = {}
    listed = [pair for name in entries for pair in _loaders_in(entries[name], f"{name}", _DEPTH)]
    for path, loader in {id(pair[1]): pair for pair in listed}.values():
        cursor = _foreign().take_over(loader) if _foreign() else loader
        is_ours = isinstance(cursor, Cursor)
        doubt = cursor._enlist(seeds, inexact=inexact.covers(path)) if is_ours else cursor
        if doubt and not inexact.covers(path):
            raise UsageError(f"{path} cannot resume exactly: {doubt}, or pass inexact={[path]}.")
        cursors |= {path: cursor} if is_ours else {}
    return cursors


def _encode(loader: Any, walk: Encoder) -> Node:
    if cause := _foreign() and _foreign().why_not_followed(loader):
        walk.refuse_later(cause)
    return walk.encode(loader.state_dict()) if hasattr(loader, "state_dict") else None


def _restore(loader: Any, saved: Node, plan: Restorer) -> Later:
    has_state = saved is not None and hasattr(loader, "load_state_dict")
    return restore_stateful(loader, saved, plan) if has_state else ready(loader)


def kind_of(cls: type) -> Kind | None:
    return Kind(_encode, _restore) if _is_loader(cls) else None


FRAMEWORK = Framework(kind_of)
