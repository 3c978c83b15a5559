"""``WaypostCheckpoint``."""

from typing import Any

from .._errors import UsageError
from .._options import PathLike
from .._run import Run
from .._versions import require_for
from ..torch import DataLoader, _trainers
from ._fit import Fit
from ._packages import classes, package_of


class WaypostCheckpoint(*classes("callbacks", "Checkpoint")):  # type: ignore[misc]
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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_for(type(trainer))
        if sum(isinstance(each, WaypostCheckpoint) for each in trainer.callbacks) > 1:
            raise UsageError(
                "A trainer can resume from only one WaypostCheckpoint. Give it all the rules: "
                "they combine."
            )
        if stage == "fit" and not trainer.fast_dev_run:
            self._let_go()
            self.run, self._fit = None, Fit(self, trainer, self.options)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self.run = self._fit.open(self.directory)
            self._fit.take_over()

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

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # a Tuner leaves before the run opens
            self._let_go()

    def _let_go(self) -> Fit | None:
        fit, self._fit = self._fit, None
        if fit:
            fit.loops.unwrap()
        return fit


def _own_loaders(trainer: Any, loaders: Any) -> list[DataLoader[Any]]:
    """The Waypost loaders in any nesting that Lightning accepts."""
    flattened = package_of(trainer).utilities.CombinedLoader(loaders).flattened
    return [loader for loader in flattened if isinstance(loader, DataLoader)]


def _rewind(trainer: Any, loaders: Any) -> None:
    """A Waypost loader would go on from where a sanity check or the last evaluation left it."""
    for loader in _own_loaders(trainer, loaders):
        loader.set_epoch(loader.epoch + 1)
        loader.set_epoch(0)
