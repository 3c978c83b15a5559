"""Plans the records of a checkpoint back into the objects, and weighs them against the script."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import _native
from .._attributes import ABSENT, HOOKS
from .._containers import items_of
from .._kinds import Later, frameworks_in_use
from .._log import logger
from .._nodes import PLAIN, Node, Tagged, holds_tensor
from .._restore import Turn
from .record import REBUILD, waiver
from .restorer import RunRestorer
from .snapshots import (
    DATA,
    UNKNOWN,
    Copy,
    contents,
    hides_place,
    is_collection,
    revive,
    snapshot,
    summary,
)
from .stock import Owner, Place, Survey, below, follow, is_set_up, is_within, spell

_SHOWN_EDITS = 8
_RESTART = "To go back that far, build the state again and open the run with resume=STEP."


@dataclass(eq=False)
class Edit:
    """An attribute that the script starts otherwise than it did."""

    owner: Owner
    name: str
    old: Any
    new: Any
    trained: Any
    """What training made of it, or ABSENT if training left it. All three are summaries."""
    settled: bool = False
    """Whether a framework has worked out what follows from both changes."""


class Recall:
    """``records`` are by the checkpoint's entries, and ``restored`` names the state's.

    With ``late``, those places are restored, and of the others only the attributes that are no
    settings.
    """

    def __init__(
        self,
        plan: RunRestorer,
        records: Mapping[Any, Node],
        restored: list[Any],
        late: list[Place] | None = None,
    ) -> None:
        self.late = late
        self.plan, self.stock, self.restored = plan, plan.stock, restored
        self.records = {
            entry: record
            for entry, record in records.items()
            if plan.place((entry, ""))[0] in restored
        }
        self.entries = {plan.place((entry, ""))[0] for entry in self.records}
        self.owners = {owner.place: owner for owner in self.stock.owners}
        self.values = dict([*self._section("values"), *self._section("repeated")])
        self.edits: list[Edit] = []
        self._advice: dict[str, None] = {}
        self._starts = dict(self._section("starts"))
        self._with_handles = dict(self._section("handles"))
        self._left_as_loaded: set[Owner] = set()
        self._survey_after: Survey | None = None

    def _section(self, name: str) -> Iterator[tuple[Place, Node]]:
        for entry, record in self.records.items():
            for path, node in record.get(name, {}).items():
                place = self.plan.place((entry, path))
                if self._is_wanted(place) or (name == "values" and self._is_set_again(place)):
                    self.plan.path = list(place) if place[1] else [place[0]]
                    yield place, node
        self.plan.path = []

    def _is_wanted(self, place: Place) -> bool:
        if self.stock.leaves_out(place) or self.stock.is_late(place):
            return False
        return self.late is None or any(is_within(place, each) for each in self.late)

    def _is_set_again(self, place: Place) -> bool:
        owner, name = self._holder(place)
        return bool(
            self.late is not None
            and owner
            and name not in owner.settings
            and not self.stock.leaves_out(place)
        )

    def _holder(self, place: Place) -> tuple[Owner | None, str]:
        """The live owner that has this attribute or member, and its name there."""
        entry, path = place
        for end in reversed([0, *(at for at, char in enumerate(path) if char == ".")]):
            if owner := self.owners.get((entry, path[:end])):
                name = path[end + bool(end) :]
                is_own = owner in self.plan.survey.live and ("." not in name or name in owner.start)
                return owner if is_own else None, name
        return None, path

    def _live_owners(self) -> list[tuple[Owner, Any]]:
        pairs = self.plan.survey.live.items()
        return [
            (o, live)
            for o, live in pairs
            if o.place[0] in self.entries and self._is_wanted(o.place)
        ]

    def lay_out(self, undo: ExitStack) -> None:
        """Gives objects the members and shapes that training gave them, so that their state fits.

        This alone changes anything before the plan is checked, and ``undo`` can take it back.
        """
        plan = self.plan
        plan.gone = {place for place, _ in self._section("gone")}
        members = dict(self._section("members"))
        if plan.rolling_back and self.late is None:
            self._put_back([*plan.gone, *members, *dict(self._section("reworked"))], undo)
        plan.adopt_listed(self.restored if self.late is None else [])
        for place, names in self._section("reworked"):
            owner = self.owners.get(place)
            if owner in plan.survey.members and sorted(plan.survey.members[owner]) != names:
                plan.to_rebuild = True
                plan.problem(
                    f"had its hooks changed in training, and has {names} in the checkpoint"
                )
        for owner, live in self._live_owners():
            for name in plan.survey.members[owner].keys() - owner.members.keys():
                if HOOKS not in owner.differences(live):
                    members.setdefault(below(owner.place, name), None)
        for place, description in self._section("functions"):
            owner, name = self._holder(place)
            if owner and owner.view.read(plan.survey.live[owner]).get(name) != description:
                plan.to_rebuild = True
                plan.problem(f"is {description} in the checkpoint, from a function of training's")
        for place, node in members.items():
            self._put_member(place, node, undo)
        moved, orders = dict(self._section("moved")), dict(self._section("orders"))
        for owner, live in self._live_owners():
            if (order := orders.get(owner.place, [*owner.members])) != [*owner.view.members(live)]:
                plan.then(Turn.RESETS, partial(owner.view.sort_members, live, order))
            if owner.origin and owner.place not in members:
                if owner.place in moved:
                    self._move(owner, owner.view.renewed(live, None), undo)
                elif owner.has_moved(live):
                    self._move(owner, owner.view.renewed(live, owner.origin.memory()), undo)
        layouts = dict(self._section("layouts"))
        for owner, live in self._live_owners():
            layout = layouts.get(owner.place, owner.layout)
            if layout is None:
                continue
            plan.path = [spell(owner.place)]
            find = plan.find if owner.place in layouts else plan.survey.objects.get
            if layout != owner.view.layout(live, plan.survey.place_of):
                undo.callback(owner.view.lay_out(live, layout, find))
                plan.laid_out.add(id(live))
        plan.path = []
        plan.check(self.advice())

    def _put_back(self, replaced: list[Place], undo: ExitStack) -> None:
        """Returns the script's objects to the places that they have lost since the checkpoint."""
        plan, settled = self.plan, list(replaced)
        for owner in self.stock.owners:
            if (
                owner in plan.survey.live
                or owner.place[0] not in self.entries
                or not (owner.member_of or (owner.keys and not owner.origin))
                or not self._is_wanted(owner.place)
                or any(is_within(owner.place, place) for place in settled)
            ):
                continue
            original = owner.original()
            is_free = type(original) is owner.cls and not plan.survey.place_of(original)
            if is_free and (way_back := _put(owner, original, plan.survey, self.stock.entries)):
                undo.callback(way_back)
                plan.survey = Survey(self.stock)
            else:
                settled.append(owner.place)
                plan.problem("has been replaced or removed since then", spell(owner.place))
                self._advice[_RESTART] = None
        plan.check(self.advice())

    def _put_member(self, place: Place, node: Node, undo: ExitStack) -> None:
        plan, (owner, name) = self.plan, self._holder(place)
        if owner is None:
            return
        plan.path, problems = list(place), len(plan.problems)
        is_made = type(node) is Tagged and type(node.value) is int
        member = plan.survey.members[owner].get(name)
        if is_made and name not in owner.aliases and plan.adopt(member, node.value):
            return
        later = plan.build(node)
        if len(plan.problems) == problems:
            undo.callback(owner.view.put_member(plan.survey.live[owner], name, later()))

    def _move(self, owner: Owner, data: Any, undo: ExitStack) -> None:
        """Takes an array out of memory that may be another's."""
        survey = self.plan.survey
        if owner.view.is_object(live := survey.live[owner]):
            undo.callback(owner.view.write, live, "data", owner.view.data(live))
            owner.view.write(live, "data", data)
        elif owner.member_of:
            holder, name = owner.member_of
            survey.live[owner] = survey.objects[owner.place] = data
            undo.callback(holder.view.put_member(survey.live[holder], name, data))

    def plan_parts(self) -> None:
        for place, node in self._section("parts"):
            if place in self.stock.parts:
                self.plan.into_part(self.stock.parts[place], node)

    def plan_attributes(self) -> None:
        for place, cause in self._section("lost"):
            self.plan.problem(f"was not saved: {cause}")
            self._advice[waiver(place)] = None
        self._find_edits()
        for framework in frameworks_in_use() if self.edits else ():
            framework.settle_edits(self)
        deleted = dict(self._section("deleted"))
        for owner, live in self._live_owners():
            if owner.view.is_stateful:
                check = partial(self._after_loading, owner, live, owner.view.read(live))
                self.plan.then(Turn.ATTRIBUTES, check)
            for name, value in owner.differences(live).items():
                place = below(owner.place, name)
                if place not in self.values and owner.goes_back(name, value):
                    self._write(Turn.RESETS, owner, name, partial(revive, owner.start_of(name)))
        for place in {**self.values, **deleted}:
            self._plan_value(place, self.values.get(place, ABSENT))
        for place, facts in self._section("shared"):
            if (array := self.owners.get(place)) and array in self.plan.survey.live:
                data = partial(array.view.data, self.plan.survey.live[array])
                if view := self.plan.share(data, facts):
                    self._write(Turn.ATTRIBUTES, array, "data", view)
        self.plan.path = []
        for edit in self.edits:
            self._plan_edit(edit)

    def _after_loading(self, owner: Owner, live: Any, before: Mapping[str, Any]) -> None:
        """``load_state_dict`` may leave an object otherwise than it was, such as with a count of
        items to skip. If that may concern a handle it stands, and otherwise it is undone."""
        strays = {}
        for name, value in owner.differences(live).items():
            place = below(owner.place, name)
            if place in self.values:
                was_set = type(value) in PLAIN and value is not before.get(name)
                if was_set and repr(value) != repr(self.values[place]):
                    strays[name] = value
            elif owner.goes_back(name, value):
                began_alike = name not in owner.start or self._starts.get(place) == owner.summary(
                    name
                )
                strays |= {name: revive(owner.start_of(name))} if began_alike else {}
        has_place = owner.view.is_source or owner.place in self._with_handles
        if strays and (has_place or any(map(_has_place, owner.view.read(live).values()))):
            self._left_as_loaded.add(owner)
            return
        for name, value in strays.items():
            owner.view.write(live, name, value)

    def _plan_value(self, place: Place, node: Node) -> None:
        owner, name = self._holder(place)
        if owner is None:
            logger.warning("%s is only in the checkpoint, and is dropped.", spell(place))
            return
        if name in owner.left_out:
            return
        start = owner.start.get(name)
        live = start.original if type(start) is Copy else None
        if live is None:
            live = owner.view.read(self.plan.survey.live[owner]).get(name)
        self.plan.path, problems = list(place), len(self.plan.problems)
        with self.plan.unless(lambda: owner in self._left_as_loaded):
            later = (lambda: ABSENT) if node is ABSENT else self.plan.into(live, node)
        if len(self.plan.problems) > problems:
            self._advice[waiver(place)] = None
        self._write(Turn.ATTRIBUTES, owner, name, later)

    def _write(
        self, turn: Turn, owner: Owner, name: str, later: Later, is_edit: bool = False
    ) -> None:
        def write() -> None:
            # A module's own loading may have replaced its members.
            if turn > Turn.MODULES and self._survey_after is None:
                self._survey_after = Survey(self.stock)
            live = (self._survey_after or self.plan.survey).live.get(owner)
            if live is not None and (is_edit or owner not in self._left_as_loaded):
                owner.view.write(live, name, later())

        self.plan.then(turn, write)

    def _trained(self, owner: Owner, place: Place) -> Any:
        if place not in self.values:
            return ABSENT
        node = self.values[place]
        value = UNKNOWN if holds_tensor(node) else self.plan.value(node)
        return summary(snapshot(value, lambda leaf, _: leaf, ""), owner.view.is_stateful)

    def _find_edits(self) -> None:
        """What an object's state overrules counts as edited only if it follows from an edit."""
        live = self.plan.survey.live
        doubtful: list[Edit] = []
        for place, old in self._starts.items():
            owner, name = self._holder(place)
            if owner is None or owner.start.get(name, DATA) is DATA:
                continue
            # A hook that sees the resumed trainer may start an attribute anywhere.
            if self.late is not None and place in self.values:
                continue
            if old != (new := owner.summary(name)) and UNKNOWN not in (old, new):
                edit = Edit(owner, name, old, new, self._trained(owner, place))
                (doubtful if owner.view.overrules(live[owner], name) else self.edits).append(edit)
        edited = {id(live[edit.owner]) for edit in self.edits if type(edit.new) in (int, float)}
        for edit in doubtful:
            near = [live[edit.owner], *edit.owner.start.values()]
            if edit.trained is ABSENT and "seed" not in edit.name and edited & {*map(id, near)}:
                self.edits.append(edit)

    def _plan_edit(self, edit: Edit) -> None:
        place = below(edit.owner.place, edit.name)
        if edit.trained is ABSENT:
            start = edit.owner.start[edit.name]
            self._write(
                Turn.ATTRIBUTES, edit.owner, edit.name, partial(revive, start), is_edit=True
            )
        elif not edit.settled and edit.trained != edit.new:
            self.plan.problem(
                f"began as {edit.old} and training made it {edit.trained}, "
                f"but the script now begins it as {edit.new}",
                spell(place),
            )
            advice = (
                "To go on from the checkpoint's value, begin it as before; you may change it once "
                f"the run is open. To start the entry anew, pass fresh={place[0]!r}."
            )
            self._advice[advice] = None

    def advice(self) -> str:
        return REBUILD if self.plan.to_rebuild else " ".join(list(self._advice)[:3])

    def again(self, reopen: Callable[[], _native.Reader]) -> Callable[[], None] | None:
        """What restores the attributes from the same checkpoint, once the late stock is taken."""
        stock, restored, renamed = self.stock, self.restored, self.plan.renamed
        late, objects = [place for _, place, _ in stock.late], self.plan.objects
        untold = list(late)

        def restore() -> None:
            with closing(reopen()) as reader:
                plan = RunRestorer(reader, stock)
                plan.renamed, plan.objects, plan.rolling_back = renamed, objects, True
                records = plan.take_records(plan.mapping(reader.tree()) or {})
                recall = Recall(plan, records, restored, late)
                with ExitStack() as undo:
                    recall.lay_out(undo)
                    recall.plan_parts()
                    recall.plan_attributes()
                    plan.check(recall.advice())
                    plan.read()
                    undo.pop_all()
                plan.apply()
            if untold:
                untold.clear()
                recall.tell_edits()

        return restore if self.records else None

    def tell_edits(self) -> None:
        edits = [edit for edit in self.edits if edit.trained != edit.new]
        told = [
            f"{spell(below(edit.owner.place, edit.name))} from {edit.old} to {edit.new}"
            for edit in edits
            if not edit.name.startswith("_") or len(edits) == 1
        ]
        weighed = {edit.name for edit in self.edits} | {HOOKS}
        for entry, record in self.records.items():
            digest, entry = record.get("digest"), self.plan.place((entry, ""))[0]
            has_late = any(place[0] == entry for _, place, _ in self.stock.late)
            if digest is not None and not has_late and self._is_wanted((entry, "")):
                tokens = {digest[at : at + 3] for at in range(0, len(digest), 3)}
                names = self.stock.digests.get(entry, {}).items()
                told += [
                    f"{text} in {entry}"
                    for token, (name, text) in names
                    if token not in tokens and name not in weighed
                ]
        if told:
            more = f" and {len(told) - _SHOWN_EDITS} more" * (len(told) > _SHOWN_EDITS)
            shown = ", ".join(told[:_SHOWN_EDITS])
            logger.warning("The script has changed %s%s. Training goes on with that.", shown, more)
            self.stock.changes.append(f"The script has changed {shown}{more}.")


def _put(
    owner: Owner, original: object, survey: Survey, entries: Mapping[Any, Any]
) -> Callable[[], object] | None:
    """Gives the way to undo it, or None if the place itself is gone."""
    if owner.member_of:
        holder, name = owner.member_of
        live = survey.live.get(holder)
        return None if live is None else holder.view.put_member(live, name, original)
    *keys, key = owner.keys or ()
    container = follow(entries, tuple(keys), {})
    if not isinstance(container, dict | list) or key not in items_of(container):
        return None
    before, container[key] = container[key], original
    return partial(container.__setitem__, key, before)


def _has_place(value: object) -> bool:
    """Whether it is a handle that loading may have moved, such as a file or an iterator."""
    if is_collection(value):
        return any(map(_has_place, contents(value))) if is_set_up(value) else False
    is_inert = callable(value) or isinstance(value, logging.Logger)
    return hides_place(value) or (is_set_up(value) and not is_inert)
