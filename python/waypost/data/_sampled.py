"""Datasets that are read in the order of the user's sampler.

A sampler cannot seek, so a resume runs it again under the same seeds and drops the indices that
were used. No sample is loaded for that.
"""

import itertools
import numbers
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from .. import _native
from ._generators import OwnGenerators, generators_among, seed_generator
from ._indexed import IndexedSource, IndexFetcher, Job, Position
from ._memory import Memory
from ._reach import reach
from ._seeding import SAMPLER, SAMPLER_OWN, borrowed_generators, reseed, seeds_for
from ._source import Plan, refuse_inexact

# How much is drawn under one seed. Part of every run's results, so these must never change.
_INDICES_AT_ONCE = 256
_BATCHES_AT_ONCE = 8

# Attributes of DistributedSampler and of its imitations.
_RANK_NAMES = ("num_replicas", "rank", "process_index")


def _layers(sampler: Any) -> list[Any]:
    """The sampler, and those that it wraps."""
    layers: list[Any] = []
    while sampler is not None and not any(sampler is layer for layer in layers):
        layers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return layers


def _has_no_memory(sampler: Any) -> bool:
    """Whether an epoch is known not to depend on those before, as an in-place shuffle does."""
    return hasattr(sampler, "set_epoch") or type(sampler).__module__.startswith(
        ("builtins", "numpy", "torch.")
    )


def _last_index(item: Any) -> int | None:
    while isinstance(item, list | tuple) and item:
        item = item[-1]
    return int(item) if isinstance(item, numbers.Integral) else None


class SampledSource(IndexedSource):
    seeks_instantly = False
    # False after loading a state of the first release, which has no memory in it.
    _memory_is_current = True

    def __init__(self, fetcher: IndexFetcher, plan: Plan, sampler: Any, *, batches: bool) -> None:
        super().__init__(fetcher, plan)
        self.order = "batch_sampler" if batches else "sampler"
        self.sampler = sampler
        self.gives_batches = batches
        self.passes_begun = 0
        layers = _layers(sampler)
        self.has_memory = not all(map(_has_no_memory, layers))
        self.shards_itself = any(hasattr(layer, name) for layer in layers for name in _RANK_NAMES)

    @property
    def _takers(self) -> int:
        """How many ranks share what this process's sampler gives."""
        return 1 if self.shards_itself else self.plan.world_size

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.sampler, skip=self.fetcher.dataset)

    def _items(self, epoch: int) -> Iterator[Any]:
        self.passes_begun += 1
        seed = self.plan.seed
        found = generators_among(reach(self.sampler, "sampler", skip=self.fetcher.dataset))
        own = OwnGenerators(sorted(found, key=lambda part: part.in_code))
        with own.lent():
            own_seeds = seeds_for(seed, epoch, range(len(found)), SAMPLER_OWN)
            for generator, seeds in zip(own.by_path.values(), own_seeds, strict=False):
                seed_generator(generator, seeds[-1])

        def drawn() -> Iterator[Any]:
            for layer in _layers(self.sampler):
                if hasattr(layer, "set_epoch"):
                    layer.set_epoch(epoch)
            # A batch sampler may fill one list again and again.
            yield from map(list, self.sampler) if self.gives_batches else self.sampler

        items = drawn()
        at_once = _BATCHES_AT_ONCE if self.gives_batches else _INDICES_AT_ONCE
        for number in itertools.count():
            with borrowed_generators(), own.lent():
                reseed(seeds_for(seed, epoch, [number], SAMPLER)[0])
                some = list(itertools.islice(items, at_once))
            yield from some
            if len(some) < at_once:
                return

    def _seek(self, place: Position) -> tuple[Iterator[Any], list[Any], Mapping[str, Any]]:
        """The sampler's items from ``place`` on, the epoch's first few, and how it began."""
        if self.has_memory:
            now = self.memory.changes()
            for epoch in range(place.epoch - place.passes + self.passes_begun, place.epoch):
                deque(self._items(epoch), maxlen=0)
            if self._memory_is_current:
                self.memory.put(now)
        self._memory_is_current = True
        with self.memory.borrowed(place.epoch, place.memory) as start:
            items = self._items(place.epoch)
            first = list(itertools.islice(items, self._takers))
        items = itertools.chain(first, items)
        used = place.position * self._takers // self.plan.world_size
        last = _last_index(list(deque(itertools.islice(items, used), maxlen=1)))
        if place.last_index is not None and last != place.last_index:
            name = type(self.sampler).__name__
            refuse_inexact(self.plan, f"{name} did not repeat its order for epoch {place.epoch}")
        return items, first, start

    def jobs(self, place: Position) -> Iterator[tuple[Job, Position]]:
        plan, takers, position = self.plan, self._takers, place.position
        items, first, memory = self._seek(place)
        while shared := list(itertools.islice(items, self.size * takers)):
            if plan.drop_last and len(shared) < self.size * takers:
                return
            past = Position(
                place.epoch,
                position + len(shared) * plan.world_size // takers,
                None if self.shards_itself else _last_index(shared),
                place.passes,
                memory,
            )
            shared += itertools.islice(itertools.cycle(first), -len(shared) % takers)
            mine = shared[plan.rank % takers :: takers]
            positions = [position + i * plan.world_size + plan.rank for i in range(len(mine))]
            if self.gives_batches:
                mine = mine[0]
                positions = [positions[0] << 32 | i for i in range(len(mine) or 1)]
            yield Job(plan.seed, place.epoch, mine, positions), past
            position = past.position

    def leave(self, place: Position) -> Position:
        return Position(place.epoch + 1, passes=place.passes + 1)

    def batches_left(self, place: Position) -> int:
        count = max(len(self.sampler) - place.position * self._takers // self.plan.world_size, 0)
        return _native.order_batches(count, self.size, self._takers, self.plan.drop_last)

    def describe(self, place: Position) -> dict[str, Any]:
        memory = (
            self.memory.describe(place.epoch, place.memory) if self._memory_is_current else None
        )
        own = {"last_index": place.last_index, "passes": place.passes, "memory": memory}
        return super().describe(place) | own

    def recall(self, state: Mapping[str, Any]) -> Position:
        place = super().recall(state)
        last_index = None if self.shards_itself else state["last_index"]
        self._memory_is_current = bool(state.get("memory"))
        memory = self.memory.recall(state.get("memory"))
        return Position(place.epoch, place.position, last_index, state["passes"], memory)
