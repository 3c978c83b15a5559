"""Dicts and lists of the program's own classes, which are saved as plain ones."""

from collections import OrderedDict
from typing import Any

from .._handles import is_handle
from .._kinds import class_name
from .._nodes import PLAIN


def _base_of(cls: type | None) -> Any:
    """None unless making one runs no code of its class, then or later."""
    if cls is None or is_handle(cls) or hasattr(cls, "__del__"):
        return None
    base = next(each for each in cls.__mro__ if each.__module__ in ("builtins", "collections"))
    is_bare = cls.__basicsize__ <= base.__basicsize__ + 16
    return base if is_bare and base in (dict, OrderedDict, list) else None


def subclass_of(container: Any) -> tuple[str, dict[str, Any] | None, list[str]] | None:
    """Its class, its plain attributes unless it is its own ``__dict__``, and those that repeat an
    item."""
    if _base_of(cls := type(container)) is None:
        return None
    own = getattr(container, "__dict__", {})
    if own is container:
        return class_name(cls), None, []
    items = container if isinstance(container, dict) else {}
    repeated = [name for name in own if name in items and items[name] is own[name]]
    return class_name(cls), {k: v for k, v in own.items() if type(v) in PLAIN}, repeated


def as_subclass(
    items: Any, cls: Any, attributes: dict[str, Any] | None, repeated: list[str]
) -> Any:
    if (base := _base_of(cls)) is None:
        return items
    made = base.__new__(cls)
    if base is list:
        list.extend(made, items)
    for key, value in () if base is list else items.items():
        base.__setitem__(made, key, value)
    if attributes is None:
        object.__setattr__(made, "__dict__", made)
    elif attributes or repeated:
        vars(made).update(attributes | {name: items[name] for name in repeated})
    return made
