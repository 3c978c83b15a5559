"""One loop over a loader."""

import gc
import itertools
import logging
import weakref
from typing import TYPE_CHECKING, Any

from .._errors import UsageError
from ._source import END, Place

if TYPE_CHECKING:
    from ._cursor import Cursor

_log = logging.getLogger("waypost")

# Iterators that were made and not yet looked at. zip makes all of its own before it asks one.
_new: "weakref.WeakSet[Batches]" = weakref.WeakSet()


def _unwrapped(iterator: Any) -> Any:
    while type(iterator) is enumerate:
        iterator = iterator.__reduce__()[1][0]
    return iterator


def _find_holders() -> None:
    """Tells new iterators of the ``zip`` or ``itertools.cycle`` that holds them. Nothing shows that
    but a look through all objects, so a loader asks only as a loop begins, and with a reason."""
    for holder in [each for each in gc.get_objects() if type(each) in (zip, itertools.cycle)]:
        is_zip = type(holder) is zip
        held = map(_unwrapped, holder.__reduce__()[1] if is_zip else gc.get_referents(holder))
        ours = [each for each in held if issubclass(type(each), Batches)]
        for each in ours:
            each._zipped_with.update(ours)
            each._is_cycled |= not is_zip
    _new.clear()


class Batches:
    def __init__(self, cursor: "Cursor") -> None:
        self._cursor = cursor
        self._began = self._ended = self._is_held = self._is_cycled = False
        self._skips_past_end = 0
        self._failure: tuple[Place, Place | None] | None = None
        self._zipped_with: weakref.WeakSet[Batches] = weakref.WeakSet()
        _new.add(self)

    def __iter__(self) -> "Batches":
        # The script holds this iterator, and may go on with it after a zip has ended.
        self._is_held = True
        return self

    def __len__(self) -> int:
        return len(self._cursor)

    def __next__(self) -> Any:
        cursor, is_first = self._cursor, not self._began
        if is_first:
            self._begin()
        cursor._reader = id(self)
        if self._failure:
            # A batch that fails is not counted. But like torch's, an iterator that is asked again
            # goes on past it, so that a loop can skip a bad sample.
            (place, past), self._failure = self._failure, None
            if past and cursor._place is place:
                cursor._move(past)
        if self._ended:
            raise StopIteration
        start = cursor._place
        try:
            batch = cursor._take() if cursor._loop.skips_past_end == self._skips_past_end else END
        except Exception:
            self._failure = cursor._place, cursor._source.attempted
            raise
        if batch is not END:
            return batch
        if is_first:
            self._tell_of_empty_loop(start)
        self._end()
        for other in list(self._zipped_with):
            if other._cursor is not cursor and not other._is_held:
                other._cursor._go_to(other._cursor._place.epoch + 1)
                other._end()
        raise StopIteration

    def _begin(self) -> None:
        cursor, self._began = self._cursor, True
        cursor._loop.begin_pass(cursor._place.epoch)
        self._skips_past_end = cursor._loop.skips_past_end
        must_be_exact = cursor._is_listed and not cursor._source.plan.inexact
        if self in _new and (len(_new) > 1 or (must_be_exact and not cursor.batches_taken)):
            _find_holders()
        _new.discard(self)
        if self._is_cycled and must_be_exact:
            raise UsageError(
                "itertools.cycle keeps one epoch's batches and repeats them, which no resume "
                "could do. Use loader.cycle() in its place."
            )

    def _end(self) -> None:
        self._began = self._ended = True

    def _tell_of_empty_loop(self, place: Place) -> None:
        """After a resume an empty loop is as it should be. Otherwise it costs the job an epoch."""
        cursor = self._cursor
        if cursor._taken and place is cursor._history[-1] and not cursor._told_of_empty_loop:
            cursor._told_of_empty_loop = True
            _log.warning(
                "This loop over the data is empty: the last one took the final batch of epoch %d "
                "but was left before its end, as by break or islice. Call "
                "loader.set_epoch(epoch) before each loop.",
                place.epoch,
            )

    def __del__(self) -> None:
        # After a break, let the workers go unless finding the place again has a cost.
        cursor = self._cursor
        if cursor._reader == id(self) and cursor._source.seeks_instantly:
            cursor._move(cursor._place)
