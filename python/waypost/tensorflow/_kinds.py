"""TensorFlow's kinds of state. Its optimizers and layers are Keras's."""

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _arrays, _kinds
from .._containers import plan_same_names
from .._encode import Encoder
from .._kinds import Framework, Kind, Later
from .._nodes import Node, Stored, Tagged, untag
from .._restore import Restorer, Turn, describe
from .._variables import plan_assignment
from . import _session
from ._internals import capture_globals, restore_globals, unsaved_globals, watch_steps
from ._session import STRINGS, encode_value

_GENERATOR = "tensorflow.Generator"


def _encode_tensor(value: Any, walk: Encoder) -> Node:
    if not tf.executing_eagerly() or tf.is_symbolic_tensor(value):
        walk.refuse("it belongs to a graph", "Save outside tf.function, or list its Session.")
    if not value.dtype.is_numpy_compatible or value.dtype.is_quantized:
        walk.refuse(f"its dtype is {value.dtype.name}")
    tensor = tf.convert_to_tensor(value)
    # On the CPU, this array is a view of the variable's own buffer.
    return encode_value(tensor.numpy() if tensor.dtype == tf.string else np.asarray(tensor), walk)


def _build_tensor(saved: Node, plan: Restorer, device: str | None = None) -> Later:
    if type(untag(saved)) is not Stored:
        return plan.build(untag(saved))
    host = _arrays.read_once(untag(saved), plan)
    plan.replaced_arrays += 1

    @cache
    def make() -> Any:
        with tf.device(device):
            return tf.identity(host())

    return make


def _build_strings(saved: Tagged, plan: Restorer) -> Later:
    return lambda: tf.constant(saved.value, tf.string, saved.detail)


def _restore_tensor(live: Any, saved: Node, plan: Restorer) -> Later:
    stored = untag(saved)
    if live.dtype == tf.string:
        return plan.build(saved)
    if type(stored) is not Stored:
        return plan.instead_of_tensor(saved)
    plan.fits(stored, live.dtype.name, tuple(live.shape))
    return _build_tensor(saved, plan, live.device)


def _restore_variable(live: Any, saved: Node, plan: Restorer) -> Later:
    if live.dtype == tf.string and plan.in_place and getattr(saved, "tag", None) == STRINGS:
        strings = plan.build(saved)
        plan.then(Turn.MODULES, lambda: live.assign(strings()))
        return lambda: live
    # A variable may leave dimensions open, and then takes whatever size was saved.
    shape = getattr(untag(saved), "shape", ())
    if not live.shape.is_compatible_with(shape):
        shape = tuple(tf.shape(live).numpy().tolist())
    return plan_assignment(live, live.dtype.name, shape, saved, plan)


def _algorithm(generator: Any) -> int:
    return int(getattr(generator.algorithm, "value", generator.algorithm))


def _encode_generator(generator: Any, walk: Encoder) -> Node:
    return Tagged(_GENERATOR, untag(walk.encode(generator.state)), _algorithm(generator))


def _build_generator(saved: Tagged, plan: Restorer) -> Later:
    state = plan.build(saved.value)
    return lambda: tf.random.Generator.from_state(state(), saved.detail)


def _restore_generator(live: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    if type(saved) is Tagged and (saved.tag, saved.detail) == (_GENERATOR, _algorithm(live)):
        _restore_variable(live.state, saved.value, plan)
    else:
        plan.problem(f"is {describe(saved)} in the checkpoint, but another generator here")
    return lambda: live


def _parts(owner: object, seen: set[int], prefix: str = "") -> dict[str, Any]:
    """What holds state within a module, by the path of attributes that first reaches it."""
    parts = {}
    for name, child in sorted(tf.train.TrackableView.children(owner).items()):
        if id(child) in seen or (name == "save_counter" and isinstance(owner, tf.train.Checkpoint)):
            continue
        seen.add(id(child))
        cls: type = type(child)
        kind = _kinds.kind_of(cls)
        if kind and kind is not _MODULE and not isinstance(child, dict | list | tuple):
            parts[prefix + name] = child
        else:
            parts |= _parts(child, seen, f"{prefix}{name}/")
    return parts


def _encode_module(module: object, walk: Encoder) -> Node:
    return walk.items(_parts(module, {id(module)}).items())


def _restore_module(live: object, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    parts = _parts(live, {id(live)})
    if not parts and untag(saved):
        plan.problem("has no variables yet. Call it once on a batch before restoring")
    else:
        plan_same_names(parts, saved, plan)
    return lambda: live


_MODULE = Kind(_encode_module, _restore_module)


def _refusal(cause: str, advice: str) -> Kind:
    return Kind(lambda _, walk: walk.refuse(cause, advice))


@cache
def _table() -> list[tuple[Any, Kind]]:
    lookup = tf.lookup.experimental
    return [
        (tf.Variable, Kind(_encode_tensor, _restore_variable)),
        (tf.Tensor, Kind(_encode_tensor, _restore_tensor)),
        (tf.random.Generator, Kind(_encode_generator, _restore_generator)),
        ((tf.Module, tf.train.Checkpoint), _MODULE),
        (
            (tf.data.Dataset, tf.data.Iterator),
            _refusal("tf.data has no position to read", "Use waypost.data.DataLoader."),
        ),
        (
            (lookup.MutableHashTable, lookup.DenseHashTable),
            _refusal("it is a mutable lookup table", "Keep the result of its export() instead."),
        ),
        (
            tf.compat.v1.train.Optimizer,
            _refusal(
                "its slots cannot be made before a step",
                "Use tf.keras.optimizers, or list only the Session.",
            ),
        ),
        *_session.KINDS,
    ]


def kind_of(cls: type) -> Kind | None:
    # Spares the programs in which some library merely imported TensorFlow.
    if not any("tensorflow." in base.__module__ for base in cls.__mro__):
        return None
    return next((kind for bases, kind in _table() if issubclass(cls, bases)), None)


FRAMEWORK = Framework(
    kind_of,
    {
        "tensorflow": _build_tensor,
        STRINGS: _build_strings,
        _GENERATOR: _build_generator,
    },
    capture_globals=capture_globals,
    restore_globals=restore_globals,
    unsaved_globals=unsaved_globals,
    watch_steps=watch_steps,
)
