"""Mappings, sequences and records.

A mutable container is refilled, so that every name for it stays valid. One that holds immutable
arrays is rebuilt instead, as functional code expects: ``params`` and ``ema`` may start as one dict.
"""

import argparse
import copy
import dataclasses
import logging
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from . import _rows
from ._attributes import ATTRIBUTES
from ._encode import Encoder
from ._kinds import Framework, Kind, Later, Role, class_name, role_of
from ._nodes import Node, Tagged, holds_tensor, untag
from ._objects import PerRank
from ._restore import Restorer, describe
from ._values import converter

_logger = logging.getLogger("waypost")

_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (int, float, list, dict, set, str)}


def _has_tensor(live: object) -> bool:
    if role_of(live) is Role.CONTAINER:
        return any(map(_has_tensor, items_of(live).values()))
    return role_of(live) is not None and holds_tensor(Encoder(live).encode(live))


def _refills(live: object, plan: Restorer, replaced_before: int) -> bool:
    seen: set[int] = plan.shared(_seen_containers)
    first = id(live) not in seen
    seen.add(id(live))
    return plan.in_place and first and plan.replaced_arrays == replaced_before


def _seen_containers(plan: object) -> set[int]:
    return set()


def _is_mapping(saved: Node) -> bool:
    return type(untag(saved)) is dict and not _rows.is_table(saved)


def _other_kind(live: object, saved: Node, plan: Restorer) -> Later:
    if plan.in_place and saved is not None and _has_tensor(live):
        plan.problem(f"is {describe(saved)} in the checkpoint, but a {type(live).__name__} here")
    return plan.build(saved)


def _plan_items(live: Mapping[Any, Any], saved: Node, plan: Restorer) -> dict[Any, Later]:
    items = plan.mapping(saved) or {}
    if plan.in_place and live and not plan.may_resize(saved):
        for key in live:
            if key not in items and _has_tensor(live[key]):
                plan.problem("is not in the checkpoint", key)
            elif key not in items:
                _logger.warning("%s is not in the checkpoint, and is dropped.", plan.where(key))
        for key, node in items.items():
            if key not in live and holds_tensor(node):
                plan.problem("is only in the checkpoint", key)
    return {key: plan.child(key, _item(live, key, node), node) for key, node in items.items()}


def _item(live: Mapping[Any, Any], key: object, saved: Node) -> Any:
    """Only the program knows the function behind a defaultdict, and so behind those inside one."""
    factory = live.default_factory if isinstance(live, defaultdict) else None
    is_nested = type(saved) is Tagged and saved.tag == "defaultdict"
    return factory() if factory and is_nested and key not in live else live.get(key)


def plan_same_names(live: Mapping[Any, Any], saved: Node, plan: Restorer) -> dict[Any, Later]:
    """For the parts of an object that can neither gain nor lose one."""
    items = plan.mapping(saved)
    if items is None:
        return {}
    for key in live:
        if key not in items:
            plan.problem("is not in the checkpoint", key)
    for key in items:
        if key not in live:
            plan.problem("is only in the checkpoint", key)
    return {key: plan.child(key, live[key], node) for key, node in items.items() if key in live}


def _encode_mapping(mapping: Mapping[Any, Any], walk: Encoder) -> Node:
    items = walk.items(mapping.items())
    if isinstance(mapping, OrderedDict):
        extra = {"_metadata": mapping._metadata} if hasattr(mapping, "_metadata") else None
        return Tagged("OrderedDict", items, walk.encode(extra))
    if isinstance(mapping, defaultdict):
        factory = mapping.default_factory
        return Tagged(
            "defaultdict", items, next((n for n, f in _FACTORIES.items() if f is factory), None)
        )
    return Tagged("Counter", items) if isinstance(mapping, Counter) else items


def _restore_mapping(live: Mapping[Any, Any], saved: Node, plan: Restorer) -> Later:
    if not _is_mapping(saved) or not (live or plan.in_place):
        return _other_kind(live, saved, plan)
    replaced = plan.replaced_arrays
    laters = _plan_items(live, saved, plan)
    refills = _refills(live, plan, replaced)

    def finish() -> object:
        values = {key: later() for key, later in laters.items()}
        if not isinstance(live, MutableMapping):
            return type(live)(values)  # type: ignore[call-arg]
        target = live if refills else copy.copy(live)
        target.clear()
        for key, value in values.items():
            target[key] = value
        return target

    return finish


def _build_ordered(saved: Tagged, plan: Restorer) -> Later:
    later = plan.build(saved.value)

    def finish() -> object:
        result = OrderedDict(later())
        if isinstance(saved.detail, dict) and "_metadata" in saved.detail:
            vars(result)["_metadata"] = plan.value(saved.detail["_metadata"])
        return result

    return finish


def _build_defaultdict(saved: Tagged, plan: Restorer) -> Later:
    later = plan.build(saved.value)
    return lambda: defaultdict(_FACTORIES.get(saved.detail), later())


def _encode_sequence(values: Any, walk: Encoder) -> Node:
    if table := _rows.encode(values, walk):
        return table
    nodes = walk.sequence(values)
    if isinstance(values, deque):
        return Tagged("deque", nodes, values.maxlen)
    return tuple(nodes) if isinstance(values, tuple) else nodes


def _restore_sequence(live: Any, saved: Node, plan: Restorer) -> Later:
    nodes, is_table = untag(saved), _rows.is_table(saved)
    if not is_table and type(nodes) not in (list, tuple):
        return _other_kind(live, saved, plan)
    count = saved.detail["count"] if is_table else len(nodes)
    aligned = len(live) == count or (plan.in_place and plan.may_resize(saved))
    if plan.in_place and not aligned and _has_tensor(live):
        plan.problem(f"has {count} items in the checkpoint, but {len(live)} here")
    replaced = plan.replaced_arrays
    if is_table:
        items = _rows.plan_rows(live, saved, plan)
    else:
        lives = dict(enumerate(live)) if aligned else {}
        laters = [plan.child(index, lives.get(index), node) for index, node in enumerate(nodes)]
        items = partial(_resolve, laters)
    refills = _refills(live, plan, replaced)

    def finish() -> object:
        values = items()
        if isinstance(live, tuple):
            return type(live)(values)
        target = live if refills else copy.copy(live)
        target.clear()
        target.extend(values)
        return target

    return finish


def _resolve(laters: list[Later]) -> list[Any]:
    return [later() for later in laters]


def _build_deque(saved: Tagged, plan: Restorer) -> Later:
    later = plan.build(saved.value)
    return lambda: deque(later(), saved.detail)


def _is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return dict(vars(record))


def _encode_record(record: Any, walk: Encoder) -> Node:
    tag = "namedtuple" if isinstance(record, tuple) else "record"
    return Tagged(tag, walk.items(_fields(record).items()), class_name(type(record)))


def _restore_record(live: Any, saved: Node, plan: Restorer) -> Later:
    if not _is_mapping(saved):
        return _other_kind(live, saved, plan)
    fields = _fields(live)
    fixed = isinstance(live, tuple) or dataclasses.is_dataclass(live)
    if fixed and set(fields) != set(untag(saved)):
        if plan.in_place:
            plan.problem(
                f"has the fields {list(untag(saved))} in the checkpoint, but {list(fields)} here"
            )
        return plan.build(saved)
    replaced = plan.replaced_arrays
    laters = _plan_items(fields, saved, plan)
    frozen = getattr(getattr(live, "__dataclass_params__", None), "frozen", False)
    refills = _refills(live, plan, replaced) and not frozen

    def finish() -> object:
        if isinstance(live, tuple):
            return tuple.__new__(type(live), [laters[name]() for name in fields])
        target = live if refills else copy.copy(live)
        for name, later in laters.items():
            object.__setattr__(target, name, later())
        return target

    return finish


def _build_namedtuple(saved: Tagged, plan: Restorer) -> Later:
    later, cls = plan.build(saved.value), plan.namedtuple_class(saved.detail, tuple(saved.value))
    return lambda: tuple.__new__(cls, later().values())


def _build_record(saved: Tagged, plan: Restorer) -> Later:
    """A run rebuilds a dataclass, and runs none of its code. ``load`` gives its fields."""
    later, cls = plan.build(saved.value), plan.find_class(saved.detail)
    if cls and cls in (SimpleNamespace, argparse.Namespace):
        return lambda: cls(**later())
    if (
        not (cls and dataclasses.is_dataclass(cls) and ATTRIBUTES.can_make(cls))
        or plan.root is None
    ):
        return later
    return lambda: ATTRIBUTES.fill(ATTRIBUTES.blank(cls), later())


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, Mapping):
        return Kind(_encode_mapping, _restore_mapping, Role.CONTAINER)
    if (
        _is_namedtuple(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, SimpleNamespace | argparse.Namespace)
    ):
        return Kind(_encode_record, _restore_record, Role.CONTAINER)
    if issubclass(cls, list | tuple | deque):
        return Kind(_encode_sequence, _restore_sequence, Role.CONTAINER)
    return None


def items_of(container: Any) -> Mapping[Any, Any]:
    """The items of anything with the role of a container, under the keys that name them."""
    if isinstance(container, Mapping):
        return container
    if isinstance(container, PerRank):
        return {None: container.value}
    is_sequence = isinstance(container, list | tuple | deque | set)
    if is_sequence and not _is_namedtuple(type(container)):
        return dict(enumerate(container))
    return _fields(container)


FRAMEWORK = Framework(
    kind_of,
    {
        "OrderedDict": _build_ordered,
        "defaultdict": _build_defaultdict,
        "Counter": converter(Counter),
        "deque": _build_deque,
        _rows.ROWS: _rows.build,
        "namedtuple": _build_namedtuple,
        "record": _build_record,
    },
)
