"""The plan of a run's restore, which follows the marks and makes the objects saved whole."""

import copy
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from .. import _native, _rows
from .._attributes import ATTRIBUTES, Attributes, Searched
from .._kinds import Later, Role, class_name, kind_of, role_of
from .._nodes import Node, Tagged
from .._objects import PerRank
from .._restore import Restorer, Turn, ready
from . import ATTRIBUTES_KEY, lifetimes, marks
from .origins import arrays_of, form_of, memory_of
from .stock import Place, Stock, Survey, attributes_of, follow, place_at, spell
from .subclasses import as_subclass


class RunRestorer(Restorer):
    def __init__(self, reader: _native.Reader, stock: Stock) -> None:
        super().__init__(reader, stock.entries)
        self.stock = stock
        self.survey = Survey(stock)
        self.wholes: dict[int, Node] = {}
        """The objects that were saved whole, by their numbers."""
        self.objects: dict[int, Later] = {}
        """Those of them that are planned."""
        self.to_rebuild = False
        """Whether a problem is an object that the script must make."""
        self.gone: set[Place] = set()
        """Where the script lists an object that training has replaced."""
        self._homes: dict[int, Later | None] = {}
        self._adopting = False
        self._loose = True
        self._prefixes: dict[str, str] | None = None
        self._made_here: list[tuple[list[Any], int]] = []

    def take_records(self, saved: dict[Any, Node]) -> dict[Any, Node]:
        """Takes the records out from among the saved entries, and reads their marks."""
        records = self.mapping(saved.pop(ATTRIBUTES_KEY, {})) or {}
        finder = marks.Finder()
        for entry, node in records.items():
            record = records[entry] = {**node.value, **(node.detail or {})}
            self.wholes |= record.get("made", {})
            pair = [saved.get(entry), node.value]
            for positions, facts in record.get("marks", ()) if entry in saved else ():
                marked, keys = finder.follow(pair, positions)
                self.marks[id(marked)] = marked, facts
                if marks.MADE in facts:
                    self._made_here.append(([entry, *map(self.value, keys[1:])], facts[marks.MADE]))
        return records

    def adopt_listed(self, restored: list[Any]) -> None:
        """Comes before all else, as an optimizer's groups may refer to these objects' parts."""
        for keys, number in self._made_here:
            if keys[0] in restored:
                self.path = keys
                self.adopt(follow(self.stock.entries, tuple(keys), {}), number)
        self.path = []

    def place(self, saved: Place) -> Place:
        """Where a place of the checkpoint is after the rename rules."""
        if self._prefixes is None:
            self._prefixes = _renamed_prefixes(self.renamed)
        if not self._prefixes:
            return saved
        parts = spell(saved).replace("/", ".").split(".")
        for end in range(len(parts), 0, -1):
            if new := self._prefixes.get(".".join(parts[:end])):
                entry, _, path = ".".join([new, *parts[end:]]).partition(".")
                return entry, path
        return saved

    def find(self, name: Any) -> Any:
        """The live object that a reference names."""
        return self._referent(name)()

    def _referent(self, name: Any) -> Later:
        if type(name) is int and name in self.wholes:
            return self.objects.get(name) or self._make(name)
        place = self.place(name) if type(name) is tuple else None
        if place not in self.survey.objects:
            self.problem(f"refers to {spell(place) if place else 'an entry'}, which is not here")
        return ready(self.survey.objects.get(place) if place else None)

    def _make(self, number: int) -> Later:
        node = self.wholes[number]
        cls = self.find_class(node.detail)
        kind = kind_of(cls) if cls else None
        view = (kind and kind.attributes) or ATTRIBUTES
        if node.tag != "object" or cls is None or not view.can_make(cls):
            if not self.stock.inexact.covers(self.where()):
                self.to_rebuild = True
                self.problem(f"is a {node.detail} from training, and a checkpoint cannot make it")
            return self.objects.setdefault(number, ready(None))
        blank = view.blank(cls)
        self.then(Turn.GENERATORS, lambda: lifetimes.note_made(blank))
        return self._fill(blank, view, number, {})

    def adopt(self, live: object, number: int) -> bool:
        """Takes a live object for one that was saved whole, if it is of that class."""
        view = attributes_of(live, is_member=True)
        fits = view is not None and class_name(type(live)) == self.wholes[number].detail
        taken: set[int] = self.shared(_adopted)
        if view is None or not fits or number in self.objects or id(live) in taken:
            return False
        taken.add(id(live))
        before, self._adopting = self._adopting, True
        self.then(Turn.RESETS, self._fill(live, view, number, view.whole(live)))
        self._adopting = before
        return True

    def _fill(self, live: object, view: Attributes, number: int, own: Mapping[str, Any]) -> Later:
        waiting: list[dict[str, Later]] = []

        def finish() -> object:
            if waiting:  # only once, and not again through a cycle
                view.fill(live, {name: later() for name, later in waiting.pop().items()})
            return live

        self.objects[number] = finish
        before = self.rolling_back, self.in_place, self._loose
        self.rolling_back = self.in_place = self._loose = True
        items = self.wholes[number].value.items()
        waiting.append({name: self.child(name, own.get(name), node) for name, node in items})
        self.rolling_back, self.in_place, self._loose = before
        return finish

    def may_resize(self, saved: Node) -> bool:
        return self.rolling_back or marks.RESIZED in self._facts(saved)

    def _facts(self, saved: Node) -> marks.Facts:
        return self.marks[id(saved)][1] if id(saved) in self.marks else {}

    def into(self, live: object, saved: Node) -> Later:
        if not self._loose or isinstance(live, PerRank):
            return super().into(live, saved)
        return self._follow(saved, lambda facts: self._into(live, saved, facts))

    def build(self, saved: Node) -> Later:
        return self._follow(saved, lambda facts: self._build(saved, facts))

    def _follow(self, saved: Node, plan: Callable[[marks.Facts], Later]) -> Later:
        """Values that shared something are joined once all of them are planned."""
        facts = self._facts(saved)
        if not facts or id(saved) in self.shared(_followed):
            return plan(facts)
        self.shared(_followed).add(id(saved))
        later: Later = cache(plan(facts))
        self.shared(_followed).remove(id(saved))
        if marks.HOME in facts:
            self._homes[facts[marks.HOME]] = later
        if marks.SAME in facts:
            return lambda: (self._homes.get(facts[marks.SAME]) or later)()
        if marks.VIEW in facts:
            return lambda: self._view(later, *facts[marks.VIEW])
        return later

    def share(self, data: Later, facts: marks.Facts) -> Later | None:
        """For the data of a parameter or a buffer. Gives what that is to be, if it is a view."""
        if marks.HOME in facts:
            self._homes[facts[marks.HOME]] = data
        return (lambda: self._view(data, *facts[marks.VIEW])) if marks.VIEW in facts else None

    def place_stacked(self, live: object, saved: Tagged, made: Later) -> Later:
        facts = self._facts(saved)
        if marks.STAYED not in facts:
            return super().place_stacked(live, saved, made)
        own = self._script_arrays(live, _rows.unpack(facts[marks.STAYED], 2).tolist())
        pool = cache(lambda: _rows.fill_own(made(), own))
        views = {
            number: self.share(partial(_item, pool, number), each)
            for number, each in facts.get(marks.STACKED, {}).items()
        }

        def finish() -> _rows.Pool:
            arrays = list(pool())
            for number, view in views.items():
                arrays[number] = view() if view else arrays[number]
            return arrays

        return finish

    def _script_arrays(self, live: Any, stayed: list[list[int]]) -> list[tuple[int, Any]]:
        """The live arrays that the script made and the saved rows still had, with their numbers."""
        origin = self.stock.origins.get(tuple(self.path))
        if not (stayed and origin and live):
            return []
        arrays = list(_rows.arrays_in(live))
        here = {first: arrays[position] for position, first in origin.find_arrays(arrays)}
        return [(number, here[first]) for number, first in stayed if first in here]

    def _view(self, own: Later, home: int, *layout: Any) -> Any:
        whole = (self._homes.get(home) or ready(None))()
        memory, arrays = memory_of(whole), arrays_of(whole)
        if not (memory and memory.dense_bytes and arrays):
            return own()
        if (memory.layout[0], *layout[1:]) == memory.layout and not layout[0]:
            return whole
        return arrays.view(whole, *layout)

    def _build(self, saved: Node, facts: marks.Facts) -> Later:
        if marks.MADE in facts:
            return self._referent(facts[marks.MADE])
        if type(saved) is Tagged and saved.tag == "credential":
            return ready(self.stock.credentials.get(place_at(self.path)) if self.path else None)
        if type(saved) is Tagged and saved.tag in ("reference", "address"):
            later = self._referent(saved.value)
            return later if saved.tag == "reference" else lambda: id(later())
        later = super().build(saved)
        if marks.SUBCLASS in facts:
            name, *attributes = facts[marks.SUBCLASS]
            return lambda: as_subclass(later(), self.find_class(name), *attributes)
        return self.alias(saved, later) if self._loose else later

    def _into(self, live: object, saved: Node, facts: marks.Facts) -> Later:
        role = role_of(live)
        tag = saved.tag if type(saved) is Tagged else None
        if tag == "credential":
            return ready(self.stock.credentials.get(place_at(self.path), live))
        whole = self.wholes.get(saved.value) if tag == "reference" else None
        if whole and (self._adopting or whole.tag != "object"):
            self.adopt(live, saved.value)
        is_adopted = id(live) in self.shared(_adopted)
        if tag in ("reference", "address") or (marks.MADE in facts and not is_adopted):
            return self.build(saved)
        if (tag == "object" and role is None) or _is_unsaved(live, saved):
            return ready(live)
        is_object = role is not Role.CONTAINER and attributes_of(live) is not None
        is_pointer = marks.SAME in facts and role is not Role.CONTAINER
        is_undone = saved is None and (self.rolling_back or place_at(self.path) in self.gone)
        if is_pointer or is_undone or (marks.OTHER in facts and not is_object):
            return self.build(saved)
        if role is Role.CONTAINER:
            origin = self.stock.origins.get(tuple(self.path))
            if self.rolling_back and origin and origin.form != form_of(live):
                return self.build(saved)
            return super().into(live if self._is_own(live, facts) else copy.copy(live), saved)
        if role is None:
            return super().into(live, saved)
        if memory_of(live) and not is_object and not self._is_own(live, facts):
            return self.alias(saved, self.into_part(live, saved, in_place=False))
        return self.into_part(live, saved)

    def into_part(self, live: object, saved: Node, in_place: bool = True) -> Later:
        """Leaves it to the value's kind, whose state has no marks."""
        self._loose = False
        later = self.into(live, saved) if in_place else self.like(live, saved)
        self._loose = True
        return later

    def _is_own(self, live: object, facts: marks.Facts) -> bool:
        """Whether it is the state's to overwrite."""
        if marks.NEW in facts or marks.VIEW in facts:
            return False
        origin = self.stock.origins.get(tuple(self.path))
        return origin.holds(live) if origin else self._adopting and not memory_of(live)


def _is_unsaved(live: object, saved: Node) -> bool:
    """An adapter's dict of ``Searched`` may gain and lose members from one start to the next."""
    if type(live) is dict and type(saved) is dict and (live or saved):
        searched = all(isinstance(each, Searched) for each in live.values())
        return searched and all(_is_unsaved(None, each) for each in saved.values())
    return type(saved) is Tagged and saved.tag == "unsaved"


def _item(items: Later, index: int) -> Any:
    return items()[index]


def _adopted(walk: object) -> set[int]:
    """The ids of the live objects that stand for ones that were saved whole."""
    return set()


def _followed(walk: object) -> set[int]:
    return set()


def _renamed_prefixes(renamed: Mapping[str, str]) -> dict[str, str]:
    """A tensor that moved shows where the objects around it went."""
    prefixes: dict[str, str] = {}
    for names in renamed.items():
        old, new = (name.replace("/", ".").split(".") for name in names)
        while old and new:
            prefixes.setdefault(".".join(old), ".".join(new))
            if old.pop() != new.pop():
                break
    return prefixes
