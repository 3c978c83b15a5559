"""Datasets that can only be iterated.

Each worker reads a copy of the dataset, its lane, and the lanes give batches in turn. A lane's
state travels with each batch, so the loader knows it as of the batch that it hands out, however far
the worker has read ahead.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .. import _native
from . import _libraries
from ._lane import Lane, Opening
from ._reach import reach
from ._source import END, Place, Runner, Source, refuse_change


@dataclass(frozen=True)
class Lanes(Place):
    lanes: tuple[Lane, ...] = ()
    turn: int = 0
    batches: int = 0
    # How the dataset stood when the epoch began, once it has.
    memory: Mapping[str, Any] | None = None


class StreamSource(Source[Lanes]):
    order = "iterable"

    @property
    def _width(self) -> int:
        return max(self.plan.workers, 1)

    def start(self, epoch: int) -> Lanes:
        return Lanes(epoch)

    def leave(self, place: Lanes) -> Lanes:
        return Lanes(place.epoch + 1, tuple(Lane(dataset=lane.dataset) for lane in place.lanes))

    def doubt(self) -> str | None:
        return _libraries.doubt_about(reach(self.fetcher.dataset, "dataset", code=False))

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
        if _libraries.is_of_datasets(self.fetcher.dataset):
            # It keeps the epoch in memory that the workers share, and adds to it with no lock.
            self.fetcher.dataset.set_epoch(place.epoch)
        if not all(lane.ended for lane in lanes):
            memory = self.memory.begin(place.epoch, place.memory)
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
                    yield loaded[0], Lanes(place.epoch, tuple(lanes), turn, batches, memory)
        yield END, self.leave(Lanes(place.epoch, tuple(lanes)))

    def batches_left(self, place: Lanes) -> int:
        count = max(len(self.fetcher.dataset) - sum(lane.samples for lane in place.lanes), 0)
        return _native.order_batches(count, self.plan.batch_size or 1, 1, self.plan.drop_last)

    def batch_index(self, place: Lanes) -> int:
        return place.batches

    def describe(self, place: Lanes) -> dict[str, Any]:
        return {
            "batches": place.batches,
            "turn": place.turn,
            "lanes": [copy.deepcopy(vars(lane)) for lane in place.lanes],
            "world_size": self.plan.world_size,
            "memory": self.memory.describe(place.epoch, place.memory),
        }

    def recall(self, state: Mapping[str, Any]) -> Lanes:
        if state["world_size"] != self.plan.world_size:
            if not state["batches"]:
                return Lanes(state["epoch"])
            refuse_change(
                "an iterable dataset needs the same number of ranks until its epoch ends, and that "
                f"was {state['world_size']} and is {self.plan.world_size}"
            )
        lanes = tuple(map(_recall_lane, state["lanes"]))
        place = Lanes(state["epoch"], lanes, state["turn"], state["batches"])
        self._lanes(place)
        return replace(place, memory=self.memory.recall(state.get("memory")))


def _recall_lane(saved: Mapping[str, Any]) -> Lane:
    """A state that went through JSON has lists for tuples."""
    lane = Lane(**copy.deepcopy(dict(saved)))
    return replace(lane, ahead=lane.ahead and (lane.ahead[0], lane.ahead[1]))
