"""Datasets that are read by index, in Waypost's own order."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _native
from ._generators import OwnGenerators
from ._seeding import COLLATE, SAMPLE, seeds_for
from ._source import END, Fetcher, Place, Plan, Runner, Source, refuse_change
from ._split import split_marks


@dataclass(frozen=True)
class Position(Place):
    # What all ranks together have taken in this epoch: samples, or a batch sampler's batches.
    position: int = 0
    # With a sampler: the index that it gave last, and the epochs it has run through in a row.
    last_index: int | None = None
    passes: int = 0
    # How the sampler stood when the epoch began.
    memory: Mapping[str, Any] | None = None


class Job(NamedTuple):
    """All that a batch depends on, so that any worker can load it, however long it has lived."""

    seed: int
    epoch: int
    indices: list[Any]
    positions: list[int]


class IndexFetcher(Fetcher):
    def __init__(self, dataset: Any, *, batched: bool, in_bulk: bool) -> None:
        super().__init__(dataset)
        self.batched = batched
        self.in_bulk = batched and in_bulk
        self._searched_in: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"generators": OwnGenerators(), "_searched_in": None}

    def fetch(self, job: Job) -> Any:
        if self._searched_in == job.epoch:
            with self.generators.lent():
                return self._load(job)
        self.generators, self._searched_in = OwnGenerators(self.find_generators()), job.epoch
        batch = self.fetch(job)
        # A generator that is made on first use was not seeded yet.
        known, self.generators = self.generators, OwnGenerators(self.find_generators())
        return batch if self.generators.by_path.keys() <= known.by_path.keys() else self.fetch(job)

    def sample(self, index: Any) -> Any:
        return self.dataset[index]

    def _load(self, job: Job) -> Any:
        seed, epoch, indices, positions = job
        first = positions[:1]
        if self.in_bulk:
            self.reseed(seeds_for(seed, epoch, first, SAMPLE)[0])
            samples = self.dataset.__getitems__(indices)
        else:
            samples = []
            all_seeds = seeds_for(seed, epoch, positions, SAMPLE)
            for index, seeds in zip(indices, all_seeds, strict=False):
                self.reseed(seeds)
                samples.append(self.sample(index))
        self.reseed(seeds_for(seed, epoch, first, COLLATE)[0])
        return self.collate(samples if self.batched else samples[0])


class IndexedSource(Source[Position]):
    seeks_instantly = True

    def __init__(self, fetcher: IndexFetcher, plan: Plan, *, shuffle: bool = False) -> None:
        super().__init__(fetcher, plan)
        self.shuffle = shuffle
        self.order = "shuffled" if shuffle else "sequential"
        self.size = plan.batch_size or 1
        # Of the dataset as the script made it, since training may change it.
        self._split = split_marks(fetcher.dataset)

    def start(self, epoch: int) -> Position:
        return Position(epoch)

    def leave(self, place: Position) -> Position:
        return Position(place.epoch + 1)

    def jobs(self, place: Position) -> Iterator[tuple[Job, Position]]:
        plan, epoch, position = self.plan, place.epoch, place.position
        count = len(self.fetcher.dataset)
        order = (count, self.size, plan.rank, plan.world_size, self.shuffle, plan.drop_last)
        while True:
            indices, positions, position = _native.order_next(plan.seed, *order, epoch, position)
            if not indices:
                return
            yield Job(plan.seed, epoch, indices, positions), Position(epoch, position)

    def feed(self, place: Position, run: Runner) -> Iterator[tuple[Any, Position]]:
        self.attempted = None
        ahead: deque[Position] = deque()

        def send() -> Iterator[Job]:
            for job, past in self.jobs(place):
                ahead.append(past)
                yield job

        jobs = send()
        # A save on the last batch resumes with nothing to load, and need not start workers.
        if first := next(jobs, None):
            results = run(itertools.chain([first], jobs))
            while True:
                try:
                    batch = next(results)
                except StopIteration:
                    break
                except Exception:
                    self.attempted = ahead[0] if ahead else None
                    raise
                yield batch, ahead.popleft()
        yield END, self.leave(place)

    def places(self, place: Position, run: Runner) -> Iterator[Position]:
        return (past for _, past in self.jobs(place))

    def batches_left(self, place: Position) -> int:
        count = max(len(self.fetcher.dataset) - place.position, 0)
        return _native.order_batches(count, self.size, self.plan.world_size, self.plan.drop_last)

    def batch_index(self, place: Position) -> int:
        return _native.order_batches(place.position, self.size, self.plan.world_size, False)

    def _length(self) -> int | None:
        dataset = self.fetcher.dataset
        return len(dataset) if isinstance(dataset, Sized) else None

    def describe(self, place: Position) -> dict[str, Any]:
        split = {"split": dict(self._split)} if self._split else {}
        return {"position": place.position, "length": self._length()} | split

    def recall(self, state: Mapping[str, Any]) -> Position:
        if state["length"] != self._length():
            refuse_change(f"the dataset's length was {state['length']} and is {self._length()}")
        for name, mark in state.get("split", {}).items():
            if self._split.get(name, mark) != mark and not self.plan.inexact:
                refuse_change(
                    f"{name} holds other rows, as when random_split or train_test_split has no seed"
                )
        return Position(state["epoch"], state["position"])
