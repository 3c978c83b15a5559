"""Modules, under names that no wrapper changes."""

from collections import OrderedDict
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from .._encode import Encoder
from .._errors import MismatchError
from .._kinds import Later
from .._nodes import AUTO, DEFERRED, FROZEN, KEEP, REPLICATED, Node, Stored, Tagged, untag
from .._restore import Restorer, Turn
from ..recipes import SavedModule, saved_modules
from . import _buckets, _internals, _subclasses, _tensors


@cache
def _wrapped_name_in(cls: type) -> str | None:
    if issubclass(cls, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return _internals.compiled_name_in(cls)


def _wrapped_name(module: nn.Module) -> str | None:
    cls: type = type(module)
    return _wrapped_name_in(cls)


def unwrap(module: nn.Module) -> nn.Module:
    while name := _wrapped_name(module):
        module = getattr(module, name)
    return module


def submodules(module: nn.Module) -> list[tuple[nn.Module, str, str]]:
    """Each module, with the prefix of its keys as they are and as they are without wrappers."""
    found, waiting = [], [(module, "", "")]
    while waiting:
        found.append(waiting.pop())
        module, live, plain = found[-1]
        if children := _internals.own_children(module):
            wrapped = _wrapped_name(module)
            waiting += [
                (child, f"{live}{name}.", plain if name == wrapped else f"{plain}{name}.")
                for name, child in reversed(children.items())
                if child is not None
            ]
    return found


def replicated_parameters(module: nn.Module) -> set[int]:
    """The ids of the parameters that DDP keeps equal on all ranks."""
    found: set[int] = set()
    for wrapper, _, _ in submodules(module):
        if (
            isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and torch.distributed.is_initialized()
            and wrapper.process_group.size() == torch.distributed.get_world_size()
        ):
            ignored = wrapper.parameters_to_ignore
            found |= {id(p) for name, p in wrapper.module.named_parameters() if name not in ignored}
    return found


class Names:
    """Translates between a module's own keys and their plain form."""

    def __init__(self, module: nn.Module) -> None:
        self.modules = submodules(module)
        self._plain = {live: plain for _, live, plain in self.modules if live != plain}
        self._live = {plain: live for live, plain in self._plain.items()}

    @staticmethod
    def _translate(key: Any, prefixes: dict[str, str]) -> Any:
        end = len(key) if prefixes and isinstance(key, str) else 0
        while end := key.rfind(".", 0, end - 1) + 1 if end else 0:
            if key[:end] in prefixes:
                return prefixes[key[:end]] + key[end:]
        return key

    def plain(self, key: Any) -> Any:
        return self._translate(key, self._plain) if self._plain else key

    def live(self, key: Any) -> Any:
        return self._translate(key, self._live)


def _state_of(module: nn.Module) -> dict[str, Any]:
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # an override that takes no arguments
        return module.state_dict()


def encode(wrapped: nn.Module, walk: Encoder, defer: bool) -> Node:
    module = unwrap(wrapped)
    names, state = Names(module), _state_of(module)
    replicated = (
        replicated_parameters(wrapped)
        if torch.distributed.is_available() and torch.distributed.is_initialized()
        else set()
    )
    items = {}
    saved = SavedModule(walk.where(), names.modules, {})
    walk.shared(saved_modules).append(saved)
    for key, value in state.items():
        name = names.plain(key)
        saved.tensors[name] = value
        if type(value) is nn.Parameter or isinstance(value, nn.Parameter):
            flags = (0 if value.requires_grad else FROZEN) | (DEFERRED if defer else 0)
            walk.path.append(name)
            items[name] = _tensors.encode(
                value, walk, flags, REPLICATED if id(value) in replicated else AUTO
            )
            walk.path.pop()
        else:
            items[name] = walk.child(name, value)
    metadata = getattr(state, "_metadata", None)
    if metadata is None:
        return Tagged("OrderedDict", items)
    # An inner module's entry comes after its wrapper's, and so replaces it.
    plain = {
        names.plain(f"{key}.")[:-1]: value if _is_version(value) else walk.encode(value)
        for key, value in metadata.items()
    }
    detail: dict[str, Node] = {"_metadata": Tagged("OrderedDict", plain)}
    if orders := _buckets.orders_in(wrapped, walk):
        detail["gradient_orders"] = orders
    return Tagged("OrderedDict", items, detail)


def _is_version(metadata: object) -> bool:
    return type(metadata) is dict and len(metadata) == 1 and type(metadata.get("version")) is int


def _is_composite(saved: Node) -> bool:
    return _tensors.is_sparse(saved) or _subclasses.is_in_parts(saved)


def _plan_value(live: object, saved: Node, by_hand: bool, plan: Restorer) -> Later:
    if not isinstance(live, torch.Tensor) or str(plan.path[-1]).endswith("_extra_state"):
        return plan.like(live, saved)
    if type(saved) is Tagged and saved.tag == "torch.lazy":
        if not torch.nn.parameter.is_lazy(live):
            plan.problem("had seen no input when it was saved, but it has here")
        return lambda: live
    if live.is_meta:
        plan.problem("is on the meta device, with no memory to fill: call to_empty() on the model")
    elif not by_hand and type(untag(saved)) is not Stored and not _is_composite(saved):
        plan.problem("is not a tensor in the checkpoint")
    return (
        _tensors.build_like(live, saved, plan) if by_hand else _tensors.restore(live, saved, plan)
    )


def _strip_wrappers(items: dict[Any, Node], live: dict[str, Any]) -> dict[Any, Node]:
    """``torch.save`` of a wrapped model keeps the wrapper's prefix."""
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if items and all(str(key).startswith(prefix) and key not in live for key in items):
            items = {key.removeprefix(prefix): node for key, node in items.items()}
    return items


def replaced_parameters(walk: object) -> dict[torch.Tensor, torch.Tensor]:
    """Those that a module's own loading made anew, which its optimizer must take up."""
    return {}


def _loaded_by_hand(names: Names, odd_keys: set[Any]) -> tuple[str, ...]:
    """The prefixes of those keys. ``odd_keys`` are the ones that only one side has."""

    def has_own_names(path: str) -> bool:
        return not any(str(key).startswith(_internals.key_prefix(path)) for key in odd_keys)

    return tuple(
        _internals.key_prefix(path)
        for child, path, _ in names.modules
        if _internals.loads_by_hand(child, partial(has_own_names, path))
    )


def _gives_more_than_it_takes(
    names: Names, state: dict[str, Any], by_hand: tuple[str, ...]
) -> bool:
    """As a quantized layer does, with keys below a parameter's. Reading in place fills them."""
    owners = {_internals.key_prefix(path) for _, path, _ in names.modules}
    keys = (str(key) for key in state if not str(key).startswith(by_hand))
    return any(key[: key.rfind(".") + 1] not in owners for key in keys)


def _drop_unchanged(
    values: dict[str, Any], state: dict[str, Any], by_hand: tuple[str, ...]
) -> bool:
    """A quantized layer that has run may take no state, not even the one that it still has."""
    same = [
        key
        for key, value in values.items()
        if key.startswith(by_hand)
        and all(isinstance(each, torch.Tensor) for each in (value, state.get(key)))
        and torch.equal(value, state[key])
    ]
    is_whole = state.keys() <= values.keys()
    for key in same:
        del values[key]
    return is_whole and bool(same)


def restore(wrapped: nn.Module, saved: Node, plan: Restorer) -> Later:
    """Reads into the module's own tensors, then passes them to ``load_state_dict`` for its hooks.

    Below a module that loads by hand, tensors are read into new memory and it is the judge of them.
    """
    module = unwrap(wrapped)
    names, state = Names(module), _state_of(module)
    items = plan.mapping(saved)
    if items is None:
        return lambda: wrapped
    items = {names.live(key): node for key, node in _strip_wrappers(items, state).items()}
    by_hand = _loaded_by_hand(names, state.keys() ^ items.keys())
    # A safetensors file holds a tied tensor under one of its names only.
    parameters = list(module.named_parameters(remove_duplicate=False))
    loaded = {id(each) for key, each in parameters if key in items}
    items = {key: KEEP for key, each in parameters if id(each) in loaded and key in state} | items
    laters = {}
    # A hook must not see a kept tensor: it would convert it as if it came from the file.
    kept = {key for key, node in items.items() if node is KEEP}
    for key in {**state, **items}:
        if key in kept:
            continue
        custom = str(key).startswith(by_hand)
        plan.path.append(names.plain(key))
        if key in items and (key in state or custom):
            laters[key] = _plan_value(state.get(key), items[key], custom, plan)
        elif not custom:
            plan.problem(
                "is only in the checkpoint" if key in items else "is not in the checkpoint"
            )
        plan.path.pop()
    metadata = OrderedDict(getattr(state, "_metadata", {}))
    if type(saved) is Tagged and isinstance(saved.detail, dict) and "_metadata" in saved.detail:
        for key, value in plan.value(saved.detail["_metadata"]).items():
            metadata[names.live(f"{key}.")[:-1]] = value
        if orders := saved.detail.get("gradient_orders"):
            plan.then(Turn.MODULES, partial(_buckets.recall, wrapped, orders))
    where, lenient = plan.where(), bool(kept) or _gives_more_than_it_takes(names, state, by_hand)

    def load() -> None:
        values = OrderedDict((key, later()) for key, later in laters.items())
        vars(values)["_metadata"] = metadata
        before = dict(module.named_parameters()) if by_hand else {}
        try:
            try:
                module.load_state_dict(values, **({"strict": False} if lenient else {}))
            except RuntimeError:
                if not (plan.rolling_back and _drop_unchanged(values, state, by_hand)):
                    raise
                module.load_state_dict(values, strict=False)
        except RuntimeError as error:
            raise MismatchError(f"{where} was restored only in part. {error}") from error
        for name, parameter in module.named_parameters() if by_hand else ():
            if before.get(name, parameter) is not parameter:
                plan.shared(replaced_parameters)[before[name]] = parameter

    plan.then(Turn.MODULES, load)
    return lambda: wrapped
