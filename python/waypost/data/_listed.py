"""The loaders in a run's state: how the run takes them in, and their kind of state."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .._encode import Encoder
from .._errors import UsageError
from .._inexact import Inexact
from .._kinds import Kind, Later
from .._nodes import Node
from .._objects import restore_stateful
from .._restore import Restorer, ready
from ._cursor import Cursor

# A longer list is data, not a list of loaders.
_MOST_ITEMS = 1000
_DEPTH = 4


def is_loader(cls: type) -> bool:
    if issubclass(cls, Cursor) or sys.modules.get("torch") is None:
        return issubclass(cls, Cursor)
    from ..torch._foreign import is_foreign

    return is_foreign(cls)


def _loaders_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if is_loader(type(value)):
        yield path, value
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _loaders_in(item, f"{path}/{key}", depth - 1)


def _enlist(loader: Any, seeds: set[int], *, inexact: bool) -> str | None:
    if sys.modules.get("torch") is None:
        return Cursor._enlist(loader, seeds, inexact=inexact)
    from ..torch._foreign import take_over

    cursor = take_over(loader)
    return cursor._enlist(seeds, inexact=inexact) if isinstance(cursor, Cursor) else cursor


def enlist(entries: Mapping[Any, Any], inexact: Inexact) -> None:
    """Before a run resumes or trains. Refuses a loader that could not be exact."""
    seeds: set[int] = set()
    listed = [pair for name in entries for pair in _loaders_in(entries[name], f"{name}", _DEPTH)]
    for path, loader in {id(pair[1]): pair for pair in listed}.values():
        doubt = _enlist(loader, seeds, inexact=inexact.covers(path))
        if doubt and not inexact.covers(path):
            raise UsageError(f"{path} cannot resume exactly: {doubt}, or pass inexact={[path]}.")


def _encode(loader: Any, walk: Encoder) -> Node:
    if sys.modules.get("torch") is not None:
        from ..torch._foreign import why_not_followed

        if cause := why_not_followed(loader):
            walk.refuse_later(cause)
    return walk.encode(loader.state_dict()) if hasattr(loader, "state_dict") else None


def _restore(loader: Any, saved: Node, plan: Restorer) -> Later:
    has_state = saved is not None and hasattr(loader, "load_state_dict")
    return restore_stateful(loader, saved, plan) if has_state else ready(loader)


def kind_of(cls: type) -> Kind | None:
    return Kind(_encode, _restore) if is_loader(cls) else None
