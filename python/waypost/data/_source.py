"""What a loader asks of a kind of dataset."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NoReturn, TypeVar

from .._errors import MismatchError
from ._generators import OwnGenerators, generators_among
from ._memory import Memory
from ._reach import Part, reach
from ._seeding import Seeds, borrowed_generators, reseed, take_generators

_log = logging.getLogger("waypost")

# Stands in for the batch after an epoch's last.
END: Any = object()

# Turns jobs into their results, in order. Job n goes to worker n modulo the number of workers.
Runner = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass
class Plan:
    """The settings of a loader that decide which samples go into which batch."""

    seed: int
    batch_size: int | None
    drop_last: bool
    rank: int = 0
    world_size: int = 1
    workers: int = 0
    # Whether a run names the loader in inexact=.
    inexact: bool = False


@dataclass(frozen=True)
class Place:
    """Where the data stands between two batches."""

    epoch: int


PlaceT = TypeVar("PlaceT", bound=Place)


class Fetcher(ABC):
    """Carries out jobs beside the dataset: in this process, or as a copy in each worker."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.collate: Callable[[Any], Any] = list
        self.in_worker = False
        self.generators = OwnGenerators()

    def enter_worker(self) -> None:
        self.in_worker = True
        take_generators()

    def find_generators(self) -> list[Part]:
        collating = reach(self.collate, "collate_fn", skip=self.dataset)
        parts = {id(part.value): part for part in (*collating, *reach(self.dataset, "dataset"))}
        return generators_among(parts.values())

    def reseed(self, seeds: Seeds) -> None:
        reseed(seeds)
        self.generators.seed(seeds[-1])

    def __getitem__(self, job: Any) -> Any:
        try:
            if self.in_worker:
                return self.fetch(job)
            with borrowed_generators():
                return self.fetch(job)
        except StopIteration as error:
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error

    @abstractmethod
    def fetch(self, job: Any) -> Any: ...


class Source(ABC, Generic[PlaceT]):
    # Names the order in the saved state, and in messages.
    order: str
    # Whether a feed can be dropped and opened again at no cost.
    seeks_instantly = False
    # The place past the batch that a feed last tried to load, where a batch can be skipped.
    attempted: PlaceT | None = None

    def __init__(self, fetcher: Fetcher, plan: Plan) -> None:
        self.fetcher = fetcher
        self.plan = plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "memory"}

    @cached_property
    def memory(self) -> Memory:
        return Memory(self.fetcher.dataset)

    @abstractmethod
    def start(self, epoch: int) -> PlaceT: ...

    @abstractmethod
    def leave(self, place: PlaceT) -> PlaceT:
        """The start of the next epoch, with what carries over from this one."""

    @abstractmethod
    def feed(self, place: PlaceT, run: Runner) -> Iterator[tuple[Any, PlaceT]]:
        """The rest of the epoch: each batch with the place past it, then END and the next epoch."""

    def places(self, place: PlaceT, run: Runner) -> Iterator[PlaceT]:
        """The place past each batch that is left in the epoch."""
        return (past for batch, past in self.feed(place, run) if batch is not END)

    def doubt(self) -> str | None:
        """Why no resume could be exact, and what to do about it, where that is known."""
        return None

    def batch_count(self) -> int:
        return self.batches_left(self.start(0))

    @abstractmethod
    def batches_left(self, place: PlaceT) -> int: ...

    @abstractmethod
    def batch_index(self, place: PlaceT) -> int: ...

    @abstractmethod
    def describe(self, place: PlaceT) -> dict[str, Any]:
        """The place as plain data, with the facts that ``recall`` checks."""

    @abstractmethod
    def recall(self, state: Mapping[str, Any]) -> PlaceT: ...


def refuse_change(change: str) -> NoReturn:
    raise MismatchError(
        f"The data cannot go on from where it was saved: {change}. Change that back, or start the "
        'data afresh with Run(..., fresh=["data"]), where "data" is the loader\'s key in the state.'
        " If this is another job, such as another fold, give it its own folder."
    )


def refuse_inexact(plan: Plan, cause: str) -> None:
    if not plan.inexact:
        raise MismatchError(
            f"The data cannot go on exactly: {cause}. Let its order depend only on seeds and on "
            'the epoch given to its set_epoch. To go on anyway, pass Run(..., inexact=["data"]), '
            'where "data" is the loader\'s key in the state.'
        )
    _log.info("%s, which inexact= allows.", cause)
