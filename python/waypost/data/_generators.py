"""The generators that a dataset or a sampler has of its own, which global seeds do not reach."""

import pickle
import random
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from ._reach import Part, is_library_code, reach


def generators_among(parts: Iterable[Part]) -> list[Part]:
    kinds: tuple[type, ...] = (random.Random, np.random.Generator, np.random.RandomState)
    shared = [getattr(draw, "__self__", None) for draw in (random.random, np.random.random)]
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        shared.append(torch.default_generator)
    return [
        part
        for part in parts
        if issubclass(type(part.value), kinds)
        and not isinstance(part.value, random.SystemRandom)
        and not any(part.value is generator for generator in shared)
    ]


def generators_in_code(objects: Iterable[Any]) -> SimpleNamespace:
    """Those that the script's classes of these objects draw from through a global or a closure."""
    classes = [cls for cls in dict.fromkeys(map(type, objects)) if not is_library_code(cls)]
    found = {
        id(part.value): (part.path.replace(".", "/"), part.value)
        for cls in reversed(classes)
        for part in generators_among(reach(cls, cls.__name__))
        if isinstance(part.holder, FunctionType | type) and not is_library_code(part.holder)
    }
    return SimpleNamespace(**dict(found.values()))


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        bits.state = type(bits)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_unseeded(generator: Any) -> bool:
    """Only NumPy's can tell: with no seed, they keep the 128 bits that the system gave them."""
    sequence = getattr(getattr(generator, "bit_generator", None), "_seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 96


def state_digest(generator: Any) -> int:
    state = _get_state(generator)
    return zlib.crc32(state.numpy() if hasattr(state, "numpy") else pickle.dumps(state, 4))


class OwnGenerators:
    """Some generators by their paths. They keep a state of their own for while they are lent."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.by_path = {part.path: part.value for part in parts}
        self._states: list[Any] = []

    def seed(self, seed: int) -> None:
        for path, generator in self.by_path.items():
            seed_generator(generator, zlib.crc32(path.encode(), seed))

    def _exchange(self) -> None:
        states, self._states = self._states, list(map(_get_state, self.by_path.values()))
        for generator, state in zip(self.by_path.values(), states, strict=False):
            _set_state(generator, state)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Training may draw from them too, and must not see what loading did, nor the reverse."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()
