"""Rename rules on their way to the C matcher, and its answers on their way back."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from ._errors import UsageError
from ._nodes import Node
from ._options import PathLike


@dataclass(frozen=True)
class Rule:
    """Stands in for the new name in ``rename``, to transpose or cast as well."""

    __module__ = "waypost"

    to: str | None = None
    """The new name. None keeps the name, or leaves it to another rule."""
    _: KW_ONLY
    transpose: bool = False
    """Swaps the last two dimensions."""
    permute: Sequence[int] | None = None
    """Reorders the dimensions, as ``torch.permute`` does."""
    cast: Any = False
    """True for the target's dtype, or a dtype or its name."""


Pattern: TypeAlias = str | re.Pattern[str]
Patterns: TypeAlias = Pattern | Iterable[Pattern]
Rename: TypeAlias = Mapping[Any, str | Rule] | Iterable[tuple[Pattern, str | Rule]] | PathLike
Steps: TypeAlias = list[object]
"""What the extension builds its rules from."""

_SUBTREE, _ONLY, _SKIP = range(3)


def _pattern(option: str, pattern: object) -> str:
    if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
        flags = {"i": re.IGNORECASE, "x": re.VERBOSE}
        modes = "".join(f"(?{letter})" for letter, flag in flags.items() if pattern.flags & flag)
        return f"re:{modes}{pattern.pattern}"
    if not isinstance(pattern, str) or "\0" in pattern:
        raise UsageError(f"{option} takes names or patterns as text, not {pattern!r}.")
    return pattern


def _dtype_name(cast: Any) -> str | None:
    if cast is None or isinstance(cast, bool):
        return None
    name = np.dtype(cast).name if isinstance(cast, type) else str(cast).removeprefix("torch.")
    if not _native.is_dtype(name):
        raise UsageError(f'cast takes True or a dtype such as "bfloat16", not {cast!r}.')
    return name


def _rule_step(item: Any) -> object:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise UsageError(f"rename takes pairs of an old and a new name, not {item!r}.")
    pattern, rule = _pattern("rename", item[0]), item[1]
    rule = Rule(rule) if isinstance(rule, str) else rule
    if not (isinstance(rule, Rule) and isinstance(rule.to, str | None)):
        raise UsageError(
            f"rename maps {pattern} to {rule!r}, which is no name and no waypost.Rule. "
            "To leave a tensor out, use skip."
        )
    try:
        axes = None if rule.permute is None else bytes(list(rule.permute))
    except (TypeError, ValueError):
        raise UsageError(f"permute takes axes from 0 up, not {rule.permute!r}.") from None
    return pattern, rule.to, rule.transpose, axes, rule.cast is True, _dtype_name(rule.cast)


def rule_steps(
    rename: Rename | None,
    subtree: str | None = None,
    only: Patterns | None = None,
    skip: Patterns | None = None,
) -> Steps:
    steps: Steps = []
    if isinstance(rename, str | os.PathLike):
        file = os.path.expanduser(rename)
        if isinstance(rename, str) and "=" in rename and not os.path.exists(file):
            raise UsageError(f"rename takes a dict or the path of a rule file, not {rename!r}.")
        steps.append(os.fsencode(file))
    elif isinstance(rename, Iterable):
        steps += map(_rule_step, rename.items() if isinstance(rename, Mapping) else rename)
    elif rename is not None:
        raise UsageError(f"rename takes a dict or the path of a rule file, not {rename!r}.")
    if subtree is not None:
        steps.append((_SUBTREE, _pattern("subtree", subtree)))
    for kind, option, given in ((_ONLY, "only", only), (_SKIP, "skip", skip)):
        several = isinstance(given, Iterable) and not isinstance(given, str)
        patterns: list[Any] = [] if given is None else list(given) if several else [given]  # type: ignore[arg-type]
        if kind == _ONLY and given is not None and not patterns:
            raise UsageError("only is empty, so nothing would load.")
        steps += [(kind, _pattern(option, pattern)) for pattern in patterns]
    return steps


def select(patterns: Iterable[Any], entries: Iterable[Any]) -> list[Any]:
    """The entries that patterns stand for. An entry's own name stands for it alone."""
    given, known = list(patterns), list(entries)
    others = [each for each in given if each not in known and isinstance(each, str | re.Pattern)]
    steps = rule_steps(None, only=others) if others else []
    return [each for each in known if each in given or (steps and passes(steps, str(each)))]


def passes(filters: Steps, name: str) -> bool:
    """A key can be any text, but the matcher takes UTF-8 with no NUL."""
    return _native.selects(filters, name.encode(errors="replace").decode().replace("\0", "?"))


class Outcome(IntEnum):
    """As wp_outcome."""

    LOADED = 0
    SKIPPED = 1
    UNUSED = 2
    MISSING = 3
    MISMATCHED = 4


class Pair(NamedTuple):
    """As wp_pair, but a tied target has the source of the pair that fills it."""

    outcome: int
    source_name: str
    target_name: str
    source: Node
    target: Node
    axes: bytes | None
    dtype: str | None
    cast: bool


class Match(NamedTuple):
    pairs: list[Pair]
    table: str
    proposal: str | None
    refusal: str | None
    proposed_steps: list[tuple[Any, ...]]


def is_filter(step: tuple[Any, ...]) -> bool:
    return len(step) == 2


def match(
    source: _native.Reader,
    target: _native.Reader | None,
    steps: Steps,
    strict: bool | None = None,
    *,
    endings: bool = False,
) -> Match:
    """With ``strict`` None, only the rules themselves can be refused."""
    pairs, table, proposal, refusal, proposed = _native.match(
        source, target, steps, strict, endings
    )
    return Match([Pair(*pair) for pair in pairs], table, proposal, refusal, proposed)
