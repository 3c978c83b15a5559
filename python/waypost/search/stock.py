"""The objects of a state and those that they own, with their attributes as the script made them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, cast
from weakref import WeakValueDictionary, ref

from .._attributes import (
    ABSENT,
    ATTRIBUTES,
    HOOKS,
    OF_DATA,
    OWNED,
    Attributes,
    Searched,
    is_python,
)
from .._containers import items_of
from .._handles import (
    HYPERPARAMETERS,
    INITIAL_HYPERPARAMETERS,
    is_dataset,
    is_handle,
    is_named_handle,
)
from .._inexact import Inexact
from .._kinds import Role, kind_of, role_of
from .._nodes import PLAIN
from .._secrets import credentials_in
from . import lifetimes
from .origins import MAX_DEPTH, Keys, Origin, Origins, arrays_of, memory_of
from .snapshots import (
    DATA,
    Copy,
    Fixed,
    extras_of,
    hides_place,
    is_clock_reading,
    is_collection,
    is_unchanged,
    snapshot,
    summary,
)

Place = tuple[Any, str]
"""An entry, and a path in it that is joined with dots, as a module joins its tensors' names."""

_LEAST_HASH = 1 << 40
"""An integer this large is a hash or an address, which differs in each process with no edit."""
_MOST_ROWS = 1000
"""A longer collection in a dataset is its rows, which no save has the time to look through."""


def below(place: Place, name: object) -> Place:
    return place[0], f"{place[1]}.{name}" if place[1] else str(name)


def place_at(path: list[Any]) -> Place:
    return path[0], ".".join(map(str, path[1:]))


def spell(place: Place) -> str:
    return f"{place[0]}/{place[1]}" if place[1] else str(place[0])


def is_within(place: Place, outer: Place) -> bool:
    return place[0] == outer[0] and (not outer[1] or f"{place[1]}.".startswith(f"{outer[1]}."))


def attributes_of(value: Any, is_member: bool = False) -> Attributes | None:
    """How to search a value, if it is an object that can be searched."""
    if isinstance(value, Searched):
        return value
    cls: type = type(value)
    kind = kind_of(cls)
    if kind and kind.attributes:
        return kind.attributes if is_member or kind.attributes.is_object(value) else None
    if kind is None:
        return ATTRIBUTES if is_python(cls) and not is_handle(cls) else None
    is_record = kind.role is Role.CONTAINER and not (is_collection(value) or is_named_handle(cls))
    return ATTRIBUTES if is_record and (is_python(cls) or hasattr(value, "__dict__")) else None


def _hidden_state(value: object, is_strict: bool) -> str | None:
    """Why a value's state cannot be seen. An object with no kind promises to have none such."""
    cls: type = type(value)
    if hides_place(value):
        return "it is an iterator, whose place is hidden"
    is_opaque = is_strict and not (
        callable(value) or role_of(value) or is_python(cls) or is_handle(cls)
    )
    if is_opaque and cls.__module__.partition(".")[0] not in ("numpy", "torch"):
        return f"it is a {cls.__qualname__}, whose state is hidden. Give its owner a state_dict"
    return None


def is_set_up(value: object) -> bool:
    """Whether it is a handle, or a collection of nothing else."""
    if is_collection(value):
        items = list(value.values() if isinstance(value, dict) else cast(Any, value))
        return bool(items) and all(map(is_set_up, items))
    cls: type = type(value)
    role, view = role_of(value), attributes_of(value)
    if view:
        return view.unwrap(value) is not value
    if role is None:
        return cls not in PLAIN and value is not ABSENT and not hides_place(value)
    is_loader = role is Role.OBJECT and hasattr(value, "__iter__")
    return is_loader or (role is Role.CONTAINER and is_named_handle(cls))


class _Items:
    """Has a dict's items as its attributes, so that each is saved only if it needs to be."""

    def __init__(self, items: Any) -> None:
        self.__dict__ = items

    @staticmethod
    def fits(value: object) -> bool:
        return isinstance(value, dict) and all(type(key) is str for key in value)


@dataclass(slots=True, eq=False)
class Owner:
    """An object that is searched. It is found by ``keys``, as a member, or else it is ``held``."""

    place: Place
    view: Attributes
    cls: type
    address: int
    root: int = 0
    """The address of the listed object that it is or belongs to."""
    keys: Keys | None = None
    member_of: "tuple[Owner, str] | None" = None
    held: Any = None
    start: dict[str, Any] = field(default_factory=dict)
    """The snapshot of each attribute."""
    left_out: set[str] = field(default_factory=set)
    members: dict[str, type] = field(default_factory=dict)
    layout: Any = None
    origin: Origin | None = None
    """Where it lay, if it is an array."""
    pointer: int = 0
    original: Callable[[], Any] = lambda: None
    """The script's own object, while it lives, for a rollback to put back."""
    settings: tuple[str, ...] = ()
    flags_seen: set[str] = field(default_factory=set)
    """The flags that had changed by the last search."""
    set_up_flags: set[str] = field(default_factory=set)
    """Those that changed as a handle came. They stay behind, so that the set-up runs again."""
    handles_seen: set[str] = field(default_factory=set)
    hidden: dict[str, str] = field(default_factory=dict)
    """Why each of these attributes cannot be saved."""
    trusted: bool = False
    """Whether a state_dict of its own or of its owner's answers for what the search cannot see."""
    strict: bool = False
    """Whether it has no kind, and nor has any of its owners."""
    aliases: dict[str, Place] = field(default_factory=dict)
    """Its members that go by another name too, and that place."""
    _summaries: dict[str, Any] = field(default_factory=dict)
    _identities: list[Any] = field(default_factory=list)
    _mutable: list[str] = field(default_factory=list)

    def remember(self, start: dict[str, Any], now: Mapping[str, Any]) -> None:
        self.start = start
        firsts = [start.get(name, DATA) for name in now]
        self._identities = [each.original if type(each) is Copy else each for each in firsts]
        self._mutable = [name for name, each in start.items() if type(each) in (Copy, Fixed)]

    def differences(self, live: object) -> dict[str, Any]:
        """The attributes that are not known to be as they started."""
        now, start = self.view.read(live), self.start
        same = len(now) == len(self._identities) and all(map(is_, now.values(), self._identities))
        if same and not self._mutable:
            return {}
        return {
            name: now.get(name, ABSENT)
            for name in (self._mutable if same else {**now, **start})
            if not is_unchanged(start.get(name, ABSENT), now.get(name, ABSENT))
        }

    def has_moved(self, live: object) -> bool:
        """Whether it is an array that has left the memory which the script gave it."""
        if self.origin is None:
            return False
        return not self.origin.is_in_use() or self.view.pointer(live) != self.pointer

    def start_of(self, name: str) -> Any:
        return self.start.get(name, ABSENT)

    def summary(self, name: str) -> Any:
        if name not in self._summaries:
            self._summaries[name] = summary(self.start[name], self.view.is_stateful)
        return self._summaries[name]

    def goes_back(self, name: str, value: object) -> bool:
        """Whether a rollback to before this attribute changed undoes it. What is set up stays."""
        stays = {HOOKS, *self.left_out, *self.set_up_flags, *self.handles_seen}
        return name not in stays and self.start_of(name) is not DATA and not is_set_up(value)


class Stock:
    def __init__(self, entries: Mapping[Any, Any], inexact: Inexact) -> None:
        self.entries = entries
        self.inexact = inexact
        self.owners: list[Owner] = []
        self.parts: dict[Place, Any] = {}
        """Objects with a kind, such as modules, that are owned but not listed."""
        self.fixtures: dict[Place, Any] = {}
        """What is neither searched nor replaced, but may be pointed at: handles, mostly."""
        self.credentials: dict[Place, str] = {}
        """Those that the script has put in dicts. A save leaves out the ones that are unchanged."""
        self.listed: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """The objects that the script listed, by their ids, for as long as they live."""
        self.origins = Origins()
        self.digests: dict[Any, dict[bytes, tuple[str, str]]] = {}
        """For each entry, three bytes for all the numbers of one name, that name, and a text."""
        self.late: list[tuple[Searched, Place, Keys]] = []
        self.changes: list[str] = []
        """What the script has changed on purpose since the checkpoint, until the run takes it."""
        self._known: dict[int, object] = {}
        self._fixed: dict[int, Place] = {}
        self._waiting: list[tuple[Owner, Any]] = []
        for name in sorted(entries, key=str):
            self.origins.add(entries[name], (name,), lambda _: True)
            self._list(entries[name], (name, ""), (name,))
        self._take()

    def take_late(self) -> None:
        if not self.late:
            return
        self._known = {id(each): each for each in Survey(self).objects.values()}
        for entry, place, keys in self.late:
            del self.fixtures[place]
            self._add(entry, entry, place, keys=keys)
        self.late = []
        self._take()

    def leave(self) -> None:
        for owner, live in Survey(self).live.items():
            if (listed := self.listed.get(owner.root)) is not None:
                changed = owner.differences(live)
                lifetimes.leave(listed, owner.place[1], owner.start, changed, owner.layout)

    def is_late(self, place: Place) -> bool:
        return any(is_within(place, late) for _, late, _ in self.late)

    def leaves_out(self, place: Place) -> bool:
        return bool(self.inexact.patterns) and self.inexact.covers(spell(place))

    def _list(self, value: Any, place: Place, keys: Keys) -> None:
        role = role_of(value)
        if lifetimes.was_made(value):
            return
        if isinstance(value, Searched) and value.late:
            self.late.append((value, place, keys))
            self._fix(value.target, place)
        elif role is Role.CONTAINER:
            if extras := extras_of(value):
                self._add(extras, extras, place, held=extras)
            for key, item in items_of(value).items() if len(keys) < MAX_DEPTH else ():
                if type(item) not in PLAIN:
                    self._list(item, place if key is None else below(place, key), (*keys, key))
        elif view := attributes_of(value):
            self._add(value, view, place, keys=keys, strict=view is ATTRIBUTES)
        elif role in (Role.OBJECT, None):
            self._fix(value, place)

    def _fix(self, value: object, place: Place) -> None:
        self._known[id(value)] = self.fixtures[place] = value
        self._fixed[id(value)] = place

    def _add(self, value: Any, view: Attributes, place: Place, **facts: Any) -> None:
        live = view.unwrap(value)
        if live is not value and not isinstance(value, Searched):
            self._fix(value, below(place, "(wrapper)"))
        if id(live) in self._known and not isinstance(value, Searched):
            return
        if self.leaves_out(place):
            self._fix(live, place)
            return
        self._known[id(live)] = live
        owner = Owner(place, view, type(live), id(live), **facts)
        if memory_of(live):
            owner.origin, owner.pointer = Origin(live, [], None), view.pointer(live)
        owner.root = owner.root or owner.address
        owner.trusted = owner.trusted or view.is_stateful
        self.owners.append(owner)
        # Some objects take no weak references, and torch cannot swap a tensor that has one.
        with suppress(TypeError):
            if role_of(live) is not Role.DATA:
                owner.original = ref(live)
                if owner.root == owner.address:
                    self.listed[id(live)] = live
        self._waiting.append((owner, live))
        for name, member in view.members(live).items():
            if lifetimes.was_made(member):
                continue
            owner.members[name] = type(member)
            if inner := attributes_of(member, is_member=True):
                self._add(
                    member, inner, below(place, name), root=owner.root, member_of=(owner, name)
                )

    def _own(self, holder: Owner, value: Any, path: str) -> Any:
        """Takes in what an attribute holds, and gives its snapshot."""
        cls: type = type(value)
        role, place, is_data = role_of(value), (holder.place[0], path), holder.view.is_data
        enters = is_data and is_dataset(cls) and role is None
        if enters and self.fixtures.pop(self._fixed.pop(id(value), place), None) is not None:
            del self._known[id(value)]
        if id(value) in self._known or role is Role.VALUE:
            return value
        if lifetimes.was_made(value):
            return DATA
        view = attributes_of(value)
        view = OF_DATA if enters or (is_data and view is ATTRIBUTES) else view
        is_loaded = holder.view.is_stateful or holder.view.repeats(path)
        view = OWNED if is_loaded and view is ATTRIBUTES and is_python(cls) else view
        if role is Role.DATA and not view:
            arrays = arrays_of(value)
            is_fixed = (is_data and hasattr(value, "shape")) or (arrays and arrays.is_fixed(value))
            return Fixed.of(value) if is_fixed else DATA
        if view:
            facts = {"trusted": holder.trusted, "strict": holder.strict and view is ATTRIBUTES}
            self._add(value, view, place, root=holder.root, held=value, **facts)
        else:
            self._fix(value, place)
        is_foreign_handle = is_handle(cls) and not cls.__module__.startswith("waypost.")
        if role in (Role.OBJECT, Role.DATA) and not (is_foreign_handle or self.leaves_out(place)):
            self.parts[place] = value
        return value

    def _take(self) -> None:
        taken: list[tuple[Owner, Any]] = []
        while self._waiting:
            batch, self._waiting = self._waiting, []
            for owner, live in batch:
                self._read(owner, live)
            taken += batch
            for owner, live in () if self._waiting else taken:
                for name, other in owner.view.others(live).items():
                    self._own(owner, other, below(owner.place, name)[1])
        survey = Survey(self)
        for owner, live in taken:
            owner.layout = owner.layout or owner.view.layout(live, survey.place_of)
            for name, member in survey.members[owner].items():
                place = below(owner.place, name)
                if (home := survey.home_of(member, place)) and home != place:
                    owner.aliases[name] = home
        self._digest()
        self._known = {}

    def _read(self, owner: Owner, live: Any) -> None:
        now = owner.view.read(live)
        firsts, owner.layout = lifetimes.inherit(self.listed.get(owner.root), owner.place[1], now)
        start = {name: first for name, first in firsts.items() if first is not ABSENT}
        for name, value in now.items():
            place = below(owner.place, name)
            is_left_out = self.leaves_out(place) or owner.view.leaves_out(live, name, value)
            if is_left_out or is_clock_reading(value) or name == INITIAL_HYPERPARAMETERS:
                owner.left_out.add(name)
                continue
            if name in firsts:
                continue
            if value is now.get(HYPERPARAMETERS) and _Items.fits(value):
                start[name] = value
                if name == HYPERPARAMETERS:
                    self._own(owner, Searched(_Items(value), data=owner.view.is_data), place[1])
                continue
            if owner.view.is_data and is_collection(value) and len(value) > _MOST_ROWS:
                start[name] = Fixed.of(value)
                continue
            start[name] = snapshot(value, partial(self._own, owner), place[1])
            for path, text in credentials_in(value, place[1]):
                self.credentials[place[0], path] = text
            if start[name] is DATA or type(start[name]) in (Copy, Fixed):
                self.origins.add(value, place, is_collection)
            if type(value) not in PLAIN and (cause := _hidden_state(value, owner.strict)):
                owner.hidden |= {} if owner.trusted else {name: cause}
        owner.remember(start, now)
        has_arrays = owner.members or any(each is DATA for each in start.values())
        if role_of(live) is not Role.DATA and not (has_arrays or owner.view.others(live)):
            owner.original = lambda: live
        owner.settings = tuple(
            name for name in owner.view.settings(live) if start.get(name, DATA) is not DATA
        )

    def _digest(self) -> None:
        numbers: dict[Any, dict[str, set[Any]]] = defaultdict(lambda: defaultdict(set))
        for owner in self.owners:
            if owner.cls is _Items:  # like those of any other dict
                continue
            for name, start in owner.start.items():
                if type(start) is int and abs(start) >= _LEAST_HASH:
                    continue
                if owner.view.is_data and name == "epoch":  # a trainer sets it as it resumes
                    continue
                if type(start) in (bool, int, float) and name not in (HOOKS, *owner.settings):
                    numbers[owner.place[0]][name].add(repr(start))
        self.digests = {
            entry: {
                _token(name, values): (name, f"{name} to {' or '.join(sorted(values)[:3])}")
                for name, values in names.items()
            }
            for entry, names in numbers.items()
        }


def _token(name: str, values: set[str]) -> bytes:
    return zlib.crc32(f"{name}{sorted(values)}".encode(errors="replace")).to_bytes(4)[:3]


class Survey:
    """Where the objects of the stock are now."""

    def __init__(self, stock: Stock) -> None:
        self.objects: dict[Place, Any] = dict(stock.fixtures)
        self.live: dict[Owner, Any] = {}
        self.members: dict[Owner, Mapping[str, Any]] = {}
        listed = _find_listed(stock)
        for owner in stock.owners:
            if owner.member_of:
                holder, name = owner.member_of
                live = owner.view.unwrap(self.members.get(holder, {}).get(name))
            else:
                live = listed[owner] if owner.keys else owner.view.unwrap(owner.held)
            if type(live) is owner.cls or owner.view.became(owner.cls, live):
                self.live[owner] = self.objects[owner.place] = live
                self.members[owner] = owner.view.members(live)
        self._places = {id(value): place for place, value in reversed(self.objects.items())}
        self.has_twins = len(self._places) < len(self.objects)

    def add(self, value: object, place: Place) -> None:
        self._places.setdefault(id(value), place)

    def place_of(self, value: object) -> Place | None:
        return self._places.get(id(value))

    def home_of(self, member: object, place: Place) -> Place | None:
        """The first place of the member that is at this one, without any wrapper."""
        return self.place_of(self.objects.get(place, member))

    def place_of_address(self, address: int) -> Place | None:
        return self._places.get(address)


def _find_listed(stock: Stock) -> dict[Owner, Any]:
    """An entry that has come to point at another's object is no longer the way to its own."""
    containers: dict[int, Mapping[Any, Any]] = {}
    found = {
        owner: owner.view.unwrap(follow(stock.entries, owner.keys, containers))
        for owner in stock.owners
        if owner.keys
    }
    stayed = {id(live) for owner, live in found.items() if id(live) == owner.address}
    for owner, live in found.items():
        if id(live) != owner.address and id(live) in stayed:
            found[owner] = stock.listed.get(owner.address)
    return found


def follow(value: Any, keys: Keys, containers: dict[int, Mapping[Any, Any]]) -> Any:
    for key in keys:
        if role_of(value) is not Role.CONTAINER:
            return None
        if id(value) not in containers:
            containers[id(value)] = items_of(value)
        value = containers[id(value)].get(key)
    return value
