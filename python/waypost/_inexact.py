"""``inexact=``: the entries and attributes that need not come back exactly."""

from collections.abc import Iterable
from functools import lru_cache

from ._options import names
from ._rules import passes, rule_steps


@lru_cache(maxsize=1 << 16)
def _covers(patterns: tuple[str, ...], path: str) -> bool:
    """An attribute may be written after a dot or after a slash."""
    slashed = [each if each.startswith("re:") else each.replace(".", "/") for each in patterns]
    steps = rule_steps(None, only=slashed)
    return any(passes(steps, each) for each in {path, path.replace(".", "/")})


class Inexact:
    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        self.patterns = names("inexact", patterns)
        self.covers("")  # refuses a wrong pattern before training

    def covers(self, path: str) -> bool:
        """Whether a pattern names this path, such as ``data`` or ``model/head``, or a parent."""
        return bool(self.patterns) and _covers(tuple(self.patterns), path)
