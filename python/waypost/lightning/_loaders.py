"""The loaders of one fit: how they were made, and where they are.

``trainer.train_dataloader`` stays what the script gave. Lightning fetches from Waypost loaders that
are made from it.
"""

import copy
import operator
import random
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from .._errors import UnsupportedError
from .._inexact import Inexact
from .._log import logger
from ..torch import DataLoader
from ..torch._trainers import exact_loader, get_generators, set_generators
from ._private import Loops

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Loaders:
    def __init__(self, loops: Loops, inexact: Inexact) -> None:
        self.loops, self.trainer, self.inexact = loops, loops.trainer, inexact
        self.given: list[Any] = []
        self.fed: list[Any] = []
        # For each of those, the epoch of its pass in progress, or else of its next one.
        self.epochs: list[int] = []
        self.in_pass = self.held = False
        # A run keeps the order that it began with, on any number of ranks.
        self.distributed = loops.adds_samplers
        self.made: dict[str, Any] = {}
        self.first_values: dict[str, dict[str, Any]] = {}
        self.saved: list[Any] = []
        self.saved_fetched: int | None = None
        self.resized = False
        loops.wrap("prepare loader", self._prepare)
        loops.wrap("load positions", lambda method: None)
        loops.wrap("begin batches", self._begin_pass)
        loops.wrap("end epoch", self._end_pass)
        for stage in ("train", "val"):
            loops.wrap(f"ask for {stage}", partial(self._ask, stage))
            loops.wrap(f"set up {stage}", partial(self._set_up, stage))

    def note_first_values(self) -> None:
        for stage in ("train", "val"):
            self.first_values.setdefault(stage, _plain_values(self.loops.source(stage)))

    def _ask(self, stage: str, method: Callable[[], Any]) -> Any:
        """Notes what ``train_dataloader`` and ``val_dataloader`` may depend on."""
        self.note_first_values()
        first, values = self.first_values[stage], _plain_values(self.loops.source(stage))
        self.made[stage] = {
            "counters": self.loops.counters(),
            "generators": get_generators(),
            "values": {name: value for name, value in values.items() if value != first.get(name)},
        }
        if stage == "train":
            self.given, self.fed, self.epochs = [], [], []
        return method()

    def _set_up(self, stage: str, method: Callable[[], None]) -> None:
        if not self.held:
            method()
            if stage == "train" and self.given:
                self.loops.show_loaders(self.given)

    def _prepare(self, method: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode != "train":
            return _repeatable(method(loader, shuffle, mode))
        self.given.append(method(loader, shuffle, mode) if self.distributed else loader)
        self.fed.append(fed := self._exact(self.given[-1]))
        self.epochs.append(fed.epoch if isinstance(fed, DataLoader) else 0)
        # Lightning measures this and begins to read it at once, before a position can be set.
        return range(length) if (length := _length(fed)) is not None else iter(())

    def _exact(self, loader: Any) -> Any:
        if not isinstance(loader, DataLoader) and not _is_torchs(loader):
            if self.inexact.covers("data"):
                return loader
            raise UnsupportedError(
                f"The training data comes from a {type(loader).__name__}, whose order and random "
                "draws a resume could not repeat. Give Lightning a DataLoader: for ready batches, "
                "DataLoader(batches, batch_size=None), where batches has __getitem__ or is an "
                'IterableDataset. To train with it as it is, pass inexact="data".'
            )
        loops, changes = self.loops, dict[str, Any]()
        indexed = not isinstance(loader.dataset, data.IterableDataset)
        shards = any(map(_shards_itself, (loader.sampler, loader.batch_sampler)))
        if self.distributed and not loops.adds_samplers and indexed and not shards:
            changes = _with_sampler(loader, loops.distributed_sampler(loader))
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        # Under tensor parallelism, several ranks take the same share.
        is_plain = not isinstance(loader, DataLoader)
        if not (is_plain or changes or 1 <= share["num_replicas"] < self.trainer.world_size):
            return loader
        saved = self.saved[len(self.fed)] if len(self.fed) < len(self.saved) else None
        seed = _draw_seed(loader.generator) if is_plain else loader.seed
        if shards or loops.adds_samplers or not (indexed and is_plain):
            changes |= {"rank": share["rank"], "world_size": share["num_replicas"]}
            seed = self.trainer.strategy.broadcast(seed)
        seed = saved.get("seed", seed) if isinstance(saved, dict) else seed
        return exact_loader(loader, DataLoader, seed=seed, group=False, **changes)

    def _own(self) -> dict[int, DataLoader[Any]]:
        return {index: fed for index, fed in enumerate(self.fed) if isinstance(fed, DataLoader)}

    def _begin_pass(self, method: Callable[[Any], None], fetcher: Any) -> None:
        loops, own = self.loops, self._own()
        of_file = loops.take_positions_of_file()
        if not self.in_pass:
            for index, loader in own.items():
                # One that was made anew would repeat the order of the first epoch.
                self.epochs[index] = max(self.epochs[index], self.trainer.current_epoch)
                _rewind(loader, self.epochs[index])
            if loops.batch_index:
                self._load(of_file)
        for index, loader in own.items():
            loader.collate_fn = self.given[index].collate_fn
        fetched = loops.batch_index if self.saved_fetched is None else self.saved_fetched
        if self.resized and own:
            fetched = loops.batch_index = self._batches_done(fetched)
        self.in_pass, self.saved_fetched, self.resized = True, None, False
        self.began = {index: loader.batches_taken - fetched for index, loader in own.items()}
        loops.begin_fetching(self.fed, fetched, [self._ran_out(i) for i in range(len(self.fed))])

    def _ran_out(self, index: int) -> bool:
        loader = self.fed[index]
        return isinstance(loader, DataLoader) and loader.epoch > self.epochs[index]

    def _batches_done(self, counted: int) -> int:
        """With other ranks or another batch size, the rest of the epoch has another length."""
        done = [
            (length, length - sum(1 for _ in loader._source.jobs(loader._place)))
            for index, loader in self._own().items()
            if (length := _length(loader)) and not self._ran_out(index)
            if not isinstance(loader.dataset, data.IterableDataset)
        ]
        limit = self.trainer.num_training_batches - 1
        return int(min(max(done)[1], limit)) if done else counted

    def _end_pass(self, method: Callable[[], None]) -> None:
        """Lightning counts the batches, and never asks for the one that would end the epoch."""
        self.in_pass = False
        for index, loader in self._own().items():
            if loader.batch_index:
                loader.set_epoch(loader.epoch + 1)
            self.epochs[index] = loader.epoch
        method()

    def disagreement(self) -> str | None:
        loops = self.loops
        if not self.in_pass:
            return None
        if not loops.step_fetches and loops.fetched != loops.batch_index:
            return f"it counts {loops.batch_index} batches, but has fetched {loops.fetched}"
        for index in self._own():
            taken = self._trained_on(index) - self.began[index]
            if taken != loops.fetched and not self._ran_out(index):
                return f"it has trained on {loops.fetched} batches, but the loader gave {taken}"
        return None

    def _trained_on(self, index: int) -> int:
        gave_none = self._ran_out(index) and not self.loops.cycles
        return int(self.fed[index].batches_taken - self.loops.fetched_ahead * (not gave_none))

    def positions(self) -> list[Any]:
        """After the last batch that was trained on, not the last that Lightning fetched."""
        return [
            loader.state_dict(after=self._trained_on(index))
            if self.in_pass and isinstance(loader, DataLoader)
            else getattr(loader, "state_dict", lambda: None)()
            for index, loader in enumerate(self.fed)
        ]

    def _geometry(self) -> list[Any]:
        return [self.trainer.world_size, *map(_length, self.fed)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "made": self.made,
            "reloaded": self.loops.reload_epochs(),
            "distributed": self.distributed,
            "geometry": self._geometry(),
            "epochs": self.epochs,
            "fetched": self.loops.fetched if self.in_pass else None,
        }

    def remake(self, saved: Mapping[str, Any], positions: list[Any], mid_epoch: bool) -> None:
        """Makes the loaders as they were made then, and holds them until the fit goes on."""
        self.distributed, self.saved = saved["distributed"], positions
        counters = self.loops.counters()
        for stage, made in saved.get("made", {"train": None}).items():
            source = self.loops.source(stage)
            live = vars(source) if source is not None and made else {}
            then = self.first_values[stage] | made["values"] if live else {}
            now = {name: live[name] for name in then if name in live}
            live.update(copy.deepcopy(then))
            if made:
                self.loops.set_counters(made["counters"])
                set_generators(made["generators"])
            self.loops.make_loaders(stage)
            live.update(now)
        self.loops.set_counters(counters)
        self.loops.set_reload_epochs(saved.get("reloaded", {}))
        self.held, self.saved, self.in_pass = True, [], mid_epoch
        self.resized = mid_epoch and any(map(operator.ne, saved["geometry"], self._geometry()))
        self.saved_fetched = saved.get("fetched")
        if self._load(positions) and "epochs" in saved:
            self.epochs = saved["epochs"]

    def _load(self, positions: list[Any]) -> bool:
        """A file of Lightning's, or ``fresh="data"``, may leave a loader with no position."""
        own = self._own()
        known = len(positions) == len(self.fed) and all("order" in positions[i] for i in own)
        for loader, position in zip(self.fed, positions if known else [], strict=False):
            if position is not None:
                loader.load_state_dict(position)
        if not known:
            self.in_pass = self.resized = False
            logger.info("No position of the data was given, so a new pass over it begins.")
        for index, loader in own.items():
            self.epochs[index] = loader.epoch
        return known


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


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _repeatable(loader: Any) -> Any:
    """A validation loader that keeps generators between its passes is replaced as well."""
    if not _is_torchs(loader):
        return loader
    if loader.persistent_workers or loader.generator or getattr(loader.sampler, "generator", None):
        return exact_loader(loader, DataLoader, seed=0, group=False)
    return loader


def _rewind(loader: DataLoader[Any], epoch: int) -> None:
    if loader.batch_index:
        loader.set_epoch(epoch + 1)
    loader.set_epoch(epoch)


def _plain_values(source: Any) -> dict[str, Any]:
    """Copies of its numbers, text and generators. Flags are left out: they guard lazy set-up."""

    def is_plain(value: Any) -> bool:
        items = value if type(value) in (list, tuple, set) else [value]
        return all(type(item) in (int, float, str) for item in items)

    return {
        name: copy.deepcopy(value) if isinstance(value, _GENERATORS) else copy.copy(value)
        for name, value in (vars(source) if source is not None else {}).items()
        if is_plain(value) or isinstance(value, _GENERATORS)
    }
