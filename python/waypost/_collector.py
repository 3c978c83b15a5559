"""Keeps Python's cycle collector out of saves and restores.

Each makes a few objects for each tensor, and keeps them to its end. Left on, the collector would
walk the program's whole heap again and again while they pile up.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


@contextmanager
def paused() -> Iterator[None]:
    global _paused
    if not gc.isenabled():
        yield
        return
    _paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


# A loader's state_dict may start its workers, which would never collect.
os.register_at_fork(after_in_child=_resume)
