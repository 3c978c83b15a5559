"""What a loader knows of the insides of `datasets` (tested: 5.2) and WebDataset (tested: 1.0)."""

import random
import sys
from collections.abc import Iterator
from typing import Any

from ._generators import generators_among, is_unseeded
from ._reach import Part, library_of


def is_of_datasets(value: Any) -> bool:
    """Such a stream's order follows from its own seeds and the epoch given to ``set_epoch``."""
    return any(library_of(base) == "datasets" for base in type(value).__mro__)


def state_is_whole(parts: list[Part]) -> bool:
    """False where `datasets` is known to leave out rows that it has read and not yet given.

    Among several sources, the rows that one lost may be due too late for a check to see it.
    """
    steps = [part.value for part in parts if is_of_datasets(part.value)]
    names = " ".join(type(step).__name__ for step in steps)
    in_batches = any(getattr(step, "__dict__", {}).get("batched") for step in steps)
    return "BufferShuffled" not in names and not (in_batches and "Cycling" in names)


def doubt_about(parts: list[Part]) -> str | None:
    for part in generators_among(parts):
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
