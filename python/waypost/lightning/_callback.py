"""``WaypostCheckpoint``."""

import ctypes
import signal
from typing import Any

from lightning.pytorch.callbacks import (
    BaseFinetuning,
    Checkpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from .._errors import UnsupportedError, UsageError
from .._options import PathLike
from .._run import Run
from ..torch import DataLoader, _trainers
from ._fit import Fit
from ._state import flatten

# The signal module knows only the handlers that were written in Python.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)

_UNRESUMABLE = {
    BaseFinetuning: (
        "adds parameter groups",
        "Give the optimizer all its groups in configure_optimizers, and set requires_grad by the "
        "epoch.",
    ),
    StochasticWeightAveraging: (
        "replaces the scheduler and adds an epoch",
        "Use Lightning's WeightAveraging.",
    ),
    ModelPruning: (
        "renames parameters",
        "Use torch.nn.utils.prune, beginning with prune.identity when the model is made.",
    ),
}


class WaypostCheckpoint(Checkpoint):  # type: ignore[misc]
    """Saves a ``Trainer.fit`` as it goes, and resumes it bit for bit. It replaces ModelCheckpoint.

    The options are those of ``waypost.Run``. ``run`` is the run of the latest fit.
    """

    __module__ = "waypost.lightning"

    # Lightning reads this for ckpt_path="best", which only files of its own can serve.
    best_model_path = ""

    def __init__(self, directory: PathLike, **options: Any) -> None:
        self.directory = directory
        self.options = _trainers.checked_options(options)
        self.run: Run | None = None
        self._fit: Fit | None = None
        self._handler: int | None = None
        self._file: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_fit": None, "_handler": None, "_file": {}}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(each, WaypostCheckpoint) for each in trainer.callbacks) > 1:
            raise UsageError(
                "A trainer can resume from only one WaypostCheckpoint. Give it all the rules: "
                "they combine."
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise UnsupportedError(
                f"{type(trainer.strategy).__name__} keeps state that WaypostCheckpoint cannot "
                "reach. Use ModelCheckpoint with it."
            )
        for callback in trainer.callbacks:
            for kind, (deed, advice) in _UNRESUMABLE.items():
                if isinstance(callback, kind):
                    raise UnsupportedError(
                        f"{type(callback).__name__} {deed} during training, so this run could "
                        f"not be resumed. {advice}"
                    )

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._file = checkpoint

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        file, self._file = self._file, {}
        if trainer.fast_dev_run:
            return
        self._fit = Fit(trainer, self.directory, self.options)
        self.run, self._file = self._fit.run, {}  # a resume calls on_load_checkpoint too
        if file and (self.run.restored or self.options.get("start_from")):
            # Lightning would next put the file's optimizers and counters beside the run's weights.
            file.clear()
            _trainers.warn(
                f"{trainer.ckpt_path} is not used: the fit goes on from step {self.run.step} of "
                f"{self.run.directory}. To start from that file, use an empty folder."
            )
        self._handler = _get_handler(signal.SIGTERM)
        trainer.callbacks = [self._fit, *trainer.callbacks]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            # Lightning has since put its own handler in place, which stops with nothing saved.
            if self.options.get("signals", True):
                _set_handler(signal.SIGTERM, self._handler)
            self._fit.prepare_first_fetch()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._fit:
            self._fit.note_generators()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in flatten(trainer.val_dataloaders):
            # A default seed follows the global generator at the time when the loader is made, and
            # a resumed fit makes it at another time.
            if isinstance(loader, DataLoader) and not loader._seed_is_fixed:
                loader.load_state_dict(loader.state_dict() | {"seed": 0})

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.val_dataloaders)
        if self._fit:
            self._fit.note_generators()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer.test_dataloaders)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._detach(trainer):
            _trainers.abandon(self.run, exception)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # A run that was already complete has had no training to close it.
        if fit := self._detach(trainer):
            fit.run.close()
            # Nor has it put the averaged weights into the model, as the end of training does.
            for callback in trainer.callbacks:
                if isinstance(callback, WeightAveraging) and not fit.began:
                    callback.on_train_end(trainer, pl_module)

    def _detach(self, trainer: Any) -> Fit | None:
        fit, self._fit = self._fit, None
        trainer.callbacks = [each for each in trainer.callbacks if each is not fit]
        return fit


def _rewind(loaders: Any) -> None:
    """A Waypost loader would go on from where a sanity check or the last evaluation left it."""
    for loader in flatten(loaders):
        if isinstance(loader, DataLoader):
            loader.set_epoch(loader.epoch + 1)
            loader.set_epoch(0)
