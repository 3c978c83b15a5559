"""Finds torch's objects in the state's own containers."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from .._objects import PerRank


def find(value: object, path: tuple[object, ...] = ()) -> Iterator[tuple[str, object]]:
    if isinstance(value, nn.Module | Optimizer | torch.Tensor):
        yield "/".join(map(str, path)), value
    elif isinstance(value, PerRank):
        yield from find(value.value, path)
    elif isinstance(value, Mapping | list | tuple) and len(path) < 8:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from find(item, (*path, key))
