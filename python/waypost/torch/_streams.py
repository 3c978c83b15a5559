"""Copies beside the stream that trains, and the pinned memory that lets them run there."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch


class SideStream:
    """A GPU's lane."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._copied = torch.cuda.Event()

    @contextlib.contextmanager
    def queueing(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._copied.record(self._stream)

    def wait(self) -> None:
        self._copied.synchronize()


side_stream = cache(SideStream)
"""One for each device, as torch's allocator keeps a pool of memory for every stream."""

_pinned: set[int] = set()


def pin(address: int, size: int, pinned: bool) -> None:
    """So that a GPU's copies are direct, and need not wait in turn."""
    if not torch.cuda.is_initialized():
        return
    runtime: Any = torch.cuda.cudart()
    portable = 1
    if pinned and int(runtime.cudaHostRegister(address, size, portable)) == 0:
        _pinned.add(address)
    elif pinned:
        _clear_cuda_error()
        logging.getLogger("waypost").warning(
            "Memory could not be pinned, so a GPU's tensors move more slowly."
        )
    elif address in _pinned:
        _pinned.remove(address)
        runtime.cudaHostUnregister(address)


def _clear_cuda_error() -> None:
    """CUDA keeps a failed call's error for the next kernel launch to report."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda").add_(1)
