"""Keras's private names. Tested with 3.0, 3.6 and 3.16."""

from typing import Any

from keras.src import backend
from keras.src.backend.common import global_state
from keras.src.trainers.data_adapters import get_data_adapter

# In early releases keras.Variable is only a subclass of this, which a layer's weights are not of.
Variable = backend.Variable

_GLOBAL_SEEDS = "global_seed_generator"

# What Keras's own callbacks remember. Their other attributes are settings, or are set up lazily.
CALLBACK_MEMORY = (
    "best",
    "best_epoch",
    "best_weights",
    "cooldown_counter",
    "epoch",
    "history",
    "stopped_epoch",
    "wait",
    "_batches_seen_since_last_saving",
    "_ema_weights_in_model",
    "_last_batch_seen",
)


def trained_by(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_trainable_variables", []))


def global_seeds() -> Any:
    """The generator of ``keras.random`` calls with no seed, or None before the first."""
    return global_state.get_global_attribute(_GLOBAL_SEEDS)


def set_global_seeds(generator: Any) -> None:
    global_state.set_global_attribute(_GLOBAL_SEEDS, generator)


def first_batch(x: Any, **arguments: Any) -> Any:
    """As ``fit`` would check, convert and weigh it, given these of its arguments."""
    return next(iter(get_data_adapter(x, **arguments).get_numpy_iterator()))


def compiled_metrics(model: Any) -> Any:
    """As they were passed to ``compile``. Their objects are made only for the first batch."""
    names = ("_user_metrics", "_user_weighted_metrics")
    return [getattr(model._compile_metrics, name, None) for name in names]


def metric_mode(metric: Any) -> str | None:
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def monitor_mode(callback: Any) -> str | None:
    """The direction that a callback has settled on for its ``monitor``."""
    if not hasattr(callback, "_set_monitor_op") or callback.monitor_op is None:
        return None
    return "max" if callback.monitor_op(1, 0) else "min"


def settle_monitor(callback: Any, mode: str) -> None:
    """Left to itself, a callback does this at its first epoch's end, and may forget its best."""
    if hasattr(callback, "_set_monitor_op") and callback.monitor_op is None:
        callback.mode = mode if callback.mode == "auto" else callback.mode
        callback._set_monitor_op()


def layers_of(layer: Any) -> list[Any]:
    """Itself, and all that are within it."""
    return list(layer._flatten_layers())


def trainable_flags(layer: Any) -> tuple[bool, tuple[int, ...]]:
    """Its own flag, and which of its own weights have the other."""
    weights = enumerate(layer._trainable_variables)
    return layer.trainable, tuple(at for at, each in weights if each.trainable != layer.trainable)


def set_trainable_flags(layer: Any, trainable: bool, exceptions: tuple[int, ...]) -> None:
    layer._trainable = trainable
    for at, weight in enumerate(layer._trainable_variables):
        weight.trainable = trainable != (at in exceptions)


def learning_rate(optimizer: Any) -> Any:
    """The variable, the schedule or the function, and not its present value."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
