"""Finds the generators that an object keeps for itself, which global seeds do not reach."""

import functools
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

# A dataset may hold millions of objects. Generators sit near the top, beside the transforms.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 32


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(itertools.islice(value, _MOST_ITEMS)))
    elif isinstance(value, dict):
        items = itertools.islice(value.items(), _MOST_ITEMS)
        yield from ((f"[{key!r}]", item) for key, item in items)
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield ".__self__", value.__self__
    if not isinstance(value, type | types.ModuleType):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        yield from ((f".{name}", item) for name, item in attributes.items())


def own_generators(root: Any, name: str, *, skip: Any = None) -> list[tuple[str, Any]]:
    """The generators within ``root``, each with its path, leaving out what is within ``skip``."""
    kinds: tuple[type, ...] = (random.Random, np.random.Generator, np.random.RandomState)
    shared = [getattr(draw, "__self__", None) for draw in (random.random, np.random.random)]
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
        shared.append(torch.default_generator)
    seen = {id(value) for value in (*shared, skip)}
    found = []
    queue = deque([(name, root)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            found.append((path, value))
        else:
            queue.extend((path + step, part) for step, part in _parts(value))
    return found


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        bits.state = type(bits)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)
