"""MXNet's kinds of state: arrays, and Gluon's parameters, blocks and trainers."""

from functools import cache
from typing import Any

import mxnet as mx
import numpy as np

from .. import _arrays
from .._containers import plan_same_names
from .._encode import Encoder
from .._kinds import Framework, Kind, Later, Role
from .._nodes import Node, Stored, Tagged, untag
from .._restore import Restorer, Turn, describe
from .._variables import scale_rates
from ..search.recall import Recall
from . import _internals, _seeding
from ._attributes import PARAMETERS, RATES, TRAINER

_DEFERRED = "mxnet.deferred"
_TRAINER = "mxnet.Trainer"


def _encode_array(array: Any, walk: Encoder) -> Node:
    if array.stype != "default":
        walk.refuse("it is sparse", 'Keep its tostype("default") instead.')
    return Tagged("mxnet", _arrays.view_of(array.asnumpy(), 0, walk.placement))


def _build_array(saved: Node, plan: Restorer, like: Any = None) -> Later:
    if type(untag(saved)) is not Stored:
        return plan.build(untag(saved))
    host = _arrays.read_once(untag(saved), plan)

    @cache
    def make() -> Any:
        values = host()
        array = mx.nd.array(values, dtype=values.dtype)
        return array.as_np_ndarray() if isinstance(like, mx.np.ndarray) else array

    return make


def _restore_array(live: Any, saved: Node, plan: Restorer) -> Later:
    stored = untag(saved)
    if type(stored) is not Stored:
        return plan.instead_of_tensor(saved)
    array = _build_array(saved, plan, live)
    if not (plan.fits(stored, _dtype_name(live), live.shape) and plan.in_place):
        return array
    plan.then(Turn.MODULES, lambda: array().copyto(live))
    return lambda: live


def _dtype_name(owner: Any) -> str:
    return _arrays.dtype_name(np.dtype(owner.dtype))


def _encode_parameter(parameter: Any, walk: Encoder) -> Node:
    if _internals.is_sparse(parameter):
        walk.refuse("it is stored sparsely", "Make it dense. Its gradient may stay sparse.")
    if not _internals.has_data(parameter):
        return Tagged(_DEFERRED, _arrays.view_of(np.empty(0)))
    copies = parameter.list_data()
    # Each device keeps running statistics of its own.
    apart = len(copies) > 1 and parameter.grad_req == "null" and not walk.is_target
    return walk.sequence(copies) if apart else walk.encode(copies[0])


def _fits(parameter: Any, stored: Node) -> bool:
    """A size that is still deferred is 0 or -1."""
    if type(stored) is not Stored or stored.dtype != _dtype_name(parameter):
        return False
    shape = parameter.shape or stored.shape
    return len(shape) == len(stored.shape) and all(
        size in (-1, 0, other) for size, other in zip(shape, stored.shape, strict=True)
    )


def _restore_parameter(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    if getattr(saved, "tag", None) == _DEFERRED:
        if _internals.has_data(live):
            plan.problem("was saved before it had a value. Make the block anew")
        return lambda: live
    copies = saved if type(saved) is list else [saved]
    if not all(_fits(live, untag(copy)) for copy in copies):
        here = f"{_dtype_name(live)}{list(live.shape or [])}"
        plan.problem(f"is {describe(copies[0])} in the checkpoint, but {here} here")
    like = mx.np.empty(0) if mx.util.is_np_array() else None
    arrays = [_build_array(copy, plan, like) for copy in copies]

    def assign() -> None:
        _internals.initialize(live, arrays[0]())
        for array, copy in zip(arrays[1:], live.list_data()[1:], strict=False):
            array().copyto(copy)

    plan.then(Turn.MODULES, assign)
    return lambda: live


def _encode_owner(owner: Any, walk: Encoder) -> Node:
    return walk.items(_internals.named_parameters(owner).items())


def _restore_owner(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    plan_same_names(_internals.named_parameters(live), saved, plan)
    return lambda: live


def _encode_trainer(trainer: Any, walk: Encoder) -> Node:
    if _internals.is_distributed(trainer):
        walk.refuse("its state is on parameter servers", "Use a local kvstore.")
    indices = list(_internals.trained_by(trainer))

    def in_order(by_index: dict[int, Any]) -> dict[int, Any]:
        return {place: by_index[index] for place, index in enumerate(indices) if index in by_index}

    counts = _internals.update_counts(trainer.optimizer)
    state = {
        "slots": [in_order(updater.states) for updater in _internals.updaters(trainer)],
        "counts": {device: in_order(each) for device, each in counts.items()},
    }
    return Tagged(_TRAINER, walk.items(state.items()), _summary(trainer))


def _summary(trainer: Any) -> str:
    count = len(_internals.trained_by(trainer))
    return f"{type(trainer.optimizer).__name__} on {count} parameters"


def _restore_trainer(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    there = saved.detail if getattr(saved, "tag", None) == _TRAINER else describe(saved)
    if there != _summary(live):
        plan.problem(f"is {there} in the checkpoint, but {_summary(live)} here")
        return lambda: live
    state, indices = plan.build(saved.value), list(_internals.trained_by(live))

    def by_index(in_order: dict[int, Any]) -> dict[int, Any]:
        return {indices[place]: value for place, value in in_order.items()}

    def assign() -> None:
        _internals.restart(live)
        slots, counts = state().values()
        for updater, states in zip(_internals.updaters(live), slots, strict=False):
            updater.states = by_index(states)
            updater.states_synced = dict.fromkeys(updater.states, False)
        for device, each in counts.items():
            live_counts = _internals.update_counts(live.optimizer).setdefault(device, {})
            live_counts.clear()
            live_counts.update(by_index(each))

    plan.then(Turn.OPTIMIZERS, assign)
    return lambda: live


def settle_edits(recall: Recall) -> None:
    scale_rates(recall, lambda edit: edit.owner.view is TRAINER and edit.name in RATES)


def kind_of(cls: type) -> Kind | None:
    table = [
        (mx.nd.NDArray, Kind(_encode_array, _restore_array, Role.DATA)),
        (mx.gluon.Parameter, Kind(_encode_parameter, _restore_parameter)),
        (
            (mx.gluon.Block, mx.gluon.ParameterDict),
            Kind(_encode_owner, _restore_owner, attributes=PARAMETERS),
        ),
        (mx.gluon.Trainer, Kind(_encode_trainer, _restore_trainer, attributes=TRAINER)),
    ]
    return next((kind for bases, kind in table if issubclass(cls, bases)), None)


FRAMEWORK = Framework(
    kind_of,
    {"mxnet": _build_array},
    capture_globals=_seeding.capture_globals,
    restore_globals=_seeding.restore_globals,
    watch_steps=_seeding.forget_seed,
    end_step=_seeding.end_step,
    settle_edits=settle_edits,
)
