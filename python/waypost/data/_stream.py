"""Datasets that can only be iterated.

Each worker reads a copy of the dataset, its lane, and the lanes give batches in turn. A lane's
state travels with each batch, so the loader knows it as of the batch that it hands out, however far
the worker has read ahead.
"""

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _native
from ._seeding import COLLATE, OPEN, SAMPLE, reseed, seeds_for
from ._source import END, Fetcher, Place, Plan, Runner, Source, refuse_change

_log = logging.getLogger("waypost")


@dataclass(frozen=True)
class Lane:
    samples: int = 0
    ended: bool = False
    # From state_dict() of the dataset and of its iterator, where they have one. Before the first
    # sample, `dataset` is what the previous epoch left.
    dataset: Any = None
    iterator: Any = None


@dataclass(frozen=True)
class Lanes(Place):
    lanes: tuple[Lane, ...] = ()
    turn: int = 0
    batches: int = 0


class Opening(NamedTuple):
    """A lane's first job. Later ones are True for a batch, and False to let a turn pass."""

    plan: Plan
    epoch: int
    worker: int
    lane: Lane


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _state_of(value: Any) -> Any:
    return copy.deepcopy(value.state_dict()) if _is_stateful(value) else None


class StreamFetcher(Fetcher):
    """Answers a job with the lane's new state and a list of no or one batch, or else with None."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._iterator: Any = None
        self._samples = 0
        self._first_state: Any = None
        self._finished_epoch: int | None = None
        self._may_be_spent = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None}

    def covers_own_generators(self) -> bool:
        return _is_stateful(self.dataset)

    def prepare(self, opening: Opening) -> None:
        """A framework's chance to set the dataset up for an epoch."""

    def _seed(self, position: int, purpose: int) -> None:
        plan, epoch, worker, _ = self._opening
        lane = worker * plan.world_size + plan.rank
        reseed(seeds_for(plan.seed, epoch, (position,), purpose, lane)[0])

    def _position_dataset(self, epoch: int, lane: Lane) -> None:
        dataset, state = self.dataset, lane.dataset
        if self._first_state is None:
            self._first_state = _state_of(dataset)
        elif state is None:
            state = self._first_state
        if not _is_stateful(dataset) or (lane.samples == 0 and self._finished_epoch == epoch - 1):
            state = None
        # Either call may undo part of the other, so the one that is more recent comes last.
        if state is not None and lane.samples == 0:
            dataset.load_state_dict(copy.deepcopy(state))
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if state is not None and lane.samples > 0:
            dataset.load_state_dict(copy.deepcopy(state))
        self._may_be_spent = state is not None and lane.samples == 0
        self._finished_epoch = None

    def _open(self, opening: Opening) -> None:
        self._opening, lane = opening, opening.lane
        self._iterator = None
        self._seed(0, OPEN)
        self.prepare(opening)
        self._position_dataset(opening.epoch, lane)
        self._iterator = iter(self.dataset)
        if lane.iterator is not None:
            self._iterator.load_state_dict(copy.deepcopy(lane.iterator))
        self._samples = 0 if _needs_replay(lane) else lane.samples
        while self._samples < lane.samples:
            if self._next_sample() is END:
                refuse_change(
                    f"the dataset ends after {self._samples} samples, "
                    f"but {lane.samples} had been read"
                )

    def _next_sample(self) -> Any:
        self._seed(self._samples, SAMPLE)
        sample = next(self._iterator, END)
        may_be_spent, self._may_be_spent = self._may_be_spent, False
        if sample is END and may_be_spent:
            # Some datasets read the state that an epoch left as "nothing more", not as a new start.
            self._seed(0, OPEN)
            self._iterator = iter(self.dataset)
            return self._next_sample()
        self._samples += sample is not END
        return sample

    def fetch(self, job: Opening | bool) -> tuple[Lane, list[Any]] | None:
        if isinstance(job, Opening):
            self._open(job)
        if not job or self._iterator is None:
            return None
        plan, first = self._opening.plan, self._samples
        size = plan.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and (sample := self._next_sample()) is not END:
            samples.append(sample)
        ended = len(samples) < size
        if ended:
            self._iterator, self._finished_epoch = None, self._opening.epoch
        of_iterator = None if self._iterator is self.dataset else _state_of(self._iterator)
        lane = Lane(self._samples, ended, _state_of(self.dataset), of_iterator)
        if not samples or (ended and plan.drop_last):
            return lane, []
        self._seed(first, COLLATE)
        return lane, [self.collate(samples if plan.batch_size else samples[0])]


def _needs_replay(lane: Lane) -> bool:
    return not lane.ended and lane.dataset is None and lane.iterator is None


class StreamSource(Source[Lanes]):
    order = "iterable"

    @property
    def _width(self) -> int:
        return max(self.plan.workers, 1)

    def start(self, epoch: int) -> Lanes:
        return Lanes(epoch)

    def _lanes(self, place: Lanes) -> list[Lane]:
        if len(place.lanes) == self._width:
            return list(place.lanes)
        if place.batches:
            refuse_change(
                "an iterable dataset needs the same num_workers until its epoch ends, and that was "
                f"{len(place.lanes) if len(place.lanes) > 1 else '0 or 1'} "
                f"and is {self.plan.workers}"
            )
        return [Lane()] * self._width

    def _jobs(self, place: Lanes, lanes: tuple[Lane, ...]) -> Iterator[Opening | bool]:
        yield from [False] * place.turn
        for count in itertools.count():
            worker = (place.turn + count) % len(lanes)
            if lanes[worker].ended:
                yield False
            else:
                yield count >= len(lanes) or Opening(self.plan, place.epoch, worker, lanes[worker])

    def feed(self, place: Lanes, run: Runner) -> Iterator[tuple[Any, Lanes]]:
        lanes, batches = self._lanes(place), place.batches
        if replayed := sum(lane.samples for lane in lanes if _needs_replay(lane)):
            _log.warning(
                "Replaying %d samples of %s to find its place in epoch %d. "
                "With state_dict and load_state_dict methods, it would need no replay.",
                replayed,
                type(self.fetcher.dataset).__name__,
                place.epoch,
            )
        if not all(lane.ended for lane in lanes):
            results = run(self._jobs(place, tuple(lanes)))
            workers = itertools.cycle(range(len(lanes)))
            while not all(lane.ended for lane in lanes):
                worker, result = next(workers), next(results)
                if result is None:
                    continue
                lanes[worker], loaded = result
                if loaded:
                    batches += 1
                    turn = (worker + 1) % len(lanes)
                    yield loaded[0], Lanes(place.epoch, tuple(lanes), turn, batches)
        # Workers that end with the epoch take their copies of the dataset with them.
        lives_on = self.plan.workers == 0 or self.plan.persistent_workers
        left = tuple(Lane(dataset=lane.dataset) for lane in lanes) if lives_on else ()
        yield END, Lanes(place.epoch + 1, left)

    def batch_count(self) -> int:
        size = self.plan.batch_size or 1
        return _native.order_batches(len(self.fetcher.dataset), size, 1, self.plan.drop_last)

    def batch_index(self, place: Lanes) -> int:
        return place.batches

    def describe(self, place: Lanes) -> dict[str, Any]:
        return {
            "batches": place.batches,
            "turn": place.turn,
            "lanes": [copy.deepcopy(vars(lane)) for lane in place.lanes],
            "world_size": self.plan.world_size,
        }

    def recall(self, state: Mapping[str, Any]) -> Lanes:
        if state["world_size"] != self.plan.world_size:
            if not state["batches"]:
                return Lanes(state["epoch"])
            refuse_change(
                "an iterable dataset needs the same number of ranks until its epoch ends, and that "
                f"was {state['world_size']} and is {self.plan.world_size}"
            )
        lanes = tuple(Lane(**copy.deepcopy(lane)) for lane in state["lanes"])
        place = Lanes(state["epoch"], lanes, state["turn"], state["batches"])
        self._lanes(place)
        return place
