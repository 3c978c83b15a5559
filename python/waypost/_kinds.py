"""Finds the code that saves and restores each kind of object, without importing any framework.

A module of kinds has ``kind_of(cls)``, which gives a ``Kind`` or None, and ``BUILDERS``, which
rebuild its tagged nodes where there is no live object to fill.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ._nodes import Node, Tagged

if TYPE_CHECKING:
    from ._encode import Encoder
    from ._restore import Restorer

Later: TypeAlias = Callable[[], Any]
"""Gives a restored value, once the tensors have been read."""

Builder: TypeAlias = "Callable[[Tagged, Restorer], Later]"


class Kind(NamedTuple):
    encode: "Callable[[Any, Encoder], Node]"
    restore: "Callable[[Any, Node, Restorer], Later] | None" = None
    """Fills a live object, or makes one like it. With none, the saved value replaces it."""


# A framework's name, which also begins its tags, and the module of its kinds. One that builds on
# another comes before it: a Keras layer is also a torch module, and an NNX module is a pytree.
FRAMEWORKS = {
    "keras": "waypost.keras._kinds",
    "flax.nnx": "waypost.jax._nnx",
    "jax": "waypost.jax._kinds",
    "tensorflow": "waypost.tensorflow._kinds",
    "torch": "waypost.torch._kinds",
}

_OWN = ("waypost._arrays", "waypost._generators", "waypost._values")
# These take what is left: any object with a state_dict, any mapping, any dataclass.
_GENERAL = ("waypost._objects", "waypost._containers")


def frameworks_in_use() -> Iterator[ModuleType]:
    for name, module in FRAMEWORKS.items():
        if sys.modules.get(name) is not None:
            yield import_module(module)


@cache
def kind_of(cls: type) -> Kind | None:
    for module in (*frameworks_in_use(), *map(import_module, _OWN + _GENERAL)):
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
        modules = [import_module(FRAMEWORKS[framework])]
    return next((module.BUILDERS[tag] for module in modules if tag in module.BUILDERS), None)


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: object) -> type | None:
    """A class that the program has already imported. A file never causes an import.

    ``name`` is "module:Outer.Class", or "module.Class" as pickles have it.
    """
    text = str(name)
    module, _, path = text.partition(":") if ":" in text else text.rpartition(".")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
