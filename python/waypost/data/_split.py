"""Which rows a dataset has taken from a larger one. An unseeded split takes others at each start,
and a resume would then train on what was held out."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

_SAMPLED_ROWS = 32


def _is_a(value: Any, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_portable(value: Any) -> bool:
    """Another machine may compute other floats, and have its files in other places."""
    if isinstance(value, list | dict):
        return all(map(_is_portable, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) or (isinstance(value, str) and not value.startswith("/"))


def _marks(dataset: Any, path: str, depth: int) -> Iterator[tuple[str, int]]:
    held = getattr(dataset, "__dict__", {})
    if _is_a(dataset, "datasets.arrow_dataset", "Dataset"):
        rows = range(0, len(dataset), len(dataset) // _SAMPLED_ROWS + 1)
        table = dataset.with_format("arrow")[rows].to_pydict() if rows else {}
        for name, column in table.items():
            if _is_portable(column):
                yield f"{path}[{name!r}]", zlib.crc32(ascii(column).encode())
        return
    if _is_a(dataset, "torch.utils.data", "Subset") and "indices" in held:
        with suppress(TypeError, ValueError):  # keys that are no numbers, or on a device
            yield f"{path}.indices", zlib.crc32(np.asarray(held["indices"], "<i8").tobytes())
    if _is_a(dataset, "torch.utils.data", "ConcatDataset"):
        held = dict(enumerate(held.get("datasets", ())))
    for name, part in held.items() if depth else ():
        # A script often wraps its split, to give each side transforms of its own.
        if hasattr(type(part), "__getitem__"):
            yield from _marks(part, f"{path}.{name}", depth - 1)


def split_marks(dataset: Any) -> dict[str, int]:
    """Checksums by name. No sample is loaded."""
    return dict(_marks(dataset, "dataset", depth=4))
