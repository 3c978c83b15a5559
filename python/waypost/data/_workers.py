"""Makes a worker process outlast a signal to its process group, but not its parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any

from .. import _native

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def starting_workers(context: Any) -> Iterator[None]:
    """Processes started within inherit blocked signals, which cover them until ``settle_in``."""
    method = (context or multiprocessing).get_start_method()
    if method == "spawn":
        resource_tracker.ensure_running()  # its first start unblocks SIGTERM
    # A fork server would pass the block on to processes that never lift it.
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, () if method == "forkserver" else _STOP_SIGNALS
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _exit_with_parent(sentinel: int, parent_id: int) -> None:
    # The sentinel stays open while a later child of the parent lives, hence the second test.
    while not multiprocessing.connection.wait([sentinel], 1) and os.getppid() == parent_id:
        pass
    os._exit(0)


def settle_in() -> None:
    """The first thing that a worker does."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The shield obeys only the direct parent. Under a fork server, nobody could end the worker.
    if os.getppid() == parent.pid:
        _native.signal_shield()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(
        target=_exit_with_parent, args=(parent.sentinel, os.getppid()), daemon=True
    ).start()
