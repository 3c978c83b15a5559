"""Finds the code that saves and restores each kind of object, without importing any framework.

A module of kinds has ``kind_of(cls)``, which gives a ``Kind`` or None, and ``BUILDERS``, which
rebuild its tagged nodes where there is no live object to fill.
"""

import sys
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _versions
from ._nodes import Node, Shape, Tagged

if TYPE_CHECKING:
    from ._attributes import Attributes
    from ._encode import Encoder
    from ._restore import Restorer

Later: TypeAlias = Callable[[], Any]
"""Gives a restored value, once the tensors have been read."""

Builder: TypeAlias = "Callable[[Tagged, Restorer], Later]"


class Role(Enum):
    """What the search for attributes does with a value."""

    VALUE = auto()  # compares it with the one that it started as
    CONTAINER = auto()  # looks at its items
    DATA = auto()  # always saves it, as it changes unseen, and can make it anew
    OBJECT = auto()  # always saves it, and restores it into the live one


class Memory(NamedTuple):
    """Where a writable array lies."""

    block: object
    """What owns the bytes, and lives as long as they do."""
    layout: tuple[int, Shape, Shape, str]
    """The address, the shape, the strides in bytes and the dtype."""
    dense_bytes: int
    """Its size, if it is contiguous, and otherwise 0."""

    def encloses(self, other: "Memory") -> bool:
        address, shape, strides, _ = other.layout
        reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        first = address - self.layout[0] + sum(each for each in reach if each < 0)
        return 0 not in shape and 0 <= first <= first + sum(map(abs, reach)) < self.dense_bytes


class Arrays(NamedTuple):
    memory: Callable[[Any], Memory | None]
    view: Callable[[Any, int, Shape, Shape, str], Any]
    """A part of a contiguous array, by a layout whose address counts from that array's."""


class Kind(NamedTuple):
    encode: "Callable[[Any, Encoder], Node]"
    restore: "Callable[[Any, Node, Restorer], Later] | None" = None
    """Fills a live object, or makes one like it. With none, the saved value replaces it."""
    role: Role = Role.OBJECT
    attributes: "Attributes | None" = None
    """How to search an object for what its ``encode`` leaves out. With none, it is not searched."""
    arrays: Arrays | None = None


# A framework's name, which also begins its tags, and the module of its kinds. One that builds on
# another comes before it: a Keras layer is also a torch module, and an NNX module is a pytree.
FRAMEWORKS = {
    "keras": "waypost.keras._kinds",
    "flax.nnx": "waypost.jax._nnx",
    "jax": "waypost.jax._kinds",
    "mxnet": "waypost.mxnet._kinds",
    "tensorflow": "waypost.tensorflow._kinds",
    "torch": "waypost.torch._kinds",
}

_OWN = ("waypost._arrays", "waypost._generators", "waypost._values")
# These take what is left: any object with a state_dict, any mapping, any dataclass.
_GENERAL = ("waypost._objects", "waypost._containers")


def frameworks_in_use() -> Iterator[ModuleType]:
    for name, module in FRAMEWORKS.items():
        if sys.modules.get(name) is not None and not _versions.is_too_old(name.partition(".")[0]):
            yield import_module(module)


@cache
def kind_of(cls: type) -> Kind | None:
    _versions.require_for(cls)
    loaders = import_module("waypost.data._listed")
    for module in (loaders, *frameworks_in_use(), *map(import_module, _OWN + _GENERAL)):
        kind: Kind | None = module.kind_of(cls)
        if kind:
            return kind
    return None


@cache
def builder_of(tag: str) -> "Builder | None":
    """None for a tag that is unknown, or whose framework is not installed."""
    modules = list(map(import_module, _OWN + _GENERAL))
    framework = tag.partition(".")[0]
    if framework in FRAMEWORKS:
        try:
            import_module(framework)
        except ImportError:
            return None
        if _versions.is_too_old(framework):
            return None
        modules = [import_module(FRAMEWORKS[framework])]
    return next((module.BUILDERS[tag] for module in modules if tag in module.BUILDERS), None)


def role_of(value: object) -> Role | None:
    """None for a value that has no kind."""
    cls: type = type(value)
    return _role_in(cls)


@cache
def _role_in(cls: type) -> Role | None:
    kind = kind_of(cls)
    return kind and (Role.VALUE if kind.restore is None and kind.role is Role.OBJECT else kind.role)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: object) -> type | None:
    """A class that the program has already imported. A file never causes an import.

    ``name`` is "module:Outer.Class", or "module.Class" as pickles have it.
    """
    text = str(name)
    module, _, path = text.partition(":") if ":" in text else text.rpartition(".")
    if "<locals>" in path:
        return _find_local_class(text)
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _find_local_class(name: str) -> type | None:
    """A class that a function defined. Of those that its several calls made, the latest."""
    found, seen = None, {id(object)}
    waiting: list[type] = [object]
    for cls in waiting:
        if cls.__qualname__ in name and class_name(cls) == name:
            found = cls
        below: list[type] = type.__subclasses__(cls)
        fresh = [each for each in below if id(each) not in seen]
        seen.update(map(id, fresh))
        waiting += fresh
    return found
