"""Fits another tool's checkpoint to a run's state.

torch.distributed.checkpoint, Orbax and Flax keep the leaves of a tree, and leave its form to the
program that loads it: keys become text, tuples become lists or dicts, and what is empty vanishes.
The live state is the pattern from which that form comes back.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ._nodes import PLAIN, Node, Tagged, untag
from ._rows import is_table

FORMATS = ("dcp", "orbax", "flax")

_STEPS = ("step", "global_step")
_SYNONYMS = (
    {"optimizer", "optim", "opt", "optimizers"},
    {"scheduler", "lr_scheduler", "sched", "lr_schedulers"},
)
_WRAPPERS = re.compile(r"\b(_checkpoint_wrapped_module|_fsdp_wrapped_module|_orig_mod)\.")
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
    wrappers = {
        name: {_spelling(key, live) for key in untag(node)} - {None, *saved}
        for name, node in saved.items()
        if _spelling(name, live) is None and _keys(node)
    }
    offers = Counter(entry for entries in wrappers.values() for entry in entries)
    for name, entries in wrappers.items():
        inner = untag(saved[name])
        # Of a teacher and a student that each hold a "model", neither is taken.
        is_meant = entries and all(offers[entry] == 1 for entry in entries)
        if is_meant or inner.keys() <= set(_STEPS):
            rest = {key: each for key, each in saved.items() if key != name}
            saved = saved if (inner.keys() & rest.keys()) - set(_STEPS) else inner | rest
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
    """``get_state_dict`` names a parameter without its wrappers, and saving makes numbers text."""
    own = {
        _WRAPPERS.sub("", name): name
        for group in live["param_groups"]
        for name in group["params"]
        if type(name) is str
    }
    if "param_groups" not in saved:
        return _unflatten(saved, live, own)
    state, groups = untag(saved.get("state", {})), untag(saved["param_groups"])
    if type(state) is not dict or type(groups) is not list:
        return saved
    names = [untag(untag(group)["params"]) for group in groups]
    keys = {str(name): own.get(name, name) for group in names for name in group}
    return saved | {
        "state": {keys.get(key, key): slots for key, slots in state.items()},
        "param_groups": [
            untag(group) | {"params": [keys[str(name)] for name in params]}
            for group, params in zip(groups, names, strict=True)
        ],
    }


def _plain(settings: dict[str, Node]) -> dict[str, Node]:
    return {key: node for key, node in settings.items() if type(node) in (*PLAIN, tuple)}


def _unflatten(saved: dict[Any, Node], live: dict[Any, Node], own: dict[str, str]) -> Node:
    """``flatten_optimizer_state_dict`` saves "state.NAME.SLOT" and "param_groups.NAME.SETTING"."""
    parts: dict[str, dict[str, dict[str, Node]]] = {"state": {}, "param_groups": {}}
    for key, node in saved.items():
        part, _, rest = str(key).partition(".")
        name, _, last = rest.rpartition(".")
        if part not in parts or not name:
            return saved
        parts[part].setdefault(own.get(name, name), {})[last] = node
    settings = parts["param_groups"]
    if not settings or parts["state"].keys() - settings.keys():
        return saved
    groups: list[dict[str, Node]] = []
    for group in live["param_groups"]:
        names = [name for name in group["params"] if name in settings]
        first = settings[names[0]] if names else {}
        alike = [name for name in names if _plain(settings[name]) == _plain(first)]
        groups.append({**first, "params": alike})
    # What fits no group makes one more, which the optimizer then refuses.
    placed = {name for group in groups for name in group["params"]}
    if left := [name for name in settings if name not in placed]:
        groups.append({"params": left})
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

    is_boxed = type(tree) is dict and list(tree) == ["value"]
    return tree if is_boxed or _has_box(like) else unbox(tree)
