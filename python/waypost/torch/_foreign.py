"""Makes a listed loader of Accelerate, Fabric or torchdata exact, in place.

The object stays the script's and keeps its other duties, but takes its batches from a Waypost
loader with its settings. Tested: accelerate 1.16, lightning 2.6, torchdata 0.11.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data

from .._log import logger
from ..data._batches import Batches
from ..data._seeding import COLLATE, reseed, sample_seed, seeds_for
from ._loader import DataLoader
from ._remade import exact_loader

_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_ACCELERATE = ("accelerate.data_loader",)
_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader",)


def _derives(cls: type, modules: tuple[str, ...], *names: str) -> bool:
    return any(base.__name__ in names and base.__module__ in modules for base in cls.__mro__)


def _is_fabrics(cls: type) -> bool:
    return _derives(cls, _FABRIC, "_FabricDataLoader")


def _is_accelerates(cls: type) -> bool:
    return _derives(cls, _ACCELERATE, "DataLoaderShard", "DataLoaderDispatcher")


def is_foreign(cls: type) -> bool:
    if issubclass(cls, data.DataLoader):
        return not hasattr(cls, "state_dict") or _derives(cls, _TORCHDATA, "StatefulDataLoader")
    return _is_fabrics(cls) or _is_accelerates(cls)


def _set_class(loader: Any, cls: type) -> None:
    # Accelerate hides __class__ behind a property.
    vars(object)["__class__"].__set__(loader, cls)


def _passed_on(name: str) -> Any:
    return property(lambda loader: getattr(loader._exact, name))


class _Exact:
    """The members that take the place of a foreign loader's own."""

    __slots__ = ()
    _exact: DataLoader[Any]

    epoch, batch_index, set_epoch = map(_passed_on, ["epoch", "batch_index", "set_epoch"])
    state_dict, skip = map(_passed_on, ["state_dict", "skip"])

    def __len__(self) -> int:
        return len(self._exact)

    def __iter__(self) -> Iterator[Any]:
        return (_AccelerateBatches if _is_accelerates(type(self)) else _ForeignBatches)(self)

    def peek(self) -> Any:
        return _to_device(self, self._exact.peek())

    def cycle(self) -> Iterator[Any]:
        return (_to_device(self, batch) for batch in self._exact.cycle())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "order" not in state:
            logger.info(
                "The checkpoint has the loader's own state, so it goes on in its own order."
            )
            _set_class(self, type(self).__bases__[0])
            self.load_state_dict(state)
        else:
            self._exact.load_state_dict(state)


@functools.cache
def _exact_class(cls: type) -> type:
    # An object can change only to a class whose first base has its layout.
    return type(cls.__name__, (cls, _Exact), vars(_Exact) | {"__module__": cls.__module__})


def _to_device(loader: Any, batch: Any) -> Any:
    cls = type(loader)
    if _is_accelerates(cls):
        device = loader.state.device if "state" in vars(loader) else loader.device
        move = sys.modules[_ACCELERATE[0]].send_to_device
        return batch if device is None else move(batch, device, non_blocking=loader._non_blocking)
    if _is_fabrics(cls) and loader.device is not None:
        return sys.modules[cls.__module__].move_data_to_device(batch, loader.device)
    return batch


class _ForeignBatches(Batches):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader._exact)
        self._loader = loader

    def __next__(self) -> Any:
        return _to_device(self._loader, super().__next__())


class _AccelerateBatches(_ForeignBatches):
    """``accelerator.accumulate`` asks the loader whether this is an epoch's last batch."""

    _is_active = False

    def _begin(self) -> None:
        super()._begin()
        self._loader.begin()
        self._is_active = True

    def __next__(self) -> Any:
        batch = super().__next__()
        with suppress(Exception):  # the next batch raises again when it is due
            self._loader.end_of_dataloader = self._cursor._is_at_end()
        return batch

    def _end(self) -> None:
        super()._end()
        self._loader.iteration = self._cursor.epoch
        if self._is_active:
            self._loader.end()


def collate_share(collate: Callable[[Any], Any], rank: int, ranks: int, samples: list[Any]) -> Any:
    """A short last batch is filled up from its own start, so that every rank takes the step."""
    reseed(seeds_for(sample_seed(), 0, [rank], COLLATE)[0])
    filled = len(samples) + -len(samples) % ranks
    return collate([samples[index % len(samples)] for index in range(rank, filled, ranks)])


def _accelerates_share(loader: Any) -> dict[str, Any]:
    """Accelerate has divided the data among the ranks, which Waypost's loader does itself."""
    dataset, batches = loader.dataset, loader.batch_sampler
    if "state" in vars(loader):  # it reads on one rank, and sends each its part
        rank, ranks = loader.state.process_index, loader.state.num_processes
        size = getattr(batches, "batch_size", None)
        size = size and size // (ranks if loader.split_batches else 1)
    elif _derives(type(dataset), _ACCELERATE, "IterableDatasetShard"):
        rank, ranks, size = dataset.process_index, dataset.num_processes, loader.batch_size
        dataset = dataset.dataset
    elif _derives(type(batches), _ACCELERATE, "BatchSamplerShard"):
        rank, ranks, size = batches.process_index, batches.num_processes, batches.batch_size
        size = size and size // (ranks if batches.split_batches else 1)
        batches = batches.batch_sampler
    else:
        return {}
    if not isinstance(dataset, data.IterableDataset):
        sized = {"batch_size": size} if type(batches).__name__ == "BatchSampler" else {}
        return {"batch_sampler": batches, "rank": rank, "world_size": ranks} | sized
    if ranks == 1:
        return {"dataset": dataset}
    # All ranks read the whole stream under the same seeds, and so in the same order.
    return {
        "dataset": dataset,
        "generator": torch.Generator().manual_seed(0),
        "group": False,
        "batch_size": size and size * ranks,
        "collate_fn": functools.partial(collate_share, loader.collate_fn, rank, ranks),
    }


def _batch_sampler(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)


def exact_options(given: Any, seed: int | None) -> dict[str, Any]:
    """What ``exact_loader`` needs to give each rank the share that the given loader does."""
    sampler: Any = getattr(_batch_sampler(given), "sampler", given.sampler)
    generator = getattr(sampler, "generator", None) or given.generator
    if _derives(type(sampler), _ACCELERATE, "SeedableRandomSampler"):
        generator = torch.Generator().manual_seed(sampler.initial_seed)
    options = {
        "seed": getattr(_batch_sampler(given), "given_seed", None) if seed is None else seed,
        "generator": generator if isinstance(generator, torch.Generator) else None,
        # A stream divides itself, and needs the rank only for its seeds.
        "group": None if isinstance(given.dataset, data.IterableDataset) else False,
    }
    if isinstance(sampler, data.DistributedSampler):
        options |= {"rank": sampler.rank, "world_size": sampler.num_replicas}
    if _is_accelerates(type(given)):
        options |= _accelerates_share(given)
    return options


def _make_exact(given: Any, seed: int | None) -> DataLoader[Any]:
    return exact_loader(given, DataLoader, **exact_options(given, seed))


def _inner(loader: Any) -> Any:
    return loader._dataloader if _is_fabrics(type(loader)) else loader


def _doubt(loader: Any) -> str | None:
    cls = type(_inner(loader))
    if loader is _inner(loader) and not hasattr(cls, "state_dict"):
        cause = "torch's DataLoader cannot resume"
    elif not getattr(_inner(loader), "in_order", True):
        return "in_order=False gives batches in an order that no resume could repeat. Leave it out"
    elif getattr(loader, "skip_batches", 0):
        return "it skips batches, which a resume does itself. Leave out skip_first_batches"
    elif cls.__iter__.__module__.partition(".")[0] in ("torch", "torchdata", "accelerate"):
        return None
    else:
        cause = f"{cls.__name__} makes its batches in an __iter__ of its own"
    return f"{cause}. Use waypost.torch.DataLoader in its place"


def _copies_of(original: DataLoader[Any]) -> list[Any]:
    """The loaders that ``prepare`` or ``setup_dataloaders`` made to stand for a Waypost loader."""
    if not any(map(sys.modules.get, _ACCELERATE + _FABRIC)):
        return []

    def is_copy(loader: Any) -> bool:
        dataset = _inner(loader).dataset
        if _derives(type(dataset), _ACCELERATE, "IterableDatasetShard"):
            dataset = dataset.dataset
        if _is_fabrics(type(loader)):
            inner = _inner(loader)
            is_remade = isinstance(inner.sampler, data.DistributedSampler) and inner is not original
            return is_remade and type(inner) is type(original) and dataset is original.dataset
        if isinstance(dataset, data.IterableDataset) or original.batch_sampler is None:
            return dataset is original.dataset
        return _batch_sampler(loader) is original.batch_sampler

    everything = gc.get_objects()
    wrappers = {
        cls
        for cls in set(map(type, everything))
        if (_is_accelerates(cls) or _is_fabrics(cls)) and not issubclass(cls, _Exact)
    }
    return [each for each in everything if type(each) in wrappers and is_copy(each)]


def why_not_followed(loader: Any) -> str | None:
    """At a save, for a loader that came too late for ``take_over``, or that it never saw."""
    if is_foreign(type(loader)) and "_exact" not in vars(loader):
        return _doubt(loader) or "it was not in the state when the run opened. List it before"
    if type(loader) is DataLoader and not loader.batches_taken and _copies_of(loader):
        return "the loop reads a prepared copy of it. Prepare it before the run opens"
    return None


def _put_in_front(loader: Any, exact: DataLoader[Any]) -> None:
    vars(loader)["_exact"] = exact
    cls: type = type(loader)
    _set_class(loader, _exact_class(cls))


def take_over(loader: Any) -> Any:
    """The Waypost loader that gives this one's batches from now on, or else why none can."""
    if isinstance(loader, _Exact):
        return loader._exact
    if not is_foreign(type(loader)):
        copies = _copies_of(loader) if type(loader) is DataLoader else []
        if len(copies) > 1:
            return "several prepared loaders stand for it. List the one that the loop reads"
        for wrapper in copies:
            seed = loader.seed if loader._seed_is_given else None
            vars(loader).update(vars(_make_exact(_inner(wrapper), seed)))
            _put_in_front(wrapper, loader)
        return loader
    inner = _inner(loader)
    if issubclass(type(inner), DataLoader):
        _put_in_front(loader, inner)
    elif doubt := _doubt(loader):
        return doubt
    else:
        _put_in_front(loader, _make_exact(inner, None))
    return loader._exact
