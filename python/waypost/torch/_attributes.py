"""How torch's objects are searched."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from .._attributes import ABSENT, HOOKS, Attributes
from .._kinds import Memory
from . import _gradients, _internals, _modules, _shards, _tensors
from ._internals import UNSAVED_BUFFERS

_MODULE_OWN = frozenset(
    [*_internals.TABLES, *(name for name in vars(nn.Module()) if "hook" in name)]
)
# A scheduler wraps ``step``, and it and a GradScaler leave notes for that call.
_OPTIMIZER_NOTES = ("step", *_internals.OPTIMIZER_NOTES)
_OPTIMIZER_OWN = ("state", "param_groups", "defaults", "grad_scale", "found_inf")


class _Tensor(Attributes):
    def is_object(self, value: Any) -> bool:
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)

    def became(self, cls: type, live: Any) -> bool:
        return getattr(cls, "cls_to_become", None) is type(live)

    def read(self, live: Any) -> dict[str, Any]:
        gradient = live.grad if (is_leaf := live.is_leaf) else None
        found = {
            "requires_grad": is_leaf and live.requires_grad,
            "grad": None if gradient is None else _gradients.pending(gradient),
        }
        if type(live) is nn.Parameter and (own := live.__dict__):
            found |= {
                name: each
                for name, each in own.items()
                if not name.startswith(_internals.PARAMETER_NOTES)
            }
        return found

    def write(self, live: Any, name: str, value: Any) -> None:
        if name in ("data", "requires_grad", "grad"):
            setattr(live, name, _gradients.revive(value, live) if name == "grad" else value)
        else:
            super().write(live, name, value)

    def layout(self, live: Any, name_of: Callable[[Any], Any]) -> Any:
        if type(live) not in _tensors.PLAIN_TYPES:
            return None
        return tuple(live.shape), _tensors.dtype_name(live.dtype)

    def lay_out(self, live: Any, layout: Any, find: Callable[[Any], Any]) -> Callable[[], object]:
        """It stays the same object, so that optimizers and the script's variables follow."""
        data, gradient = live.data, live.grad

        def put(data: torch.Tensor, gradient: torch.Tensor | None) -> None:
            live.grad, live.data = None, data
            live.grad = gradient

        put(data.new_empty(layout[0], dtype=_tensors.dtype_from_name(layout[1])), None)
        return partial(put, data, gradient)

    def pointer(self, live: Any) -> int:
        return int(live.data_ptr())

    def data(self, live: Any) -> Any:
        return live.detach()

    def renewed(self, live: Any, memory: Memory | None) -> Any:
        if memory is None or cast(torch.UntypedStorage, memory.block).device != live.device:
            return live.detach().clone()
        return _tensors.part(live.new_empty(0).set_(memory.block), *memory.layout)

    def whole(self, live: Any) -> dict[str, Any]:
        return {"data": live.detach(), **self.read(live)}

    def can_make(self, cls: type) -> bool:
        return cls in _tensors.PLAIN_TYPES

    def blank(self, cls: type) -> Any:
        return nn.Parameter(requires_grad=False) if cls is nn.Parameter else torch.empty(0)

    def fill(self, live: Any, whole: Mapping[str, Any]) -> Any:
        live.grad = None
        for name, value in whole.items():
            self.write(live, name, value)
        return live


class _Module(Attributes):
    def unwrap(self, value: Any) -> Any:
        return _modules.unwrap(value) if isinstance(value, nn.Module) else value

    def became(self, cls: type, live: Any) -> bool:
        return getattr(cls, "cls_to_become", None) is type(live)

    def read(self, live: Any) -> dict[str, Any]:
        found = super().read(live)
        loose, buffers = found.pop(UNSAVED_BUFFERS, ()), found.get(_internals.BUFFERS, {})
        for name in _MODULE_OWN:
            found.pop(name, None)
        if loose:
            found |= {UNSAVED_BUFFERS: loose, **{name: buffers.get(name) for name in sorted(loose)}}
        found["training"] = live.training  # a ScriptModule keeps it in C++
        found[HOOKS] = _internals.count_hooks(live)
        return found

    def write(self, live: Any, name: str, value: Any) -> None:
        if name == "training":
            live.training = value
        elif name == UNSAVED_BUFFERS and value is ABSENT:
            vars(live)[name] = set()
        elif name in _internals.unsaved_buffers(live) or name in _internals.own_buffers(live):
            _internals.own_buffers(live)[name] = None if value is ABSENT else value
        else:
            super().write(live, name, value)

    def members(self, live: Any) -> Mapping[str, Any]:
        if hasattr(type(live), "reshard"):
            _shards.reshard(live)
        loose = _internals.unsaved_buffers(live)
        return {
            name: member
            for table in (
                _internals.own_parameters(live),
                _internals.own_buffers(live),
                _internals.own_children(live),
            )
            for name, member in table.items()
            if member is not None and name not in loose
        }

    def put_member(self, live: Any, name: str, member: Any) -> Callable[[], object]:
        tables = [vars(live), *(vars(live)[table] for table in _internals.TABLES)]
        before = [dict(table) for table in tables]

        def undo() -> None:
            for table, items in zip(tables, before, strict=True):
                table.clear()
                table.update(items)

        own, parameters, buffers, modules = tables
        home = modules if isinstance(member, nn.Module) else buffers
        home = parameters if isinstance(member, nn.Parameter) else home
        if member is None:
            home = next((table for table in (parameters, buffers) if name in table), {})
        for table in (own, parameters, buffers, modules):
            if table is not home:
                table.pop(name, None)
        home[name] = member
        return undo

    def sort_members(self, live: Any, names: list[str]) -> None:
        for table in (vars(live)[each] for each in _internals.TABLES):
            wanted = [name for name in names if name in table]
            if wanted != [name for name, _ in table.items() if name in wanted]:
                table.update({name: table.pop(name) for name in wanted})

    def whole(self, live: Any) -> dict[str, Any]:
        return {**super().whole(live), _internals.BUFFERS: dict(_internals.own_buffers(live))}


def setting_name(group: int, key: str) -> str:
    return f"{key} (group {group})"


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, Real | str)


class _Optimizer(Attributes):
    """The settings of its groups count as attributes. A wrapper leaves them to the inner one."""

    def _groups(self, live: Any) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = vars(live).get("param_groups", [])
        return groups

    def _settings(self, live: Any) -> dict[str, Any]:
        found = {}
        for number, group in enumerate(self._groups(live)):
            for key, value in group.items():
                if isinstance(value, torch.Tensor) and value.numel() == 1:
                    value = value.item()
                if key not in ("params", "param_names") and _is_setting(value):
                    found[setting_name(number, key)] = value
        return found

    def read(self, live: Any) -> dict[str, Any]:
        found = {k: v for k, v in self.whole(live).items() if k not in _OPTIMIZER_OWN}
        return {k: v for k, v in found.items() if not k.endswith("_hooks")} | self._settings(live)

    def write(self, live: Any, name: str, value: Any) -> None:
        key, found, number = name.removesuffix(")").rpartition(" (group ")
        if not found:
            return super().write(live, name, value)
        for group in self._groups(live)[int(number) :][:1]:
            if value is ABSENT:
                group.pop(key, None)
            elif isinstance(group.get(key), torch.Tensor) and isinstance(value, Real):
                group[key].fill_(value)
            else:
                group[key] = value
        return None

    def settings(self, live: Any) -> Iterable[str]:
        custom = type(live).load_state_dict is not Optimizer.load_state_dict
        return self.read(live) if custom else self._settings(live)

    def repeats(self, name: str) -> bool:
        return name.endswith(")")

    def others(self, live: Any) -> Mapping[str, Any]:
        parameters = (each for group in self._groups(live) for each in group["params"])
        return {f"parameter {number}": each for number, each in enumerate(parameters)}

    def orphans(self, live: Any) -> set[int]:
        state = getattr(live, "state", {})
        lists = [[torch.empty(0)], *(group["params"] for group in self._groups(live))]
        counts = {id(p): sys.getrefcount(p) - (p in state) for each in lists for p in each}
        return {key for key, count in counts.items() if count == counts[id(lists[0][0])]}

    def layout(self, live: Any, name_of: Callable[[Any], Any]) -> Any:
        return [list(map(name_of, group["params"])) for group in self._groups(live)] or None

    def lay_out(self, live: Any, layout: Any, find: Callable[[Any], Any]) -> Callable[[], object]:
        groups = self._groups(live)
        before = [(group, group["params"]) for group in groups]

        def put(pairs: list[tuple[dict[str, Any], list[Any]]]) -> None:
            groups[:] = [group for group, _ in pairs]
            for group, parameters in pairs:
                group["params"] = parameters

        spare = (dict(live.defaults) for _ in layout)
        lists = [list(map(find, names)) for names in layout]
        put(list(zip([*groups, *spare], lists, strict=False)))
        return partial(put, before)

    def whole(self, live: Any) -> dict[str, Any]:
        notes = _OPTIMIZER_NOTES
        return {
            name: value
            for name, value in super().whole(live).items()
            if name not in notes or (name == "step" and not callable(value))
        }

    def fill(self, live: Any, whole: Mapping[str, Any]) -> Any:
        super().fill(live, {**whole, _internals.HAS_STEPPED: True})
        _internals.wrap_step(live)
        return live


def _fields(value: Any) -> Mapping[str, Any]:
    is_module = isinstance(value, ModuleType)
    return value if isinstance(value, dict) else {} if is_module else getattr(value, "__dict__", {})


def _constants(function: Any) -> list[Any]:
    """The numbers that a function of the script works with."""
    if isinstance(function, partial):
        given = [*function.args, *function.keywords.values()]
        return [*filter(_is_setting, given), *_constants(function.func)]
    if not isinstance(function, FunctionType):
        return [each for each in _fields(function).values() if type(each) in (int, float)]
    code, cells = function.__code__, function.__closure__ or ()
    found = [*(function.__defaults__ or ()), *code.co_consts]
    found += [function.__globals__.get(name) for name in code.co_names]
    for cell in cells:
        try:
            found.append(cell.cell_contents)
        except ValueError:  # a variable that is not bound yet
            continue
    names = [*code.co_names, *(each for each in code.co_consts if type(each) is str)]
    for each in found:  # which grows, for the sake of ``args.schedule.steps``
        fields = _fields(each)
        found += [fields[name] for name in names if name in fields and len(found) < 1000]
    return [each for each in found if type(each) in (int, float)]


class _Scheduler(Attributes):
    CONSTANTS = "numbers of lr_lambda"

    def read(self, live: Any) -> dict[str, Any]:
        found = super().read(live)
        for note in _internals.SCHEDULER_NOTES:
            found.pop(note, None)
        if functions := found.get("lr_lambdas"):
            found[self.CONSTANTS] = repr([_constants(each) for each in functions])
        return found

    def write(self, live: Any, name: str, value: Any) -> None:
        if name != self.CONSTANTS:
            super().write(live, name, value)

    def repeats(self, name: str) -> bool:
        return True

    def describes_code(self, name: str) -> bool:
        return name == self.CONSTANTS

    def settings(self, live: Any) -> Iterable[str]:
        return self.read(live)


TENSOR, MODULE, OPTIMIZER, SCHEDULER = _Tensor(), _Module(), _Optimizer(), _Scheduler()
