"""What a loader knows of the insides of `datasets` (tested: 5.2) and WebDataset (tested: 1.0)."""

import random
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._versions import release
from ._generators import generators_among, is_unseeded
from ._reach import Part

_DATASETS = "datasets.iterable_dataset"
_RUN_USERS_CODE = ("MappedExamplesIterable", "FilteredExamplesIterable", "Generator")


def is_of_datasets(value: Any) -> bool:
    """Such a stream's order follows from its own seeds and the epoch given to ``set_epoch``."""
    return any(base.__module__ == _DATASETS for base in type(value).__mro__)


def state_is_whole(parts: list[Part]) -> bool:
    """False where `datasets` is known to leave out rows that it has read and not yet given.

    Among several sources, the rows that one lost may be due too late for a check to see it.
    """
    steps = [part.value for part in parts if is_of_datasets(part.value)]
    names = " ".join(type(step).__name__ for step in steps)
    in_batches = any(getattr(step, "__dict__", {}).get("batched") for step in steps)
    return "BufferShuffled" not in names and not (in_batches and "Cycling" in names)


def runs_code_on_threads(parts: list[Part]) -> bool:
    """`datasets` reads the sources that it interleaves or shuffles ahead, each on a thread."""
    kinds = {part.path: type(part.value) for part in parts}
    threaded = tuple(
        f"{path}."
        for path, kind in kinds.items()
        if "CyclingMultiSources" in kind.__name__ or "InterleavedShards" in kind.__name__
    )
    return any(
        path.startswith(threaded)
        and kind.__module__.startswith("datasets.")
        and kind.__name__ in _RUN_USERS_CODE
        for path, kind in kinds.items()
    )


class _AtOnce(Executor):
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def without_threads() -> Iterator[None]:
    """On a thread, the script's functions would draw from whatever generator is in place by then,
    even training's."""
    module = vars(sys.modules[_DATASETS])
    usual = module.get("concurrent")
    module["concurrent"] = SimpleNamespace(futures=SimpleNamespace(ThreadPoolExecutor=_AtOnce))
    try:
        yield
    finally:
        module["concurrent"] = usual


def doubt_about(parts: list[Part]) -> str | None:
    # Before NumPy 2, a copy of a seeded generator looks like one that had no seed.
    for part in generators_among(parts) if release(np.__version__) >= (2,) else []:
        if is_of_datasets(part.holder) and is_unseeded(part.value):
            return (
                "its stream is shuffled or interleaved with no seed, so every start has another "
                "order. Pass seed= to shuffle and to interleave_datasets"
            )
    return None


class _StageRandom(random.Random):
    """Stands in for the generator that a WebDataset stage would seed from the clock."""


def seeds_itself(generator: Part) -> bool:
    return is_of_datasets(generator.holder) or isinstance(generator.value, _StageRandom)


def _stages(parts: list[Part]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The path, kind and settings of each WebDataset stage that makes random choices."""
    if webdataset := sys.modules.get("webdataset"):
        filters = webdataset.filters
        for path, stage, *_ in parts:
            if type(stage) is filters.FilterFunction and stage.f is filters._shuffle:
                yield path, "shuffle", stage.kw
            elif issubclass(type(stage), filters.detshuffle | webdataset.ResampledShards):
                yield path, "counts epochs", vars(stage)


def stage_seeds(parts: list[Part]) -> dict[str, tuple[dict[str, Any], str]]:
    """Where the stages keep seeds. By default WebDataset draws new ones at each start."""
    return {f"{path}.seed": (held, "seed") for path, _, held in _stages(parts) if held.get("seed")}


def start_stages(parts: list[Part], seed: int, epoch: int) -> None:
    """Makes the stages' choices depend on the epoch, and not on the clock or on earlier passes."""
    for number, (_, kind, settings) in enumerate(_stages(parts)):
        if kind == "counts epochs":
            settings["epoch"] = epoch - 1
            if not settings.get("deterministic", True):
                settings.update(deterministic=True, seed=seed)
        elif settings.get("seed") is None and type(settings.get("rng")) is not random.Random:
            settings["rng"] = _StageRandom(f"{seed} {epoch} {number}")
