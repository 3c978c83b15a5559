"""The script's loop over epochs, as far as a loader can see it."""

from collections.abc import Collection
from enum import Enum, auto

from .._counting import is_asked_for_range, loops_at_their_start
from .._errors import UsageError
from .._log import logger

_ADVICE = "Write the loop as `for epoch in loader.epochs(n)`, which follows a rollback."


class Style(Enum):
    UNSEEN = auto()  # nothing asked for the epoch before a pass, as with a validation loader
    ASKING = auto()  # it follows a rollback if it asks again, as `while loader.epoch < n` does
    RANGE = auto()  # `range(loader.epoch, n)`, whose later questions are only for a log
    EPOCHS = auto()


class EpochLoop:
    """A pass is one ``for`` over the loader. A rollback moves the loader, but not a ``range``
    around it. Such a loop goes on to its next pass without asking where the loader is."""

    def __init__(self) -> None:
        self.style = Style.UNSEEN
        self.is_unfinished = False
        """Whether the last thing that happened was a batch, as after a ``break``."""
        self.skips_past_end = 0
        self._next_epoch = 0  # which a loop that counts for itself takes to come next
        self._asked = self._rolled_back = self._ran_out = False
        self._resumed_with: Collection[EpochLoop] = ()  # until the first pass
        self._around_run: Collection[object] = ()

    def note_resume(self, loops: Collection["EpochLoop"]) -> None:
        self._resumed_with, self._around_run = loops, loops_at_their_start()

    def _tell_of_restarted_count(self, epoch: int) -> None:
        """It is no refusal, as the script may mean to train that many epochs more."""
        loops, self._resumed_with = self._resumed_with, ()
        unseen = all(each.style is Style.UNSEEN and not each._asked for each in loops)
        if loops and epoch and unseen and loops_at_their_start().difference(self._around_run):
            logger.warning(
                "The data resumes in epoch %d, but the loop around it counts from its start again, "
                "and so trains for longer than it would have. Write it as "
                "`for epoch in loader.epochs(n)`.",
                epoch,
            )

    def note_question(self) -> None:
        self._asked = True
        if (self._rolled_back or not self._next_epoch) and is_asked_for_range(depth=2):
            self.style, self._rolled_back = Style.RANGE, False

    def note_take(self, *, was_batch: bool) -> None:
        self.is_unfinished, self._ran_out, self._asked = was_batch, not was_batch, False

    def note_rollback(self, epoch: int, loops: Collection["EpochLoop"]) -> None:
        """``loops`` are those of all the run's loaders, of which one counts the job's epochs."""
        self._rolled_back = True
        self._asked = self._ran_out = False
        if epoch + 1 < self._next_epoch and all(each.style is Style.UNSEEN for each in loops):
            logger.warning(
                "The rollback takes the data back to epoch %d. A loop that counts epochs by itself "
                "now ends early. %s",
                epoch,
                _ADVICE,
            )

    def begin_pass(self, epoch: int) -> None:
        self.check(epoch)
        self._tell_of_restarted_count(epoch)
        if self._asked and self.style is Style.UNSEEN:
            self.style = Style.ASKING
        self._next_epoch = epoch + 1

    def check(self, epoch: int) -> None:
        """Call it as the script's loop moves on."""
        rolled_back, self._rolled_back = self._rolled_back, False
        counts = self.style is Style.RANGE or (self.style is Style.ASKING and not self._asked)
        if rolled_back and counts and epoch < self._next_epoch:
            raise UsageError(
                f"A rollback took the data back, and it is now in epoch {epoch}, but the loop has "
                f"counted on to epoch {self._next_epoch} and would end early. {_ADVICE} Then start "
                "the job again."
            )

    def check_at_close(self, epoch: int) -> None:
        """A rollback with no pass after it may be to the best weights, once training is over."""
        if self._ran_out:
            self.check(epoch)
