"""PyTorch's kinds of state, and its hooks into a run."""

import logging
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from .._encode import Encoder
from .._generators import generator_kind
from .._kinds import Arrays, Framework, Kind, Later, Role
from .._nodes import Node, Tagged
from .._objects import restore_stateful
from .._restore import Restorer, Turn
from .._values import converter
from . import (
    _attributes,
    _devices,
    _gradients,
    _internals,
    _journal,
    _modules,
    _optimizers,
    _overlap,
    _schedules,
    _streams,
    _subclasses,
    _tensors,
    _zero,
)
from ._devices import from_bytes, to_bytes
from ._gradients import Gradients

_logger = logging.getLogger("waypost")


def _put_generator(generator: torch.Generator, state: Node) -> None:
    generator.set_state(from_bytes(state["state"]))


_GENERATOR, _build_generator = generator_kind(
    "torch.Generator",
    lambda generator: {
        "bit_generator": generator.device.type,
        "state": to_bytes(generator.get_state()),
    },
    _put_generator,
    lambda state: torch.Generator(state["bit_generator"]),
)


def _build_any_generator(saved: Tagged, plan: Restorer) -> Later:
    """A GPU's generator has no counterpart on a machine with none, and stays a plain dict."""
    device = saved.value["bit_generator"]
    if device == "cpu" or _devices.is_available(device):
        return _build_generator(saved, plan)
    return plan.build(saved.value)


def _encode_module(module: torch.nn.Module, walk: Encoder) -> Node:
    # Only an optimizer's step is known to wait for the copy.
    return _modules.encode(
        module, walk, walk.overlap and walk.shared(_optimizers.Catalog).has_optimizer
    )


def _encode_scheduler(scheduler: LRScheduler, walk: Encoder) -> Node:
    """Functions come from the program, and loading leaves the live ones in place."""
    return walk.items((k, v) for k, v in scheduler.state_dict().items() if not callable(v))


def _restore_scheduler(live: LRScheduler, saved: Node, plan: Restorer) -> Later:
    """torch loads any scheduler's state into any other. Only their keys tell them apart."""
    own = live.state_dict()
    if type(saved) is dict:
        gone = [k for k in saved if k not in own and not str(k).startswith("_")]
        new = [k for k, v in own.items() if k not in saved and not (callable(v) or k[0] == "_")]
        if gone and new:
            _logger.warning(
                "%s is a %s, but was saved by another kind of scheduler, with %s in place of %s. "
                "It goes on from that one's count. To start it afresh, name it in fresh=.",
                plan.where(),
                type(live).__name__,
                gone,
                new,
            )
    return restore_stateful(live, saved, plan)


def _restore_gradients(live: Gradients, saved: Node, plan: Restorer) -> Later:
    later = plan.like(live._parameters(), saved)
    plan.then(Turn.OTHERS, lambda: live.load_state_dict(later()))
    return lambda: live


_KINDS: dict[type, Kind] = {
    torch.Tensor: Kind(
        _tensors.encode,
        _tensors.restore,
        Role.DATA,
        _attributes.TENSOR,
        Arrays(_tensors.memory, _tensors.part, _internals.version, _tensors.is_unsavable),
    ),
    torch.nn.Module: Kind(_encode_module, _modules.restore, attributes=_attributes.MODULE),
    torch.optim.Optimizer: Kind(
        _optimizers.encode, _optimizers.restore, attributes=_attributes.OPTIMIZER
    ),
    LRScheduler: Kind(_encode_scheduler, _restore_scheduler, attributes=_attributes.SCHEDULER),
    Gradients: Kind(lambda live, walk: walk.encode(live.state_dict()), _restore_gradients),
    torch.Generator: _GENERATOR,
    torch.Size: Kind(lambda size, walk: Tagged("torch.Size", tuple(size))),
    torch.dtype: Kind(lambda dtype, walk: Tagged("torch.dtype", _tensors.dtype_name(dtype))),
    torch.device: Kind(lambda device, walk: Tagged("torch.device", str(device))),
}


def kind_of(cls: type) -> Kind | None:
    if zero := _zero.kind_of(cls):
        return zero
    return next((kind for base, kind in _KINDS.items() if issubclass(cls, base)), None)


def _device(name: str) -> Any:
    try:
        return torch.device(name)
    except RuntimeError:  # a backend that is not installed here
        return name


def capture_globals() -> dict[str, Node]:
    return {"torch": to_bytes(torch.get_rng_state()), **_devices.capture_generators()}


def restore_globals(states: dict[str, Node]) -> None:
    if "torch" in states:
        torch.set_rng_state(from_bytes(states["torch"]))
    _devices.restore_generators(states)


def _watch_steps() -> None:
    _gradients.watch_steps()
    _internals.draw_in_every_pass()


FRAMEWORK = Framework(
    kind_of,
    {
        "torch": _tensors.build,
        "torch.lazy": lambda saved, plan: torch.nn.UninitializedParameter,
        "torch.sparse": _tensors.build_sparse,
        _subclasses.PARTS: _subclasses.build_parts,
        _subclasses.VALUES: _tensors.build,
        "torch.Generator": _build_any_generator,
        "torch.Size": converter(torch.Size),
        "torch.dtype": converter(lambda name: _tensors.dtype_from_name(name) or name),
        "torch.device": converter(_device),
    },
    capture_globals=capture_globals,
    restore_globals=restore_globals,
    watch_steps=_watch_steps,
    note_devices=_devices.note_devices,
    follow_devices=_devices.follow_devices,
    between_steps=_devices.reseed_rnn_dropout,
    settle_edits=_schedules.settle_edits,
    pin=_streams.pin,
    install_fence=_overlap.install_fence,
    scalar_reader=_journal.scalar_reader,
    global_probes=_journal.GLOBAL_PROBES,
    probes_of=_journal.probes_of,
    uses_accelerator=_devices.is_started,
)
