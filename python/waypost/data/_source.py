"""What a loader asks of a kind of dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from .._errors import MismatchError
from ._seeding import borrowed_generators, take_generators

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
    persistent_workers: bool = False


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

    def enter_worker(self) -> None:
        self.in_worker = True
        take_generators()

    def covers_own_generators(self) -> bool:
        """Whether generators inside the dataset are saved or seeded along with it."""
        return False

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

    @abstractmethod
    def start(self, epoch: int) -> PlaceT: ...

    @abstractmethod
    def feed(self, place: PlaceT, run: Runner) -> Iterator[tuple[Any, PlaceT]]:
        """The rest of the epoch: each batch with the place past it, then END and the next epoch."""

    @abstractmethod
    def batch_count(self) -> int: ...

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
    )
