"""Tensors: dense ones on the CPU by address, and all others through a mover."""

import os
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from .. import _arrays, _native
from .._encode import Encoder, Walk
from .._kinds import Later, Memory
from .._nodes import (
    DEFERRED,
    FRESH,
    FROZEN,
    INDIRECT,
    OWN,
    Node,
    Shape,
    Stored,
    Tagged,
    View,
    untag,
)
from .._restore import Restorer, Turn
from . import _devices, _fingerprint, _internals, _shards, _streams, _subclasses
from ._overlap import Deferred

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMMON = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
# DLPack lacks some dtypes, and only the width matters to C.
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _is_decoded(dtype: torch.dtype) -> bool:
    return _native.is_dtype(dtype_name(dtype))


def dtype_from_name(name: object) -> torch.dtype | None:
    dtype = vars(torch).get(str(name))
    return dtype if isinstance(dtype, torch.dtype) else None


class TensorMover:
    """Copies between host memory and a tensor on a device, or one that is not contiguous.

    A copy is queued on the current stream, so it comes after the work that is queued there.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.pending = False

    def _pair(
        self, start: Shape, shape: Shape, host: memoryview
    ) -> tuple[torch.Tensor, torch.Tensor]:
        box = self.tensor
        for axis, (first, size) in enumerate(zip(start, shape, strict=True)):
            box = box if size == box.shape[axis] else box.narrow(axis, first, size)
        self.pending = box.is_cuda
        return box, torch.frombuffer(host, dtype=torch.uint8).view(box.dtype).view(shape)

    def fetch(self, start: Shape, shape: Shape, host: memoryview) -> None:
        box, staged = self._pair(start, shape, host)
        staged.copy_(box, non_blocking=self.pending)

    def store(self, start: Shape, shape: Shape, host: memoryview) -> None:
        box, staged = self._pair(start, shape, host)
        with torch.inference_mode(box.is_inference()):
            box.copy_(staged, non_blocking=self.pending)

    def settle(self) -> None:
        if self.pending:
            torch.cuda.current_stream(self.tensor.device).synchronize()
            self.pending = False

    @property
    def lane(self) -> _streams.SideStream | None:
        return _streams.side_stream(self.tensor.device) if self.tensor.is_cuda else None

    @cached_property
    def fingerprint(self) -> bytes | None:
        """A mover lives for one save, in which each slice of its tensor may ask."""
        is_hashed = self.tensor.is_cuda and _is_plain(self.tensor) and self.tensor.numel()
        return _fingerprint.fingerprint(self.tensor) if is_hashed else None


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())


def _has_fast_path(walk: Walk) -> bool:
    return os.environ.get("WAYPOST_FAST_GPU") == "1"


def _movers(walk: Walk) -> dict[object, TensorMover]:
    return {}


def view_of(tensor: torch.Tensor, walk: Walk, flags: int = 0, placement: int = 0) -> View:
    """``tensor`` is detached, so that it keeps its storage even if ``.data`` is assigned."""
    if type(tensor) not in PLAIN_TYPES and _shards.is_distributed(tensor):
        return _shards.view_of(tensor, walk, lambda local: view_of(local, walk, flags, placement))
    tensor = tensor.detach()
    name, shape, strides = dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride()
    if not _is_decoded(tensor.dtype):
        data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return View(data, name, shape, None, flags, placement)
    plain = _is_plain(tensor)
    if plain and tensor.is_cpu and tensor.is_contiguous():
        exported = (
            tensor if tensor.dtype is torch.float32 else tensor.view(_SAME_WIDTH[tensor.itemsize])
        )
        return View(to_dlpack(exported), name, shape, strides, flags, placement)
    address = (tensor.data_ptr(), tensor.device, name, shape, strides) if plain else object()
    mover = walk.shared(_movers).setdefault(address, TensorMover(tensor))
    # A frozen tensor has a fingerprint instead, which must be of the very bytes that are saved.
    may_defer = plain and tensor.is_cuda and not (flags & FROZEN or tensor.is_inference())
    if not (may_defer and walk.shared(_has_fast_path)):
        flags &= ~DEFERRED
    return View(mover, name, shape, strides, flags | INDIRECT, placement)


def encode(tensor: torch.Tensor, walk: Encoder, flags: int = 0, placement: int = 0) -> Node:
    placement = OWN if walk.placement == OWN else placement
    name = _COMMON.get(tensor.dtype) if type(tensor) in PLAIN_TYPES else None
    # With overlap this walk is the whole pause, so the common case asks torch as little as it can.
    if (
        name
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.is_contiguous()
        and not tensor.is_neg()
    ):
        capsule = to_dlpack(tensor.detach())
        facts = (capsule, name, tensor.shape, tensor.stride(), flags, placement, None, None)
        view = tuple.__new__(View, facts)
    elif torch.nn.parameter.is_lazy(tensor):
        return Tagged("torch.lazy", view_of(torch.empty(0), walk))
    elif _subclasses.has_parts(tensor) and not (_shards.is_distributed(tensor) or tensor.is_nested):
        return _subclasses.encode_parts(tensor, walk)
    elif (
        tensor.layout is not torch.strided
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.is_nested
    ):
        return _encode_unusual(tensor, walk)
    else:
        view = view_of(tensor, walk, flags, placement)
        if _is_subclass(tensor):
            return _subclasses.encode_values(tensor, view, walk)
    if view.flags & DEFERRED and not tensor.is_inference():
        local = _internals.local_part(tensor)
        walk.shared(Deferred).add(tensor, local.data_ptr(), tuple(walk.path))
    return Tagged(
        "torch", view, _devices.label(tensor.device, walk) if view.flags & INDIRECT else None
    )


def _is_subclass(tensor: torch.Tensor) -> bool:
    """One with memory of its own. A parameter is filled in place, and so keeps its class."""
    cls = type(tensor)
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (cls is torch.Tensor or is_wrapper or isinstance(tensor, torch.nn.Parameter))


def memory(tensor: torch.Tensor) -> Memory | None:
    is_dense = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    if not is_dense or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    width, storage = tensor.itemsize, tensor.untyped_storage()
    strides = tuple(stride * width for stride in tensor.stride())
    offset = int(tensor.storage_offset()) * width
    layout = (offset, tuple(tensor.shape), strides, dtype_name(tensor.dtype))
    return Memory(storage, layout, tensor.nbytes * tensor.is_contiguous())


def part(whole: torch.Tensor, offset: int, shape: Shape, strides: Shape, name: str) -> Any:
    view = whole.detach().new_empty(0, dtype=dtype_from_name(name))
    first = (whole.storage_offset() * whole.itemsize + offset) // view.itemsize
    steps = [stride // view.itemsize for stride in strides]
    return view.set_(whole.untyped_storage(), first, shape, steps)


def is_unsavable(tensor: torch.Tensor) -> bool:
    is_compressed = tensor.layout not in (torch.strided, torch.sparse_coo)
    return is_compressed or tensor.is_meta or tensor.is_quantized or tensor.is_nested


def _encode_unusual(tensor: torch.Tensor, walk: Encoder) -> Node:
    if tensor.is_meta:
        walk.refuse(
            "it is on the meta device and has no data", "Call to_empty() on the model first."
        )
    if tensor.layout is not torch.sparse_coo:
        walk.refuse("it is a quantized, nested or compressed tensor", "Store its dense parts.")
    parts = walk.items(_internals.sparse_parts(tensor))
    return Tagged("torch.sparse", parts, (tuple(tensor.shape), tensor.is_coalesced()))


def build_sparse(saved: Tagged, plan: Restorer) -> Later:
    later, (shape, coalesced) = plan.build(saved.value), saved.detail
    return lambda: torch.sparse_coo_tensor(
        later()["indices"], later()["values"], shape, is_coalesced=coalesced, check_invariants=True
    )


def read_into(tensor: torch.Tensor, stored: Stored, plan: Restorer, flags: int = 0) -> None:
    plan.reads.append((stored.index, view_of(tensor, plan, flags)))


def _home_device(saved: Node, plan: Restorer) -> str:
    label = saved.detail if type(saved) is Tagged else None
    if label and saved.tag == _subclasses.VALUES:
        label = label[2] if label[2:] else None
    return _devices.labelled(label, plan) if isinstance(label, str) else "cpu"


def build(saved: Node, plan: Restorer, device: torch.device | str | None = None) -> Later:
    stored = untag(saved)
    if type(stored) is not Stored:
        return plan.build(stored)
    dtype = dtype_from_name(stored.dtype)
    if dtype is None:
        return _arrays.build(Tagged("torch", stored), plan)
    device = (device or _home_device(saved, plan)) if _is_decoded(dtype) else "cpu"
    key = (str(device), stored.stored_as)
    if key not in plan.made:
        order = stored.order or tuple(range(len(stored.shape)))
        tensor = torch.empty_permuted(stored.shape, order, dtype=dtype, device=device)
        read_into(tensor, stored, plan, FRESH)
        plan.made[key] = lambda: tensor
    return _subclasses.with_class(plan.made[key], saved, plan)


def build_like(pattern: torch.Tensor, saved: Node, plan: Restorer) -> Later:
    """A new tensor on the pattern's device and, if it has the pattern's shape, in its shards."""
    stored = untag(saved)
    if _subclasses.is_in_parts(saved):
        return _subclasses.build_parts(saved, plan, pattern.device)
    if type(stored) is not Stored:
        later = plan.build(saved)
        return (lambda: later().to(pattern.device)) if is_sparse(saved) else later
    if _shards.is_distributed(pattern) and stored.shape == tuple(pattern.shape):
        return build_congruent(pattern, stored, plan)
    return build(saved, plan, "cpu" if pattern.is_meta else pattern.device)


def build_congruent(pattern: torch.Tensor, stored: Stored, plan: Restorer) -> Later:
    tensor = torch.empty_like(pattern.detach(), dtype=dtype_from_name(stored.dtype))
    read_into(tensor, stored, plan, FRESH)
    return lambda: tensor


def is_sparse(saved: Node) -> bool:
    return type(saved) is Tagged and saved.tag == "torch.sparse"


def is_writable(tensor: torch.Tensor) -> bool:
    """Whether a read can go straight into it."""
    return (
        not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_meta
        and (_is_decoded(tensor.dtype) or (tensor.is_cpu and tensor.is_contiguous()))
        and not any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    )


def restore(live: torch.Tensor, saved: Node, plan: Restorer) -> Later:
    stored = untag(saved)
    if is_sparse(saved) or torch.nn.parameter.is_lazy(live):
        return build_like(live, saved, plan)
    if _subclasses.is_in_parts(saved):
        return _subclasses.restore_parts(live, saved, plan)
    if type(stored) is not Stored:
        return plan.instead_of_tensor(saved)
    fits = plan.fits(stored, dtype_name(live.dtype), tuple(live.shape))
    if not (fits and plan.in_place and is_writable(live)):
        return build_like(live, saved, plan)
    read_into(live, stored, plan)
    alias = live.detach() if live.requires_grad else live
    plan.filled.setdefault(("torch", stored.stored_as), alias)
    if not live.is_inference():
        plan.then(Turn.MODULES, partial(torch.autograd.graph.increment_version, live))
    return lambda: live
