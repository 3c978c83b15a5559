"""The random generators of ``random`` and NumPy. Their states live in the manifest."""

import random
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from ._encode import Encoder
from ._kinds import Builder, Framework, Kind, Later, Role, frameworks_in_use
from ._nodes import Node, Tagged
from ._restore import Restorer, Turn, describe


def generator_kind(
    tag: str,
    get: Callable[[Any], Node],
    put: Callable[[Any, Node], object],
    new: Callable[[Node], Any],
) -> tuple[Kind, Builder]:
    """``get`` encodes a generator's state, ``put`` sets it, and ``new`` makes one to set it on."""

    def build(saved: Tagged, plan: Restorer) -> Later:
        generator = new(saved.value)
        put(generator, saved.value)
        return lambda: generator

    def restore(live: Any, saved: Node, plan: Restorer) -> Later:
        if not plan.in_place:
            return plan.build(saved)
        if (
            type(saved) is Tagged
            and saved.tag == tag
            and _algorithm(saved.value) == _algorithm(get(live))
        ):
            plan.then(Turn.GENERATORS, lambda: put(live, saved.value))
        else:
            plan.problem(f"is {describe(saved)} in the checkpoint, but another generator here")
        return lambda: live

    def encode(live: Any, walk: Encoder) -> Node:
        return Tagged(tag, get(live))

    return Kind(encode, restore, Role.DATA), build


def _algorithm(state: Node) -> object:
    return state.get("bit_generator")


def _get_python(generator: Any) -> Node:
    version, words, gauss = generator.getstate()
    return {"version": version, "words": array("I", words).tobytes(), "gauss": gauss}


def _put_python(generator: Any, state: Node) -> None:
    generator.setstate((state["version"], tuple(array("I", state["words"])), state["gauss"]))


def _pack(state: Any) -> Node:
    if isinstance(state, dict):
        return {key: _pack(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return Tagged("numpy.words", state.tobytes(), state.dtype.name)
    return state.item() if isinstance(state, np.generic) else state


def _unpack(state: Node) -> Any:
    if isinstance(state, dict):
        return {key: _unpack(value) for key, value in state.items()}
    words = (state.value, state.detail) if type(state) is Tagged else state
    return np.frombuffer(*words).copy() if type(words) is tuple else words


def _new_bits(state: Node) -> Any:
    known = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
    return getattr(
        np.random, state["bit_generator"] if state["bit_generator"] in known else "PCG64"
    )(0)


def _get_bits(bits: Any) -> Node:
    """The seed sequence is state too: it decides what ``spawn`` gives."""
    seeds = getattr(bits, "seed_seq", None)
    if not isinstance(seeds, np.random.SeedSequence):
        return _pack(bits.state)
    entropy = np.asarray(seeds.entropy, object).tolist()
    key = [int(part) for part in seeds.spawn_key]
    sequence = [entropy, key, seeds.pool_size, seeds.n_children_spawned]
    return {**_pack(bits.state), "seed_sequence": _plain(sequence)}


def _plain(numbers: Any) -> Any:
    return [_plain(item) for item in numbers] if isinstance(numbers, list) else int(numbers)


def _put_bits(bits: Any, state: Node) -> None:
    state = _unpack(state)
    if sequence := state.pop("seed_sequence", None):
        entropy, key, pool_size, spawned = sequence
        bits.__init__(
            np.random.SeedSequence(
                entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=spawned
            )
        )
    bits.state = state


def _get_legacy(generator: Any) -> Node:
    return _pack(generator.get_state(legacy=False))


def _put_legacy(generator: Any, state: Node) -> None:
    generator.set_state(_unpack(state))


_KINDS: dict[type, tuple[str, Any, Any, Any]] = {
    random.Random: ("random.Random", _get_python, _put_python, lambda state: random.Random(0)),
    np.random.BitGenerator: ("numpy.BitGenerator", _get_bits, _put_bits, _new_bits),
    np.random.Generator: (
        "numpy.Generator",
        lambda generator: _get_bits(generator.bit_generator),
        lambda generator, state: _put_bits(generator.bit_generator, state),
        lambda state: np.random.Generator(_new_bits(state)),
    ),
    np.random.RandomState: (
        "numpy.RandomState",
        _get_legacy,
        _put_legacy,
        lambda state: np.random.RandomState(_new_bits(state)),
    ),
}


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, random.SystemRandom):
        return None
    return next(
        (generator_kind(*row)[0] for base, row in _KINDS.items() if issubclass(cls, base)), None
    )


def capture_globals(*frameworks: str) -> dict[str, Node]:
    """Python's, NumPy's, and those of the frameworks in use, or of the named ones among them."""
    states = {"python": _get_python(random), "numpy": _get_legacy(np.random)}
    for framework in frameworks_in_use(*frameworks):
        states |= framework.capture_globals()
    return states


def restore_globals(states: dict[str, Node], *frameworks: str) -> None:
    _put_python(random, states["python"])
    _put_legacy(np.random, states["numpy"])
    for framework in frameworks_in_use(*frameworks):
        framework.restore_globals(states)


FRAMEWORK = Framework(kind_of, {row[0]: generator_kind(*row)[1] for row in _KINDS.values()})
