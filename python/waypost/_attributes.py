"""How the search reads and sets an object's attributes. A framework's kinds refine it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from types import MemberDescriptorType
from typing import Any

from ._handles import bookkeeping, is_handle
from ._kinds import Memory, Role, role_of
from ._nodes import PLAIN

ABSENT: Any = object()
"""Stands for an attribute or a member that an object does not have."""

HOOKS = "(hooks)"
"""A made-up attribute, which counts the functions that are registered on an object."""

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@cache
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    )


@cache
def is_python(cls: type) -> bool:
    """Whether its objects are no more than their attributes, with no part that C keeps."""
    own_layout = object.__basicsize__ + 8 * (len(_slots(cls)) + 2)
    return cls.__basicsize__ <= own_layout and all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE for base in cls.__mro__[:-1]
    )


class Attributes:
    """For any object: what it holds in ``__dict__`` and ``__slots__``."""

    is_stateful = False
    """Whether its ``state_dict`` is its author's own, which may do anything."""
    is_source = False
    """Whether an iterator over it may be under way, which a resume begins anew."""

    def __init__(self, *, is_data: bool = False) -> None:
        self.is_data = is_data
        """Whether it holds training data: its datasets are entered, and its tensors are not saved
        unless they change."""

    def unwrap(self, value: Any) -> Any:
        """The object to search in its place."""
        return value

    def is_object(self, value: Any) -> bool:
        """False if it is mere data, unless it is another object's member."""
        return True

    def became(self, cls: type, live: Any) -> bool:
        """Whether an object of that class turns into this one by itself."""
        return False

    def read(self, live: Any) -> dict[str, Any]:
        cls: type = type(live)
        found = dict(getattr(live, "__dict__", ()))
        for name in _slots(cls):
            if (value := getattr(live, name, ABSENT)) is not ABSENT:
                found[name] = value
        for name in bookkeeping(cls):
            found.pop(name, None)
        return found

    def write(self, live: Any, name: str, value: Any) -> None:
        cls: type = type(live)
        if name not in _slots(cls):
            vars(live)[name] = value
            if value is ABSENT:
                del vars(live)[name]
        elif value is not ABSENT:
            object.__setattr__(live, name, value)
        elif hasattr(live, name):
            object.__delattr__(live, name)

    def leaves_out(self, live: Any, name: str, value: Any) -> bool:
        """Whether an attribute that the script starts with this value is not searched."""
        return False

    def settings(self, live: Any) -> Iterable[str]:
        """The attributes that loading its state overwrites, though the script may choose them."""
        return ()

    def repeats(self, name: str) -> bool:
        """Whether its saved state is known to have this attribute too."""
        return False

    def overrules(self, live: Any, name: str) -> bool:
        """Whether a setting may differ from one process to the next with no edit."""
        return False

    def describes_code(self, name: str) -> bool:
        """Whether it is a made-up attribute that tells one function from another."""
        return False

    def members(self, live: Any) -> Mapping[str, Any]:
        """The objects that its saved state goes into by name, whichever now has that name."""
        return {}

    def put_member(self, live: Any, name: str, member: Any) -> Callable[[], object]:
        """Adds, replaces or removes one, and gives the way to undo that."""
        raise NotImplementedError

    def sort_members(self, live: Any, names: list[str]) -> None:
        """Puts those of these that it has in this order."""

    def others(self, live: Any) -> Mapping[str, Any]:
        """Objects that it needs, and that it owns if nothing else does."""
        return {}

    def orphans(self, live: Any) -> set[int]:
        """The ids of those others that nothing else refers to, not even a variable."""
        return set()

    def layout(self, live: Any, name_of: Callable[[Any], Any]) -> Any:
        """Plain values for what must be as it was before its saved state can go in."""
        return None

    def lay_out(self, live: Any, layout: Any, find: Callable[[Any], Any]) -> Callable[[], object]:
        """Gives it that layout, and gives the way to undo that."""
        raise NotImplementedError

    def pointer(self, live: Any) -> int:
        """For an array: its address, which is quick to get."""
        raise NotImplementedError

    def data(self, live: Any) -> Any:
        """For an array: mere data in the same memory. Writing ``data`` moves it elsewhere."""
        raise NotImplementedError

    def renewed(self, live: Any, memory: Memory | None) -> Any:
        """For an array: mere data in that memory, or else a copy."""
        raise NotImplementedError

    def whole(self, live: Any) -> dict[str, Any]:
        """All that an equal object is made from."""
        return Attributes.read(self, live)

    def can_make(self, cls: type) -> bool:
        """Whether a checkpoint may have one made, which must run no code of it, then or later."""
        return is_python(cls) and not is_handle(cls) and not hasattr(cls, "__del__")

    def blank(self, cls: type) -> Any:
        return object.__new__(cls)

    def fill(self, live: Any, whole: Mapping[str, Any]) -> Any:
        for name, value in whole.items():
            Attributes.write(self, live, name, value)
        return live


@cache
def _arguments(cls: type) -> frozenset[str]:
    """A seed that was drawn at random looks like one that was edited, so it is no setting."""
    starts = [vars(base).get("__init__") for base in cls.__mro__]
    names = [n for f in starts if inspect.isfunction(f) for n in inspect.signature(f).parameters]
    return frozenset(name for name in names if "seed" not in name)


class _Stateful(Attributes):
    """An object with a ``state_dict``. The script chooses what its constructor takes."""

    is_stateful = True

    def settings(self, live: Any) -> Iterable[str]:
        return self.read(live)

    def overrules(self, live: Any, name: str) -> bool:
        cls: type = type(live)
        return name.lstrip("_") not in _arguments(cls)


class _Owned(Attributes):
    """Its owner's state may have its numbers, as a scheduler's has those of a callable."""

    def settings(self, live: Any) -> Iterable[str]:
        cls: type = type(live)
        numbers = (name for name, value in self.read(live).items() if type(value) in (int, float))
        return [name for name in numbers if name.lstrip("_") in _arguments(cls)]


@cache
def _named_in_state(cls: type) -> frozenset[str]:
    """The names in its ``state_dict`` and ``load_state_dict``, and in the methods that they use."""
    names = ["state_dict", "load_state_dict"]
    for name in names:
        for base in cls.__mro__:
            if inspect.isfunction(method := inspect.unwrap(vars(base).get(name, cls))):
                names += [each for each in method.__code__.co_names if each not in names]
    return frozenset(names)


class _Source(_Stateful):
    """To draw an epoch's order again, it may load a generator as that was at the epoch's start."""

    is_source = True

    def leaves_out(self, live: Any, name: str, value: Any) -> bool:
        cls: type = type(live)
        return role_of(value) is Role.DATA and name in _named_in_state(cls)


class _Iterable(_Source):
    """The objects that it holds may be sources too, which only it can put in their place."""

    def leaves_out(self, live: Any, name: str, value: Any) -> bool:
        if isinstance(value, dict | list | tuple) and value:
            value = next(iter(value.values() if isinstance(value, dict) else value))
        is_object = type(value) not in PLAIN and role_of(value) in (None, Role.OBJECT)
        return is_object or super().leaves_out(live, name, value)


ATTRIBUTES, OF_DATA, OWNED = Attributes(), Attributes(is_data=True), _Owned()
_STATEFUL, _SOURCE, _ITERABLE = _Stateful(), _Source(), _Iterable(is_data=True)


def stateful_view(cls: type) -> Attributes | None:
    if is_handle(cls):
        return None
    if hasattr(cls, "__iter__"):
        return _ITERABLE
    methods = (each for base in cls.__mro__ for each in vars(base).values())
    return _SOURCE if any(map(inspect.isgeneratorfunction, methods)) else _STATEFUL


class Searched(Attributes):
    """An adapter's entry for the attributes of any object, also one that counts as a handle.

    ``skip`` has patterns for the names that are not state. One that is ``late`` is left alone
    until ``State.search_late``, for the sake of hooks that set it up after the run has opened.
    """

    def __init__(
        self, target: object, skip: Iterable[str] = (), *, late: bool = False, data: bool = False
    ) -> None:
        super().__init__(is_data=data)
        self.target, self.late, patterns = target, late, list(skip)
        self._skips = cache(lambda name: any(fnmatchcase(name, each) for each in patterns))

    def unwrap(self, value: Any) -> Any:
        return value.target if isinstance(value, Searched) else value

    def read(self, live: Any) -> dict[str, Any]:
        return {name: value for name, value in super().read(live).items() if not self._skips(name)}
