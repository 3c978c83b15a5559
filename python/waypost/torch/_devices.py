"""Accelerators: their generators, and which device of this job stands for which of a checkpoint's.

A job may resume under other indices. So a run notes where each entry lay, and a restore pairs
those devices with the ones on which the same entries lie now.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from .._encode import Walk
from .._nodes import Node
from .._versions import release
from ..search.encoder import RunEncoder
from ..search.restorer import RunRestorer
from . import _internals
from ._listed import find

_CURRENT, _ENTRIES = "current_device", "devices"
# A CUDA generator's state is its seed, and then how far it has gone.
_OFFSET = slice(-8, None)


@cache
def kind() -> str:
    """Before 2.7, asking torch would start the driver, and so break later forks."""
    found = (
        torch.accelerator.current_accelerator() if release(torch.__version__) >= (2, 7) else None
    )
    return found.type if found else "cuda"


def _backend() -> Any:
    return getattr(torch, kind(), None)


def is_started() -> bool:
    return bool(getattr(_backend(), "is_initialized", bool)())


def is_available(name: object) -> bool:
    return name == kind() and bool(getattr(_backend(), "is_available", bool)())


def to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _tensors_in(entry: object) -> Iterator[torch.Tensor | None]:
    for _, value in find(entry, limit=64):  # the start of a replay buffer says enough
        if isinstance(value, nn.Module):
            for module in value.modules():
                yield from _internals.own_parameters(module).values()
        elif isinstance(value, torch.Tensor):
            yield value


def _indices_by_entry(walk: Walk) -> dict[str, list[int]]:
    entries = walk.root if isinstance(walk.root, Mapping) else {"": walk.root}
    held = [(name, each) for name, entry in entries.items() for each in _tensors_in(entry)]
    if isinstance(walk, RunEncoder | RunRestorer):  # which also know what plain objects hold
        held += [(place[0], each) for place, each in walk.survey.objects.items()]
    pairs = dict.fromkeys((name, t.device) for name, t in held if isinstance(t, torch.Tensor))
    found: dict[str, list[int]] = {}
    for name, device in sorted(pairs, key=lambda pair: str(pair[0])):
        if device.type == kind():
            found.setdefault(str(name), []).append(device.index)
    return found


def _home(by_entry: dict[str, list[int]], current: int) -> int:
    return next((indices[0] for indices in by_entry.values()), current)


def _live_home(walk: Walk) -> int:
    return _home(walk.shared(_indices_by_entry), _backend().current_device())


def label(device: torch.device, walk: Walk) -> str | None:
    """Counts from the state's first device, so that it is the same on every rank."""
    if device.type != kind():
        return None
    distance = device.index - walk.shared(_live_home)
    return f"{device.type}{distance:+}" if distance else device.type


def note_devices(walk: Walk) -> dict[str, Node]:
    return {_ENTRIES: walk.shared(_indices_by_entry)} if is_started() else {}


def capture_generators() -> dict[str, Node]:
    backend = _backend()
    if not (is_started() and hasattr(backend, "get_rng_state")):
        return {}
    states = [to_bytes(backend.get_rng_state(index)) for index in range(backend.device_count())]
    return {kind(): states, _CURRENT: backend.current_device()}


def _pairs(saved: dict[str, Node], live: dict[str, list[int]]) -> list[tuple[int, int]]:
    """A saved index and a live one, the best evidence first."""
    states, before, now = saved[kind()], saved.get(_ENTRIES, {}), _backend().current_device()
    same = [(index, index) for index in range(min(len(states), _backend().device_count()))]
    if _CURRENT not in saved:  # then the only device that has drawn a number was the one in use
        drawn = [index for index, state in enumerate(states) if any(state[_OFFSET])]
        has_moved = len(drawn) == 1 and not any(drawn[0] in each for each in live.values())
        return [(drawn[0], _home(live, now)), *same] if has_moved else same
    pairs = [pair for name in live for pair in zip(before.get(name, ()), live[name], strict=False)]
    if before and live:  # the entries may have been renamed
        pairs = pairs or [(_home(before, 0), _home(live, now))]
    return [*pairs, (saved[_CURRENT], now), *same]


def _moved(states: list[bytes | None], pairs: list[tuple[int, int]]) -> list[bytes | None]:
    """The generators' states by live index."""
    moved = {now: states[before] for before, now in reversed(pairs)}
    return [moved.get(index) for index in range(_backend().device_count())]


def _targets(walk: Walk) -> dict[int, int]:
    """The live index for each distance that a label may have."""
    return {}


def follow_devices(saved: dict[str, Node], plan: Walk) -> dict[str, Node]:
    if kind() not in saved or not is_available(kind()):
        return saved
    pairs = _pairs(saved, plan.shared(_indices_by_entry))
    if _ENTRIES in saved:
        home = _home(saved[_ENTRIES], saved[_CURRENT])
        plan.shared(_targets).update((before - home, now) for before, now in reversed(pairs))
    return saved | {kind(): _moved(saved[kind()], pairs), _CURRENT: _backend().current_device()}


def restore_generators(saved: dict[str, Node]) -> None:
    if kind() not in saved or not is_available(kind()):
        return
    # Until the device is up, torch queues calls, and would run an earlier manual_seed after these.
    _backend().init()
    for index, state in enumerate(_moved(saved[kind()], _pairs(saved, {}))):
        if state is not None:
            _backend().set_rng_state(from_bytes(state), index)


def labelled(text: object, plan: Walk) -> str:
    """The live device for a label. ``load`` has no live state, and stays on the CPU."""
    name = str(text).rstrip("0123456789+-")
    if plan.root is None or not is_available(name):
        return "cpu"
    distance, home = int(str(text).removeprefix(name) or 0), plan.shared(_live_home)
    index = plan.shared(_targets).get(distance, home + distance)
    return f"{name}:{index if 0 <= index < _backend().device_count() else home}"


def reseed_rnn_dropout() -> None:
    """cuDNN keeps a state for the dropout between an RNN's layers, which nothing can read. torch
    draws it anew from the generator after that has been set, as a resume does. Setting it between
    all steps makes each step begin as a resumed one would."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.set_state(generator.get_state())
