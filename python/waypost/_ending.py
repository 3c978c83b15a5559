"""How the runs of a process end: together on a signal, and at exit if nobody closed them."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

from . import _native
from ._log import logger

# A run that advances this many times less often than another is not waited for after a signal.
_LONGEST_ROUND = 16
_THREAD_GRACE_SECONDS = 60
_DEVICE_GRACE_SECONDS = 5


class Ending:
    """Closes one run's engine, once, whoever comes to do it."""

    def __init__(self, run: object, engine: _native.Run, *, signals: bool) -> None:
        self.engine = engine
        self.signals = signals
        self.undo: list[Callable[[], None]] = []
        """Called once the engine is closed."""
        self.catch_up: Callable[[float], None] = lambda seconds: None
        """Records the metrics that are still on a device, waiting at most so long."""
        self.first_step = 0
        self._signal_saves = 0
        self._process = os.getpid()
        self._finalizer = weakref.finalize(run, self._close_forgotten)
        self._finalizer.atexit = False
        if multiprocessing.parent_process() and not _others(self):
            # Its children leave by os._exit, past the exit handlers.
            multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
        _open.append(self)

    def close(self, *, saving: bool) -> int:
        """Returns the number of a signal that the run answered in closing, or 0."""
        listening = saving and self.signals and not self.engine.closed()
        try:
            self.catch_up(_DEVICE_GRACE_SECONDS)
            # One may also come during the last upload.
            return self.engine.close(saving) or (_native.signal_received() if listening else 0)
        finally:
            if self.engine.closed() and self in _open:
                _open.remove(self)
                self._finalizer.detach()
                while self.undo:
                    self.undo.pop()()

    def waits_for_others(self) -> bool:
        """After a save on a signal: whether another run of this loop is about to end its step.

        Its state may already be a step further than its count, so it has to save in its own
        ``advance``. One that has taken as many steps as this run has just done so.
        """
        self._signal_saves += 1
        mine = self._steps()
        for other in self._neighbours():
            theirs = other._steps()
            usual_round = -(-mine // (theirs or 1))
            due = self._signal_saves <= usual_round <= _LONGEST_ROUND
            if due and theirs != mine and not other._signal_saves:
                return True
        return False

    def close_others(self) -> None:
        """The process is about to exit. A step that is saved already keeps its checkpoint."""
        for other in self._neighbours():
            try:
                other.engine.stop()
                other.close(saving=False)
            except Exception as error:
                logger.error("Another open run could not be saved. %s", error)

    def _steps(self) -> int:
        return self.engine.step() - self.first_step

    def _neighbours(self) -> list["Ending"]:
        """A run that another thread drives stops in that thread."""
        thread = threading.get_ident()
        return [each for each in _others(self) if each.signals and each.engine.thread() == thread]

    def _close_forgotten(self) -> None:
        """Nobody is left to raise to, so a failure is logged and fails the process at its end."""
        try:
            self.close(saving=False)
        except (Exception, KeyboardInterrupt) as error:
            logger.error("A run that was never closed did not finish its save. %s", error)
            _lost_saves.append(os.getpid())


_open: list[Ending] = []
_lost_saves: list[int] = []


def _others(this: Ending | None) -> list[Ending]:
    return [each for each in _open if each is not this and each._process == os.getpid()]


def flush_journals() -> None:
    """So that a process can read its own last steps."""
    for each in _others(None):
        each.catch_up(_DEVICE_GRACE_SECONDS)
        each.engine.flush_journal()


def _any_in_other_thread() -> bool:
    threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    return any(each.signals and each.engine.thread() in threads for each in _others(None))


@atexit.register
def _close_at_exit() -> None:
    # After a signal, a run in a daemon thread gets time to reach its own ``advance``.
    deadline = time.monotonic() + _THREAD_GRACE_SECONDS
    while _native.signal_received() and _any_in_other_thread() and time.monotonic() < deadline:
        time.sleep(0.01)
    for each in _others(None):
        each._close_forgotten()
    if os.getpid() in _lost_saves:
        # An exit handler has no other way to set the status.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
