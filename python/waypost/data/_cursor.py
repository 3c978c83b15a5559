"""The position of a loader in its data: what the NumPy and the torch loader share."""

import copy
import gc
import itertools
import operator
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _native
from .._errors import MismatchError, UsageError
from ._batches import Batches
from ._changes import checksum
from ._epochs import EpochLoop, Style
from ._seeding import OTHER_LOADER, seeds_for
from ._source import END, Place, Source, refuse_change

# How far state_dict(after=...) can look back.
_HISTORY = 16

# The loaders that have a default seed and have not been used, each with where that came from.
_unused: "weakref.WeakKeyDictionary[Cursor, Any]" = weakref.WeakKeyDictionary()


def _unused_seeds(generator: Any) -> set[int]:
    return {each.seed for each, of in list(_unused.items()) if of is generator}


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}.") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}.")
    return number


def checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return 0, 1
    if rank is None or world_size is None:
        raise UsageError("Give both rank and world_size, or neither.")
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size, 1)
    if rank >= world_size:
        raise UsageError(f"rank must be below world_size, {world_size}, but is {rank}.")
    return rank, world_size


class Cursor(ABC):
    """Counts the batches that were handed to the loop, never those that were loaded ahead."""

    _place: Place
    _taken: int
    _source: Source[Any]
    # The id of the iterator that took the latest batch.
    _reader = 0
    _told_of_empty_loop = False
    _is_listed = False
    # Of the dataset, when the workers that outlive an epoch took their copies.
    _checksum: int | None = None

    def _begin(self, source: Source[Any], seed: int | None, generator: Any = None) -> None:
        """With no ``seed``, the plan has the default one, which follows ``generator``."""
        self._source, self._loop = source, EpochLoop()
        self._seed_is_given = self._seed_is_fixed = seed is not None
        if seed is not None:
            source.plan.seed = whole_number("seed", seed) % 2**64
        elif source.plan.world_size == 1:
            # Loaders that are made one after the other find the generator in the same state.
            if source.plan.seed in _unused_seeds(generator):
                gc.collect()  # the order must not depend on when a dropped loader is found
                self._avoid_seeds(_unused_seeds(generator))
            _unused[self] = generator
        self._move(source.start(0))
        self._restart_count()

    def _avoid_seeds(self, taken: set[int]) -> None:
        plan = self._source.plan
        while plan.seed in taken:
            plan.seed = seeds_for(plan.seed, 0, [0], OTHER_LOADER)[0][0] >> 8

    def _enlist(self, seeds: set[int], *, inexact: bool) -> str | None:
        """Joins a run whose other loaders have these default seeds. Returns any doubt."""
        self._is_listed, self._source.plan.inexact = True, inexact
        if not self._seed_is_fixed:
            if self.seed in seeds and not self._taken:
                self._avoid_seeds(seeds)
                self._move(self._place)
            seeds.add(self.seed)
        return self._source.doubt()

    def _renew_stale_workers(self) -> None:
        """Workers that are kept must give what new ones would."""
        fetcher, before = self._source.fetcher, self._checksum
        self._checksum = checksum((fetcher.dataset, fetcher.collate))
        if self._checksum is None or self._checksum != before:
            self._discard_workers()

    @abstractmethod
    def _update_plan(self) -> None:
        """Brings the source up to date with settings that can change after construction."""

    @abstractmethod
    def _run(self, jobs: Iterator[Any]) -> Iterator[Any]: ...

    @abstractmethod
    def _discard_workers(self) -> None: ...

    @property
    def seed(self) -> int:
        """The seed in use. If none was given, a resume takes over the saved one."""
        self._update_plan()
        return self._source.plan.seed

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. It moves on when an iterator ends."""
        self._loop.note_question()
        return self._place.epoch

    @property
    def batch_index(self) -> int:
        """How many batches of this epoch were handed out: the index of the next one."""
        self._update_plan()
        return self._source.batch_index(self._place)

    @property
    def batches_left(self) -> int:
        """How many batches this rank still gets in this epoch. It needs a length."""
        self._update_plan()
        return self._source.batches_left(self._place)

    @property
    def batches_taken(self) -> int:
        """How many batches were handed out since the loader was made or restored."""
        return self._taken

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of another epoch. Does nothing for the current one."""
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self._place.epoch:
            self._loop.check(self._place.epoch)
            self._go_to(epoch)
        self._loop.note_question()

    def _go_to(self, epoch: int) -> None:
        is_next = epoch == self._place.epoch + 1 and self.batch_index
        self._move(self._source.leave(self._place) if is_next else self._source.start(epoch))
        self._loop.is_unfinished = False

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs from the one in progress up to ``n``, following a resume and a rollback."""
        return self._epochs(whole_number("The number of epochs", n, 0))

    def _epochs(self, end: int) -> Iterator[int]:
        while self.epoch < end:
            self._loop.style, self._loop.is_unfinished = Style.EPOCHS, True
            yield self.epoch
            if self._loop.is_unfinished:
                self._go_to(self.epoch + 1)

    def skip(self, batches: int) -> None:
        """Moves on by some batches, into later epochs if need be. Only a stream loads them.

        A loop over the loader goes on from there, or ends if its epoch has.
        """
        left = whole_number("batches", batches, 0)
        while left:
            self._update_plan()
            start, places = self._place, self._source.places(self._place, _weakly(self._run))
            self._move(start)
            for past in itertools.islice(places, left):
                self._place, left = past, left - 1
            if left:
                if not self.batch_index:
                    raise UsageError("There is no batch to skip: the loader is empty.")
                self._go_to(self._place.epoch + 1)
                self._loop.skips_past_end += 1

    def cycle(self) -> Iterator[Any]:
        """The batches from the current position on, epoch after epoch, for ever."""
        while True:
            is_whole_epoch = not self.batch_index
            if (batch := self._take()) is not END:
                yield batch
            elif is_whole_epoch:
                raise UsageError("There is no batch to cycle through: the loader is empty.")

    def peek(self) -> Any:
        """The next batch, without taking it. After an epoch's last, the first of the next epoch."""
        for index in range(2):
            if index == len(self._ahead):
                self._load()
            batch = self._ahead[index][0]
            if batch is not END:
                if not self._source.seeks_instantly:
                    return copy.deepcopy(batch)
                self._move(self._place)
                return batch
        raise UsageError("There is no batch to peek at: the loader is empty.")

    def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """The position, as plain data.

        For a wrapper that fetches ahead, ``after`` asks for the state as it was when
        ``batches_taken`` reached that number: pass the number of batches that were trained on.
        """
        place = self._place
        if after is not None:
            behind = self._taken - whole_number("after", after)
            if not 0 <= behind < len(self._history):
                raise UsageError(
                    f"The loader knows its state after {self._taken - len(self._history) + 1} to "
                    f"{self._taken} batches, not after {after}."
                )
            place = self._history[-1 - behind]
        state = {"order": self._source.order, "seed": self.seed, "epoch": place.epoch}
        return state | self._source.describe(place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. Raises ``MismatchError`` if the data has changed since."""
        source, seed = self._source, self.seed
        try:
            if state["order"] != source.order:
                refuse_change(f"its order was {state['order']!r} and is {source.order!r}")
            saved_seed = state["seed"]
            if self._seed_is_given and saved_seed != seed:
                refuse_change(f"the loader's seed was {saved_seed} and is {seed}")
            place = source.recall(state)
        except KeyError as error:
            raise MismatchError(
                f"This is not the state of a Waypost DataLoader: it has no {error}."
            ) from None
        source.plan.seed, self._seed_is_fixed = saved_seed, True
        _unused.pop(self, None)
        self._move(place)
        self._restart_count()
        self._loop.is_unfinished = False

    def __len__(self) -> int:
        """The batches that this rank gets in a whole epoch."""
        self._update_plan()
        return self._source.batch_count()

    def __iter__(self) -> Any:
        """Goes on from the current position to the end of the epoch."""
        return Batches(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": None, "_ahead": deque(), "_workers": None}

    def _restart_count(self) -> None:
        self._taken = 0
        self._history = deque([self._place], maxlen=_HISTORY + 1)

    def _move(self, place: Place) -> None:
        self._place = place
        self._feed: Iterator[tuple[Any, Place]] | None = None
        self._ahead: deque[tuple[Any, Place]] = deque()

    def _load(self, *, may_retry: bool = True) -> None:
        """Adds the next batch, or the end of the epoch, to those loaded ahead."""
        if self._feed is None:
            self._update_plan()
            place = self._ahead[-1][1] if self._ahead else self._place
            self._feed = self._source.feed(place, _weakly(self._run))
        feed, self._feed = self._feed, None
        try:
            batch, past = next(feed)
        except Exception as error:
            if not self._source.plan.workers:
                raise
            # Left to the cycle collector, torch's iterator stalls five seconds for each worker.
            traceback.clear_frames(error.__traceback__)
            self._discard_workers()
            # If a signal ended the workers, the loop still has to reach its next save.
            if not (may_retry and _native.signal_received()):
                raise
        else:
            self._ahead.append((batch, past))
            self._feed = None if batch is END else feed
            return
        self._load(may_retry=False)

    def _take(self) -> Any:
        _unused.pop(self, None)
        if not self._ahead:
            self._load()
        batch, self._place = self._ahead.popleft()
        self._loop.note_take(was_batch=batch is not END)
        if batch is not END:
            self._taken += 1
            self._history.append(self._place)
        return batch

    def _is_at_end(self) -> bool:
        if not self._ahead:
            self._load()
        return self._ahead[0][0] is END


def _weakly(method: Any) -> Any:
    """Without a cycle through its feed, a loader that is dropped ends its workers at once."""
    reference: Any = weakref.WeakMethod(method)
    return lambda jobs: reference()(jobs)
