"""Makes a worker process outlast a signal to its process group, but not its parent."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from typing import Any

from .. import _native

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Workers end with their fork server, so it has to outlast the signal too, and is started with the
# signals blocked. The program's own server would pass that on to processes that never lift it.
_servers: dict[int, forkserver.ForkServer] = {}


@contextmanager
def _own_fork_server() -> Iterator[None]:
    module: Any = forkserver  # multiprocessing offers no way to choose the server
    server = _servers.setdefault(os.getpid(), forkserver.ForkServer())
    server.set_forkserver_preload(module._forkserver._preload_modules)
    usual, module.connect_to_new_process = (
        module.connect_to_new_process,
        server.connect_to_new_process,
    )
    try:
        yield
    finally:
        module.connect_to_new_process = usual


@contextmanager
def starting_workers(context: Any) -> Iterator[None]:
    """Processes started within inherit blocked signals, which cover them until ``settle_in``."""
    if (context or multiprocessing).get_start_method() != "fork":
        resource_tracker.ensure_running()  # its first start unblocks SIGTERM
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with _own_fork_server():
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
    assert parent is not None and parent.pid is not None
    _native.signal_shield_for(parent.pid)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(
        target=_exit_with_parent, args=(parent.sentinel, os.getppid()), daemon=True
    ).start()
