"""The training loaders of one fit, and where they are.

``trainer.train_dataloader`` stays what the script gave. Lightning fetches from Waypost loaders that
are made from it.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from .._inexact import Inexact
from .._log import logger
from ..data._listed import enlist
from ..torch import DataLoader
from . import _exact
from ._internals import STAGES, Loops
from ._making import Making, changed


@dataclass
class Feed:
    given: Any
    loader: Any
    """A Waypost loader, unless ``inexact=`` has let the given one through."""
    first_marks: dict[str, Any]
    epoch: int = 0
    """That of the pass in progress, or else of the next one."""
    taken_before: int = 0
    """The loader's ``batches_taken`` when the pass began."""

    @property
    def is_exact(self) -> bool:
        return isinstance(self.loader, DataLoader)

    @property
    def ran_out(self) -> bool:
        return self.is_exact and self.loader.epoch > self.epoch

    @property
    def length(self) -> int | None:
        try:
            return len(self.loader)
        except (TypeError, NotImplementedError):
            return None


class Loaders:
    def __init__(self, loops: Loops, inexact: Inexact) -> None:
        self.loops, self.trainer, self.inexact = loops, loops.trainer, inexact
        self.making = Making(loops, inexact)
        self.feeds: list[Feed] = []
        self.reloads = bool(self.trainer.reload_dataloaders_every_n_epochs)
        # Whether training chose the rows, so that a resume may make a loader from later ones.
        self.follows_hooks = self.reloads
        # A run keeps the order that it began with, on any number of ranks.
        self.distributed = loops.adds_samplers
        self.in_pass = False
        # While a resume is on its way to the place of the save, no loader is made anew.
        self.held = False
        self._new_feeds: list[Feed] = []
        self._saved_seeds: dict[int, int | None] = {}
        self._saved_pass: Mapping[str, Any] | None = None
        loops.wrap("prepare loader", self._prepare)
        loops.wrap("load positions", lambda method: None)
        loops.wrap("begin batches", self._begin_pass)
        loops.wrap("end epoch", self._end_pass)
        for stage in STAGES:
            loops.wrap(f"set up {stage}", self._set_up)

    @property
    def _exact_feeds(self) -> list[Feed]:
        return [feed for feed in self.feeds if feed.is_exact]

    def _set_up(self, method: Callable[[], None]) -> None:
        if self.held:
            return
        method()
        if self._new_feeds:
            self.feeds, self._new_feeds = self._new_feeds, []
            self.loops.show_loaders([feed.given for feed in self.feeds])
            enlist({"data": [feed.loader for feed in self._exact_feeds]}, self.inexact)
            for feed in self._exact_feeds:
                feed.epoch = feed.loader.epoch

    def _prepare(self, method: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode != "train":
            return _exact.for_validation(method(loader, shuffle, mode))
        given = method(loader, shuffle, mode) if self.distributed else loader
        seed = self._saved_seeds.get(len(self._new_feeds))
        exact = _exact.for_training(
            given, self.loops, self.inexact, distributed=self.distributed, seed=seed
        )
        self._new_feeds.append(feed := Feed(given, exact, _marks(given)))
        # Lightning measures this and begins to read it at once, before a position can be set.
        return iter(()) if feed.length is None else range(feed.length)

    def _begin_pass(self, method: Callable[[Any], None], fetcher: Any) -> None:
        loops, exact = self.loops, self._exact_feeds
        saved, self._saved_pass = self._saved_pass, None
        of_file, fetched = loops.take_positions_of_file(), loops.batch_index
        if not saved:
            for feed in exact:
                # One that was made anew would repeat the order of the first epoch.
                feed.epoch = max(feed.epoch, self.trainer.current_epoch)
                _end_epoch(feed.loader)
                feed.loader.set_epoch(feed.epoch)
            if fetched:
                self._load(of_file)
        elif any(map(operator.ne, saved["geometry"], self._geometry())):
            fetched = loops.batch_index = self._batches_done(fetched)
        else:
            fetched = saved.get("fetched", fetched)
        for feed in exact:
            feed.loader.collate_fn = getattr(feed.given, "collate_fn", feed.loader.collate_fn)
            feed.taken_before = feed.loader.batches_taken - fetched
        self.in_pass = True
        loaders = [feed.loader for feed in self.feeds]
        loops.begin_fetching(loaders, fetched, [feed.ran_out for feed in self.feeds])

    def _batches_done(self, counted: int) -> int:
        """With other ranks or another batch size, the rest of the epoch has another length."""
        sized = [feed for feed in self._exact_feeds if feed.length and not feed.ran_out]
        if not sized:
            return counted
        longest = max((feed.loader for feed in sized), key=len)
        return int(min(len(longest) - longest.batches_left, self.trainer.num_training_batches - 1))

    def _end_pass(self, method: Callable[[], None]) -> None:
        self.in_pass = False
        for feed in self._exact_feeds:
            _end_epoch(feed.loader)
            feed.epoch = feed.loader.epoch
        method()

    def _trained_on(self, feed: Feed) -> int:
        gives_none = feed.ran_out and not self.loops.cycles
        return int(feed.loader.batches_taken - (0 if gives_none else self.loops.fetched_ahead))

    def disagreement(self) -> str | None:
        """How Lightning's count of this epoch's batches differs from the loaders', if it does."""
        if not self.in_pass:
            return None
        counted, fetched = self.loops.batch_index, self.loops.fetched
        if counted != fetched and not self.loops.step_fetches:
            return f"it counts {counted} batches, but has fetched {fetched}"
        for feed in self._exact_feeds:
            taken = self._trained_on(feed) - feed.taken_before
            if taken != fetched and not feed.ran_out:
                return f"it has trained on {fetched} batches, but the loader gave {taken}"
        return None

    def positions(self) -> list[Any]:
        """After the last batch that was trained on, not the last that Lightning fetched."""
        return [
            feed.loader.state_dict(after=self._trained_on(feed))
            if self.in_pass and feed.is_exact
            else getattr(feed.loader, "state_dict", lambda: None)()
            for feed in self.feeds
        ]

    def _geometry(self) -> list[Any]:
        return [self.trainer.world_size, *(feed.length for feed in self.feeds)]

    def state_dict(self) -> dict[str, Any]:
        reloaded = self.feeds if self.reloads else []
        return {
            "calls": self.making.calls,
            "reloaded": self.loops.reload_epochs(),
            "distributed": self.distributed,
            "geometry": self._geometry(),
            "epochs": [feed.epoch for feed in self.feeds],
            "marks": [changed(feed.first_marks, _marks(feed.given)) for feed in reloaded],
            "fetched": self.loops.fetched if self.in_pass else 0,
        }

    def remake(self, saved: Mapping[str, Any], positions: list[Any], mid_epoch: bool) -> None:
        """Makes the loaders as they were made then, and holds them until the fit goes on."""
        self.distributed = saved["distributed"]
        self._saved_seeds = {
            index: each["seed"] for index, each in enumerate(positions) if _is_position(each)
        }
        if "calls" in saved:
            self.making.repeat(saved["calls"])
        else:
            self.loops.make_loaders("train")
        self.loops.set_reload_epochs(saved.get("reloaded", {}))
        self.held, self._saved_seeds = True, {}
        for feed, marks in zip(self.feeds, saved.get("marks", []), strict=False):
            for name, value in marks.items():
                setattr(feed.given.dataset, name, value)
        if self._load(positions):
            self._saved_pass = saved if mid_epoch else None
            for feed, epoch in zip(self.feeds, saved.get("epochs", []), strict=False):
                feed.epoch = epoch

    def _load(self, positions: list[Any]) -> bool:
        """A file of Lightning's, or ``fresh="data"``, may leave a loader with no position."""
        pairs = list(zip(self.feeds, positions, strict=False))
        if len(positions) != len(self.feeds) or any(
            feed.is_exact and not _is_position(position) for feed, position in pairs
        ):
            logger.info("The data has no saved position, so a new pass over it begins.")
            return False
        for feed, position in pairs:
            if feed.is_exact and self.follows_hooks:
                feed.loader.load_state_dict(position | {"split": {}})
            elif position is not None:
                feed.loader.load_state_dict(position)
        for feed in self._exact_feeds:
            feed.epoch = feed.loader.epoch
        return True


def _is_position(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"order", "seed", "epoch"}


def _end_epoch(loader: DataLoader[Any]) -> None:
    """Lightning counts the batches, and never asks for the one that would end the epoch."""
    if loader.batch_index:
        loader.set_epoch(loader.epoch + 1)


def _marks(loader: Any) -> dict[str, Any]:
    """What hooks may set on a dataset that is made anew, and that the run cannot search."""
    dataset = getattr(loader, "dataset", None)
    values = {} if isinstance(dataset, IterableDataset) else getattr(dataset, "__dict__", {})
    return {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
