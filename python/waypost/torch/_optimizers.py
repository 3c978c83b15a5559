"""Optimizers, with their state under the parameters' names rather than their positions."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._encode import Encoder, Walk
from .._kinds import Later
from .._nodes import AUTO, DEFERRED, REPLICATED, Node, Stored, Tagged, untag
from .._objects import refuses_pickled, restore_stateful
from .._outline import retag
from .._restore import Origin, Restorer, Turn
from . import _internals, _modules, _shards, _subclasses, _tensors
from ._listed import find


class Catalog:
    """The names that the parameters have in the state. A tied parameter has several."""

    def __init__(self, walk: Walk) -> None:
        self.has_optimizer = False
        self.replicated: set[int] = set()
        self.owners: dict[str, dict[int, list[str]]] = {}
        self.loose: dict[int, list[str]] = defaultdict(list)
        for path, value in sorted(find(walk.root), key=lambda pair: pair[0]):
            if isinstance(value, nn.Module):
                self._add_module(path, value)
            elif isinstance(value, Optimizer):
                self.has_optimizer = True
            else:
                self.loose[id(value)].append(path)

    def _add_module(self, path: str, module: nn.Module) -> None:
        names = self.owners[path] = defaultdict(list)
        for child, _, prefix in _modules.submodules(module):
            if isinstance(child, nn.parallel.DistributedDataParallel):
                self.replicated |= _modules.replicated_parameters(child)
            _shards.reshard(child)
            for name, parameter in _internals.own_parameters(child).items():
                names[id(parameter)].append(prefix + name)

    def names(self, parameters: list[torch.Tensor]) -> list[list[Any]]:
        """The names of each, best first. One that is not in the state goes by its position."""
        whole = [own for own in self.owners.values() if all(id(p) in own for p in parameters)]
        result: list[list[Any]] = []
        for position, parameter in enumerate(parameters):
            key = id(parameter)
            short = [name for own in whole for name in own[key]]
            full = [
                f"{path}/{name}" for path, own in self.owners.items() for name in own.get(key, ())
            ]
            result.append([*short, *full, *self.loose.get(key, ()), position])
        return result


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _layers(optimizer: Optimizer) -> list[Optimizer]:
    """It, and the optimizers inside it down to the one that has the state."""
    inner = () if "state" in vars(optimizer) else vars(optimizer).values()
    state = getattr(optimizer, "state", None)
    found = next((e for e in inner if isinstance(e, Optimizer) and e.state is state), None)
    return [optimizer, *(_layers(found) if found else ())]


def _is_regular(optimizer: Optimizer) -> bool:
    """Whether it ran Optimizer's constructor, and holds no other with a state of its own."""
    inner = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    return _internals.ran_constructor(optimizer) and all(
        each.state is optimizer.state for each in inner
    )


def _packed(optimizer: Optimizer) -> dict[str, Any]:
    """Its ``state_dict`` if that has torch's form. The search finds what another form adds."""
    if _is_regular(optimizer) and _has_regular_form(packed := optimizer.state_dict()):
        return packed
    numbers = {id(parameter): number for number, parameter in enumerate(_parameters(optimizer))}
    state = getattr(optimizer, "state", {})
    return {
        "state": {numbers.get(id(key), key): slots for key, slots in state.items()},
        "param_groups": [
            {**group, "params": [numbers[id(each)] for each in group["params"]]}
            for group in optimizer.param_groups
        ],
    }


def _has_regular_form(packed: Mapping[str, Any]) -> bool:
    return {"state", "param_groups"} <= packed.keys()


def _encode_slots(slots: object, placement: int, walk: Encoder) -> Node:
    if type(slots) is not dict or not all(type(key) is str for key in slots):
        return walk.encode(slots)
    items = {}
    for key, value in slots.items():
        walk.path.append(key)
        if isinstance(value, torch.Tensor):
            items[key] = _tensors.encode(value, walk, DEFERRED if walk.overlap else 0, placement)
        else:
            items[key] = walk.encode(value)
        walk.path.pop()
    return items


def encode(optimizer: Optimizer, walk: Encoder) -> Node:
    optimizer = _layers(optimizer)[-1]
    if not hasattr(optimizer, "param_groups"):
        return walk.encode(optimizer.state_dict())
    walk.saved_by_kind.add(id(optimizer))
    catalog, parameters = walk.shared(Catalog), _parameters(optimizer)
    packed = _packed(optimizer)
    numbers = [number for group in packed["param_groups"] for number in group["params"]]
    known = dict(zip(numbers, zip(catalog.names(parameters), parameters, strict=True), strict=True))
    state = {}
    # In the parameters' order, not the order in which they happened to get their first gradient.
    for number in {**known, **packed["state"]}:
        if number in packed["state"]:
            names, parameter = known.get(number, ([number], None))
            walk.path += ["state", names[0]]
            placement = REPLICATED if id(parameter) in catalog.replicated else AUTO
            state[names[0]] = _encode_slots(packed["state"][number], placement, walk)
            del walk.path[-2:]
    groups = [
        {**group, "params": [known[number][0][0] for number in group["params"]]}
        for group in packed["param_groups"]
    ]
    rest = walk.items({**packed, "state": None, "param_groups": groups}.items())
    return Tagged("torch.optimizer", rest | {"state": state}, type(optimizer).__name__)


def _counts_on_device(group: Mapping[Any, Any]) -> bool:
    return bool(group.get("fused") or group.get("capturable"))


def _plan_slot(
    key: object,
    live: object,
    saved: Node,
    parameter: torch.Tensor,
    group: dict[str, Any],
    plan: Restorer,
) -> Later:
    stored = untag(saved)
    if type(stored) is not Stored or (type(saved) is Tagged and saved.tag == "numpy"):
        return plan.like(_pattern(saved, parameter), saved)
    was_on_device = type(saved) is Tagged and saved.tag == "torch" and saved.detail
    if key == "step" and not (_counts_on_device(group) or was_on_device):
        return _tensors.build(saved, plan, "cpu")
    if (
        isinstance(live, torch.Tensor)
        and (key != "step" or live.device == parameter.device)
        and _is_same_layout(live, stored)
        and _is_own(live, stored, parameter, plan)
    ):
        return _tensors.restore(live, saved, plan)
    congruent = not torch.nn.parameter.is_lazy(parameter) and stored.shape == tuple(parameter.shape)
    # A fused kernel takes a moment to lie in memory as its parameter does.
    if congruent and key != "step" and (group.get("fused") or _shards.is_distributed(parameter)):
        return _tensors.build_congruent(parameter, stored, plan)
    return plan.alias(saved, _tensors.build(saved, plan, parameter.device))


def _pattern(saved: Node, parameter: torch.Tensor) -> Any:
    """What puts the tensors within a slot where their parameter is, as LBFGS's history needs."""
    tag = saved.tag if type(saved) is Tagged else None
    if tag in ("torch", "torch.sparse", _subclasses.PARTS, _subclasses.VALUES):
        return parameter
    if tag == "deque":
        return deque(_pattern(saved.value, parameter), saved.detail)
    if type(saved) in (list, tuple):
        return type(saved)(_pattern(item, parameter) for item in saved)
    if type(saved) is dict:
        return {key: _pattern(item, parameter) for key, item in saved.items()}
    return None


def _storages_filled(walk: Walk) -> set[int]:
    return set()


def _is_own(live: torch.Tensor, stored: Stored, parameter: torch.Tensor, plan: Restorer) -> bool:
    """A slot may be another slot, its parameter or its gradient, now or at the save."""
    memory, filled = _tensors.memory(live), plan.shared(_storages_filled)
    if memory is None:
        return True
    others = [_tensors.memory(each) for each in (parameter, parameter.grad) if each is not None]
    is_taken = live.data_ptr() in filled or any(o and o.block is memory.block for o in others)
    filled.add(live.data_ptr())
    return not is_taken and ("torch", stored.stored_as) not in plan.filled


def _is_same_layout(live: torch.Tensor, stored: Stored) -> bool:
    order = stored.order or tuple(range(live.dim()))
    return (
        (_tensors.dtype_name(live.dtype), tuple(live.shape)) == (stored.dtype, stored.shape)
        and _tensors.is_writable(live)
        and (_shards.is_distributed(live) or live.permute(order).is_contiguous())
    )


def _origins(names: list[Any], plan: Restorer) -> list[Origin]:
    return [plan.origins[name] for name in names if name in plan.origins]


def _follow(key: object, saved: Node, origins: list[Origin], plan: Restorer) -> Node:
    """Transposes and casts a slot as the rename rules did its parameter."""
    stored = untag(saved)
    if not origins or type(stored) is not Stored or key == "step":
        return saved
    origin = origins[0]
    if stored.shape != origin.stored.shape:
        if origin.axes and stored.shape:
            plan.problem(f"has a {key} for {origin.name} that cannot be transposed along with it")
        return saved
    dtype = origin.dtype if stored.dtype == origin.stored.dtype else None
    return retag(saved, plan.change(stored, origin.axes, dtype))


def _match_groups(
    optimizer: Optimizer, groups: list[Node], plan: Restorer
) -> dict[Any, int] | None:
    """The live position of each saved parameter."""
    if len(groups) != len(optimizer.param_groups):
        plan.problem(
            f"has {len(groups)} parameter groups in the checkpoint, "
            f"but {len(optimizer.param_groups)} here"
        )
        return None
    if id(optimizer) in plan.laid_out:
        names = [name for group in groups for name in plan.value(untag(group)["params"])]
        return {name: position for position, name in enumerate(names)}
    aliases = plan.shared(Catalog).names(_parameters(optimizer))
    if all(len(names) == 1 for names in aliases) and any(
        isinstance(name, str) for group in groups for name in untag(group)["params"]
    ):
        plan.problem("was saved by its parameters' names, so its model must be listed beside it")
        return None
    positions: dict[Any, int] = {}
    problems, first = len(plan.problems), 0
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        saved = plan.value(untag(group)["params"])
        own = range(first, first := first + len(live["params"]))
        by_name = {name: position for position in own for name in aliases[position]}
        for position in own:
            for origin in _origins(aliases[position], plan):
                by_name[origin.name] = by_name[origin.key] = position
        if len(saved) == len(own) and all(isinstance(name, int) for name in saved):
            by_name = dict(zip(saved, own, strict=True))
        positions |= {name: by_name[name] for name in saved if name in by_name}
        for name in saved:
            if name not in by_name:
                plan.problem(f"optimizes {name} in the checkpoint, but not in that group here")
        for position in sorted(set(own) - {by_name.get(name) for name in saved}):
            plan.problem(f"optimizes {aliases[position][0]} here, but not in the checkpoint")
    return positions if len(plan.problems) == problems else None


def restore(listed: Optimizer, saved: Node, plan: Restorer) -> Later:
    layers = _layers(listed)
    optimizer = layers[-1]
    if not hasattr(optimizer, "param_groups"):
        return restore_stateful(listed, saved, plan)
    packed = None if refuses_pickled(saved, plan) else plan.mapping(saved)
    if packed is not None and not _has_regular_form(packed):
        plan.problem("is not an optimizer in the checkpoint")
        packed = None
    if (
        packed is not None
        and type(saved) is Tagged
        and saved.tag == "torch.optimizer"
        and saved.detail not in [type(each).__name__ for each in layers]
    ):
        plan.problem(f"is {saved.detail} in the checkpoint, but {type(optimizer).__name__} here")
    positions = (
        None if packed is None else _match_groups(optimizer, untag(packed["param_groups"]), plan)
    )
    if packed is None or positions is None:
        return lambda: listed
    pairs = list(zip(optimizer.param_groups, untag(packed.pop("param_groups")), strict=True))
    groups = [
        plan.like({k: v for k, v in live.items() if k != "params"}, group) for live, group in pairs
    ]
    # Either side's flag may be the one that counts in the end.
    flags = [
        {key: live.get(key) or untag(group).get(key) for key in ("fused", "capturable")}
        for live, group in pairs
    ]
    owners = [(p, own) for (live, _), own in zip(pairs, flags, strict=True) for p in live["params"]]
    aliases = plan.shared(Catalog).names(_parameters(optimizer)) if plan.origins else None
    state: dict[Any, Later] = {}
    for name, slots in (plan.mapping(packed.pop("state")) or {}).items():
        if name in positions and type(slots) is dict:
            parameter, group = owners[positions[name]]
            live = optimizer.state.get(parameter, {})
            origins = _origins(aliases[positions[name]], plan) if aliases else []
            laters = {
                key: _plan_slot(
                    key, live.get(key), _follow(key, node, origins, plan), parameter, group, plan
                )
                for key, node in slots.items()
            }
            state[positions[name]] = partial(_resolve, laters)
        else:
            state[positions.get(name, name)] = plan.build(slots)
    rest = plan.build(packed)

    def load() -> None:
        replaced = plan.shared(_modules.replaced_parameters)
        for group in optimizer.param_groups if replaced else ():
            group["params"][:] = [replaced.get(each, each) for each in group["params"]]
        _load(optimizer, _resolve(state), [later() for later in groups], rest())
        # A run that resumes at an epoch's end steps its scheduler first, and torch would warn.
        for each in layers:
            vars(each)[_internals.HAS_STEPPED] = True

    plan.then(Turn.OPTIMIZERS, load)
    plan.then(Turn.SCHEDULES, partial(_recall_steps, optimizer, flags))
    return lambda: listed


def _recall_steps(optimizer: Optimizer, planned: list[dict[str, Any]]) -> None:
    """Counts go back to the CPU in the groups that have ended up with neither flag."""
    for group, flags in zip(optimizer.param_groups, planned, strict=False):
        if _counts_on_device(flags) and not _counts_on_device(group):
            for slots in map(optimizer.state.get, group["params"]):
                if type(slots) is dict and isinstance(slots.get("step"), torch.Tensor):
                    slots["step"] = slots["step"].cpu()


def _resolve(laters: dict[Any, Later]) -> dict[Any, Any]:
    return {key: later() for key, later in laters.items()}


def _load(
    optimizer: Optimizer, state: dict[Any, Any], groups: list[dict[str, Any]], rest: dict[str, Any]
) -> None:
    """``load_state_dict`` casts the state to each parameter's dtype, and makes new containers
    where a wrapper shares the old. So the state is lifted out after the last of the user's
    pre-hooks, and put into the old containers before the first of their post-hooks."""
    first, own_groups, own_state = 0, optimizer.param_groups, getattr(optimizer, "state", {})
    for group, live in zip(groups, own_groups, strict=True):
        group["params"] = list(range(first, first := first + len(live["params"])))
        if "param_names" in live:
            group["param_names"] = live["param_names"]
    parameters = dict(enumerate(_parameters(optimizer)))

    def lift(_: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
        own_state.update({parameters.get(key, key): each for key, each in packed["state"].items()})
        return {**packed, "state": {}}

    def refill(loaded: list[dict[str, Any]]) -> None:
        for own, group in zip(own_groups, loaded, strict=True):
            values = {**group, "params": own["params"]}
            own.clear()
            own.update(values)

    def put(_: Optimizer) -> None:
        refill(optimizer.param_groups)
        optimizer.__setstate__({"state": own_state, "param_groups": own_groups})

    packed = {**rest, "state": state, "param_groups": groups}
    own_state.clear()
    if not (_is_regular(optimizer) and _has_regular_form(optimizer.state_dict())):
        lift(optimizer, packed)
        refill(groups)
        return
    with (
        optimizer.register_load_state_dict_pre_hook(lift),
        optimizer.register_load_state_dict_post_hook(put, prepend=True),
    ):
        optimizer.load_state_dict(packed)
