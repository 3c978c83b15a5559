"""The loader of NumPy batches."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from .._errors import UsageError
from . import _workers
from ._cursor import Cursor, checked_ranks, whole_number
from ._indexed import IndexedSource, IndexFetcher
from ._lane import StreamFetcher
from ._sampled import SampledSource
from ._shuffled import ShuffledSource, ShuffledStream
from ._source import Fetcher, Plan, Source
from ._stream import StreamSource

_JOBS_PER_WORKER = 2

_worker_fetcher: Fetcher


def default_collate(samples: Sequence[Any]) -> Any:
    """Stacks arrays and numbers, within dicts, tuples and lists. Other values become a list."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple | list):
        if any(len(sample) != len(first) for sample in samples):
            raise UsageError("The samples of a batch differ in length. Pad them in a collate_fn.")
        fields = [default_collate(field) for field in zip(*samples, strict=True)]
        if hasattr(first, "_fields"):
            return type(first)(*fields)
        return tuple(fields) if isinstance(first, tuple) else fields
    if isinstance(first, int | float | complex) or hasattr(first, "__array__"):
        arrays = [np.asarray(sample) for sample in samples]
        other = next((array.shape for array in arrays if array.shape != arrays[0].shape), None)
        if other is not None:
            raise UsageError(
                f"The samples of a batch have the shapes {arrays[0].shape} and {other}. "
                "Pad them in a collate_fn."
            )
        return np.array(arrays)
    return list(samples)


def _unchanged(sample: Any) -> Any:
    return sample


def _start_worker(fetcher: Fetcher) -> None:
    global _worker_fetcher
    _workers.settle_in()
    fetcher.enter_worker()
    _worker_fetcher = fetcher


def _fetch_in_worker(job: Any) -> Any:
    return _worker_fetcher[job]


class DataLoader(Cursor):
    """Batches of NumPy arrays, with the order and the seeds of ``waypost.torch.DataLoader``.

    ``dataset`` has ``__getitem__`` and ``__len__``, or else is an iterable. The other arguments
    mean what they do in torch. Workers are spawned, as JAX and TensorFlow do not survive a fork,
    and live until the dataset changes. With ``rank`` and ``world_size``, this process gets its
    share of each global batch, and ``batch_size`` is the size of that share.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        seed: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        multiprocessing_context: str = "spawn",
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if shuffle + (sampler is not None) + (batch_sampler is not None) > 1:
            raise UsageError("Give only one of shuffle, sampler and batch_sampler.")
        if batch_sampler is not None:
            if batch_size != 1 or drop_last:
                raise UsageError("A batch_sampler leaves no room for batch_size or drop_last.")
            batch_size = None
        batched = batch_size is not None or batch_sampler is not None
        self.dataset = dataset
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self.num_workers = whole_number("num_workers", num_workers, 0)
        self.collate_fn = collate_fn or (default_collate if batched else _unchanged)
        self._context = multiprocessing.get_context(multiprocessing_context)
        self._workers: list[ProcessPoolExecutor] | None = None

        plan = Plan(0, self.batch_size, drop_last, *checked_ranks(rank, world_size))
        given = sampler if batch_sampler is None else batch_sampler
        source: Source[Any]
        if isinstance(dataset, ShuffledStream):
            source = ShuffledSource(dataset, plan, has_sampler=given is not None)
        elif _is_indexed(dataset, needs_length=given is None):
            in_bulk = callable(getattr(dataset, "__getitems__", None))
            fetcher = IndexFetcher(dataset, batched=batched, in_bulk=in_bulk)
            if given is None:
                source = IndexedSource(fetcher, plan, shuffle=shuffle)
            else:
                source = SampledSource(fetcher, plan, given, batches=sampler is None)
        elif shuffle or given is not None or num_workers:
            raise UsageError(
                "shuffle, samplers and num_workers need a dataset with __getitem__ and __len__, "
                f"which {type(dataset).__name__} lacks."
            )
        elif isinstance(dataset, Iterable):
            source = StreamSource(StreamFetcher(dataset), plan)
        else:
            raise UsageError(
                "A dataset needs __getitem__ and __len__, or __iter__, "
                f"and {type(dataset).__name__} has neither."
            )
        self._begin(source, seed)

    def _update_plan(self) -> None:
        self._source.plan.workers = self.num_workers
        self._source.fetcher.collate = self.collate_fn

    def _discard_workers(self) -> None:
        for worker in self._workers or []:
            worker.shutdown(wait=False, cancel_futures=True)
        self._workers = None

    def _run(self, jobs: Iterator[Any]) -> Iterator[Any]:
        fetcher = self._source.fetcher
        if not self.num_workers:
            return map(fetcher.__getitem__, jobs)
        self._renew_stale_workers()
        if not self._workers or len(self._workers) != self.num_workers:
            self._workers = [
                ProcessPoolExecutor(1, self._context, _start_worker, (fetcher,))
                for _ in range(self.num_workers)
            ]
        return _in_order(self._workers, self._context, jobs)


def _is_indexed(dataset: Any, *, needs_length: bool) -> bool:
    # A torch IterableDataset inherits a __getitem__ that only raises.
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return False
    return hasattr(dataset, "__getitem__") and (hasattr(dataset, "__len__") or not needs_length)


def _in_order(
    workers: list[ProcessPoolExecutor], context: Any, jobs: Iterator[Any]
) -> Iterator[Any]:
    def submit(worker: ProcessPoolExecutor, job: Any) -> Any:
        # Its process starts with its first job.
        with _workers.starting_workers(context):
            return worker.submit(_fetch_in_worker, job)

    futures = map(submit, itertools.cycle(workers), jobs)
    pending = deque(itertools.islice(futures, _JOBS_PER_WORKER * len(workers)))
    while pending:
        batch = pending.popleft().result()
        pending.extend(itertools.islice(futures, 1))
        yield batch
