"""Keeps the order in which DDP sums gradients across a resume.

DDP reduces its first iteration in provisional buckets, and then regroups them in the order in which
the gradients became ready. Where an element lies in a bucket decides the order in which the ranks'
values are added, which shows in the last bit once there are more than two. So the order is saved,
and a resumed DDP is taken through a first iteration of zeros before it meets real data.
"""

import gc
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._errors import WaypostWarning
from . import _internals

# Indices into the reducer's parameters.
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
# A list, since all ranks must replay in the same sequence.
_restored: list[weakref.ref[Any]] = []
_inner: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def regroups(module: Any) -> bool:
    return (
        isinstance(module, DistributedDataParallel)
        and hasattr(module, "reducer")
        and (module.static_graph or not module.find_unused_parameters)
        and module.process_group.size() > 2
    )


def _wrappers_in(module: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    return [child for child in module.modules() if regroups(child)]


def has_wrapper(module: Any) -> bool:
    """Whether a DDP that regroups holds it. A module does not know, so this searches, once."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2):
        return False
    if module not in _inner:
        wrappers = [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
        _inner[module] = any(regroups(each) and each.module is module for each in wrappers)
    return _inner[module]


def _ready_times(wrapper: Any) -> list[int]:
    times: list[int] = wrapper.reducer.get_backward_stats()
    return times


def _order_of(wrapper: Any) -> list[int]:
    """Empty before the first backward pass. A run asks after its first step; that answer stays."""
    if wrapper not in _orders and any(times := _ready_times(wrapper)):
        _orders[wrapper] = sorted(range(len(times)), key=times.__getitem__)
    return _orders.get(wrapper, [])


def orders_in(module: Any) -> list[list[int]]:
    return [_order_of(wrapper) for wrapper in _wrappers_in(module)]


def recall(module: Any, orders: list[list[int]]) -> None:
    for wrapper, order in zip(_wrappers_in(module), orders, strict=False):
        times = _ready_times(wrapper)
        if not any(times) and sorted(order) == list(range(len(times))):
            _orders[wrapper] = order
            if weakref.ref(wrapper) not in _restored:
                _restored.append(weakref.ref(wrapper))


def replay() -> None:
    """Collective, so it waits until all ranks have agreed on the checkpoint."""
    while _restored:
        wrapper = _restored.pop(0)()
        if wrapper is not None and not any(_ready_times(wrapper)):
            _replay(wrapper)


def _obstacle(wrapper: Any, parameters: list[Any], sparse: list[bool]) -> str | None:
    if wrapper.static_graph or wrapper.mixed_precision is not None:
        return "static_graph or mixed_precision"
    if any(sparse):
        return "sparse gradients"
    states = _internals.communication_hook_states(wrapper)
    if any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states):
        return "a communication hook with state"
    if any(map(_internals.has_gradient_hooks, parameters)):
        return "hooks on its parameters"
    return None


def _replay(wrapper: Any) -> None:
    parameters, sparse = _internals.reduced_parameters(wrapper)
    if obstacle := _obstacle(wrapper, parameters, sparse):
        warnings.warn(
            f"This DistributedDataParallel has {obstacle}, so its first steps after a resume add "
            "up gradients in another order, and the last bits may differ from an uninterrupted "
            "run. With find_unused_parameters=True and no static_graph, the order never changes.",
            WaypostWarning,
            stacklevel=4,
        )
        return
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for index in _orders[wrapper]:
        parameters[index].backward(torch.zeros_like(parameters[index]))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
