"""Finds the code that saves and restores each kind of object, without importing any framework.

Each module of kinds describes itself in a ``Framework`` record that is called ``FRAMEWORK``.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from functools import cache
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _versions
from ._nodes import Node, Shape, Tagged

if TYPE_CHECKING:
    from ._attributes import Attributes
    from ._encode import Encoder
    from ._restore import Restorer
    from .search.recall import Recall

Later: TypeAlias = Callable[[], Any]
"""Gives a restored value, once the tensors have been read."""

Reading: TypeAlias = Callable[[], float]
"""Gives a scalar that was on a device. It may wait, and runs on a thread of its own."""

Probe: TypeAlias = Callable[[], float]
"""Gives a number of a step's fingerprint, and never waits."""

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
    version: Callable[[Any], object] = lambda array: None
    """Something that changes when the array is changed in place, where that is counted."""
    is_fixed: Callable[[Any], bool] = lambda array: False
    """Whether, as an attribute, it is left to the script for as long as it does not change: it is
    a file, or no checkpoint can hold it."""


class Kind(NamedTuple):
    encode: "Callable[[Any, Encoder], Node]"
    restore: "Callable[[Any, Node, Restorer], Later] | None" = None
    """Fills a live object, or makes one like it. With none, the saved value replaces it."""
    role: Role = Role.OBJECT
    attributes: "Attributes | None" = None
    """How to search an object for what its ``encode`` leaves out. With none, it is not searched."""
    arrays: Arrays | None = None


def _nothing(*_: object) -> None:
    pass


class Framework(NamedTuple):
    """All that a run asks of a framework. Python's own types and NumPy's have such records too."""

    kind_of: Callable[[type], Kind | None]
    builders: "Mapping[str, Builder]" = MappingProxyType({})
    """By tag. They rebuild a node where there is no live object to fill."""
    capture_globals: Callable[[], dict[str, Node]] = dict
    """The states of its global generators, under names that no other framework uses."""
    restore_globals: Callable[[dict[str, Node]], None] = _nothing
    unsaved_globals: Callable[[], dict[str, str]] = dict
    """Why it cannot capture others that training has used, by the names that ``inexact`` takes."""
    note_devices: "Callable[[Encoder], dict[str, Node]]" = lambda walk: {}
    """Where a run's entries lie. It is saved beside the global generators."""
    follow_devices: "Callable[[Node, Restorer], Node]" = lambda generators, plan: generators
    """Gives those generators as they are to be restored, now that the entries lie where they do."""
    between_steps: Callable[[], None] | None = None
    """Puts what no checkpoint can hold into the state that a resume leaves it in."""
    watch_steps: Callable[[], None] = _nothing
    """Called as a run opens, to learn from then on what the steps use, such as gradients."""
    end_step: Callable[[], None] | None = None
    """Called as a step is counted, before any save."""
    settle_edits: "Callable[[Recall], None]" = _nothing
    """Works out the settings that both the script and training have changed."""
    pin: Callable[[int, int, bool], None] = _nothing
    """Pins or unpins the staging memory at an address, for copies from a device."""
    install_fence: Callable[[Callable[[], None]], Callable[[], None]] = lambda fence: _nothing
    """Has the function called before each optimizer's step, and gives what undoes that."""
    scalar_reader: Callable[[type], Callable[[Any], float | Reading] | None] = lambda cls: None
    """What takes a metric of this type without waiting for a device."""
    global_probes: Mapping[str, Probe] = MappingProxyType({})
    """For its global generators on the host, by their names in ``capture_globals``."""
    probes_of: Callable[[type], dict[str, Callable[[Any], float]]] = lambda cls: {}
    """For an entry of this type, by the ending of their names, such as "lr"."""
    uses_accelerator: Callable[[], bool] = lambda: False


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

_LOADERS = "waypost.data._listed"
_OWN = ("waypost._arrays", "waypost._generators", "waypost._values")
# These take what is left: any object with a state_dict, any mapping, any dataclass.
_GENERAL = ("waypost._objects", "waypost._containers")


def _record_in(module: str) -> Framework:
    record: Framework = import_module(module).FRAMEWORK
    return record


def frameworks_in_use(*names: str) -> Iterator[Framework]:
    """Of those that are named, or of all."""
    for name in names or FRAMEWORKS:
        if sys.modules.get(name) is not None and not _versions.is_too_old(name.partition(".")[0]):
            yield _record_in(FRAMEWORKS[name])


@cache
def kind_of(cls: type) -> Kind | None:
    _versions.require_for(cls)
    records = _record_in(_LOADERS), *frameworks_in_use(), *map(_record_in, _OWN + _GENERAL)
    return next((kind for record in records if (kind := record.kind_of(cls))), None)


@cache
def builder_of(tag: str) -> "Builder | None":
    """None for a tag that is unknown, or whose framework is not installed."""
    records = list(map(_record_in, _OWN + _GENERAL))
    framework = tag.partition(".")[0]
    if framework in FRAMEWORKS:
        try:
            import_module(framework)
        except ImportError:
            return None
        if _versions.is_too_old(framework):
            return None
        records = [_record_in(FRAMEWORKS[framework])]
    return next((each.builders[tag] for each in records if tag in each.builders), None)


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
