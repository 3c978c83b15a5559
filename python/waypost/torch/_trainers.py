"""What the adapters for Lightning and for the Hugging Face Trainer share.

A trainer goes on working after its optimizer's step: it validates, steps schedulers and ends the
epoch. So an adapter tells the run about a step only when all that is done and the next has not
begun. A checkpoint then lies between two batches or between two epochs, with nothing half done.
"""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from .._errors import UsageError
from .._run import Run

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


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a misspelt option at once, rather than when the data and the model are loaded."""
    known = [name for name in inspect.signature(Run).parameters if name != "state"]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"{unknown[0]} is not an option of a run. They are: {', '.join(known)}.")
    return dict(options)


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


def get_generators() -> dict[str, Any]:
    """The global generators, as values that can be compared and saved."""
    name, words, *rest = np.random.get_state(legacy=True)
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(words).tobytes(), *rest),
        "torch": [state.numpy().tobytes() for state in (torch.get_rng_state(), *devices)],
    }


def set_generators(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    name, words, position, has_gauss, gauss = states["numpy"]
    np.random.set_state((name, np.frombuffer(words, np.uint32), position, has_gauss, gauss))
    cpu, *devices = (torch.frombuffer(bytearray(raw), dtype=torch.uint8) for raw in states["torch"])
    torch.set_rng_state(cpu)
    for device, state in enumerate(devices[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(state, device)
