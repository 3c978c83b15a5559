"""The record of what training changed, which a save adds for each entry that needs one.

A record has these sections, each by the path within its entry:
  values   attributes that changed or hold tensors
  repeated those that the entry has too: an optimizer's settings, a scheduler's attributes
  starts   what the script made of those that changed, and of all settings
  deleted  attributes that are gone
  gone     listed objects that training has replaced
  moved    parameters and buffers that have left memory which is still in use
  shared   the marks of those that share memory with another array
  parts    owned objects that have a kind, such as modules
  members  what an object gained, or None for what it lost
  orders   the names of an object's members, where they are not the script's in its order
  layouts  shapes of tensors and groups of optimizers, where they changed
  reworked the members of an object that only the script can make as it now is
  functions what describes a function that training has replaced, which only the script can make
  handles  the objects with a state_dict that have gained one
  lost     why a place cannot be restored
It also has ``made``, objects that are saved whole, ``marks`` and a ``digest`` of the other numbers.
What only says how to restore is the record's detail, which comparisons of checkpoints pass over.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .._attributes import ABSENT, HOOKS
from .._nodes import Node, Tagged, holds_tensor
from . import lifetimes
from .encoder import RefusedError, RunEncoder, UnsavableError, Within, describe_lack
from .guards import guards_of
from .snapshots import DATA, Copy
from .stock import Owner, Place, attributes_of, below, is_set_up, spell

REBUILD = (
    "To resume, have the script make the same change before it opens the run, whenever the run "
    "has got that far (waypost.checkpoints tells)."
)
_NOTES = (
    "repeated",
    "starts",
    "layouts",
    "handles",
    "gone",
    "moved",
    "shared",
    "orders",
    "functions",
)


class Recorder:
    def __init__(self, walk: RunEncoder) -> None:
        self.walk, self.stock, self.survey = walk, walk.stock, walk.survey
        self.records: dict[Any, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
        self._flags: dict[Owner, set[str]] = defaultdict(set)
        self._handles: list[tuple[Owner, str]] = []
        self._arrays: dict[Place, Node] = {}

    def record(self, tree: dict[Node, Node]) -> dict[Node, Node]:
        """``tree`` has the state's entries, as the same walk encoded them."""
        walk = self.walk
        for place, part in self.stock.parts.items():
            if id(part) not in walk.saved_by_kind:
                walk.path = list(place)
                self._put("parts", place, walk.below(Within.KIND, part))
        walk.within = Within.ATTRIBUTE
        for owner, live in self.survey.live.items():
            changed = owner.differences(live)
            if self.survey.members[owner] or owner.members:
                self._members(owner, HOOKS in changed)
            for name, value in changed.items():
                self._attribute(owner, name, value)
                if owner.view.describes_code(name) and id(live) != owner.address:
                    self._put("functions", below(owner.place, name), value)
                    walk.to_rebuild[spell(owner.place)] = "it has been given another function"
            for name in owner.settings:
                self._put("starts", below(owner.place, name), owner.summary(name))
            for name, cause in owner.hidden.items():
                self._lose(below(owner.place, name), cause)
        self._hold_back_flags()
        self._memory()
        for owner in self.stock.owners:
            if owner.keys and owner not in self.survey.live:
                self._put("gone", owner.place, True)
        for owner, live in self.survey.live.items():
            if owner.layout is not None:
                self._layout(owner, live)
        return self._finish(tree)

    def refusals(self) -> Iterator[str]:
        for place, cause in self.walk.lost.items():
            yield f"{spell(place)} cannot be saved: {cause}. {waiver(place)}"
        for where, cause in self.walk.to_rebuild.items():
            yield f"{where} cannot be rebuilt as training left it: {cause}. {REBUILD}"

    def _put(self, section: str, place: Place, node: Node) -> None:
        self.records[place[0]][section][place[1]] = node

    def _lose(self, place: Place, cause: str) -> None:
        if not self.stock.leaves_out(place):
            self.walk.lost[place] = cause

    def _attribute(self, owner: Owner, name: str, value: Any) -> None:
        place, start = below(owner.place, name), owner.start.get(name, ABSENT)
        if type(value) is bool and name != "training":
            self._flags[owner].add(name)
        if name == HOOKS:
            if value > start:
                self._handles.append((owner, name))
        elif name in owner.left_out or self.stock.leaves_out(place):
            return
        elif value is ABSENT:
            was_set_up = type(start) is not Copy and start is not DATA and is_set_up(start)
            if not (was_set_up or owner.view.repeats(name)):
                self._put("deleted", place, True)
        elif (node := self._encode(owner, name, value)) is not ABSENT:
            is_noted = owner.view.repeats(name) and not holds_tensor(node)
            self._put("repeated" if is_noted else "values", place, node)
            if start is not DATA and start is not ABSENT:
                self._put("starts", place, owner.summary(name))

    def _encode(self, owner: Owner, name: str, value: Any) -> Node:
        """ABSENT for a value that is no state, or that is lost."""
        walk, place = self.walk, below(owner.place, name)
        walk.path, made, first = [place[0]], len(walk.made), len(walk.lacking)
        try:
            node = walk.child(place[1], value)
        except UnsavableError as error:
            walk.lacking.append(error)
            node = ABSENT
        except RefusedError as error:
            self._lose(place, error.cause)
            return ABSENT
        if not (lacking := walk.lacking[first:]):
            return node
        if owner.trusted:
            self._put("handles", owner.place, True)
        if owner.trusted and node is ABSENT and not is_set_up(value):
            return ABSENT  # its state_dict is the way that it saves such a thing
        has_tensors = holds_tensor([each for _, _, each in walk.made[made:]])
        if is_set_up(value) or (not has_tensors and all(map(_is_resource, lacking))):
            walk.forget_made(made)
            self._handles.append((owner, name))
            return ABSENT
        if node is ABSENT:
            self._lose(place, describe_lack(lacking[-1]))
        else:
            walk.to_rebuild[spell(place)] = describe_lack(lacking[0])
        return node

    def _members(self, owner: Owner, hooks_changed: bool) -> None:
        now = self.survey.members[owner]
        may_be_tied = owner.aliases or self.survey.has_twins
        if [*now] != [*owner.members]:
            self._put("orders", owner.place, [*now])
        elif not may_be_tied and [*map(type, now.values())] == [*owner.members.values()]:
            return
        if hooks_changed and owner.members.keys() - now.keys():
            self._put("reworked", owner.place, sorted(now))
            for name, member in now.items():
                self.survey.add(member, below(owner.place, name))
            self.walk.to_rebuild[spell(owner.place)] = (
                "its hooks have changed along with its tensors"
            )
            return
        for name in {**owner.members, **now}:
            place, member = below(owner.place, name), now.get(name)
            home = self.survey.home_of(member, place)
            if home == owner.aliases.get(name, place) or self.stock.leaves_out(place):
                continue
            self.walk.path = list(place)
            view = None if self.survey.place_of(member) else attributes_of(member, is_member=True)
            node = self.walk.make_or_note(member, view) if view else self.walk.encode(member)
            self._put("members", place, node)

    def _memory(self) -> None:
        """Parameters and buffers may share memory with any array that is not where it began."""
        moved = {owner for owner, live in self.survey.live.items() if owner.has_moved(live)}
        for owner, live in self.survey.live.items() if moved or self.walk.marker.has_new else ():
            if owner.origin:
                if owner in moved and owner.origin.is_in_use():
                    self._put("moved", owner.place, True)
                node = self._arrays[owner.place] = Tagged("memory", None)
                self.walk.marker.note_memory(live, node, stayed=owner not in moved)

    def _layout(self, owner: Owner, live: Any) -> None:
        orphans = () if owner.origin else owner.view.orphans(live)

        def name_of(value: object) -> Any:
            name = self.survey.place_of(value) or self.walk.numbers.get(id(value))
            was_member = name is None and (
                id(value) in orphans
                or lifetimes.was_made(value)
                or any(o.address == id(value) for o in self.stock.owners)
            )
            if was_member and (view := attributes_of(value)):
                self.walk.path = list(owner.place)
                return self.walk.make(value, view).value
            if name is None:
                self._lose(owner.place, "it has gained a parameter that the state does not hold")
            return name

        if (layout := owner.view.layout(live, name_of)) != owner.layout:
            self._put("layouts", owner.place, layout)

    def _hold_back_flags(self) -> None:
        """Takes out those that guard a set-up, which changed just as its handle came."""
        for holder, name in self._handles:
            owner = holder
            while name == HOOKS and owner.member_of and not self._flags.get(owner):
                owner = owner.member_of[0]
            flags = self._flags.get(owner, set()) - owner.flags_seen
            if name not in holder.handles_seen and not flags & owner.left_out:
                owner.set_up_flags |= guards_of(owner.cls, name, flags)
            holder.handles_seen.add(name)
        for owner, flags in self._flags.items():
            owner.flags_seen = flags
            guards = sorted(owner.set_up_flags & flags)
            for name in guards:
                entry, path = place = below(owner.place, name)
                if len(guards) == 1:
                    for section in self.records[entry].values():
                        section.pop(path, None)
                    continue
                self._lose(
                    place,
                    f"the flags {guards} changed just as a handle was set up, and the one that "
                    "guards that set-up must stay behind",
                )

    def _finish(self, tree: dict[Node, Node]) -> dict[Node, Node]:
        walk = self.walk
        for place, cause in walk.lost.items():
            self._put("lost", place, cause)
        for number, (entry, made, node) in enumerate(walk.made):
            if node.tag == "object":
                lifetimes.note_made(made)
            self.records[entry]["made"][number] = node
        walk.marker.finish()
        for place, node in self._arrays.items():
            if facts := walk.marker.facts_of(node):
                self._put("shared", place, facts)
        walk.path, walk.within = [], Within.KIND
        searched = {owner.place[0] for owner in self.stock.owners}
        result = {}
        for (entry, _), (key, node) in zip(self.stock.entries.items(), tree.items(), strict=True):
            record = dict(self.records.get(entry, {}))
            notes = {name: record.pop(name) for name in _NOTES if name in record}
            if marks := list(walk.marker.locate([node, record])):
                notes["marks"] = marks
            if record or notes or entry in searched:
                notes["digest"] = b"".join(sorted(self.stock.digests.get(entry, ())))
                result[key] = Tagged("changes", record, notes)
        return result


def waiver(place: Place) -> str:
    return f"If it need not come back exactly, pass inexact=[{spell(place)!r}]."


def _is_resource(error: UnsavableError) -> bool:
    """An object around a file or a logger is one more handle. One around a function is not."""
    return not callable(error.value) and is_set_up(error.value)
