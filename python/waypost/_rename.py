"""``Run(rename=...)``: moves the parts of a saved tree to where the live state now has them.

A rule may name a thing by its whole path or by any ending of it, so ``fc1.*`` serves for
``model/fc1.weight``. Of the results, the one that the live state has is taken. Optimizers are left
alone here: they follow their parameters through ``Restorer.origins``.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import _native
from ._encode import Encoder
from ._errors import MismatchError, UsageError
from ._nodes import INDIRECT, Node, Stored, Tagged, View, untag
from ._outline import Outline, children, retag
from ._restore import Origin, Restorer
from ._rows import is_table
from ._rules import Pair, Rename, Steps, is_filter, match, rule_steps

Keys = tuple[Any, ...]
_GONE: Node = object()


class Renames:
    """A run's rules. Checkpoints record their ``lines``, so that each is applied only once."""

    def __init__(self, rename: Rename | None) -> None:
        self._steps = rule_steps(rename)
        rules = _native.read_rules(self._steps)
        if any(map(is_filter, rules)):
            raise UsageError(
                "A run restores whole entries, so its rules take no subtree, only or skip. "
                "Use fresh= or optional=, or load_into for a part of a model."
            )
        self._rules = {_native.rules_text([rule]).removesuffix("\n"): rule for rule in rules}
        self.lines = list(self._rules)

    def pending(self, done: list[str]) -> Steps:
        applied = set(done)
        left: Steps = [rule for line, rule in self._rules.items() if line not in applied]
        # The steps as they were given know the lines of a rule file, for messages.
        return self._steps if left and len(left) == len(self.lines) else left

    def propose(self, reader: _native.Reader, entries: Mapping[Any, Any]) -> str | None:
        """Other rules, under which more of a checkpoint would fit the state."""
        with closing(Outline(_survey(entries), "the state")) as outline:
            try:
                found = match(reader, outline.reader, [])
            except MismatchError:
                return None
        new = set(found.proposed_steps) - set(self._rules.values())
        return found.proposal if new and not any(map(is_filter, new)) else None


class _Survey(Encoder):
    """Some objects have no state to give until they are loaded or used."""

    def child(self, key: object, value: object) -> Node:
        depth = len(self.path)
        try:
            return super().child(key, value)
        except Exception:
            del self.path[depth:]
            return None


def _survey(entries: Mapping[Any, Any]) -> dict[Node, Node]:
    return _Survey(entries).items(entries.items())


def _part(key: Node) -> str:
    return str(untag(key))


def _walk(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, Node]]:
    for key, child in children(node):
        yield (*keys, key), child
        yield from _walk(child, (*keys, key))


def _name(keys: Keys) -> str:
    return "/".join(map(_part, keys))


def _spellings(keys: Keys) -> Iterator[tuple[int, str]]:
    """The endings of a path, longest first and the whole path last, each with where it starts."""
    for start in (*range(1, len(keys)), 0):
        yield start, _name(keys[start:])


def _outline(node: Node) -> Node:
    """The names, dtypes and shapes of a saved tree."""
    stored = untag(node)
    if type(stored) is Stored and _native.is_dtype(stored.dtype):
        return View(stored, stored.dtype, stored.shape, None, INDIRECT)
    return {_part(key): _outline(child) for key, child in children(node)}


def _decide(saved: Node, steps: Steps, label: str) -> dict[str, Pair]:
    """What the rules make of each spelling. A rule that matches none is refused."""
    with closing(_native.wrap_reader(_outline(saved), label)) as reader:
        pairs = match(reader, None, steps, endings=True).pairs
    # Of those that share a spelling, the first tensor comes last here and so stays.
    pairs = sorted(pairs, key=lambda pair: pair.dtype is None)[::-1]
    return {pair.source_name: pair for pair in pairs}


class _Place(NamedTuple):
    keys: Keys
    node: Node


@dataclass
class _Arrival:
    """What moves to one place of the live tree, and to those below it."""

    name: str = ""
    node: Node = _GONE
    below: dict[Any, "_Arrival"] = field(default_factory=dict)


def _is_optimizer(node: Node) -> bool:
    return type(node) is Tagged and node.tag == "torch.optimizer"


def _has_parts(node: Node) -> bool:
    """A table's columns mean nothing apart, so it moves only as a whole."""
    return any(True for _ in children(node)) and not is_table(node)


def _pack(like: Node, items: dict[Any, Node]) -> Node:
    kind = type(untag(like))
    if kind is dict:
        return retag(like, items)
    return retag(like, kind(items.get(index) for index in range(max(items) + 1)))


class _Rearranger:
    def __init__(
        self, live: Node, decisions: dict[str, Pair], habits: Mapping[Any, Any], plan: Restorer
    ) -> None:
        self.live = {_name(keys): _Place(keys, node) for keys, node in _walk(live)}
        self.decisions = decisions
        self.habits = habits
        self.plan = plan
        self.arrivals = _Arrival()

    def _pairs(self, keys: Keys) -> list[tuple[int, Pair]]:
        spellings = _spellings(keys)
        return [
            (start, self.decisions[name]) for start, name in spellings if name in self.decisions
        ]

    def _new_name(self, keys: Keys, prefixes: list[str], node: Node) -> str:
        """``prefixes`` holds the new name of each ancestor, with its slash."""
        staying = prefixes[-1] + _part(keys[-1])
        choices = [
            prefixes[start] + pair.target_name
            for start, pair in self._pairs(keys)
            if pair.target_name != pair.source_name
        ]
        if len(keys) == 1 and keys[0] in self.habits:
            choices.append(self.habits[keys[0]])
        if found := next((name for name in choices if name in self.live), None):
            return found
        # Such as a gradient, which the live state does not have yet.
        if type(untag(node)) is Stored and staying not in self.live and len(keys) > 1:
            return next((name for name in choices if name.startswith(prefixes[-1])), staying)
        return staying

    def _change(self, keys: Keys, node: Node, name: str) -> Node:
        stored = untag(node)
        pairs = [pair for _, pair in self._pairs(keys)]
        axes = next((p.axes for p in pairs if p.axes and len(p.axes) == len(stored.shape)), None)
        view = untag(self.live[name].node) if name in self.live else None
        casts = type(view) is View and any(
            pair.cast and pair.dtype in (stored.dtype, view.dtype) for pair in pairs
        )
        changed = self.plan.change(stored, axes, view.dtype if view and casts else None)
        self.plan.origins[name] = Origin(_name(keys), keys[-1], stored, axes, changed.dtype)
        return retag(node, changed)

    def _send(self, keys: Keys, node: Node, name: str) -> None:
        arrival = self.arrivals
        for key in self.live[name].keys:
            arrival = arrival.below.setdefault(key, _Arrival())
        if arrival.node is not _GONE:
            raise self._collision(f"both {arrival.name} and {_name(keys)} to {name}")
        arrival.name, arrival.node = _name(keys), node

    def _collision(self, what: str) -> MismatchError:
        return MismatchError(f"{self.plan.reader.describe()[0]}: the rules move {what}.")

    def detach(self, node: Node, keys: Keys, prefixes: list[str]) -> Node:
        """A container without what moves out of it, or _GONE if that is everything."""
        items = {}
        for key, child in children(node):
            path = (*keys, key)
            name = self._new_name(path, prefixes, child)
            place, before = self.live.get(name), child
            if name != _name(path):
                self.plan.renamed[_name(path)] = name
            if type(untag(child)) is Stored:
                child = self._change(path, child, name)
            elif _has_parts(child) and not _is_optimizer(place and place.node):
                child = self.detach(child, path, [*prefixes, f"{name}/"])
            if id(before) in self.plan.marks and child is not _GONE:
                self.plan.marks[id(child)] = child, self.plan.marks[id(before)][1]
            stays = name == prefixes[-1] + _part(key)
            if child is _GONE:
                continue
            if place and not stays:
                self._send(path, child, name)
                continue
            new_key = key if stays else name.removeprefix(prefixes[-1])
            if new_key in items:
                raise self._collision(f"two tensors to {name}")
            items[new_key] = child
        return _pack(node, items) if items else _GONE

    def attach(self, node: Node, arrival: _Arrival, keys: Keys) -> Node:
        if arrival.node is not _GONE:
            if node is not _GONE and node is not None:
                raise self._collision(f"{arrival.name} to {_name(keys)}, which is taken")
            node = arrival.node
        if not arrival.below:
            return node
        like = self.live[_name(keys)].node if keys else {}
        if node is _GONE or node is None:
            node = type(untag(like))()
        elif type(untag(node)) is not type(untag(like)):
            raise self._collision(f"tensors into {_name(keys)}, which is something else")
        items = dict(children(node))
        for key, below in arrival.below.items():
            items[key] = self.attach(items.get(key, _GONE), below, (*keys, key))
        return _pack(node, items)


def rename_saved(
    saved: dict[Any, Node],
    entries: Mapping[Any, Any],
    steps: Steps,
    habits: Mapping[Any, Any],
    plan: Restorer,
) -> dict[Any, Node]:
    """``habits`` gives the entries that change their name with no rule."""
    decisions = _decide(saved, steps, plan.reader.describe()[0])
    rearranger = _Rearranger(_survey(entries), decisions, habits, plan)
    moved: dict[Any, Node] = rearranger.attach(
        rearranger.detach(saved, (), [""]), rearranger.arrivals, ()
    )
    return moved
