"""Registered pytree nodes. Their children are saved, and what is static comes from the program."""

from collections.abc import Mapping
from typing import Any

import jax

from .._containers import plan_same_names
from .._encode import Encoder, Walk
from .._kinds import Later, class_name, kind_of
from .._nodes import Node, Tagged
from .._restore import Restorer


def nodes_being_rebuilt(walk: Walk) -> list[object]:
    """The pytree nodes around the place where a restore stands."""
    return []


def _name(entry: Any) -> object:
    for attribute in ("name", "key", "idx"):
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return str(entry)


def _children(node: object) -> tuple[dict[object, Any], Any]:
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda item: item is not node)
    children = {_name(path[0]): child for path, child in pairs}
    if len(children) != len(pairs):
        children = dict(enumerate(child for _, child in pairs))
    return children, structure


def _is_code(child: object) -> bool:
    """Some libraries keep activation functions among the leaves."""
    cls: type = type(child)
    return callable(child) and kind_of(cls) is None


def encode(node: object, walk: Encoder) -> Node:
    items = walk.items(pair for pair in _children(node)[0].items() if not _is_code(pair[1]))
    return items if isinstance(node, Mapping) else Tagged("record", items, class_name(type(node)))


def restore(live: object, saved: Node, plan: Restorer) -> Later:
    children, structure = _children(live)
    data = {name: child for name, child in children.items() if not _is_code(child)}
    around = plan.shared(nodes_being_rebuilt)
    around.append(live)
    laters = plan_same_names(data, saved, plan)
    around.pop()
    plan.replaced_arrays += 1
    return lambda: structure.unflatten(
        [laters[name]() if name in laters else child for name, child in children.items()]
    )
