"""The classes that users make their trainers from."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import transformers
from torch.utils.data import IterableDataset

from .._driver import checked_options
from .._errors import UnsupportedError
from .._inexact import Inexact
from .._run import Run
from . import _internals
from ._loader import exact_loader, global_masking
from ._training import Training


class WaypostMixin:
    """Makes a Trainer class save as it goes and resume bit for bit. List it first among the bases.

    ``waypost`` holds the options of ``waypost.Run``. Its ``directory`` is by default the folder
    ``waypost`` in ``args.output_dir``. ``run`` is the run of the latest ``train``.
    """

    __module__ = "waypost.transformers"

    data_collator: Any
    run: Run | None = None

    def __init__(self, *args: Any, waypost: Mapping[str, Any] | None = None, **named: Any) -> None:
        self._run_options = checked_options(waypost or {})
        super().__init__(*args, **named)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **named: Any) -> Any:
        """Resumes from the newest good checkpoint, or else from ``resume_from_checkpoint``."""
        _refuse_unsupported(self, args[0] if args else named.get("trial"))
        self.run = None
        begin = partial(Training, self, self._run_options, resume_from_checkpoint)
        with _internals.around_training_loop(self, begin), global_masking(self.data_collator):
            return super().train(None, *args, **named)  # type: ignore[misc]

    def get_train_dataloader(self) -> Any:
        return exact_loader(super().get_train_dataloader(), self)  # type: ignore[misc]


class Trainer(WaypostMixin, transformers.Trainer):  # type: ignore[misc]
    """``transformers.Trainer`` with Waypost's checkpoints, set by ``waypost={...}``."""

    __module__ = "waypost.transformers"


def _refuse_unsupported(trainer: Any, trial: object) -> None:
    fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin
    # Tensor parallelism gives several processes one batch. The loader follows accelerate in that.
    peers = trainer.get_tp_size()
    known_peers = getattr(trainer.accelerator.parallelism_config, "tp_size", 1)
    dispatches = trainer.accelerator.dispatch_batches
    if dispatches is None:
        dispatches = isinstance(trainer.train_dataset, IterableDataset)
    undispatch = 'Set accelerator_config={"dispatch_batches": False}.'
    instead = "Do without it, or use transformers.Trainer."
    accept = 'Do without it, or accept other batches with waypost={"inexact": "data"}.'
    exact_data = not Inexact(trainer._run_options.get("inexact")).covers("data")
    for feature, used, advice in [
        ("DeepSpeed", trainer.is_deepspeed_enabled, instead),
        ("FSDP on XLA", trainer.is_fsdp_xla_enabled, instead),
        ("FSDP1", fsdp and fsdp.fsdp_version != 2, 'Set fsdp_config={"version": 2}.'),
        ("tensor parallelism that accelerate does not know of", peers != known_peers, instead),
        ("tensor parallelism on a dispatched stream", peers > 1 and dispatches, undispatch),
        ("context parallelism", trainer.get_cp_size() > 1, instead),
        ("a hyperparameter search", trial is not None, instead),
        ("auto_find_batch_size", trainer.args.auto_find_batch_size and exact_data, accept),
        ("ignore_data_skip", trainer.args.ignore_data_skip and exact_data, accept),
    ]:
        if used:
            raise UnsupportedError(
                f"Waypost cannot resume a Trainer exactly with {feature}. {advice}"
            )
