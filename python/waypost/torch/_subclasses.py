"""Tensor subclasses, as the plain tensors that they are made of."""

from typing import Any

import torch

from .._encode import Encoder
from .._kinds import Later, class_name
from .._nodes import Node, Tagged
from .._restore import Restorer

TAG = "torch.subclass"


def has_parts(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _parts(tensor: Any) -> tuple[dict[str, Any], Any]:
    if not has_parts(tensor):
        return {"data": tensor.detach().as_subclass(torch.Tensor)}, dict(vars(tensor))
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def encode(tensor: torch.Tensor, walk: Encoder) -> Node:
    parts, context = _parts(tensor)
    detail = (class_name(type(tensor)), tuple(tensor.shape), tensor.stride())
    return Tagged(TAG, walk.items({**parts, "(context)": context}.items()), detail)


def is_saved(saved: Node) -> bool:
    return type(saved) is Tagged and saved.tag == TAG


def build(saved: Tagged, plan: Restorer, device: torch.device | None = None) -> Later:
    """``load`` gives the parts of one whose class the program has not imported."""
    (name, shape, strides), later = saved.detail, plan.build(saved.value)
    cls: Any = plan.find_class(name)
    if cls is None or not issubclass(cls, torch.Tensor):
        if plan.root is not None:
            plan.problem(f"is a {name}, whose module must be imported before the run opens")
        return later

    def finish() -> Any:
        parts = later()
        context = parts.pop("(context)")
        parts = {key: part.to(device or part.device) for key, part in parts.items()}
        if has_parts(cls):
            return cls.__tensor_unflatten__(parts, context, torch.Size(shape), strides)
        tensor = parts["data"].as_subclass(cls)
        vars(tensor).update(context)
        return tensor

    return finish


def restore(live: torch.Tensor, saved: Tagged, plan: Restorer) -> Later:
    if not plan.in_place or (class_name(type(live)), tuple(live.shape)) != saved.detail[:2]:
        return build(saved, plan, live.device)
    for name, part in _parts(live)[0].items():
        if name in saved.value:
            plan.child(name, part, saved.value[name])
        else:
            plan.problem("is not in the checkpoint", name)
    return lambda: live
