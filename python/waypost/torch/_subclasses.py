"""Tensor subclasses. One that tells its parts is saved as those, and any other as its values."""

from typing import Any

import torch

from .._encode import Encoder
from .._kinds import Later, class_name
from .._nodes import Node, Tagged, View, holds_tensor
from .._restore import Restorer
from . import _devices

PARTS, VALUES = "torch.parts", "torch.subclass"


def has_parts(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _parts(tensor: Any) -> tuple[dict[str, Any], Any]:
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def encode_parts(tensor: torch.Tensor, walk: Encoder) -> Node:
    parts, context = _parts(tensor)
    detail = (class_name(type(tensor)), tuple(tensor.shape), tensor.stride())
    return Tagged(PARTS, walk.items({**parts, "(context)": context}.items()), detail)


def encode_values(tensor: torch.Tensor, view: View, walk: Encoder) -> Node:
    if holds_tensor(attributes := walk.encode(vars(tensor))):
        walk.refuse("it is a tensor that holds others", "Give its class __tensor_flatten__.")
    device = _devices.label(tensor.device, walk)
    return Tagged(VALUES, view, (class_name(type(tensor)), attributes, *filter(None, [device])))


def is_in_parts(saved: Node) -> bool:
    return type(saved) is Tagged and saved.tag == PARTS


def _class_of(saved: Tagged, plan: Restorer) -> Any:
    """``load`` does without a class that the program has not imported."""
    cls = plan.find_class(saved.detail[0])
    if cls and issubclass(cls, torch.Tensor):
        return cls
    if plan.root is not None:
        plan.problem(f"is a {saved.detail[0]}, whose module must be imported before the run opens")
    return None


def with_class(values: Later, saved: Node, plan: Restorer) -> Later:
    if not (type(saved) is Tagged and saved.tag == VALUES and (cls := _class_of(saved, plan))):
        return values
    attributes = plan.build(saved.detail[1])

    def finish() -> Any:
        tensor = values().as_subclass(cls)
        vars(tensor).update(attributes())
        return tensor

    return finish


def build_parts(saved: Tagged, plan: Restorer, device: torch.device | None = None) -> Later:
    (_, shape, strides), later, cls = saved.detail, plan.build(saved.value), _class_of(saved, plan)

    def finish() -> Any:
        parts = later()
        context = parts.pop("(context)")
        parts = {key: part.to(device or part.device) for key, part in parts.items()}
        return cls.__tensor_unflatten__(parts, context, torch.Size(shape), strides)

    return finish if cls else later


def restore_parts(live: torch.Tensor, saved: Tagged, plan: Restorer) -> Later:
    if not plan.in_place or (class_name(type(live)), tuple(live.shape)) != saved.detail[:2]:
        return build_parts(saved, plan, live.device)
    for name, part in _parts(live)[0].items():
        if name in saved.value:
            plan.child(name, part, saved.value[name])
        else:
            plan.problem("is not in the checkpoint", name)
    return lambda: live
