"""DTensors, as this rank's slice of a whole tensor."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .._encode import Walk
from .._errors import UsageError
from .._nodes import SHARDED, SPARE, View
from . import _internals


def is_distributed(tensor: torch.Tensor) -> bool:
    module = sys.modules.get(_internals.DTENSOR_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def reshard(module: Any) -> None:
    """A forward pass may leave gathered copies in place of the optimizer's parameters."""
    sharded: Any = getattr(sys.modules.get(_internals.FSDP_MODULE), "FSDPModule", ())
    if issubclass(type(module), sharded):
        module.reshard()


def view_of(tensor: Any, walk: Walk, view_local: Callable[[torch.Tensor], View]) -> View:
    kinds = sys.modules[_internals.DTENSOR_MODULE]
    tensor = tensor.detach()
    mesh, whole = tensor.device_mesh, tuple(tensor.shape)
    place = mesh.get_coordinate()
    local = tensor.to_local()
    if place is None:
        raise UsageError(f"{walk.where()} is on a mesh that this rank is not part of.")
    start, shape = [0] * len(whole), list(whole)
    spare = False
    # FSDP over tensor parallelism shards what a later mesh dimension has already split.
    axes = sorted(enumerate(tensor.placements), key=lambda pair: hasattr(pair[1], "split_factor"))
    for axis, placement in axes:
        if isinstance(placement, kinds.Replicate):
            spare = spare or place[axis] > 0
        elif type(placement) is kinds.Shard or _is_nested_shard(tensor, axis):
            dim = placement.dim
            chunk = -(-shape[dim] // mesh.size(axis))
            first = min(place[axis] * chunk, shape[dim])
            start[dim] += first
            shape[dim] = min(chunk, shape[dim] - first)
        else:
            raise UsageError(
                f"{walk.where()} has the placement {placement}, so this rank holds no plain slice "
                "of it. Redistribute it to Shard or Replicate."
            )
    if tuple(shape) != tuple(local.shape):
        raise UsageError(f"{walk.where()} is not split as torch.chunk would. Redistribute it.")
    view = view_local(local)
    # Other meshes may hold a tensor of this name too, and a rank finds its own by what it wrote.
    spare = spare and mesh.size() == torch.distributed.get_world_size()
    flags = view.flags | (SPARE if spare else 0)
    return view._replace(flags=flags, placement=SHARDED, full_shape=whole, start=tuple(start))


def _is_nested_shard(tensor: Any, axis: int) -> bool:
    placement, inner = tensor.placements[axis], 1
    for later, other in list(enumerate(tensor.placements))[axis + 1 :]:
        if getattr(other, "dim", None) == getattr(placement, "dim", -1):
            inner *= tensor.device_mesh.size(later)
    return bool(getattr(placement, "split_factor", None) == inner)


def congruent_copy(values: torch.Tensor, pattern: Any) -> torch.Tensor:
    """Whole values, laid out as the pattern is: in its shards, or with its strides."""
    if is_distributed(pattern) and not is_distributed(values):
        whole = sys.modules[_internals.DTENSOR_MODULE].DTensor.from_local(
            values, pattern.device_mesh
        )
        values = whole.redistribute(placements=pattern.placements)
    return torch.empty_like(pattern, dtype=values.dtype).copy_(values)
