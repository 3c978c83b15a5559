"""JAX's kinds of state."""

from collections import OrderedDict, defaultdict
from typing import Any

import jax

from .._kinds import Framework, Kind, Reading, Role
from . import _arrays, _trees

_PYTHON_CONTAINERS = (dict, list, tuple, OrderedDict, defaultdict, type(None))


def _is_registered(cls: type) -> bool:
    is_namedtuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    if cls in _PYTHON_CONTAINERS or is_namedtuple or hasattr(cls, "load_state_dict"):
        return False
    # Every class is asked about here, also where another library has imported an older JAX.
    return hasattr(jax.tree_util, "is_tree_node") and bool(jax.tree_util.is_tree_node(cls))


def kind_of(cls: type) -> Kind | None:
    if issubclass(cls, jax.core.Tracer):
        return Kind(lambda _, walk: walk.refuse("it is being traced", "Save outside jax.jit."))
    if issubclass(cls, getattr(jax, "Ref", ())):
        return Kind(lambda ref, walk: walk.encode(ref[...]), _arrays.restore_ref)
    if issubclass(cls, jax.Array):
        return Kind(_arrays.encode, _arrays.restore, Role.DATA)
    if issubclass(cls, jax.ShapeDtypeStruct):
        return Kind(_arrays.encode_template, _arrays.restore)
    return Kind(_trees.encode, _trees.restore, Role.DATA) if _is_registered(cls) else None


def _take_scalar(value: Any) -> float | Reading:
    def read() -> float:
        return float(value.item())

    on_host = all(device.platform == "cpu" for device in value.devices())
    return read() if on_host and value.is_ready() else read


FRAMEWORK = Framework(
    kind_of,
    {"jax": _arrays.build, "jax.key": _arrays.build},
    scalar_reader=lambda cls: _take_scalar if issubclass(cls, jax.Array) else None,
)
