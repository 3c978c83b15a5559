"""Finds torch's objects in the state's own containers."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import nn
from torch.optim import Optimizer

from .._objects import PerRank


def find(
    value: object, path: tuple[object, ...] = (), limit: int | None = None
) -> Iterator[tuple[str, object]]:
    """With a limit, only among so many items of each container."""
    if isinstance(value, nn.Module | Optimizer | torch.Tensor):
        yield "/".join(map(str, path)), value
    elif isinstance(value, PerRank):
        yield from find(value.value, path, limit)
    elif isinstance(value, Mapping | list | tuple) and len(path) < 8:
        for key, item in islice(
            value.items() if isinstance(value, Mapping) else enumerate(value), limit
        ):
            yield from find(item, (*path, key), limit)
