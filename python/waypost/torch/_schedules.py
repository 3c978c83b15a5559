"""Works out a learning rate again, where both training and the script have changed it."""

import warnings
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._attributes import ABSENT
from .._restore import Turn
from ..search.recall import Edit, Recall
from ..search.snapshots import DATA, revive
from ..search.stock import Owner, below, spell
from . import _internals
from ._attributes import OPTIMIZER, SCHEDULER, setting_name

# What torch's schedulers read from a group or write to it.
_SCHEDULED = ("lr", "momentum", "betas")


def _key(edit: Edit) -> str:
    return edit.name.partition(" (")[0]


def settle_edits(recall: Recall) -> None:
    live = recall.plan.survey.live
    for owner, optimizer in live.items():
        if owner.view is not OPTIMIZER or owner.layout is None:
            continue
        schedulers = [
            each
            for each, scheduler in live.items()
            if each.view is SCHEDULER
            and getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
            is optimizer.param_groups
        ]
        edits = [
            edit
            for edit in recall.edits
            if edit.owner in schedulers or (edit.owner is owner and _key(edit).endswith(_SCHEDULED))
        ]
        if edits and owner.place[0] in recall.entries:
            _settle(recall, owner, schedulers, edits)


def _settle(recall: Recall, optimizer: Owner, schedulers: list[Owner], edits: list[Edit]) -> None:
    live = recall.plan.survey.live
    same_groups = len(live[optimizer].param_groups) == len(optimizer.layout)
    if any(each.place[0] not in recall.restored for each in schedulers):
        rates = {name: optimizer.start[name] for name in optimizer.settings if name[:4] == "lr ("}
        results = {optimizer: rates} if any(_key(edit).endswith("lr") for edit in edits) else {}
    elif same_groups and (steps := _steps_to_replay(recall, schedulers)):
        results = _replay(recall, optimizer, schedulers, steps)
    else:
        results = {optimizer: _scaled_rates(recall, optimizer, edits)}
        for edit in edits:
            edit.settled = edit.name.endswith("last_lr")
        recall.plan.then(Turn.GENERATORS, partial(_note_rates, [live[each] for each in schedulers]))
    for edit in edits:
        edit.settled = edit.settled or edit.name in results.get(edit.owner, {})
    for owner, values in results.items():
        recall.plan.then(Turn.SCHEDULES, partial(_write, owner, live[owner], values))


def _write(owner: Owner, live: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        owner.view.write(live, name, value)


def _note_rates(schedulers: list[Any]) -> None:
    for each in schedulers:
        _internals.note_rates(each)


def _scaled_rates(recall: Recall, optimizer: Owner, edits: list[Edit]) -> dict[str, Any]:
    """Each rate keeps the fraction of its base that training had brought it to."""
    by_name = {edit.name: edit for edit in edits if edit.owner is optimizer}
    rates = {}
    for group in range(len(optimizer.layout)):
        name = setting_name(group, "lr")
        base = by_name.get(setting_name(group, "initial_lr")) or by_name.get(name)
        trained = recall.values.get(below(optimizer.place, name))
        if base and trained is not None and base.old and isinstance(base.new, int | float):
            rates[name] = base.new * (recall.plan.value(trained) / base.old)
    return rates


def _steps_to_replay(recall: Recall, schedulers: list[Owner]) -> int:
    """Zero unless one scheduler, with those inside it, decides the rate by its count alone."""
    live = recall.plan.survey.live
    outer = _outermost(schedulers, live)
    if len(outer) != 1 or any(isinstance(live[each], ReduceLROnPlateau) for each in schedulers):
        return 0
    for each in [*outer, *schedulers]:
        count = recall.values.get(below(each.place, "last_epoch"))
        if isinstance(count, int | float):
            return max(0, int(count - each.start["last_epoch"]))
    return 0


def _outermost(schedulers: list[Owner], live: dict[Owner, Any]) -> list[Owner]:
    inner = {
        id(item)
        for each in schedulers
        for value in vars(live[each]).values()
        for item in (value if isinstance(value, list | tuple) else [value])
    }
    return [each for each in schedulers if id(live[each]) not in inner]


def _replay(
    recall: Recall, optimizer: Owner, schedulers: list[Owner], steps: int
) -> dict[Owner, dict[str, Any]]:
    """Takes the script's schedule through the steps so far, and leaves all as it found it."""
    live, (outer,) = recall.plan.survey.live, _outermost(schedulers, recall.plan.survey.live)

    def read() -> dict[Owner, dict[str, Any]]:
        values = {each: each.view.read(live[each]) for each in schedulers}
        settings = optimizer.view.read(live[optimizer]).items()
        scheduled = {k: v for k, v in settings if k.partition(" (")[0] in _SCHEDULED}
        return {**values, optimizer: scheduled}

    before = read()
    for owner, values in before.items():
        starts = {name: owner.start_of(name) for name in values}
        _write(owner, live[owner], {k: revive(v) for k, v in starts.items() if v is not DATA})
    starting = read()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(steps):
                live[outer].step()
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        text = f"has been edited, and cannot take the {steps} steps so far: {error}"
        recall.plan.problem(text, spell(outer.place))
    after = read()
    for owner, values in before.items():
        _write(owner, live[owner], {**dict.fromkeys(after[owner], ABSENT), **values})
    # A momentum that no scheduler touches is training's own.
    after[optimizer] = {
        name: value
        for name, value in after[optimizer].items()
        if name.startswith("lr") or value != starting[optimizer].get(name)
    }
    return after
