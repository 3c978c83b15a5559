"""The walk of a run's save, which knows the stock: it refers to what is in it, and saves whole
the objects that are not."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NoReturn

from .._attributes import Attributes, Searched
from .._encode import Encoder
from .._errors import UsageError
from .._handles import is_named_handle
from .._kinds import Role, class_name, find_class, role_of
from .._nodes import PLAIN, Node, Tagged, holds_tensor
from .._objects import PerRank
from .marks import MADE, SUBCLASS, Marker
from .origins import form_of
from .stock import Stock, Survey, attributes_of, place_at
from .subclasses import subclass_of

_LOWEST_ADDRESS = 1 << 24


class Within(Enum):
    LISTED = auto()  # the state's own containers
    ATTRIBUTE = auto()  # an attribute's value, or an object that is saved whole
    KIND = auto()  # what an object gives as its state


class RefusedError(UsageError):
    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"{where} cannot be saved: {cause}.")
        self.cause = cause


class UnsavableError(UsageError):
    """An attribute's value holds this, which no checkpoint can."""

    def __init__(self, where: str, value: object) -> None:
        super().__init__(where)
        self.value = value


class RunEncoder(Encoder):
    def __init__(self, stock: Stock, *, overlap: bool, training: bool) -> None:
        super().__init__(stock.entries, overlap=overlap)
        self.stock, self.training = stock, training
        self.survey = Survey(stock)
        self.inexact = stock.inexact
        self.marker = Marker(stock.origins)
        self.within = Within.LISTED
        self.made: list[tuple[Any, object, Node]] = []
        """For each object that is saved whole: its entry, the object and its node."""
        self.numbers: dict[int, int] = {}
        """Their positions there, by their ids."""
        self.lacking: list[UnsavableError] = []
        """What those objects hold and were saved without."""
        self.lost: dict[tuple[Any, str], str] = {}
        """Why each of these places cannot be restored."""
        self.to_rebuild: dict[str, str] = {}
        """Why the script will have to make each of these itself before it can resume."""

    def encode(self, value: object) -> Node:
        cls: type = type(value)
        if isinstance(value, tuple) and cls is tuple and PLAIN.issuperset(map(type, value)):
            return value
        role = Role.VALUE if cls in PLAIN else role_of(value)
        if self.within is Within.KIND:
            return super().encode(value) if role else self._inner_object(value)
        if role is Role.VALUE or isinstance(value, PerRank):
            return super().encode(value)
        if self.within is Within.ATTRIBUTE:
            return self._attribute(value, role)
        if role is None:
            return self._listed_object(value)
        depth = len(self.path)
        try:
            node = self._noted(value, role)
        except RefusedError as error:
            # A checkpoint without the arrays that the script listed would only do harm.
            is_needed = role is Role.DATA and tuple(self.path) in self.stock.origins
            if role is Role.CONTAINER or not (
                self._is_inexact() or (self.training and not is_needed)
            ):
                raise
            del self.path[depth:]
            return self._lose(error.cause)
        view = None if role is Role.CONTAINER else attributes_of(value)
        if view and not self.survey.place_of(view.unwrap(value)):
            self.marker.mark(node, MADE, self.make_or_note(value, view).value)
        return node

    def child(self, key: object, value: object) -> Node:
        if type(value) is int and value > _LOWEST_ADDRESS and self.within is Within.ATTRIBUTE:
            place = self.survey.place_of_address(value)
            return Tagged("address", place) if place else value
        if type(value) is str and self.within is Within.ATTRIBUTE and self.stock.credentials:
            is_the_scripts = self.stock.credentials.get(place_at([*self.path, key])) == value
            return Tagged("credential", None) if is_the_scripts else value
        return super().child(key, value)

    def items(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Node, Node]:
        return {self._key(key): self.child(key, value) for key, value in pairs}

    def _key(self, key: object) -> Node:
        """It may be a parameter, also in an optimizer's state."""
        if type(key) is str:
            return key
        place = self.survey.place_of(key)
        node = Tagged("reference", place) if place else self.child(key, key)
        if holds_tensor(node):
            self.refuse("it has a key that is a tensor, and no parameter of the state")
        return node

    def below(self, within: Within, value: object) -> Node:
        """Encodes a value by its kind, and what it holds by other rules."""
        before, self.within = self.within, within
        try:
            return super().encode(value)
        finally:
            self.within = before

    def note_stacked(self, arrays: list[Any], node: Node) -> None:
        if self.within is not Within.KIND:
            self.marker.note_stacked(arrays, node, tuple(self.path))

    def _is_inexact(self) -> bool:
        return bool(self.inexact.patterns) and self.inexact.covers(self.where())

    def _noted(self, value: object, role: Role) -> Node:
        node = self.below(self.within if role is Role.CONTAINER else Within.KIND, value)
        is_object = role is Role.DATA and attributes_of(value) is not None
        self.marker.note(value, node, tuple(self.path), is_object)
        if role is Role.CONTAINER and not self._is_as_made(value) and (facts := subclass_of(value)):
            self.marker.mark(node, SUBCLASS, facts)
        return node

    def _is_as_made(self, container: object) -> bool:
        origin = self.stock.origins.get(tuple(self.path))
        return origin is not None and origin.form == form_of(container)

    def _attribute(self, value: object, role: Role | None) -> Node:
        cls: type = type(value)
        if place := self.survey.place_of(value):
            return Tagged("reference", place)
        view = attributes_of(value, is_member=id(value) in self.numbers)
        is_record = role is Role.CONTAINER and view and not view.can_make(cls)
        if view and view.unwrap(value) is value and not is_record:
            return self.make(value, view)
        if role in (None, Role.OBJECT) or (role is Role.CONTAINER and is_named_handle(cls)):
            raise UnsavableError(self.where(), value)
        return self._noted(value, role)

    def _inner_object(self, value: object) -> Node:
        """Such as a preconditioner in an optimizer's state."""
        first, view = len(self.lacking), attributes_of(value)
        node = self.make(value, view) if view else super().encode(value)
        if self.lacking[first:]:
            self.refuse(describe_lack(self.lacking[first]))
        return node

    def _listed_object(self, value: object) -> Node:
        """One with no kind is all attributes, so its record holds all that there is."""
        if isinstance(value, Searched) or self._is_inexact():
            return Tagged("unsaved", {})
        if view := attributes_of(value):
            place = self.survey.place_of(value)
            node = Tagged("object", {}, class_name(type(value)))
            self.marker.note(value, node, tuple(self.path))
            if not place:
                self.marker.mark(node, MADE, self.make_or_note(value, view).value)
            return node
        return self._lose(
            f"it is a {type(value).__qualname__}. "
            "Leave it out, or give it state_dict and load_state_dict methods"
        )

    def refuse(self, cause: str, advice: str = "") -> NoReturn:
        raise RefusedError(self.where(), f"{cause}. {advice}".strip(". "))

    def refuse_later(self, cause: str) -> None:
        self._lose(cause)

    def _lose(self, cause: str) -> Node:
        if not self._is_inexact():
            self.lost[place_at(self.path)] = cause
        return Tagged("unsaved", {})

    def make_or_note(self, value: object, view: Attributes) -> Tagged:
        """Saves an object whole, and notes it if the script will have to make it."""
        first, where = len(self.lacking), self.where()
        node = self.make(value, view)
        if self.lacking[first:] and not self._is_inexact():
            self.to_rebuild[where] = describe_lack(self.lacking[first])
        return node

    def make(self, value: object, view: Attributes) -> Tagged:
        if id(value) not in self.numbers:
            self.numbers[id(value)] = len(self.made)
            cls, is_whole = type(value), True
            node = Tagged("object", {}, class_name(cls))
            self.made.append((self.path[0], value, node))
            if self.shared(_classes).get(cls) is None:
                self.shared(_classes)[cls] = find_class(node.detail) is cls and view.can_make(cls)
            if not self.shared(_classes)[cls]:
                self.lacking.append(UnsavableError(self.where(), value))
                is_whole = False
            before, self.within, depth = self.within, Within.ATTRIBUTE, len(self.path)
            for name, item in view.whole(value).items():
                try:
                    node.value[name] = self.child(name, item)
                except UsageError as error:
                    del self.path[depth:]
                    if not isinstance(error, UnsavableError):
                        error = UnsavableError(self.where(name), item)
                    self.lacking.append(error)
                    is_whole = False
            self.within = before
            if not is_whole:
                node.tag = "part of object"
        return Tagged("reference", self.numbers[id(value)])

    def forget_made(self, count: int) -> None:
        """Takes back the objects that were saved whole after the first ``count``."""
        while len(self.made) > count:
            del self.numbers[id(self.made.pop()[1])]


def _classes(walk: object) -> dict[type, bool]:
    """Whether a restore will be able to make each."""
    return {}


def describe_lack(error: UnsavableError) -> str:
    return f"{error} is a {type(error.value).__qualname__}, which a checkpoint cannot make"
