"""``waypost.Run``."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from datetime import datetime, timedelta
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from . import _native, _options
from ._best import BestFinder
from ._counting import is_asked_for_range
from ._ending import Ending
from ._errors import UsageError
from ._inexact import Inexact
from ._journal import Proof, Recorder
from ._kinds import frameworks_in_use
from ._log import logger, notice
from ._metrics import Scores
from ._nodes import Checkpoint
from ._options import Best, Duration, PathLike
from ._printable import printable_message
from ._rules import Rename
from ._state import State
from ._time_limit import limit_ns

_NEWEST, _STEP, _NEVER = range(3)
# Kernels on an accelerator round to 16 bits on the way.
_ACCELERATOR_ROUNDING = 1e-3


class Run:
    """Saves a training state as it advances, and resumes it bit for bit.

    ``state`` is a dict that the caller owns. It is read at each save and filled at a restore:
    models, optimizers, loaders and writable arrays in place, and other entries by replacing them.
    Opening a run restores its newest good checkpoint, if it has one. docs/python.md lists the
    options.
    """

    __module__ = "waypost"

    restored: Checkpoint | None
    """The checkpoint that was last resumed or restored from, or None."""
    id: str
    """Text that stays the same across restarts, for trackers."""

    _has_stepped = False
    """Since the run opened or went back."""
    _counts_by_range = False
    _steps_taken_back = 0

    def __init__(
        self,
        directory: PathLike,
        state: MutableMapping[str, Any],
        *,
        resume: bool | int = True,
        start_from: PathLike | None = None,
        fresh: str | Iterable[str] | None = None,
        optional: str | Iterable[str] | None = None,
        inexact: str | Iterable[str] | None = None,
        rename: Rename | None = None,
        every_steps: int | None = None,
        every: Duration | None = None,
        max_overhead: float | None = None,
        keep_last: int | None = None,
        keep_every: Duration | None = None,
        keep_every_steps: int | None = None,
        keep_best: str | Best | Iterable[str | Best] | None = None,
        keep_only: str | Iterable[str] | None = None,
        background: bool = True,
        overlap: bool = False,
        on_commit: Callable[[Checkpoint], object] | None = None,
        mirror: PathLike | None = None,
        mirror_every: int | str | timedelta | None = None,
        shared: bool = True,
        group: Any = None,
        timeout: Duration | None = None,
        signals: bool | Iterable[int] = True,
        link: bool = True,
        max_staging: int | str | None = None,
        threads: int | None = None,
        clock: Callable[[], float] | None = None,
        journal: bool = True,
        stop_after: Duration | datetime | None = None,
    ) -> None:
        if on_commit is not None and not callable(on_commit):
            raise UsageError(f"on_commit must be a function, not {on_commit!r}.")
        if overlap and not background:
            raise UsageError("overlap=True needs background=True.")
        self._best = _options.best_rules(keep_best)
        options: dict[str, Any] = {
            "directory": _options.path("The first argument of Run", directory),
            "resume": {True: _NEWEST, False: _NEVER}[resume] if type(resume) is bool else _STEP,
            "resume_step": 0 if type(resume) is bool else _step_to_resume(resume),
            "start_from": None if start_from is None else _options.path("start_from", start_from),
            "every_steps": _options.count("every_steps", every_steps),
            "every_ns": _options.duration_ns("every", every),
            "max_overhead": _options.fraction("max_overhead", max_overhead),
            "keep": (
                _options.count("keep_last", keep_last),
                _options.duration_ns("keep_every", keep_every),
                _options.count("keep_every_steps", keep_every_steps),
                self._best,
                _options.entry_patterns("keep_only", keep_only),
            ),
            "signals": _options.signal_numbers(signals),
            "max_staging": _options.size_bytes("max_staging", max_staging),
            "threads": _options.count("threads", threads),
            "mirror_every": _options.mirror_interval(mirror_every, mirror),
            "mirror": None if mirror is None else _options.path("mirror", mirror),
            "shared": _options.switch("shared", shared),
            "stop_after_ns": limit_ns(stop_after, clock),
        }
        ranks = self._ranks = _find_ranks(group, _options.duration_ns("timeout", timeout))
        self.directory = Path(os.fsdecode(options["directory"])).absolute()
        self._best_finder = BestFinder(self.directory, options["mirror"])
        self._state = State(
            state,
            fresh=_options.names("fresh", fresh),
            optional=_options.names("optional", optional),
            inexact=Inexact(inexact),
            rename=rename,
            starts_elsewhere=start_from is not None,
            overlap=overlap,
            rank=ranks.rank if ranks else 0,
        )
        self._between_steps = [f.between_steps for f in frameworks_in_use() if f.between_steps]
        self._engine = _native.open_run(
            state=self._state,
            group=ranks,
            on_commit=on_commit,
            clock=clock,
            background=background,
            link=link,
            journal=journal,
            rounding=_ACCELERATOR_ROUNDING * any(f.uses_accelerator() for f in frameworks_in_use()),
            rank=ranks.rank if ranks else 0,
            world_size=ranks.world_size if ranks else 1,
            timeout_ns=ranks.timeout_ns if ranks else 0,
            **options,
        )
        self._ending = Ending(self, self._engine, signals=bool(options["signals"]))
        self._recorder = self._state.recorder = Recorder(state, self._engine)
        self._ending.catch_up = self._recorder.catch_up
        self._ending.undo += _install_fences(self._engine, self._state) if overlap else []
        self._ending.undo += [self._state.end]
        self._ending.undo += [ranks.hang_up] if ranks else []
        try:
            self._engine.resume()
            restored, world_size = self._engine.restored(), ranks.world_size if ranks else 1
            if mirror and not shared and restored and restored.world_size != world_size:
                self._state.mirror_of_slices = os.fspath(mirror).rstrip("/")
            if ranks:
                ranks.after_resume()
            self._state.begin_training()
        except BaseException as error:
            self._end_by(error)
            raise
        self._begin()
        self._note_changes()
        self.id = self._engine.id()
        self._may_be_finished = self.restored is not None

    def __repr__(self) -> str:
        return f"<waypost.Run {self.directory} at step {self.step}>"

    @property
    def step(self) -> int:
        """Steps done so far."""
        if not self._has_stepped and is_asked_for_range():
            self._counts_by_range, self._steps_taken_back = True, 0
        return self._engine.step()

    @property
    def best(self) -> Checkpoint | None:
        """The best committed checkpoint by the first ``keep_best`` rule, or None.

        After a resume on a new machine, it may be one in the mirror.
        """
        return self._find_best(self._best[0]) if self._best else None

    def _find_best(self, rule: tuple[str, int, bool]) -> Checkpoint | None:
        return self._best_finder.find(rule, self.restored)

    @property
    def proof(self) -> Proof | None:
        """What the steps that were repeated so far say of the resume, or None if there was none."""
        self._recorder.catch_up()
        if found := self._engine.proof():
            verdict, steps, step, cause = found
            return Proof(verdict, steps, step or None, cause or None)
        return None

    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints, oldest first."""
        return _native.checkpoints(self.directory)

    def advance(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Counts one optimizer step, and saves if one is due.

        It records the metrics, and does not wait for those that are on a device. When it is time to
        stop, it saves, closes the run and raises ``SystemExit``.
        """
        values = named if metrics is None else _join(metrics, named)
        self._advance(values, values)

    def _advance(self, values: dict[str, Any], recorded: dict[str, Any]) -> None:
        if not self._has_stepped:
            self._note_first_step()
        for settle in self._between_steps:
            settle()
        self._state.metrics.values = values
        for end_step in self._state.step_ends:
            end_step()
        if self._scores:
            for name, score in self._scores.readable(values):
                self._engine.metric(name, score)
        signal = self._engine.advance(recorded)
        if self._recorder.unread:
            self._recorder.hand_over()
        if signal and not self._ending.waits_for_others():
            self._end(saving=False, signal=signal)
        if self._ranks and self._engine.saved_step() == self.step:
            self._state.refusal = self._ranks.share(self._state.refusal)
        if self._state.refusal:
            self._raise_refusal()

    def _note_first_step(self) -> None:
        self._has_stepped = True
        lost, self._steps_taken_back = self._steps_taken_back, 0
        if lost > 0 and not self._state.rank:
            logger.warning(
                "A loop over range(run.step, n) cannot follow the rollback, and now ends %d steps "
                "early. Write it as `while run.step < n`.",
                lost,
            )

    def save(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Saves now, with these metrics and the last step's. Returns once the state is copied."""
        given = _join({} if metrics is None else metrics, named)
        self._save(given, given)

    def _save(self, values: dict[str, Any], recorded: Iterable[str]) -> None:
        self._may_be_finished = False
        for settle in self._between_steps:
            settle()
        self._state.metrics.values |= values
        self._engine.save()
        read = self._state.metrics.values
        if news := {name: read[name] for name in recorded if name in read}:
            self._recorder.catch_up()
            self._engine.record_late(self.step, news)
        if self._ranks:
            self._state.refusal = self._ranks.share(self._state.refusal)
        self._raise_refusal()

    def request_save(self) -> None:
        """Asks for a save at the next ``advance``. Any thread, signal handler or rank may ask."""
        self._engine.request_save()

    def fence(self) -> None:
        """With ``overlap``, waits until the state is copied, as an optimizer's step does."""
        self._engine.fence()

    def wait(self) -> None:
        """Waits until the save in progress is durable, and raises its error if it had one."""
        self._engine.wait()

    def gather(self, checkpoint: Checkpoint | None) -> None:
        """With ``shared=False``, copies a checkpoint whole to every node, for any reader to open.

        It first waits for the save in progress. Rank 0's argument counts.
        """
        if not isinstance(checkpoint, Checkpoint | None):
            raise UsageError(f"gather takes one of run.checkpoints(), not {checkpoint!r}.")
        if checkpoint and self._best_finder.is_in_mirror(checkpoint):
            checkpoint = None  # any node can read it there
        self._engine.gather(Path(checkpoint.path).name if checkpoint else None)

    def restore(
        self,
        step: int | None = None,
        *,
        before: int | None = None,
        keep: str | Iterable[str] | None = None,
    ) -> None:
        """Rolls the live state back to a step, or to the newest good checkpoint.

        With ``before``, it goes to the newest checkpoint of the live line whose step is below that.
        The entries in ``keep`` stay as they are now.
        """
        if step is not None and before is not None:
            raise UsageError("Give restore a step or before=, not both.")
        name, goal = ("step", step) if before is None else ("before", before)
        goal = -1 if goal is None else _options.count(name, goal, 0)
        self._state.keep(_options.names("keep", keep))
        self._recorder.catch_up()
        left_at = self.step
        try:
            kept = printable_message(", ".join(map(str, self._state.kept)))
            self._engine.roll_back(goal, before is not None, kept)
            self._state.tell_loaders_of_rollback()
        finally:
            self._state.kept = []
        self._may_be_finished = self._has_stepped = False
        self._steps_taken_back += left_at - self.step if self._counts_by_range else 0
        self._begin()

    def _note_changes(self) -> None:
        changes = self._state.stock.changes
        while changes:
            self._engine.note_change(printable_message(changes.pop(0)).encode())

    def _begin(self) -> None:
        self.restored = self._engine.restored()
        self._ending.first_step = self.step
        names = [metric for metric, _, _ in self._best]
        self._scores = Scores(names, self.restored) if names else None

    def close(self) -> None:
        """Saves if steps were taken and the state differs from the last save, and waits."""
        was_open = not self._engine.closed()
        self._end(saving=True)
        if was_open:
            self._state.check_loops_at_close()
            if self._may_be_finished and self.step == self._ending.first_step:
                self._tell_finished(self.step)

    def _tell_finished(self, step: int, setting: str = "folder") -> None:
        self._may_be_finished = False
        if not self._state.rank:
            notice(
                f"{self.directory} has finished at step {step}, so nothing is trained. "
                f"To start anew, use another {setting}."
            )

    def abandon(self) -> None:
        """Ends the run as an exception does: the save under way finishes, and no other starts."""
        self._end_by(sys.exception())

    def _raise_refusal(self) -> None:
        refusal, self._state.refusal = self._state.refusal, None
        if refusal:
            raise refusal

    def _end(self, *, saving: bool, signal: int = 0) -> None:
        try:
            if signal:
                self._ending.close_others()
        finally:
            signal = self._ending.close(saving=saving) or signal
        if signal:
            self._ending.close_others()
            if self._state.refusal:
                logger.warning("%s", self._state.refusal)
            raise SystemExit(_native.exit_status())
        if saving:
            self._raise_refusal()

    def _end_by(self, error: BaseException | None) -> None:
        signal = _native.signal_received() if self._ending.signals else 0
        if signal and isinstance(error, Exception) and not self._engine.closed():
            # A script that caught the exception would never learn that it was told to stop.
            logger.error("The step failed after a signal to stop.", exc_info=error)
            self._ending.close(saving=False)
            raise SystemExit(_native.exit_status())
        self._end(saving=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._end_by(error)


def _step_to_resume(resume: int | None) -> int:
    if resume is None or isinstance(resume, str | os.PathLike):
        raise UsageError(
            f"resume must be True, False or a step, not {resume!r}. "
            "To begin from a checkpoint elsewhere, pass its path as start_from."
        )
    return _options.count("resume", resume, 0)


def _join(metrics: Mapping[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise UsageError("Metrics need names: pass loss=loss, or a mapping.")
    return {**metrics, **named}


def _find_ranks(group: Any, timeout_ns: int) -> Any:
    if group is False or (group is None and "torch.distributed" not in sys.modules):
        return None
    from .torch._ranks import find_ranks

    return find_ranks(group, timeout_ns)


def _install_fences(engine: _native.Run, state: State) -> list[Callable[[], None]]:
    def fence() -> None:
        if state.deferring:
            engine.fence()

    return [each.install_fence(fence) for each in frameworks_in_use()]
