"""Fits another tool's checkpoint to a run's state.

torch.distributed.checkpoint, Orbax and Flax keep the leaves of a tree, and leave its form to the
program that loads it: keys become text, tuples become lists or dicts, and what is empty vanishes.
The live state is the pattern from which that form comes back.
"""

from collections.abc import Mapping
from typing import Any

from ._nodes import Node, Tagged, untag
from ._rows import is_table

FORMATS = ("dcp", "orbax", "flax")

_STEPS = ("step", "global_step")
_SYNONYMS = (
    {"optimizer", "optim", "opt", "optimizers"},
    {"scheduler", "lr_scheduler", "sched", "lr_schedulers"},
)
_CONTAINERS = (dict, list, tuple)


def _spelling(name: Any, entries: Mapping[Any, Node]) -> Any:
    """The entry that a saved name means, or None."""
    if name in entries:
        return name
    stem = str(name).removesuffix("_state_dict")
    words = next((words for words in _SYNONYMS if stem in words), {stem})
    found = [entry for entry in entries if entry in words]
    return found[0] if len(found) == 1 else None


def _keys(node: Node) -> set[str]:
    return set(map(str, untag(node))) if type(untag(node)) is dict else set()


def find_entries(saved: dict[Any, Node], live: Mapping[Any, Node]) -> dict[Any, Node]:
    """Gives the saved entries the state's names, also where one side has a level more."""
    for name, node in list(saved.items()):
        inner = untag(node)
        if _spelling(name, live) is None and type(inner) is dict and not _keys(node) & set(saved):
            holds_entry = any(_spelling(key, live) not in (None, *saved) for key in inner)
            if holds_entry or (_keys(node) & set(_STEPS) and len(inner) == 1):
                saved = {key: each for key, each in saved.items() if key != name} | inner
    for name in list(saved):
        if (entry := _spelling(name, live)) is not None and entry not in saved:
            saved = {entry if key == name else key: each for key, each in saved.items()}
    for entry in [entry for entry in live if entry not in saved]:
        keys = _keys(live[entry])
        own = {key: each for key, each in saved.items() if key in keys and key not in live}
        if own.keys() - set(_STEPS):
            saved = {key: each for key, each in saved.items() if key not in own} | {entry: own}
    return saved


def fit_entries(saved: dict[Any, Node], live: Mapping[Any, Node]) -> dict[Any, Node]:
    """A step that the state has no entry for becomes the run's."""
    kept = {key: node for key, node in saved.items() if key in live or key not in _STEPS}
    return _fit_items(kept, live)


def _is_hollow(node: Node) -> bool:
    """Whether it is containers all the way down."""
    items = untag(node)
    return type(items) in _CONTAINERS and all(
        map(_is_hollow, items.values() if type(items) is dict else items)
    )


def _is_number(key: object) -> bool:
    return type(key) is str and key.isascii() and key.removeprefix("-").isdecimal()


def _fit_items(saved: Mapping[Any, Node], live: Mapping[Any, Node]) -> dict[Any, Node]:
    own = {str(key): key for key in live}
    by_number = bool(live) and all(type(key) is int for key in live)
    items = {}
    for key, node in saved.items():
        key = (
            key if key in live else own.get(key, int(key) if by_number and _is_number(key) else key)
        )
        items[key] = _fit(node, live[key]) if key in live else node
    return items | {
        key: node for key, node in live.items() if key not in items and _is_hollow(node)
    }


def _fit(saved: Node, live: Node) -> Node:
    have, want = untag(saved), untag(live)
    if is_table(live) or is_table(saved):
        return saved
    if type(live) is Tagged and live.tag == "torch.optimizer" and type(have) is dict:
        return _fit_optimizer(have, want)
    if type(want) not in _CONTAINERS:
        is_box = type(have) is dict and list(have) == ["value"] and want is not None
        return have["value"] if is_box else saved
    if (have is None or _is_hollow(saved)) and _is_hollow(live):
        return live
    if type(want) is dict and type(have) is dict:
        items = _fit_items(have, want)
        tagged = saved if type(saved) is Tagged else None
        return Tagged(tagged.tag, items, tagged.detail) if tagged else items
    if type(have) is dict and _keys(saved) == set(map(str, range(len(have)))):
        have = [node for _, node in sorted(have.items(), key=lambda item: int(item[0]))]
    if type(want) is dict or type(have) not in (list, tuple):
        return saved
    fitted = [_fit(node, want[i]) if i < len(want) else node for i, node in enumerate(have)]
    if all(map(_is_hollow, want[len(have) :])):
        fitted += want[len(have) :]
    return type(want)(fitted)


def _fit_optimizer(saved: dict[Any, Node], live: dict[Any, Node]) -> Node:
    if "param_groups" not in saved:
        return _unflatten(saved, live)
    state = untag(saved.get("state", {}))
    groups = untag(saved["param_groups"])
    if type(state) is not dict or type(groups) is not list:
        return saved
    names = [name for group in groups for name in untag(untag(group).get("params", ()))]
    numbers = {str(name): name for name in names}
    return saved | {"state": {numbers.get(key, key): slots for key, slots in state.items()}}


def _unflatten(saved: dict[Any, Node], live: dict[Any, Node]) -> Node:
    """``flatten_optimizer_state_dict`` saves "state.NAME.SLOT" and "param_groups.NAME.SETTING"."""
    parts: dict[str, dict[str, dict[str, Node]]] = {"state": {}, "param_groups": {}}
    for key, node in saved.items():
        part, _, rest = str(key).partition(".")
        name, _, last = rest.rpartition(".")
        if part not in parts or not name:
            return saved
        parts[part].setdefault(name, {})[last] = node
    settings = parts["param_groups"]
    if not settings or parts["state"].keys() - settings.keys():
        return saved
    groups: list[dict[str, Node]] = []
    for group in live["param_groups"]:
        names = [name for name in group["params"] if name in settings]
        groups.append({**(settings[names[0]] if names else {}), "params": names})
    placed = {name for group in groups for name in group["params"]}
    groups[0]["params"] += [name for name in settings if name not in placed]
    return {"state": parts["state"], "param_groups": groups}


def _has_box(node: Node) -> bool:
    items = untag(node)
    if type(items) is dict:
        return list(items) == ["value"] or any(map(_has_box, items.values()))
    return type(items) in (list, tuple) and any(map(_has_box, items))


def without_boxes(tree: Any, like: Node) -> Any:
    """Orbax saves an NNX variable as ``{"value": array}``, which a module names as the array."""

    def unbox(node: Any) -> Any:
        if type(node) is dict:
            is_box = list(node) == ["value"] and type(node["value"]) not in _CONTAINERS
            return node["value"] if is_box else {key: unbox(item) for key, item in node.items()}
        return [unbox(item) for item in node] if type(node) is list else node

    return tree if _has_box(like) or list(tree) == ["value"] else unbox(tree)
