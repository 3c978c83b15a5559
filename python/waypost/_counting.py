"""Seeing that a script counts by ``range``, which no rollback or resume can move."""

import dis
import itertools
import sys
from functools import lru_cache
from types import CodeType, FrameType

_NAMES = {"range", "trange"}
_FILLERS = {"PUSH_NULL", "EXTENDED_ARG"}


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


@lru_cache(maxsize=64)
def _range_loops(code: CodeType) -> list[tuple[range, str, int]]:
    """Each ``for`` over a range: its instructions, its variable, and 1 for ``range(1, n)`` or 0."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    loops, first, line = [], 0, None
    for step, following in itertools.pairwise(steps):
        here = step.positions and step.positions.lineno
        if step.opcode in dis.hasname and step.argval in _NAMES:
            first, line = int(following.argval == 1), here
        elif step.opname == "FOR_ITER" and here == line and following.opname.startswith("STORE"):
            name = following.argval[0] if isinstance(following.argval, tuple) else following.argval
            loops.append((range(step.offset, step.argval), name, first))
    return loops


def loops_at_their_start() -> set[tuple[str, int, int]]:
    """The loops around the caller that count from 0 or 1, and are in their first round. Each is
    given by its file, its function's line and its first instruction."""
    found = set()
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        for span, name, first in () if _NAMES.isdisjoint(code.co_names) else _range_loops(code):
            count = frame.f_locals.get(name) if frame.f_lasti in span else None
            if type(count) is int and count == first:
                found.add((code.co_filename, code.co_firstlineno, span.start))
        frame = frame.f_back
    return found
