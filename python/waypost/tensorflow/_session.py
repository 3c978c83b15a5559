"""A ``tf.compat.v1.Session``: the variables of its graph, under the names that a Saver uses.

No op is added to the graph, which may have been finalized.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from .. import _arrays
from .._containers import plan_same_names
from .._encode import Encoder
from .._kinds import Kind, Later
from .._nodes import Node, Stored, Tagged, untag
from .._restore import Restorer, Turn, describe
from .._variables import refuse_below
from ._graphs import hidden_state

STRINGS = "tensorflow.strings"
_ADVICE = "Feed its values through a placeholder, or use a stateless op seeded with the step"


@dataclass(frozen=True)
class Feed:
    """The tensor that a variable's initializer assigns to it. Feeding it sets the variable."""

    tensor: Any

    def blank(self) -> Any:
        zero = np.zeros((), self.tensor.dtype.as_numpy_dtype)
        return np.broadcast_to(zero, [size or 0 for size in self.tensor.shape])


def _variables(graph: Any) -> dict[str, Any]:
    keys = tf.compat.v1.GraphKeys
    return {
        variable.op.name: variable
        for key in (keys.GLOBAL_VARIABLES, keys.LOCAL_VARIABLES)
        for variable in graph.get_collection(key)
    }


def _feeds(variables: dict[str, Any]) -> dict[str, Feed]:
    return {name: Feed(variable.initializer.inputs[1]) for name, variable in variables.items()}


def _read(session: Any, variables: dict[str, Any]) -> dict[str, Any]:
    """None stands for a variable that is not initialized."""
    try:
        return dict(session.run(variables))
    except tf.errors.FailedPreconditionError:
        if len(variables) == 1:
            return dict.fromkeys(variables)
        return {name: _read(session, {name: each})[name] for name, each in variables.items()}


def encode_value(value: Any, walk: Encoder) -> Node:
    """For what TensorFlow gives out as NumPy."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    if array.dtype.hasobject:
        return Tagged(STRINGS, array.ravel().tolist(), array.shape)
    return Tagged("tensorflow", _arrays.view_of(array, 0, walk.placement))


@lru_cache(maxsize=1)
def _hidden_state(graph: Any, version: int) -> dict[str, str]:
    return hidden_state(graph, _variables(graph).values())


def _encode_session(session: Any, walk: Encoder) -> Node:
    variables = _variables(session.graph)
    if walk.is_target:
        return {name: encode_value(feed.blank(), walk) for name, feed in _feeds(variables).items()}
    for name, kind in _hidden_state(session.graph, session.graph.version).items():
        refuse_below(name, f"it is {kind}, whose state cannot be read. {_ADVICE}", walk)
    return {
        name: None if value is None else encode_value(value, walk)
        for name, value in _read(session, variables).items()
    }


def _restore_feed(feed: Feed, saved: Node, plan: Restorer) -> Later:
    stored, dtype, shape = untag(saved), feed.tensor.dtype, feed.tensor.shape
    if dtype == tf.string and getattr(saved, "tag", None) == STRINGS:
        return lambda: np.array(saved.value, object).reshape(saved.detail)
    fits = type(stored) is Stored and stored.dtype == dtype.name
    if fits and shape.is_compatible_with(stored.shape):
        return _arrays.read_once(stored, plan)
    if saved is not None:
        plan.problem(f"is {describe(saved)} in the checkpoint, but {dtype.name}{list(shape)} here")
    return lambda: feed


def _restore_session(session: Any, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    variables = _variables(session.graph)
    feeds = _feeds(variables)
    laters = plan_same_names(feeds, saved, plan)

    def assign() -> None:
        values = {name: later() for name, later in laters.items()}
        waiting = {name for name, value in values.items() if value is not feeds[name]}
        # Variables may share an initial value, which one run can feed only once.
        while names := {feeds[name].tensor: name for name in waiting}:
            initializers = [variables[name].initializer for name in names.values()]
            session.run(initializers, {tensor: values[name] for tensor, name in names.items()})
            waiting -= set(names.values())

    plan.then(Turn.MODULES, assign)
    return lambda: session


KINDS: list[tuple[Any, Kind]] = [
    (
        (tf.compat.v1.Session, tf.compat.v1.InteractiveSession),
        Kind(_encode_session, _restore_session),
    ),
    (Feed, Kind(lambda feed, walk: walk.refuse("it has no value"), _restore_feed)),
]
