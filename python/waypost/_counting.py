"""Seeing that a script counts by ``range``, which no rollback can move."""

import dis
import sys
from functools import lru_cache
from types import CodeType

_NAMES = {"range", "trange"}


@lru_cache(maxsize=64)
def _lines_with_range(code: CodeType) -> set[int | None]:
    return {
        each.positions.lineno
        for each in dis.get_instructions(code)
        if each.positions and each.opcode in dis.hasname and each.argval in _NAMES
    }


def is_asked_for_range(depth: int = 1) -> bool:
    """Whether the property, so many calls up, is read in a line such as ``range(run.step, n)``."""
    frame = sys._getframe(depth).f_back
    return (
        frame is not None
        and not _NAMES.isdisjoint(frame.f_code.co_names)
        and frame.f_lineno in _lines_with_range(frame.f_code)
    )
