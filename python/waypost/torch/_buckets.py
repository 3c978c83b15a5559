"""Keeps the order in which DDP sums gradients across a resume.

DDP reduces its first iteration in provisional buckets, and then regroups them in the order in which
the gradients became ready. Where an element lies in a bucket decides the order in which the ranks'
values are added, which shows in the last bit once there are more than two. So the order is saved,
and a resumed DDP is taken through a first iteration of zeros before it meets real data.
"""

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._encode import Encoder
from . import _internals

# Indices into the reducer's parameters.
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
# A list, since all ranks must replay in the same sequence.
_restored: list[weakref.ref[Any]] = []
# For a module that is listed without its wrapper, the wrappers found at the latest search.
_outer: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
# The modules that have been searched for since their run began to train.
_settled: weakref.WeakSet[Any] = weakref.WeakSet()


def _regroups(module: Any) -> bool:
    return (
        isinstance(module, DistributedDataParallel)
        and hasattr(module, "reducer")
        and (module.static_graph or not module.find_unused_parameters)
        and module.process_group.size() > 2
    )


def _has_many_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 2


def _search(module: Any) -> list[weakref.ref[Any]]:
    """The wrappers that reduce a parameter of this module, which does not know of them."""
    own = {id(each) for each in module.parameters() if each.requires_grad}
    found = [
        weakref.ref(each)
        for each in (gc.get_objects() if own else ())
        if issubclass(type(each), DistributedDataParallel)
        and _regroups(each)
        and not own.isdisjoint(map(id, each.parameters()))
    ]
    if found:
        gc.collect()  # a discarded wrapper may linger on some ranks only
    return found


def _wrappers_of(module: Any, *, search: bool) -> list[Any]:
    if inner := [child for child in module.modules() if isinstance(child, DistributedDataParallel)]:
        return list(filter(_regroups, inner))
    if search:
        _outer[module] = _search(module)
    return [wrapper for each in _outer.get(module, ()) if (wrapper := each()) is not None]


def _ready_times(wrapper: Any) -> list[int]:
    times: list[int] = wrapper.reducer.get_backward_stats()
    return times


def _order_of(wrapper: Any) -> list[int]:
    """Empty before the first backward pass. A run asks after its first step; that answer stays."""
    if wrapper not in _orders and any(times := _ready_times(wrapper)):
        _orders[wrapper] = sorted(range(len(times)), key=times.__getitem__)
    return _orders.get(wrapper, [])


def orders_in(module: Any, walk: Encoder) -> list[list[int]]:
    """Refuses those that a resume could not replay."""
    if not _has_many_ranks():
        return []
    # A search is slow, so there is one as the run opens, and one at its first save.
    is_first_save = walk.training and module not in _settled
    (_settled.add if walk.training else _settled.discard)(module)
    had_none = _outer.get(module) == []
    wrappers = _wrappers_of(module, search=is_first_save or not walk.training)
    obstacles = [*filter(None, map(_obstacle, wrappers))]
    if is_first_save and had_none and wrappers and _outer[module]:
        obstacles.append("was made after the run opened")
    if obstacles:
        walk.path.append("gradient_order")
        walk.refuse_later(
            f"its DistributedDataParallel {obstacles[0]}, so a resume would add up gradients in "
            "another order. With find_unused_parameters=True and no static_graph, the order "
            "never changes"
        )
        walk.path.pop()
    return [_order_of(wrapper) for wrapper in wrappers]


def recall(module: Any, orders: list[list[int]]) -> None:
    wrappers = _wrappers_of(module, search=True) if _has_many_ranks() else []
    for wrapper, order in zip(wrappers, orders, strict=False):
        times = _ready_times(wrapper)
        if not any(times) and sorted(order) == list(range(len(times))):
            _orders[wrapper] = order
            if weakref.ref(wrapper) not in _restored:
                _restored.append(weakref.ref(wrapper))


def replay() -> None:
    """Collective, so it waits until all ranks have agreed on the checkpoint."""
    while _restored:
        wrapper = _restored.pop(0)()
        if wrapper is not None and not any(_ready_times(wrapper)) and not _obstacle(wrapper):
            _replay(wrapper)


def _obstacle(wrapper: Any) -> str | None:
    if wrapper.static_graph or wrapper.mixed_precision is not None:
        return "has static_graph or mixed_precision"
    states = _internals.communication_hook_states(wrapper)
    if any(state is not None and not isinstance(state, dist.ProcessGroup) for state in states):
        return "has a communication hook with state"
    return None


def _replay(wrapper: Any) -> None:
    parameters, sparse = _internals.reduced_parameters(wrapper)
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for index in _orders[wrapper]:
        zeros = torch.zeros_like(parameters[index])
        with _internals.without_gradient_hooks(parameters[index]):
            parameters[index].backward(zeros.to_sparse(1) if sparse[index] else zeros)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
