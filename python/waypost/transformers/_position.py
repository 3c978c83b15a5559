"""Where a trainer stands in its data, and the check that the loader stands there too."""

import math
from collections.abc import Callable
from typing import Any

import transformers
from transformers.trainer_utils import has_length

from .._errors import UnsupportedError
from ..torch import DataLoader
from ._loader import TrainerLoader


class Position:
    """Follows the Trainer's own count of epochs and of batches within the epoch."""

    loader: DataLoader[Any]

    def __init__(self, args: Any, checked: bool) -> None:
        self.args, self.checked = args, checked
        self.epoch = self.batches = self.taken = 0

    @property
    def length(self) -> int | None:
        return len(self.loader) if has_length(self.loader) else None

    @property
    def ran_out(self) -> bool:
        """The Trainer goes on asking for batches after data of unknown length has ended."""
        return self.loader.epoch > self.epoch

    @property
    def has_more(self) -> bool:
        return not self.ran_out and self.batches != self.length

    def skip(self, base: Callable[..., Any], loader: Any, *args: Any, **named: Any) -> Any:
        return loader if loader is self.loader else base(loader, *args, **named)

    def _epoch_length(self, max_steps: int) -> int:
        """What the fraction in ``state.epoch`` is a fraction of."""
        return int(self.length or max_steps * self.args.gradient_accumulation_steps)

    def seek(self, epoch: float, max_steps: int) -> None:
        """Moves the loader to a ``state.epoch`` that ``transformers.Trainer`` reached."""
        if isinstance(self.loader, TrainerLoader):
            self.loader.keep_original_order()
        self.loader.set_epoch(int(epoch))
        self.loader.skip(round(epoch % 1 * self._epoch_length(max_steps)))

    def follow_loader(self, mid_epoch: bool | None) -> None:
        """The place is the loader's, and not the step's: an epoch may have been cut short."""
        loader, args = self.loader, self.args
        accumulation = args.gradient_accumulation_steps
        self.epoch, self.batches = loader.epoch, loader.batch_index
        if self.batches and not (self.has_more if mid_epoch is None else mid_epoch):
            self.epoch, self.batches = self.epoch + 1, 0
        elif args.ignore_data_skip:
            loader.set_epoch(self.epoch + 1)
            self.batches = 0
        elif self.batches and self.length:
            # After a change of batch size, the position may lie within a batch.
            self.batches = max(self.length - loader.batches_left, 0)
        loader.set_epoch(self.epoch)
        self.steps_left = math.ceil(((self.length or 0) - self.batches) / accumulation)
        self.batches -= self.batches % accumulation
        self.taken = loader.batches_taken

    def count(self, batches: int) -> None:
        self.batches += batches
        self.taken += batches

    def next_epoch(self) -> None:
        self.epoch, self.batches = self.epoch + 1, 0

    def check_loader(self) -> None:
        loader = self.loader
        if self.checked and (loader.epoch, loader.batches_taken) != (self.epoch, self.taken):
            refuse_disagreement(
                f"it is at batch {self.batches} of epoch {self.epoch}, but its loader is at batch "
                f"{loader.batch_index} of epoch {loader.epoch}"
            )

    def check_trainer(self, state: Any) -> None:
        expected = self.epoch + self.batches / self._epoch_length(state.max_steps)
        if self.checked and not math.isclose(state.epoch, expected, rel_tol=1e-12):
            refuse_disagreement(f"it is at epoch {state.epoch}, but its data is at {expected}")


def refuse_disagreement(how: str) -> None:
    raise UnsupportedError(
        f"The trainer and Waypost disagree: {how}. Training stops here, as a resume would not be "
        "exact. A callback or subclass must not change the step, roll the run back or take "
        "batches from the loader. If none does, Waypost does not yet support transformers "
        f"{transformers.__version__}."
    )
