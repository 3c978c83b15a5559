"""Keeps training from changing or freeing the tensors that an overlapped save still copies."""

import os
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._encode import Encoder, Walk
from . import _internals

# These free a storage's memory, whoever else holds the storage. Assigning ``data`` and ``set_``
# only move a tensor to another storage, and the save holds on to the old one.
_FREEING: list[tuple[type, str]] = [
    (torch.Tensor, "resize_"),
    (torch.Tensor, "resize_as_"),
    (torch.UntypedStorage, "resize_"),
    (torch.UntypedStorage, "share_memory_"),
]

_fences: list[Callable[[], None]] = []
_unguarded: list[tuple[type, str, Any]] = []


class Deferred:
    """The tensors of one save that are copied late. It lives until they have been."""

    def __init__(self, walk: Walk) -> None:
        assert isinstance(walk, Encoder)
        self.tensors: list[tuple[torch.Tensor, int, int, tuple[object, ...]]] = []
        self.process = os.getpid()
        walk.checks.append(self.first_changed)
        _under_way.add(self)

    def add(self, tensor: torch.Tensor, address: int, path: tuple[object, ...]) -> None:
        self.tensors.append((tensor, _internals.version(tensor), address, path))

    def first_changed(self) -> str | None:
        _under_way.discard(self)
        changed = (
            path
            for tensor, version, _, path in self.tensors
            if _internals.version(tensor) != version
        )
        return next(("/".join(map(str, path)) for path in changed), None)

    def reads(self, storage: torch.UntypedStorage) -> bool:
        if self.process != os.getpid() or storage.device.type not in ("cpu", "cuda"):
            return False
        span = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        return any(address in span for _, _, address, _ in self.tensors)


_under_way: weakref.WeakSet[Deferred] = weakref.WeakSet()


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wait_and_free(self: Any, *arguments: Any, **named: Any) -> Any:
        if _under_way and getattr(self, "layout", torch.strided) is torch.strided:
            storage = self.untyped_storage() if isinstance(self, torch.Tensor) else self
            if any(each.reads(storage) for each in list(_under_way)):
                for fence in _fences:
                    fence()
        return method(self, *arguments, **named)

    return wait_and_free


def install_fence(fence: Callable[[], None]) -> Callable[[], None]:
    hook = register_optimizer_step_pre_hook(lambda *_: fence())
    for cls, name in () if _fences else _FREEING:
        _unguarded.append((cls, name, vars(cls).get(name)))
        setattr(cls, name, _guarded(getattr(cls, name)))
    _fences.append(fence)

    def remove() -> None:
        hook.remove()
        _fences.remove(fence)
        while _unguarded and not _fences:
            cls, name, method = _unguarded.pop()
            setattr(cls, name, method) if method else delattr(cls, name)

    return remove
