"""Turns the arguments that users write into the plain numbers that C takes."""

import math
import operator
import os
import re
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, TypeAlias

from . import _native
from ._errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]
Duration: TypeAlias = float | str | timedelta
Mode: TypeAlias = Literal["min", "max"]


def _is_metric_name(name: object) -> bool:
    """Text that C can hold: not empty, and with no NUL or lone surrogate."""
    return isinstance(name, str) and bool(re.fullmatch("[^\0\ud800-\udfff]+", name))


@dataclass(frozen=True)
class Best:
    """A rule that keeps the ``n`` checkpoints with the lowest, or highest, value of a metric."""

    __module__ = "waypost"

    metric: str
    n: int = 1
    mode: Mode | None = None
    """Left out, it is the trainer's own direction for that metric, or else "min"."""

    def __post_init__(self) -> None:
        if not _is_metric_name(self.metric):
            raise UsageError(f"Best needs the name of a metric, not {self.metric!r}.")
        if self.mode not in ("min", "max", None):
            raise UsageError(f'The mode of Best is "min" or "max", not {self.mode!r}.')
        if not count("The n of Best", self.n):
            raise UsageError("The n of Best must be a whole number.")


def count(name: str, value: int | None, lowest: int = 1) -> int:
    """None becomes 0, which C reads as unset."""
    if value is None:
        return 0
    whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not whole or not lowest <= operator.index(value) < 2**63:
        raise UsageError(f"{name} must be a whole number, {lowest} or more, not {value!r}.")
    return operator.index(value)


def duration_ns(name: str, value: Duration | None) -> int:
    if value is None:
        return 0
    if isinstance(value, str):
        try:
            seconds: object = _native.parse_duration(value) / 1e9
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    else:
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < 9e9:
        raise UsageError(
            f'{name} must be a time above zero: seconds, a timedelta or text such as "10m", '
            f"not {value!r}."
        )
    return math.ceil(float(seconds) * 1e9)


def mirror_interval(value: int | str | timedelta | None, mirror: object) -> tuple[int, int]:
    """In commits, or else in nanoseconds. A bare number could be either, unless it is whole."""
    if value is None:
        return 0, 0
    if mirror is None:
        raise UsageError("mirror_every needs a mirror, and the run has none. Pass mirror= too.")
    if isinstance(value, timedelta) or (isinstance(value, str) and value.strip()[-1:].isalpha()):
        return 0, duration_ns("mirror_every", value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(
            "mirror_every takes a whole number of checkpoints, such as 6, or a time with its unit, "
            f'such as "1h", not {value!r}.'
        )
    return count("mirror_every", value), 0  # type: ignore[arg-type]


def switch(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def fraction(name: str, value: float | None) -> float:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < 1):
        raise UsageError(f"{name} must be a fraction between 0 and 1, such as 0.01, not {value!r}.")
    return float(value or 0)


def size_bytes(name: str, value: int | str | None) -> int:
    return count(name, _native.parse_size(value) if isinstance(value, str) else value)


def with_directions(
    value: str | Best | Iterable[str | Best] | None, directions: Mapping[str, Mode]
) -> list[Best]:
    """The rules of ``keep_best``. One with no mode takes a trainer's direction for its metric."""
    many = isinstance(value, Iterable) and not isinstance(value, str)
    given: list[Any] = [] if value is None else list(value) if many else [value]  # type: ignore[arg-type]
    if len(given) > 1 and (mode := next((m for m in ("min", "max") if m in given[1:]), None)):
        raise UsageError(
            f"keep_best takes a list of rules, so {mode!r} would be a metric of its own. "
            f"Write waypost.Best({given[0]!r}, mode={mode!r})."
        )
    rules = [rule if isinstance(rule, Best) else Best(rule) for rule in given]
    return [replace(rule, mode=rule.mode or directions.get(rule.metric)) for rule in rules]


def best_rules(value: str | Best | Iterable[str | Best] | None) -> list[tuple[str, int, bool]]:
    rules = with_directions(value, {})
    for rule in rules:
        if not rule.mode and _native.metric_prefers_high(rule.metric):
            raise UsageError(
                f"Higher seems better for {rule.metric!r}, but keep_best would keep the lowest. "
                f'Write keep_best=waypost.Best({rule.metric!r}, mode="max"), or mode="min".'
            )
    return [(rule.metric, rule.n, rule.mode == "max") for rule in rules]


def signal_numbers(value: bool | int | Iterable[int]) -> bytes:
    if value is None or isinstance(value, bool):
        return bytes([signal.SIGTERM, signal.SIGUSR1] if value else [])
    try:
        return bytes(list(value) if isinstance(value, Iterable) else [value])
    except (TypeError, ValueError):
        raise UsageError(
            f"signals takes True, False or a list such as [signal.SIGUSR2], not {value!r}."
        ) from None


def path(name: str, value: PathLike) -> bytes:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not a {type(value).__name__}.")
    return os.fsencode(os.path.expanduser(value))


def names(name: str, value: str | Iterable[str] | None) -> list[str]:
    if not isinstance(value, Iterable | None):
        raise UsageError(f"{name} takes the name of an entry, or a list of them, not {value!r}.")
    return [value] if isinstance(value, str) else list(value or [])


def entry_patterns(name: str, value: str | Iterable[str] | None) -> list[str]:
    patterns = names(name, value)
    if value is not None and not (patterns and all(map(_is_metric_name, patterns))):
        raise UsageError(f"{name} takes the name of an entry, or a list of them, not {value!r}.")
    return patterns


def metric_pairs(metrics: Mapping[str, Any]) -> list[tuple[str, float]]:
    pairs = []
    for name, value in metrics.items():
        if not _is_metric_name(name):
            raise UsageError(
                f"A metric's name must be text, in UTF-8 and with no NUL, not {name!r}."
            )
        try:
            if value is not None:
                pairs.append((name, float(value.item() if hasattr(value, "item") else value)))
        except Exception as error:
            raise UsageError(f"The metric {name} must be a single number: {error}.") from None
    return pairs
