"""Reads one copy of an iterable dataset, its lane, and finds a place in it again.

A dataset's ``state_dict`` may leave out what it holds in a buffer. So a lane reads a few samples
ahead, and saves their fingerprint with the state. A resume that gets others from that state reads
the epoch again from its start, and checks that against the fingerprint of all earlier samples.
"""

import copy
import logging
import zlib
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from . import _libraries
from ._fingerprint import fingerprint
from ._generators import OwnGenerators, is_unseeded, seed_generator, state_digest
from ._reach import reach
from ._seeding import COLLATE, OPEN, SAMPLE, seeds_for
from ._source import END, Fetcher, Plan, refuse_change, refuse_inexact

_log = logging.getLogger("waypost")

_SAMPLES_AHEAD = 8


@dataclass(frozen=True)
class Lane:
    samples: int = 0
    ended: bool = False
    # From state_dict() of the dataset and of its iterator, where they have one. Before the first
    # sample, `dataset` is what the previous epoch left, and `start` keeps that afterwards.
    dataset: Any = None
    iterator: Any = None
    start: Any = None
    # What the generators that decide the order were seeded with, by their paths.
    seeds: dict[str, int] = field(default_factory=dict)
    # Of all samples so far. The first release saved none.
    fingerprint: int | None = None
    # How far the lane had read ahead, counting its end as a sample, and the fingerprint there.
    ahead: tuple[int, int] | None = None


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
        self._first_state: Any = None
        self._iterator: Any = None
        self._ahead: deque[tuple[Lane, list[Any]] | Exception] = deque()
        self._of_order = OwnGenerators()
        self._loans = ExitStack()
        self._avoids_threads = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, "_ahead": deque(), "_parts": []}

    def prepare(self, opening: Opening) -> None:
        """A framework's chance to set the dataset up for an epoch."""

    def _seed(self, position: int, purpose: int) -> None:
        plan, epoch, worker, _ = self._opening
        lane = worker * plan.world_size + plan.rank
        self.reseed(seeds_for(plan.seed, epoch, (position,), purpose, lane)[0])

    def _rewind(self, start: Any) -> None:
        dataset = self.dataset
        if _libraries.is_of_datasets(dataset):
            dataset.load_state_dict({})
            return
        state = self._first_state if start is None else start
        if self._first_state is None:
            self._first_state = _state_of(dataset)
        if state is not None and _is_stateful(dataset):
            dataset.load_state_dict(copy.deepcopy(state))

    def _take_generators(self) -> None:
        """Those of transforms get a seed for each sample. The others may decide the order, which
        the lanes have to agree on to divide it. So they are seeded once, from the states that the
        script gave them: the same in two lanes if they were the same, and different if not."""
        plan, epoch, _, lane = self._opening
        self._loans.close()
        found = [part for part in self.find_generators() if not _libraries.seeds_itself(part)]
        self.generators = OwnGenerators(part for part in found if part.in_transform)
        self._of_order = OwnGenerators(part for part in found if not part.in_transform)
        self._lend()
        seed, by_path = seeds_for(plan.seed, epoch, [1], OPEN)[0][-1], self._of_order.by_path
        self._seeds = lane.seeds
        if not lane.samples:
            self._seeds = {
                path: zlib.crc32(
                    f"{path} {plan.rank if is_unseeded(each) else state_digest(each)}".encode(),
                    seed,
                )
                for path, each in by_path.items()
            }
        for path in self._seeds.keys() & by_path.keys():
            seed_generator(by_path[path], self._seeds[path])

    def _lend(self) -> None:
        self._loans.enter_context(self.generators.lent())
        self._loans.enter_context(self._of_order.lent())
        if self._avoids_threads:
            self._loans.enter_context(_libraries.without_threads())

    def _begin(self, saved: Lane | None = None) -> None:
        """Opens the dataset at the start of the epoch, or at a saved state."""
        plan, epoch, _, lane = self._opening
        self._iterator = None
        self._ahead.clear()
        self._loans.close()
        self.generators = OwnGenerators()
        self._seed(0, OPEN)
        self.prepare(self._opening)
        self._start = lane.start if lane.samples else lane.dataset
        # Either call may undo part of the other, so the one that is more recent comes last.
        self._rewind(self._start)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        _libraries.start_stages(self._parts, plan.seed, epoch)
        self._take_generators()
        self.generators.seed(seeds_for(plan.seed, epoch, [0], OPEN)[0][-1])
        if saved and saved.dataset is not None:
            self.dataset.load_state_dict(copy.deepcopy(saved.dataset))
        self._iterator = iter(self.dataset)
        if saved and saved.iterator is not None:
            self._iterator.load_state_dict(copy.deepcopy(saved.iterator))
        self._samples, self._fingerprint = (saved.samples, saved.fingerprint) if saved else (0, 0)
        self._restarts = 0 if saved or self._start is None else 1 + self.in_worker
        self._read_to = (self._samples, self._fingerprint or 0)
        self._found = lane.ahead is None

    def _open(self, opening: Opening) -> None:
        self._opening, (plan, epoch, _, lane) = opening, opening
        self._parts = reach(self.dataset, "dataset", code=False)
        self._avoids_threads = _libraries.runs_code_on_threads(self._parts)
        self._trusts_state = plan.inexact or _libraries.state_is_whole(self._parts)
        has_state = lane.dataset is not None or lane.iterator is not None
        if lane.samples and has_state and self._trusts_state and self._goes_on_from(lane):
            return
        name = type(self.dataset).__name__
        if lane.samples:
            _log.warning(
                "Replaying %d samples of %s to find its place in epoch %d, as %s. "
                "A waypost.data.ShuffledStream needs no replay.",
                lane.samples,
                name,
                epoch,
                "its state_dict leaves something out" if has_state else "it has no state_dict",
            )
        self._begin()
        while self._samples < lane.samples:
            if self._next_sample() is END:
                refuse_change(
                    f"the dataset ends after {self._samples} samples, "
                    f"but {lane.samples} had been read"
                )
        if lane.fingerprint not in (None, self._fingerprint):
            refuse_inexact(plan, f"{name} did not repeat its samples of epoch {epoch}")

    def _goes_on_from(self, lane: Lane) -> bool:
        """Loads the saved state, and tells whether the samples that follow are the right ones."""
        if lane.ahead is None or self._opening.plan.inexact:
            self._begin(lane)
            return True
        attributes = getattr(self.dataset, "__dict__", {})
        before = {
            name: copy.copy(value) if isinstance(value, list | dict | deque) else value
            for name, value in attributes.items()
        }
        try:
            self._begin(lane)
            self._read_ahead(lane.ahead[0])
        except Exception as error:
            _log.warning("%s refused its saved state: %r", type(self.dataset).__name__, error)
            self._found = False
        if not self._found:
            self._iterator = None
            attributes.update(before)
        return self._found

    def _next_sample(self) -> Any:
        self._seed(self._samples, SAMPLE)
        sample = next(self._iterator, END)
        if sample is END and self._restarts:
            # Some datasets read the state that an epoch left as "nothing more", not as a new
            # start. Others never rewind, as torch gives a worker a new copy for each epoch.
            self._restarts -= 1
            if self.in_worker and not self._restarts:
                self._rewind(None)
            self._seed(0, OPEN)
            self._iterator = iter(self.dataset)
            return self._next_sample()
        self._restarts = 0
        self._read_to = (self._samples + 1, fingerprint(sample, self._read_to[1]))
        self._found |= self._read_to == self._opening.lane.ahead
        if sample is not END:
            self._samples += 1
            self._fingerprint = None if self._fingerprint is None else self._read_to[1]
        return sample

    def _read_batch(self) -> tuple[Lane, list[Any]]:
        plan, first = self._opening.plan, self._samples
        size = plan.batch_size or 1
        samples: list[Any] = []
        while len(samples) < size and (sample := self._next_sample()) is not END:
            samples.append(sample)
        ended = len(samples) < size
        self._iterator = None if ended else self._iterator
        of_iterator = None if self._iterator is self.dataset else _state_of(self._iterator)
        states = (_state_of(self.dataset), of_iterator, self._start)
        lane = Lane(self._samples, ended, *states, self._seeds, self._fingerprint)
        if not samples or (ended and plan.drop_last):
            return lane, []
        self._seed(first, COLLATE)
        return lane, [self.collate(samples if plan.batch_size else samples[0])]

    def _read_ahead(self, samples: int) -> None:
        while self._iterator is not None and self._samples < samples:
            try:
                self._ahead.append(self._read_batch())
            except Exception as error:  # raised when its batch is due
                self._ahead.append(error)
                self._iterator = None

    def fetch(self, job: Opening | bool) -> tuple[Lane, list[Any]] | None:
        with self._loans:
            self._lend()
            if isinstance(job, Opening):
                self._open(job)
            if not job or (self._iterator is None and not self._ahead):
                return None
            result = self._ahead.popleft() if self._ahead else self._read_batch()
            if isinstance(result, Exception):
                raise result
            lane, batch = result
            has_state = lane.dataset is not None or lane.iterator is not None
            if has_state and self._trusts_state and not self._opening.plan.inexact:
                self._read_ahead(lane.samples + _SAMPLES_AHEAD)
                if self._fingerprint is not None and self._read_to[0] > lane.samples:
                    lane = replace(lane, ahead=self._read_to)
            return lane, batch
