"""Facts about the nodes of a tree, which are stored beside it so that the tree stays plain."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from .._arrays import block_of
from .._containers import items_of
from .._kinds import Memory, Role, role_of
from .._nodes import PLAIN, Node, Tagged, untag
from .._rows import pack
from .origins import Keys, Origins, form_of, memory_of

Facts = dict[str, Any]

OTHER = "other"  # training put something of another type or shape here
NEW = "new"  # training put another here, and the script's is still in use
RESIZED = "resized"  # training changed the container's keys or length
HOME = "home"  # with a number, by which others refer to it
SAME = "same"  # the very object that has this home
VIEW = "view"  # a part of the array that has this home, with its layout there
MADE = "made"  # an object that training made, with its number among those saved whole
SUBCLASS = "subclass"  # a dict or a list that training made, with its class and attributes
STAYED = "stayed"  # which stacked arrays are the script's: packed pairs from ``find_arrays``
STACKED = "stacked"  # the facts about stacked arrays, by their numbers


class Marker:
    """Is shown each array, container and object that a restore could replace."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._facts: dict[int, Facts] = defaultdict(dict)
        self._nodes: list[Node] = []
        # Each is a node, and whether it is still the script's.
        self._objects: dict[int, list[tuple[Node, bool, Any]]] = defaultdict(list)
        self._blocks: dict[int, list[tuple[Node, bool, Memory]]] = defaultdict(list)
        self._leaves: set[int] = set()
        self._displaced: list[tuple[Node, int]] = []
        self._stacked: list[tuple[Node, list[Any], list[tuple[int, int]]]] = []
        self.has_new = False
        """Whether it has seen an array that the script did not put there."""

    def mark(self, node: Node, fact: str, detail: Any = True) -> None:
        if type(node) not in PLAIN and node != ():
            self._nodes.append(node)
            self._facts[id(node)][fact] = detail

    def facts_of(self, node: Node) -> Facts | None:
        return self._facts.get(id(node))

    def note_memory(self, array: Any, node: Node, stayed: bool) -> None:
        if memory := memory_of(array):
            self._blocks[id(memory.block)].append((node, stayed, memory))

    def note(self, value: Any, node: Node, path: Keys, is_object: bool = False) -> None:
        """An array that ``is_object``, such as a parameter, never comes back as a mere view."""
        origin, memory = self._origins.get(path), memory_of(value)
        stayed = origin is not None and origin.holds(value)
        if memory:
            self._blocks[id(memory.block)].append((node, stayed or is_object, memory))
            self.has_new = self.has_new or not stayed
        elif not isinstance(value, tuple):
            self._objects[id(value)].append((node, stayed, value))
        is_container = role_of(value) is Role.CONTAINER
        if not is_container:
            self._leaves.add(id(node))
        if origin is None:
            return
        if origin.form != form_of(value):
            self.mark(node, OTHER)
        elif not stayed and origin.is_in_use():
            self.mark(node, NEW)
        elif not stayed and not memory:
            self._displaced.append((node, origin.address))
        if is_container and origin.keys != frozenset(items_of(value)):
            self.mark(node, RESIZED)

    def note_stacked(self, arrays: list[Any], node: Node, path: Keys) -> None:
        origin = self._origins.get(path)
        stayed = origin.find_arrays(arrays) if origin else []
        self.mark(node, STAYED, pack(np.array(stayed, int).reshape(-1, 2)))
        self._stacked.append((node, arrays, stayed))
        self.has_new = True

    def _single_out(self) -> list[tuple[Node, int, Node]]:
        """Gives a node to each stacked array that lies in one block with some other array."""
        blocks = [
            [id(each if each.base is None else block_of(each)) for each in arrays]
            for _, arrays, _ in self._stacked
        ]
        sightings, singled = Counter(chain(self._blocks, *blocks)), []
        for (table, arrays, stayed), addresses in zip(self._stacked, blocks, strict=True):
            numbers = [n for n, address in enumerate(addresses) if sightings[address] > 1]
            own = dict(stayed) if numbers else {}
            for number in numbers:
                singled.append((table, number, node := Tagged("memory", None)))
                self.note_memory(arrays[number], node, number in own)
        return singled

    def finish(self) -> None:
        singled = self._single_out() if self._stacked else []
        for node, address in self._displaced:
            if address in self._objects:
                self.mark(node, NEW)
        homes = iter(range(1 << 62))
        for sightings in self._objects.values():
            if len(sightings) > 1:
                self._join(sightings, next(homes))
        for arrays in self._blocks.values():
            if len(arrays) > 1:
                self._nest(arrays, next(homes))
        for table, number, node in singled:
            if facts := self.facts_of(node):
                self._facts[id(table)].setdefault(STACKED, {})[number] = facts

    def _join(self, sightings: list[tuple[Node, bool, Any]], home: int) -> None:
        first, *others = sorted(sightings, key=lambda sighting: not sighting[1])
        # A script that listed one model twice may have two by now.
        is_container = role_of(first[2]) is Role.CONTAINER
        for node, stayed, _ in others:
            if is_container or not stayed:
                self.mark(first[0], HOME, home)
                self.mark(node, SAME, home)

    def _nest(self, arrays: list[tuple[Node, bool, Memory]], home: int) -> None:
        whole, _, outer = max(arrays, key=lambda each: (each[2].dense_bytes, each[1]))
        for node, stayed, memory in arrays:
            address, shape, strides, dtype = memory.layout
            if not stayed and node is not whole and outer.encloses(memory):
                self.mark(whole, HOME, home)
                self.mark(node, VIEW, (home, address - outer.layout[0], shape, strides, dtype))

    def locate(self, node: Node, positions: Keys = ()) -> Iterator[tuple[Keys, Facts]]:
        """The facts within a tree, each with the positions of the children that lead to it."""
        if not self._facts:
            return
        if id(node) in self._facts:
            yield positions, self._facts[id(node)]
        inner = untag(node)
        if type(inner) in (dict, list, tuple) and id(node) not in self._leaves:
            for index, child in enumerate(inner.values() if type(inner) is dict else inner):
                if type(child) not in PLAIN:
                    yield from self.locate(child, (*positions, index))


class Finder:
    """Follows positions in a saved tree."""

    def __init__(self) -> None:
        self._children: dict[int, tuple[Node, list[tuple[Node, Node]]]] = {}

    def follow(self, node: Node, positions: Keys) -> tuple[Node, list[Node]]:
        """The node, and the keys that lead to it."""
        keys = []
        for position in positions:
            inner = untag(node)
            if id(inner) not in self._children:
                pairs = inner.items() if type(inner) is dict else enumerate(inner)
                self._children[id(inner)] = inner, list(pairs)
            key, node = self._children[id(inner)][1][position]
            keys.append(key)
        return node, keys
