"""Finds what a dataset can reach: its attributes, and the globals and closures of its code."""

import functools
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

# A dataset may hold millions of samples, and its code leads into whole libraries.
_MOST_OBJECTS = 50_000
_MOST_IN_LIBRARIES = 500
_MOST_ITEMS = 32

_LEAVES = (type(None), int, float, str, bytes, np.ndarray, np.generic, types.ModuleType)
# Their code draws from the global generators only, and has no settings that a script would change.
_BASE_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "waypost"}
# Objects that lead to all the rest of the program.
_DEAD_ENDS = ("logging", "threading", "waypost.data._cursor", "waypost._state")


class Part(NamedTuple):
    path: str
    value: Any
    holder: Any = None
    # Reached through a class, a global or a closure, and not through attributes alone.
    in_code: bool = False
    # Reached through something that is called for one sample, and so cannot decide their order.
    in_transform: bool = False


def _library_of(cls: Any) -> str:
    return str(cls.__module__).partition(".")[0]


def is_library_code(value: Any) -> bool:
    """Whether it is a function or a class of an installed package."""
    if not issubclass(type(value), type | types.FunctionType):
        return False
    return "-packages" in str(getattr(sys.modules.get(value.__module__), "__file__", ""))


def _is_active(value: Any) -> bool:
    """Whether it looks like a dataset or a transform, and not like a sample."""
    is_dataset = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return callable(value) or (is_dataset and _library_of(type(value)) not in ("builtins", "numpy"))


def _first_items(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    for number, (key, item) in enumerate(pairs):
        if number >= _MOST_ITEMS and (hasattr(type(item), "shape") or not _is_active(item)):
            return
        yield f"[{key if isinstance(key, int | str) else number!r}]", item


def is_dead_end(cls: type) -> bool:
    return any(base.__module__ in _DEAD_ENDS for base in cls.__mro__)


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: Any) -> list[str]:
    members = [
        pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()
    ]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds. None of its own code runs."""
    cls: Any = type(value)
    if issubclass(cls, type) or is_dead_end(cls):
        return
    if cls in (types.MethodType, types.BuiltinMethodType):
        yield ".__self__", value.__self__
        return
    if issubclass(cls, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    for name in ("__dict__", *_slots_of(cls)):
        with suppress(AttributeError):
            held = object.__getattribute__(value, name)
            pairs = list(held.items()) if name == "__dict__" else [(name, held)]
            yield from ((f".{key}", item) for key, item in pairs)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _globals_named(names: list[str], scope: dict[str, Any], depth: int = 3) -> Iterator[Any]:
    if str(scope.get("__name__")).partition(".")[0] not in _BASE_LIBRARIES and depth:
        for name in filter(scope.__contains__, names):
            yield f".{name}", scope[name]
            if type(scope[name]) is types.ModuleType:
                inner = _globals_named(names, vars(scope[name]), depth - 1)
                yield from ((f".{name}{step}", item) for step, item in inner)


def code_of(value: Any) -> Iterator[tuple[str, Any]]:
    """An object's class, a class's members, and the variables that a function uses."""
    cls = type(value)
    if cls is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield f".{name}", cell.cell_contents
        yield from ((".defaults", value.__defaults__), (".defaults", value.__kwdefaults__))
        yield from _globals_named(list(dict.fromkeys(_names_in(value.__code__))), value.__globals__)
    elif cls in (types.MethodType, staticmethod, classmethod):
        yield "", value.__func__
    elif cls is property:
        yield "", value.fget
    else:
        for base in value.__mro__ if issubclass(cls, type) else ():
            if _library_of(base) not in _BASE_LIBRARIES:
                yield from ((f".{name}", member) for name, member in list(vars(base).items()))
        if _library_of(cls) not in _BASE_LIBRARIES:
            yield "", cls


def _children(part: Part, code: bool) -> Iterator[Part]:
    path, value, holder, in_code, in_transform = part
    cls = type(value)
    is_method = cls is types.FunctionType and issubclass(type(holder), type)
    if callable(value) and not (issubclass(cls, type) or is_method or hasattr(cls, "__iter__")):
        in_transform |= not (cls is types.FunctionType and inspect.isgeneratorfunction(value))
    held = attributes_of(value)
    if issubclass(cls, list | tuple | dict):
        pairs = dict.items(value) if issubclass(cls, dict) else enumerate(value)
        held = itertools.chain(_first_items(pairs), held)
    for steps, through_code in ((held, in_code), (code_of(value) if code else (), True)):
        for step, item in steps:
            if not issubclass(type(item), _LEAVES):
                yield Part(path + step, item, value, through_code, in_transform)


def reach(root: Any, name: str, *, skip: Any = None, code: bool = True) -> list[Part]:
    """The objects that ``root`` leads to, nearest first, leaving out what is within ``skip``."""
    found: dict[int, Part] = {}
    own, of_libraries = deque([Part(name, root)]), deque[Part]()
    for queue, most in ((own, _MOST_OBJECTS), (of_libraries, _MOST_IN_LIBRARIES)):
        most += len(found)
        while queue and len(found) < most:
            part = queue.popleft()
            if id(part.value) not in found and part.value is not skip:
                found[id(part.value)] = part
                for child in _children(part, code):
                    (of_libraries if is_library_code(child.value) else queue).append(child)
    return list(found.values())
