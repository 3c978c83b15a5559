"""``waypost.follow``."""

import weakref
from collections.abc import Generator
from contextlib import suppress
from datetime import timedelta

from . import _native, _options
from ._errors import UsageError
from ._log import engine_message
from ._nodes import Checkpoint
from ._options import Duration, PathLike


def follow(
    directory: PathLike, *, timeout: Duration | None = None, backlog: int = 8
) -> Generator[Checkpoint, None, None]:
    """Yields each checkpoint of a run, oldest first, and waits for new ones.

    It ends when ``timeout`` passes with none. From this call until the generator ends or is closed,
    retention spares the checkpoint that was last yielded, and up to ``backlog`` that are to come.
    """
    if timeout is None:
        timeout_ns = -1
    elif timeout in (0, timedelta(0)):
        timeout_ns = 0
    else:
        timeout_ns = _options.duration_ns("timeout", timeout)
    follower = _native.open_follower(
        _options.path("The first argument of follow", directory),
        _options.count("backlog", backlog, 0),
        engine_message,
    )
    checkpoints = _take(follower, timeout_ns)
    next(checkpoints)  # only a generator that has started cleans up when it is closed
    weakref.finalize(checkpoints, _close_unless_waiting, follower)
    return checkpoints  # type: ignore[return-value]


def _take(follower: _native.Follower, timeout_ns: int) -> Generator[Checkpoint | None, None, None]:
    try:
        yield None
        while checkpoint := follower.next(timeout_ns):
            yield checkpoint
    finally:
        follower.close()


def _close_unless_waiting(follower: _native.Follower) -> None:
    """At the interpreter's exit, a daemon thread may still be in it."""
    with suppress(UsageError):
        follower.close()
