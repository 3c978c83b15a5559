"""Learns how a library turns a model's state into the tensors of its files, by letting it work on
tensors that have no memory. docs/format.md describes the layouts that result."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ._internals import TorchDispatchMode, storage_id

Layout = str | dict[str, Any]
Weights = dict[str, tuple[list[int], Layout]]
"""Each tensor of a file, with its shape."""


class RefusedError(Exception):
    """Its text completes "Nothing was exported from the model: "."""


class _Tracer(TorchDispatchMode):
    """Follows views, copies and joins. Nothing else runs, so neither do draws nor collectives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # A tensor is kept beside its layout, so that no other storage gets its address.
        self._held: dict[int, tuple[torch.Tensor, Layout]] = {}

    def new(self, shape: Any, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._held[storage_id(tensor)] = tensor, layout
        return tensor

    def layout_of(self, tensor: torch.Tensor) -> Layout:
        if storage_id(tensor) not in self._held:
            raise RefusedError("its files hold a tensor that is not in its state")
        whole, layout = self._held[storage_id(tensor)]
        if tensor.dtype != whole.dtype:
            raise RefusedError("its files hold a tensor of another type than its state")
        if tensor.is_contiguous() and tensor.numel() == whole.numel():
            return layout
        place = {"offset": tensor.storage_offset(), "shape": tensor.shape}
        return {"view": layout, **place, "strides": tensor.stride()}

    def _join(self, parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        layout = {"join": list(map(self.layout_of, parts)), "rounds": math.prod(shape[:dim])}
        return self.new(shape, parts[0].dtype, layout)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        aten, kind, kwargs = torch.ops.aten, func.overloadpacket, kwargs or {}
        if kind is aten.clone:
            return self.new(args[0].shape, args[0].dtype, self.layout_of(args[0]))
        if kind is aten.cat:
            return self._join(*args, **kwargs)
        if kind is aten.stack:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            return self._join([part.unsqueeze(dim) for part in args[0]], dim)
        if str(kind) == "aten._unsafe_view":
            return args[0].view(args[1])
        if func.is_view or kind in (aten.empty, aten.empty_strided):
            return func(*args, **kwargs)
        raise RefusedError(f"the tensors in its files are computed from its weights, by {kind}")


def sources_of(layout: Layout) -> Iterator[str]:
    if isinstance(layout, str):
        yield layout
    else:
        for part in layout.get("join") or [layout["view"]]:
            yield from sources_of(part)


def trace(
    state: Mapping[str, Any], convert: Callable[[dict[str, Any]], Mapping[str, Any]]
) -> Weights:
    tracer = _Tracer()
    with torch.inference_mode(False), torch.no_grad():
        empty = {
            name: tracer.new(value.shape, value.dtype, name)
            for name, value in state.items()
            if isinstance(value, torch.Tensor)
        }
        with tracer:
            converted = convert(empty)
    return {name: (list(each.shape), tracer.layout_of(each)) for name, each in converted.items()}


def _renamed(layout: Layout, names: Mapping[str, str]) -> Layout:
    if isinstance(layout, str):
        return names[layout]
    if "view" in layout:
        return layout | {"view": _renamed(layout["view"], names)}
    return layout | {"join": [_renamed(part, names) for part in layout["join"]]}


def as_lines(weights: Weights, saved_names: Mapping[str, str]) -> bytes:
    """In the order of the saved names, in which an export reads fastest."""
    places = {name: place for place, name in enumerate(saved_names)}

    def place_of(name: str) -> tuple[int, int]:
        layout = weights[name][1]
        return places[next(sources_of(layout))], _offset_of(layout)

    lines = (
        [name, weights[name][0], _renamed(weights[name][1], saved_names)]
        for name in sorted(weights, key=place_of)
    )
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def _offset_of(layout: Layout) -> int:
    if isinstance(layout, str) or "view" not in layout:
        return 0
    return int(layout["offset"]) + _offset_of(layout["view"])
