"""A run's state dict as the C engine sees it: the engine calls these methods."""

import sys
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from . import _collector, _native, _takeover, _transfers
from ._encode import Encoder
from ._errors import Error, MismatchError, StorageError, UsageError
from ._generators import capture_globals, restore_globals
from ._inexact import Inexact
from ._journal import Recorder as JournalRecorder
from ._kinds import Later, frameworks_in_use
from ._log import engine_message, logger
from ._metrics import StepMetrics
from ._nodes import Node, Tagged, holds_tensor, untag
from ._rename import Renames, rename_saved
from ._restore import Restorer, Turn
from ._rules import Rename, Steps, select
from ._variables import refuse_below
from .data._listed import enlist
from .recipes import RECIPES_KEY, Recipes
from .recipes._files import listed_tokenizers
from .search import ATTRIBUTES_KEY
from .search.encoder import RunEncoder
from .search.recall import Recall
from .search.record import Recorder
from .search.restorer import RunRestorer
from .search.stock import Stock

GENERATORS = _native.GENERATORS_KEY
_STATE_DICT_KEYS = {
    "an optimizer": {"state", "param_groups"},
    "a scheduler": {"last_epoch", "_last_lr"},
    "a GradScaler": {"scale", "_growth_tracker"},
    "a loader": {"order", "seed", "epoch", "position"},
}


class _Metrics(StepMetrics):
    were_read = False
    """The engine also captures a state that it does not save, but then it reads no metrics."""

    def __call__(self) -> list[tuple[str, float]]:
        self.were_read = True
        return super().__call__()


class State:
    recorder: JournalRecorder

    def __init__(
        self,
        entries: MutableMapping[Any, Any],
        *,
        fresh: list[str],
        optional: list[str],
        inexact: Inexact,
        rename: Rename | None,
        starts_elsewhere: bool,
        overlap: bool,
        rank: int,
    ) -> None:
        if not isinstance(entries, MutableMapping):
            raise UsageError(
                f"The state must be a dict, not a {type(entries).__name__}: "
                "for example dict(model=model, optimizer=optimizer)."
            )
        for name, value in entries.items():
            for owner, keys in _STATE_DICT_KEYS.items():
                if type(value) is dict and value.keys() >= keys and not inexact.covers(str(name)):
                    raise UsageError(
                        f"{name} is {owner}'s state_dict(), which neither follows training nor is "
                        "restored into the object. List the object itself. If you update and load "
                        f"the dict by hand, pass inexact=[{name!r}]."
                    )
        if "transformers" in sys.modules and (tokenizers := listed_tokenizers(entries)):
            optional, inexact = [*optional, *tokenizers], Inexact([*inexact.patterns, *tokenizers])
        self.entries = entries
        select([*fresh, *optional], entries)  # refuses a wrong pattern before training
        self.fresh = fresh
        self.optional = optional
        self.inexact = inexact
        self.overlap = overlap
        self.rank = rank
        self.recipes = Recipes()
        self.metrics = _Metrics(self.refuse_later)
        self.refusals_told: set[str] = set()
        self.refusal: Error | None = None
        self.was_restored = False
        self.mirror_of_slices: str | None = None
        """Set if the resume may have read from there what this node's folder does not have."""
        self.training = False
        """Whether the run is open, so that a restore is a rollback."""
        self.deferring: Encoder | None = None
        self.kept: list[Any] = []
        """The entries that a rollback in progress leaves alone."""
        # What this script does once only. Its checkpoints record it, so that a restart does not
        # do it again.
        self.once: dict[str, Node] = {"fresh": sorted(fresh)} if fresh else {}
        self.starts_elsewhere = starts_elsewhere
        self.renames = Renames(rename)
        if self.renames.lines:
            self.once["rename"] = self.renames.lines
        for framework in frameworks_in_use():
            framework.watch_steps()
        self.step_ends = [each.end_step for each in frameworks_in_use() if each.end_step]
        with _collector.paused():
            self._loaders = enlist(entries, inexact)
            self.stock = Stock(entries, inexact)
        self._restore_late: Callable[[], None] | None = None
        # The checkpoint that the run opened with, its rename rules, and the entries that it filled.
        self._opened_with: tuple[str, Steps, list[Any]] = "", [], []

    def capture(self) -> Node:
        for name in {GENERATORS, ATTRIBUTES_KEY, RECIPES_KEY} & self.entries.keys():
            raise UsageError(f'"{name}" is a name that a run keeps for itself. Rename it.')
        with _collector.paused():
            walk = RunEncoder(self.stock, overlap=self.overlap, training=self.training)
            recorder = Recorder(walk)
            tree = walk.items(self.entries.items())
            recipes = self.recipes.capture(walk, tree)
            if records := recorder.record(tree):
                tree[ATTRIBUTES_KEY] = records
            tree[GENERATORS] = capture_globals()
            for framework in frameworks_in_use():
                for name, cause in framework.unsaved_globals().items():
                    refuse_below(name, cause, walk)
                tree[GENERATORS] |= framework.note_devices(walk)
            if recipes:
                tree[RECIPES_KEY] = recipes
        self._refuse(list(recorder.refusals()))
        self.deferring = walk if walk.checks else None
        return Tagged("run", tree, self.once) if self.once else tree

    def _refuse(self, refusals: list[str]) -> None:
        """At once as the run opens, and otherwise after the first save that they bear on."""
        is_save, self.metrics.were_read = self.metrics.were_read, False
        if refusals and not self.training:
            raise UsageError("\n".join(refusals))
        if is_save and (news := [text for text in refusals if text not in self.refusals_told]):
            self.refusals_told.update(news)
            self.refuse_later(UsageError("\n".join([*news, "The checkpoint was still written."])))

    def search_late(self) -> None:
        """Takes stock of the entries that are ``Searched`` late, and restores their attributes.
        Those of the other entries are set once more, as the same hooks may have reset them.
        Until the first step it may be called again."""
        self.stock.take_late()
        if self._restore_late:
            self._restore_late()

    def restore_again(self, name: str) -> None:
        """Fills an entry in place once more, unless the run opened without restoring it."""
        path, steps, restored = self._opened_with
        if name not in restored:
            return
        with closing(self._reopen(path)) as reader:
            plan = Restorer(reader, self.entries)
            saved = plan.mapping(reader.tree()) or {}
            saved = {key: saved[key] for key in saved if key not in (GENERATORS, ATTRIBUTES_KEY)}
            if steps:
                saved = rename_saved(saved, self.entries, steps, {}, plan)
            later = plan.child(name, self.entries[name], saved[name])
            plan.read()
            later()
            plan.apply()

    def _reopen(self, path: str) -> _native.Reader:
        from ._files import open_reader  # which imports this module

        if self.mirror_of_slices:
            # Where the mirror cannot serve, the resume has brought all that it read to this node.
            with suppress(StorageError):
                return open_reader(f"{self.mirror_of_slices}/{Path(path).name}", None, self.rank)
        return open_reader(path, None, self.rank)

    def release(self) -> None:
        walk, self.deferring = self.deferring, None
        for check in walk.checks if walk else []:
            if name := check():
                raise UsageError(
                    f"{name} was changed while it was being copied, so the checkpoint would not "
                    "hold one step's state. Call run.fence() before such a change, or turn "
                    "overlap off."
                )

    def refuse_later(self, error: Error) -> None:
        """A refusal never costs a save: the run raises it once the save has been taken."""
        self.refusal = self.refusal or error

    pin = staticmethod(_transfers.pin)
    message = staticmethod(engine_message)

    def is_inexact(self, name: str) -> bool:
        return self.inexact.covers(name)

    def keep(self, patterns: list[str]) -> None:
        known = [*self.entries, GENERATORS]
        for pattern in patterns:
            if not select([pattern], known):
                raise UsageError(f"keep names {pattern!r}, but the state has {list(self.entries)}.")
        self.kept = select(patterns, known)

    def tell_loaders_of_rollback(self) -> None:
        loops = [loader._loop for loader in self._loaders.values()]
        for path, loader in self._loaders.items():
            loader._loop.is_unfinished = False  # a break now is to go on, not to end the epoch
            if not any(f"{path}/".startswith(f"{name}/") for name in self.kept):
                loader._loop.note_rollback(loader._place.epoch, loops)

    def check_loops_at_close(self) -> None:
        for loader in self._loaders.values():
            loader._loop.check_at_close(loader._place.epoch)

    def restore_other(self, path: str) -> int:
        """Starts from a format that only Python reads, and returns its step."""
        from ._files import open_source  # which imports this module

        source = open_source(path, None, self.rank)
        with closing(source.reader):
            self.restore(source.reader, False, source.format)
        return source.step

    @_collector.paused()
    def restore(self, reader: _native.Reader, resuming: bool, format_name: str = "") -> None:
        path, own_format, checkpoint = reader.describe()
        root = reader.tree()
        done = root.detail if type(root) is Tagged and root.tag == "run" else {}
        plan = RunRestorer(reader, self.stock)
        plan.rolling_back = self.training
        if type(untag(root)) is not dict:
            raise MismatchError(f"{path} holds no dict of entries. Read it with load_into.")
        saved = plan.mapping(root) or {}
        generators = saved.pop(GENERATORS, None)
        for framework in frameworks_in_use() if generators and checkpoint else ():
            generators = framework.follow_devices(generators, plan)
        records = plan.take_records(saved)
        habits = self._foreign_habits(saved) if checkpoint is None else {}
        live = None
        if (format_name or own_format) in _takeover.FORMATS:
            walk = RunEncoder(self.stock, overlap=False, training=False)
            live = walk.items(self.entries.items())
        if steps := self.renames.pending(done.get("rename", [])):
            saved = rename_saved(saved, self.entries, steps, habits, plan)
        else:
            saved = {habits.get(name, name): node for name, node in saved.items()}
        if live is not None:
            saved = _takeover.fit_entries(_takeover.find_entries(saved, live), live)
        if checkpoint is None:
            saved = self._drop_loose(saved, path)
        owed = not self.starts_elsewhere and done.get("fresh") != self.once.get("fresh")
        applies = owed or not resuming
        fresh = [*(self._fresh_entries(saved) if applies else []), *self.kept]
        if not self.training and (
            anew := [n for n in self.entries if n in fresh or n not in saved]
        ):
            self.stock.changes.append(f"The job starts {', '.join(map(str, anew))} anew.")
        generators = None if GENERATORS in self.kept else generators
        restored = [name for name in self.entries if name in saved and name not in fresh]
        recall = Recall(plan, records, restored)
        with ExitStack() as undo:
            recall.lay_out(undo)
            laters = self._plan_entries(saved, fresh, recall)
            # Ranks that did not exist at the save keep their own streams, and copy no other's.
            if generators and checkpoint and self.rank < checkpoint.world_size:
                plan.then(Turn.GENERATORS, lambda: restore_globals(generators))
            # A fall-back cannot undo a half-read entry that the older checkpoint lacks.
            if resuming and self.optional:
                self._verify_optional(reader)
            plan.read()
            undo.pop_all()
        for name, later in laters.items():
            self.entries[name] = later()
        plan.apply()
        if not self.training:
            recall.tell_edits()
            self._opened_with = path, steps, restored if checkpoint else []
            self._restore_late = recall.again(partial(self._reopen, path))
        self.was_restored = True
        self.metrics.clear()

    def begin_training(self) -> None:
        if not self.was_restored:
            self._fresh_entries({})
        elif not self.rank:
            loops = [loader._loop for loader in self._loaders.values()]
            for loop in loops:
                loop.note_resume(loops)
        self.training = True

    def end(self) -> None:
        del self.recorder  # it holds the engine, a cycle that the collector cannot see
        self.stock.leave()

    def _fresh_entries(self, saved: Mapping[Any, Node]) -> list[Any]:
        known = {**self.entries, **saved}
        for name in self.fresh:
            if not select([name], known):
                raise UsageError(f"fresh names {name!r}, but the state has {list(self.entries)}.")
        return select(self.fresh, known)

    def _verify_optional(self, reader: _native.Reader) -> None:
        step = 16 << 20
        optional = select(self.optional, self.entries)
        for entry in reader.entries():
            if any(f"{entry.name}/".startswith(f"{name}/") for name in optional):
                for offset in range(0, entry.nbytes, step):
                    reader.read_bytes(entry.index, offset, min(step, entry.nbytes - offset))

    def _foreign_habits(self, saved: dict[Any, Node]) -> dict[str, Any]:
        """The entries that ``torch.save`` recipes spell in their own way."""
        return {
            spelling: name
            for name in self.entries
            for spelling in (f"{name}_state_dict", f"{name}_state")
            if name not in saved and spelling in saved and spelling not in self.entries
        }

    def _drop_loose(self, saved: dict[Any, Node], path: str) -> dict[Any, Node]:
        """Such recipes also store loose values."""
        loose = [
            name for name in saved if name not in self.entries and not holds_tensor(saved[name])
        ]
        if loose:
            logger.warning("%s also holds %s, which the state has no entry for.", path, loose)
        return {name: node for name, node in saved.items() if name not in loose}

    def _plan_entries(
        self, saved: Mapping[Any, Node], fresh: list[str], recall: Recall
    ) -> dict[Any, Later]:
        plan = recall.plan
        odd = [
            name for name in {**self.entries, **saved} if (name in saved) != (name in self.entries)
        ]
        optional = select(self.optional, {**self.entries, **saved})
        left_alone = set(fresh)
        allowed = left_alone.union(optional)
        refused = [name for name in odd if name not in allowed]
        for name in odd:
            side = "only in the checkpoint" if name in saved else "not in the checkpoint"
            if name not in allowed:
                plan.problem(f"is {side}", name)
            elif name not in left_alone:
                logger.info("The optional entry %s is %s, so it is not restored.", name, side)
        laters = {
            name: plan.child(name, self.entries[name], saved[name]) for name in recall.restored
        }
        if not laters and len(select(self.fresh, self.entries)) < len(self.entries):
            plan.problem("has no entry of the checkpoint", "the state")
        recall.plan_parts()
        recall.plan_attributes()
        if plan.problems:
            plan.check(recall.advice() or self._advice(refused, plan))
        return laters

    def _advice(self, refused: list[Any], plan: Restorer) -> str:
        advice = (
            f"To allow entries that one side lacks, pass optional={refused[:12]!r}."
            if refused
            else "If names have changed, pass rename=; to leave an entry as it is, fresh=."
        )
        if any(name not in self.entries for name in refused):
            advice += " To restore an entry that the loop adds later, start it as None."
        proposal = self.renames.propose(plan.reader, self.entries)
        # With an entry lacking on each side, optional= would leave a renamed one unloaded.
        if proposal and len({name in self.entries for name in refused}) == 2:
            return f"Try {proposal}."
        return f"{advice}\nTry {proposal}." if proposal else advice
