"""The Waypost loader that Lightning fetches from, for each loader that the script gave it."""

import copy
from typing import Any

import torch
from torch.utils import data

from .._errors import UnsupportedError
from .._inexact import Inexact
from ..torch import DataLoader
from ..torch._remade import exact_loader, stream_of
from ._internals import Loops


def for_training(
    loader: Any, loops: Loops, inexact: Inexact, *, distributed: bool, seed: int | None
) -> Any:
    """``distributed``: the run began with Lightning's samplers. ``seed``: the one that it saved."""
    trainer, is_own = loops.trainer, isinstance(loader, DataLoader)

    def options(first_seed: int, shared: bool = True) -> dict[str, Any]:
        rank, ranks = loops.share if shared else (0, 1)
        first_seed = trainer.strategy.broadcast(first_seed) if shared else first_seed
        return {"seed": first_seed if seed is None else seed, "rank": rank, "world_size": ranks}

    if not is_own and not _is_torchs(loader):
        if inexact.covers("data"):
            return loader
        if isinstance(loader, data.DataLoader) or not hasattr(loader, "state_dict"):
            raise UnsupportedError(
                f"The training data comes from a {type(loader).__name__}, whose order and random "
                "draws a resume could not repeat. Give Lightning torch's DataLoader, with "
                'batch_size=None for ready batches, or pass inexact="data".'
            )
        return stream_of(loader, DataLoader, **options(_draw_seed(None)))
    indexed = not isinstance(loader.dataset, data.IterableDataset)
    shards = any(map(_shards_itself, (loader.sampler, loader.batch_sampler)))
    changes = {}
    if distributed and trainer.world_size == 1 and indexed and not shards:
        changes = _with_sampler(loader, loops.distributed_sampler(loader))
    # Under tensor parallelism, several ranks take the same share.
    if is_own and not changes and loops.share[1] == trainer.world_size:
        return loader
    # With no distributed sampler, a plain loader holds what the script gave this rank.
    shared = is_own or shards or loops.adds_samplers or not indexed
    first_seed = loader.seed if is_own else _draw_seed(loader.generator)
    return exact_loader(loader, DataLoader, **changes, **options(first_seed, shared))


def for_validation(loader: Any) -> Any:
    """Only one that keeps generators between its passes needs replacing."""
    if _is_torchs(loader) and (
        loader.persistent_workers or loader.generator or getattr(loader.sampler, "generator", None)
    ):
        return exact_loader(loader, DataLoader, seed=0, group=False)
    return loader


def _is_torchs(loader: Any) -> bool:
    """Whether it loads as torch's DataLoader does. A subclass may only choose the arguments."""
    return isinstance(loader, data.DataLoader) and type(loader).__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )


def _shards_itself(sampler: Any) -> bool:
    return sampler is not None and (
        hasattr(sampler, "num_replicas") or _shards_itself(getattr(sampler, "sampler", None))
    )


def _with_sampler(loader: Any, sampler: Any) -> dict[str, Any]:
    batches = copy.copy(loader.batch_sampler)
    if batches is None:
        return {"sampler": sampler, "shuffle": None}
    batches.sampler = sampler
    return {"batch_sampler": batches}


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
