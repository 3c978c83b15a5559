"""Finds the ``zip`` or ``itertools.cycle`` that holds an iterator, which nothing else tells.

It looks through all objects, so a loader asks only at an epoch's start, and only with a reason.
"""

import gc
import itertools
from typing import Any


def _unwrapped(iterator: Any) -> Any:
    while type(iterator) is enumerate:
        iterator = iterator.__reduce__()[1][0]
    return iterator


def holders_of(iterator: Any) -> tuple[list[Any], bool]:
    """The iterators that are zipped with this one, and whether an ``itertools.cycle`` has it."""
    zipped, cycled = [], False
    for holder in [each for each in gc.get_objects() if type(each) in (zip, itertools.cycle)]:
        if type(holder) is zip:
            members = list(map(_unwrapped, holder.__reduce__()[1]))
            if any(member is iterator for member in members):
                zipped += [member for member in members if member is not iterator]
        else:
            cycled |= any(part is iterator for part in gc.get_referents(holder))
    return zipped, cycled
