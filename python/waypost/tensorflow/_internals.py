"""TensorFlow's private names. Tested with 2.18 and 2.22."""

from tensorflow.python.eager import context

from .._nodes import Node


def capture_globals() -> dict[str, Node]:
    """After ``tf.random.set_seed``, each eager random op draws its seed from a Python generator."""
    seed = context.global_seed()
    return {} if seed is None else {"tensorflow": (int(seed), context.context()._rng.getstate())}


def restore_globals(states: dict[str, Node]) -> None:
    if "tensorflow" in states:
        seed, generator = states["tensorflow"]
        context.set_global_seed(seed)
        context.context()._rng.setstate(generator)
