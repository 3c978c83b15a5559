"""Turns the loader that a trainer made into one that resumes exactly."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

from accelerate.data_loader import (  # type: ignore[import-untyped, import-not-found, unused-ignore]
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
)
from torch.utils import data
from transformers.trainer_utils import seed_worker

from ..data._seeding import COLLATE, reseed, sample_seed, seeds_for
from ..torch import DataLoader, _trainers


class TrainerLoader(DataLoader[Any]):
    """``original`` is the loader that this one stands for."""

    original: Any
    # Makes the same loader with the Trainer's shuffle in place of Waypost's.
    in_original_order: Callable[[], "TrainerLoader"] | None = None

    def keep_original_order(self) -> None:
        """For a run that began under ``transformers.Trainer``, so that its epoch is completed."""
        if self.in_original_order:
            vars(self).update(vars(self.in_original_order()), in_original_order=None)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # The first release saved None for a subclass's own loader.
        if state is None or state.get("order") == "sampler":
            self.keep_original_order()
        if state is not None:
            super().load_state_dict(state)


class _Batches(data.IterableDataset[Any]):
    """Any iterable of batches, as a stream."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)


class _CountedBatches(_Batches):
    batches: Any

    def __len__(self) -> int:
        return len(self.batches)


def _unchanged(batch: Any) -> Any:
    return batch


def _collate_share(collate: Callable[[Any], Any], rank: int, ranks: int, samples: list[Any]) -> Any:
    """A short last batch is filled up from its own start, so that every rank takes the step."""
    reseed(seeds_for(sample_seed(), 0, [rank], COLLATE)[0])
    filled = len(samples) + -len(samples) % ranks
    return collate([samples[index % len(samples)] for index in range(rank, filled, ranks)])


def _undo_sharding(given: Any, args: Any) -> dict[str, Any]:
    """Accelerate has divided the data among the ranks, which Waypost's loader does itself."""
    dataset, batches = given.dataset, given.batch_sampler
    if not isinstance(dataset, data.IterableDataset):
        return (
            {"batch_sampler": batches.batch_sampler} if type(batches) is BatchSamplerShard else {}
        )
    if not isinstance(dataset, IterableDatasetShard) and type(given) is not DataLoaderDispatcher:
        return {}
    changes = {"dataset": dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset}
    if args.world_size == 1:
        return changes
    # With no group, all ranks read it under the same seeds, and so in the same order.
    return changes | {
        "group": False,
        "batch_size": given.batch_size * args.world_size,
        "collate_fn": partial(
            _collate_share, given.collate_fn, args.process_index, args.world_size
        ),
    }


def exact_loader(given: Any, args: Any) -> DataLoader[Any]:
    """A Waypost loader with the dataset, collator and order that the trainer chose."""
    if isinstance(given, DataLoader):
        return given
    seed = args.seed if args.data_seed is None else args.data_seed
    plain = getattr(type(given), "__iter__", None) is data.DataLoader.__iter__
    if plain or isinstance(given, DataLoaderShard | DataLoaderDispatcher):
        changes = _undo_sharding(given, args) | {"seed": seed}
        if getattr(given.worker_init_fn, "func", None) is seed_worker:
            changes["worker_init_fn"] = None
        make = partial(_trainers.exact_loader, given, TrainerLoader, **changes)
        loader = make()
        if type(loader.sampler) is data.RandomSampler:
            sampler = getattr(changes.get("batch_sampler", given.batch_sampler), "sampler", None)
            loader.in_original_order = partial(make, shuffle=None, sampler=sampler or given.sampler)
    else:
        stream = (_CountedBatches if isinstance(given, Sized) else _Batches)(given)
        loader = TrainerLoader(stream, batch_size=None, collate_fn=_unchanged, seed=seed)
    loader.original = given
    return loader
