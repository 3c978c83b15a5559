"""Builds a model again that ``fit`` or a first call built, so that a checkpoint fits into it."""

import json
from typing import Any
from weakref import WeakKeyDictionary

import keras

from ._arrays import map_leaves

_inputs: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def note_inputs(model: Any, x: Any) -> None:
    """Keras itself keeps no dtypes, and does not call a model that has a ``build`` of its own."""

    def describe(array: Any) -> str:
        dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
        return json.dumps([dtype, array.shape])

    _inputs[model] = map_leaves(describe, x)


def recipe(layer: Any) -> str:
    return json.dumps([_inputs.get(layer), layer.get_build_config()], default=lambda _: None)


def build(layer: Any, recipe: str) -> None:
    def zeros(text: str) -> Any:
        dtype, shape = json.loads(text)
        return keras.ops.zeros(shape, dtype)

    inputs, config = json.loads(recipe)
    if inputs:
        layer(map_leaves(zeros, inputs))
    elif config and not layer.built:
        layer.build_from_config(config)
