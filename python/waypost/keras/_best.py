"""Gives each bare name in ``keep_best`` the direction that Keras knows for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras

from .._options import Best, Mode, with_directions
from . import _internals
from ._arrays import leaves


def _metric_modes(model: Any) -> Iterator[tuple[str, str | None]]:
    yield "loss", "min"
    for given in leaves([_internals.compiled_metrics(model), model.metrics]):
        if given in ("accuracy", "acc"):
            yield given, "max"
            continue
        metric = keras.metrics.get(given)
        if not isinstance(metric, keras.Metric):
            metric = keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", None))
        yield given if isinstance(given, str) else metric.name, _internals.metric_mode(metric)


def _mode(name: str, model: Any, callbacks: Sequence[Any]) -> Any:
    for callback in callbacks:
        mode = getattr(callback, "mode", None)
        if getattr(callback, "monitor", None) == name and mode in ("min", "max"):
            return mode
    # Keras puts val_, weighted_ and an output's name in front of a metric's own.
    known = [(own, mode) for own, mode in _metric_modes(model) if mode]
    modes = {own: mode for own, mode in known if f"_{name}".endswith(f"_{own}")}
    return modes[max(modes, key=len)] if modes else None


def with_modes(keep_best: Any, model: Any, callbacks: Sequence[Any]) -> list[Best]:
    """A rule whose direction nobody knows stays without one."""
    rules = with_directions(keep_best, {})
    return [replace(rule, mode=rule.mode or _mode(rule.metric, model, callbacks)) for rule in rules]


def both_ways(rules: list[Best]) -> list[Best]:
    """Loses nothing, whichever direction such a rule turns out to have."""
    modes: list[Mode] = ["min", "max"]
    return [
        replace(rule, mode=each) for rule in rules for each in modes if rule.mode in (each, None)
    ]
