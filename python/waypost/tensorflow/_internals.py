"""TensorFlow's private names. Tested with 2.18 and 2.22."""

from collections import Counter
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import random_ops

from .._nodes import Node
from ._graphs import random_op_in

# Since the last run opened: each function's random op, and the eager draws by their own seeds.
_called: dict[bytes, str | None] = {}
_seeded: Counter[int] = Counter()


def _call_function(call: Any, live: Any, name: bytes, *args: Any, **named: Any) -> Any:
    if name not in _called:
        _called[name] = None
        with suppress(tf.errors.NotFoundError):
            _called[name] = random_op_in(name.decode(), live.get_function_def)
    return call(name, *args, **named)


def _get_seed(seed: Any) -> Any:
    if seed is not None and context.executing_eagerly():
        _seeded[int(seed)] += 1
    return random_seed.get_seed(seed)


@cache
def _watch(live: Any) -> None:
    live.call_function = partial(_call_function, live.call_function, live)
    random_ops.random_seed = SimpleNamespace(get_seed=_get_seed)


def watch_steps() -> None:
    _called.clear()
    _seeded.clear()
    _watch(context.context())


def unsaved_globals() -> dict[str, str]:
    """A kernel keeps a count of its draws, and a resume would start that again."""
    ops = [f"{op} in a tf.function" for op in list(_called.values()) if op]
    ops += [f"an op with seed={seed}" for seed, draws in list(_seeded.items()) if draws > 1]
    advice = "whose state cannot be read. Use a tf.random.Generator in the state, or keras.random"
    return {"random_ops": f"training draws from {ops[0]}, {advice}"} if ops else {}


def capture_globals() -> dict[str, Node]:
    """After ``tf.random.set_seed``, each eager random op draws its seed from a Python generator."""
    seed = context.global_seed()
    return {} if seed is None else {"tensorflow": (int(seed), context.context()._rng.getstate())}


def restore_globals(states: dict[str, Node]) -> None:
    if "tensorflow" in states:
        seed, generator = states["tensorflow"]
        context.set_global_seed(seed)
        context.context()._rng.setstate(generator)
