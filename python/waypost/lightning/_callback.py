"""``WaypostCheckpoint``."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._driver import checked_options
from .._errors import UsageError
from .._options import PathLike
from .._run import Run
from .._versions import require_for
from ..torch import DataLoader
from . import _state
from ._fit import Fit
from ._internals import Loops
from ._packages import callbacks, classes, flatten


class WaypostCheckpoint(*classes("callbacks", "Checkpoint")):  # type: ignore[misc]
    """Saves a ``Trainer.fit`` as it goes, and resumes it bit for bit. It replaces ModelCheckpoint.

    The options are those of ``waypost.Run``. ``run`` is the run of the latest fit.
    """

    __module__ = "waypost.lightning"

    # What Lightning takes ckpt_path="best" to mean.
    best_model_path = ""

    def __init__(self, directory: PathLike, **options: Any) -> None:
        self.directory = directory
        self.options = checked_options(options)
        self.run: Run | None = None
        self._fit: Fit | None = None
        self._loops: Loops | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_fit": None, "_loops": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_for(type(trainer))
        if sum(isinstance(each, WaypostCheckpoint) for each in trainer.callbacks) > 1:
            raise UsageError(
                "A trainer can resume from only one WaypostCheckpoint. Give it all the rules: "
                "they combine."
            )
        if not self.options.get("keep_best") and callbacks(trainer, "ModelCheckpoint"):
            # Scripts read the first one's best_model_path, as trainer.checkpoint_callback's.
            trainer.callbacks = sorted(trainer.callbacks, key=lambda each: each is self)
        self._let_go()
        self._loops = Loops(trainer)
        if stage != "fit":
            self._loops.wrap("read file", partial(self._read_best, pl_module))
        elif not trainer.fast_dev_run:
            self.run, self._fit = None, Fit(self, self._loops, self.options)

    def _read_best(self, module: Any, method: Callable[..., None], path: Any, *args: Any) -> None:
        if path and str(path) == self.best_model_path:
            _state.load_weights(module, path)
        else:
            method(path, *args)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self.run = self._fit.open(self.directory)
            self._fit.take_over()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        for loader in _own_loaders(trainer, trainer.val_dataloaders):
            # A default seed follows the global generator at the time when the loader is made, and
            # a resumed fit makes it at another time.
            if not loader._seed_is_fixed:
                loader.load_state_dict(loader.state_dict() | {"seed": 0})

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer, trainer.val_dataloaders)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        _rewind(trainer, trainer.test_dataloaders)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._let_go() and self.run:
            self.run.abandon()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        # A fit with no batches has had no training to close it.
        if self._let_go() and self.run:
            self.run.close()
            found = [self.run.best] if self.run.best else self.run.checkpoints()
            self.best_model_path = str(found[-1].path) if found else ""

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._let_go()

    def _let_go(self) -> Fit | None:
        if self._loops:
            self._loops.unwrap()
        fit, self._fit, self._loops = self._fit, None, None
        return fit


def _own_loaders(trainer: Any, loaders: Any) -> list[DataLoader[Any]]:
    return [loader for loader in flatten(trainer, loaders) if isinstance(loader, DataLoader)]


def _rewind(trainer: Any, loaders: Any) -> None:
    """A Waypost loader would go on from where a sanity check or the last evaluation left it."""
    for loader in _own_loaders(trainer, loaders):
        loader.set_epoch(loader.epoch + 1)
        loader.set_epoch(0)
