"""What a run's journal takes from torch at each step."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._kinds import Reading

# A NaN that no arithmetic gives.
_UNWRITTEN = 0x7FF5_7A79_706F_7374
_CELLS = 1024
_PATIENCE_SECONDS = 600


class Cells:
    """Host memory that a device copies scalars into when it gets to them.

    The reader watches the memory itself. Asking the driver from its thread would break a CUDA
    graph that the training thread is capturing.
    """

    def __init__(self) -> None:
        self._used = _CELLS

    def send(self, value: torch.Tensor) -> Reading:
        if self._used == _CELLS:
            self._cells = torch.empty(
                _CELLS, dtype=torch.float64, device="cpu", pin_memory=value.is_cuda
            )
            self._numbers = self._cells.numpy()
            self._numbers.view(np.int64)[:] = _UNWRITTEN
            self._used = 0
        cell = self._numbers[self._used : self._used + 1]
        self._cells[self._used].copy_(value.detach().reshape(()).double(), non_blocking=True)
        self._used += 1
        deadline = time.monotonic() + _PATIENCE_SECONDS

        def read() -> float:
            while cell.view(np.int64)[0] == _UNWRITTEN:
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.002)
            return float(cell[0])

        return read


_cells = Cells()


def _take(value: Any) -> float | Reading:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.is_cpu:
            return float(value.item())
        if value.is_cuda and not torch.cuda.is_current_stream_capturing():
            return _cells.send(value)
    # Only rank 0 reads, so nothing here may start a collective, or a lazy device's compiler.
    if hasattr(value, "placements"):
        if all(each.is_replicate() for each in value.placements):
            return _take(value.to_local())
    elif value.device.type not in ("xla", "lazy") and value.numel() == 1:
        copy = value.detach().clone()
        return lambda: float(copy.item())
    raise ValueError("It is read only at saves.")


def scalar_reader(cls: type) -> Callable[[Any], float | Reading] | None:
    return _take if issubclass(cls, torch.Tensor) else None


def _of_generator(generator: torch.Generator) -> int:
    """The state starts with its place and its first words."""
    return zlib.crc32(generator.get_state().numpy().data[:64])


def _rate(optimizer: Any) -> float:
    rate = optimizer.param_groups[0]["lr"]
    return float(rate) if not isinstance(rate, torch.Tensor) or rate.is_cpu else 0.0


def probes_of(cls: type) -> dict[str, Callable[[Any], float]]:
    if issubclass(cls, torch.optim.Optimizer):
        return {"lr": _rate}
    return {"rng": _of_generator} if issubclass(cls, torch.Generator) else {}


GLOBAL_PROBES = {"torch": lambda: _of_generator(torch.default_generator)}
