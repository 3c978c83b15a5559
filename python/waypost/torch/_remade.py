"""Waypost loaders that stand in for a torch loader, or for any iterable of batches."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from torch.utils import data

Loader = TypeVar("Loader", bound=data.DataLoader[Any])

_LOADING = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def exact_loader(given: Any, kind: type[Loader], **changes: Any) -> Loader:
    """A Waypost loader with the dataset, order and workers of a torch one, but for ``changes``.

    ``dataset`` and ``batch_sampler`` stand for the given loader's own, where a library wraps them.
    """
    dataset = changes.pop("dataset", given.dataset)
    batches = changes.pop("batch_sampler", given.batch_sampler)
    order: dict[str, Any] = {"batch_size": given.batch_size, "drop_last": given.drop_last}
    if not isinstance(dataset, data.IterableDataset):
        if batches is None:
            order |= _order_of(given.sampler, dataset)
        elif _is_plain(batches, data.BatchSampler):
            order = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
            order |= _order_of(batches.sampler, dataset)
        else:
            order = {"batch_sampler": batches}
    return kind(dataset, **{name: getattr(given, name) for name in _LOADING} | order | changes)


class _Batches(data.IterableDataset[Any]):
    def __init__(self, batches: Any) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        batches: Iterable[Any] = self.batches
        return iter(batches)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            return getattr(self.batches, name)
        raise AttributeError(name)


class _CountedBatches(_Batches):
    def __len__(self) -> int:
        return len(self.batches)


def _unchanged(batch: Any) -> Any:
    return batch


def stream_of(batches: Iterable[Any], kind: type[Loader], **options: Any) -> Loader:
    """A Waypost loader that reads any iterable of ready batches as a stream."""
    stream = (_CountedBatches if isinstance(batches, Sized) else _Batches)(batches)
    return kind(stream, batch_size=None, collate_fn=_unchanged, **options)


def _is_plain(sampler: Any, kind: type) -> bool:
    """Whether it is torch's own, or a library's saveable copy of that."""
    library = type(sampler).__module__.partition(".")[0]
    return library in ("torch", "accelerate", "torchdata") and (
        type(sampler).__name__.removeprefix("Seedable") == kind.__name__
    )


def _order_of(sampler: Any, dataset: Any) -> dict[str, Any]:
    shuffles = _is_plain(sampler, data.RandomSampler) and not sampler.replacement
    if (shuffles or _is_plain(sampler, data.SequentialSampler)) and len(sampler) == len(dataset):
        return {"shuffle": shuffles}
    return {"sampler": sampler}
