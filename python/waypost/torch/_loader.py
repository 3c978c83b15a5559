"""A drop-in for torch's DataLoader that resumes exactly.

Waypost decides what goes into each batch. Workers, shared memory and pinning are left to an inner
torch loader, whose "indices" are Waypost's jobs and whose "dataset" is the fetcher.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import graph_settings

from .._errors import UnsupportedError, UsageError
from ..data import _workers
from ..data._cursor import Cursor, checked_ranks
from ..data._indexed import IndexedSource, IndexFetcher
from ..data._lane import Opening, StreamFetcher
from ..data._sampled import SampledSource
from ..data._seeding import WORKER, seeds_for
from ..data._shuffled import ShuffledSource, ShuffledStream
from ..data._source import Plan, Source
from ..data._stream import StreamSource

T_co = TypeVar("T_co", covariant=True)


class DataLoader(Cursor, data.DataLoader[T_co]):
    """``torch.utils.data.DataLoader`` with a position that can be saved, and seeds for each sample.

    It takes all of torch's arguments, and these:

    ``seed``
        Decides the order and all random choices. By default it is derived from ``generator`` or
        from torch's global generator, and a resume takes over the saved one. Among ranks, which
        have to agree, the default is 0.
    ``group``
        The process group to share the data among, by default the initialised one. With False,
        this process gets all of it.
    ``rank``, ``world_size``
        The share to take, in place of a group.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co] | ShuffledStream,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        group: "dist.ProcessGroup | Literal[False] | None" = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not in_order:
            raise UsageError(
                "in_order=False hands out batches as the workers finish them, an order that no "
                "resume could repeat. Leave it out, and raise prefetch_factor to hide slow samples."
            )
        super().__init__(
            cast("data.Dataset[T_co]", dataset),
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if batch_sampler is None and self.batch_sampler is not None:
            # Accelerate keeps only the batch sampler of a loader that it prepares.
            vars(self.batch_sampler)["given_seed"] = seed
        self._workers: data.DataLoader[Any] | None = None
        self._group = group if rank is None else False
        plan = Plan(0, self.batch_size, self.drop_last, *checked_ranks(rank, world_size))
        generator = generator or torch.default_generator
        if plan.world_size == 1:
            plan.seed = _seed_from(generator)

        source: Source[Any]
        given = batch_sampler if sampler is None else sampler
        if isinstance(dataset, ShuffledStream):
            # A trainer adds a DistributedSampler, and the stream is shared without one.
            is_own = given is not None and not isinstance(given, data.DistributedSampler)
            source = ShuffledSource(dataset, plan, has_sampler=is_own)
        elif isinstance(dataset, data.IterableDataset):
            source = StreamSource(_TorchStreamFetcher(dataset), plan)
        else:
            batched = self.batch_sampler is not None
            fetcher = IndexFetcher(dataset, batched=batched, in_bulk=_loads_in_bulk(dataset))
            if given is None:
                source = IndexedSource(fetcher, plan, shuffle=bool(shuffle))
            else:
                source = SampledSource(fetcher, plan, given, batches=sampler is None)
        self._begin(source, seed, generator)
        self._update_plan()

    def _update_plan(self) -> None:
        plan = self._source.plan
        plan.workers = self.num_workers
        self._source.fetcher.collate = self.collate_fn
        # Some frameworks start the group after the loader was made, so keep looking for it.
        if self._group is not False and dist.is_available() and dist.is_initialized():
            rank, world_size = dist.get_rank(self._group), dist.get_world_size(self._group)
            if rank < 0:
                raise UsageError("This process is not in the group that the loader was given.")
            plan.rank, plan.world_size = rank, world_size
            self._group = False
            if world_size > 1 and not self._seed_is_fixed:
                plan.seed = 0

    @property
    def _keeps_workers(self) -> bool:
        """Reading a stream changes the worker's copy, so each epoch gets new ones."""
        return self.persistent_workers and isinstance(self._source, IndexedSource)

    def _discard_workers(self) -> None:
        self._workers = None

    def _inner_loader(self, fetcher: Any) -> data.DataLoader[Any]:
        return data.DataLoader(
            fetcher,
            batch_size=None,
            sampler=_Jobs(),
            num_workers=self.num_workers,
            collate_fn=_unchanged,
            pin_memory=self.pin_memory,
            timeout=self.timeout,
            worker_init_fn=functools.partial(_start_worker, self.worker_init_fn),
            multiprocessing_context=self.multiprocessing_context,
            # Without one of its own, each iter() would draw from training's generator.
            generator=torch.Generator(),
            prefetch_factor=self.prefetch_factor if self.num_workers else None,
            persistent_workers=self._keeps_workers,
            pin_memory_device=self.pin_memory_device,
        )

    def _run(self, jobs: Iterator[Any]) -> Iterator[Any]:
        fetcher = self._source.fetcher
        if not self.num_workers and not self.pin_memory:
            return map(fetcher.__getitem__, jobs)
        if self._keeps_workers:
            self._renew_stale_workers()
        inner = self._inner_loader(fetcher) if self._workers is None else self._workers
        self._workers = inner if self._keeps_workers else None
        assert isinstance(inner.sampler, _Jobs) and inner.generator
        inner.sampler.jobs = jobs
        seeds = seeds_for(self.seed, self.epoch, [self._source.plan.rank], WORKER)
        inner.generator.manual_seed(seeds[0][0])
        with _workers.starting_workers(self.multiprocessing_context):
            return iter(inner)


class _Jobs:
    """A sampler that persistent workers can keep while its jobs are exchanged."""

    jobs: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.jobs


def _unchanged(result: Any) -> Any:
    return result


def _seed_from(generator: torch.Generator) -> int:
    """Follows the user's seeding as a draw would, but leaves the generator as it is."""
    digest = hashlib.blake2b(generator.get_state().numpy().tobytes(), digest_size=7).digest()
    return int.from_bytes(digest)


def _loads_in_bulk(dataset: Any) -> bool:
    """Whether ``__getitems__`` does more than loop, which would cost each sample its own seed."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is data.Subset.__getitems__:
        return _loads_in_bulk(dataset.dataset)
    if method is data.StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(_loads_in_bulk, parts.values() if isinstance(parts, dict) else parts))
    return callable(getattr(dataset, "__getitems__", None))


def _amend_worker_info(name: str, value: Any) -> None:
    # torch offers no way to set these, and datasets rely on both.
    object.__setattr__(data.get_worker_info(), name, value)


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    _workers.settle_in()
    info: Any = data.get_worker_info()
    fetcher = info.dataset
    fetcher.enter_worker()
    _amend_worker_info("dataset", fetcher.dataset)
    if worker_init_fn:
        worker_init_fn(worker)


class _TorchStreamFetcher(StreamFetcher):
    def prepare(self, opening: Opening) -> None:
        plan, epoch, worker, _ = opening
        shared_seed = seeds_for(plan.seed, epoch, [0], WORKER, lane=1)[0][0] >> 2
        if self.in_worker and (info := data.get_worker_info()):
            if info.id != worker:
                raise UnsupportedError(
                    f"torch {torch.__version__} does not give jobs to its workers in turn. "
                    "Use num_workers=0 with iterable datasets."
                )
            # The same on all ranks, as datasets that divide one shuffle among them expect.
            _amend_worker_info("seed", shared_seed + worker)
        if isinstance(self.dataset, data.IterDataPipe):
            shards = max(plan.workers, 1) * plan.world_size
            graph_settings.apply_sharding(
                self.dataset, shards, worker * plan.world_size + plan.rank
            )
            graph_settings.apply_random_seed(
                self.dataset, torch.Generator().manual_seed(shared_seed)
            )
