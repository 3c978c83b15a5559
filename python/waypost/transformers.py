"""Waypost for the Hugging Face Trainer. Importing this imports ``transformers``."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from accelerate.data_loader import (  # type: ignore[import-untyped, import-not-found, unused-ignore]
    BatchSamplerShard,
    DataLoaderDispatcher,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from torch.utils import data
from transformers.trainer_callback import ExportableState

from ._errors import UnsupportedError, UsageError
from ._run import Run
from .data._seeding import COLLATE, reseed, sample_seed, seeds_for
from .torch import DataLoader, _buckets, _trainers
from .torch._trainers import Slot, get_generators, set_generators, warn

__all__ = ["Trainer", "WaypostMixin"]

# The fields of TrainerState that training changes. The others follow the present arguments.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


class WaypostMixin:
    """Makes a Trainer class save as it goes and resume bit for bit. List it first among the bases.

    ``waypost`` holds the options of ``waypost.Run``. Its ``directory`` is by default the folder
    ``waypost`` in ``args.output_dir``. ``run`` is the run of the latest ``train``.
    """

    args: Any
    model: Any
    run: Run | None = None
    _training: "_Training | None" = None

    def __init__(self, *args: Any, waypost: Mapping[str, Any] | None = None, **named: Any) -> None:
        self._run_options = _trainers.checked_options(waypost or {})
        super().__init__(*args, **named)

    @property
    def _base(self) -> Any:
        return super()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **named: Any) -> Any:
        """Resumes from the run's newest good checkpoint, if it has one."""
        if resume_from_checkpoint not in (None, True):
            raise UsageError(
                "This trainer resumes by itself. In place of resume_from_checkpoint, use the "
                'options "resume" and "start_from" of waypost={...}.'
            )
        _refuse_unsupported(self, args[0] if args else named.get("trial"))
        options = {"directory": Path(self.args.output_dir, "waypost"), **self._run_options}
        _allow_missing_weights(self.model)
        with _empty_checkpoint() as folder, _Training(self, options, folder) as self._training:
            try:
                return self._base.train(str(folder), *args, **named)
            finally:
                self._training = None

    def call_model_init(self, *args: Any, **named: Any) -> Any:
        return _allow_missing_weights(self._base.call_model_init(*args, **named))

    def get_train_dataloader(self) -> Any:
        loader = self._base.get_train_dataloader()
        return loader if isinstance(loader, DataLoader) else _exact_loader(loader, self.args)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = self._base.set_initial_training_values(args, dataloader)
        if not self._training:
            return values
        epochs, steps_per_epoch, *_, max_steps = values
        self._training.open(dataloader, steps_per_epoch, max_steps)
        # Left alone, the Trainer takes one more step before it sees that it has finished.
        return (self._training.epochs_done if self._training.finished else epochs, *values[1:])

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, DataLoader):
            return dataloader
        return self._base.get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, *args: Any, **named: Any) -> Any:
        if self._training:
            self._training.between_steps()
        return self._base.get_batch_samples(*args, **named)

    def log(self, logs: dict[str, float], *args: Any, **named: Any) -> None:
        # The summary is the last sign of training before the best weights may replace the latest.
        if self._training and "train_runtime" in logs:
            self._training.finish()
        self._base.log(logs, *args, **named)


class Trainer(WaypostMixin, transformers.Trainer):  # type: ignore[misc]
    """``transformers.Trainer`` with Waypost's checkpoints, set by ``waypost={...}``."""


def _refuse_unsupported(trainer: Any, trial: object) -> None:
    for feature, used in {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        # These give several processes the same batch, and the loader would give each its own.
        "tensor parallelism": trainer.get_tp_size() > 1,
        "context parallelism": trainer.get_cp_size() > 1,
        "auto_find_batch_size": trainer.args.auto_find_batch_size,
        "ignore_data_skip": trainer.args.ignore_data_skip,
        "a hyperparameter search": trial is not None,
    }.items():
        if used:
            raise UnsupportedError(
                f"Waypost cannot resume a Trainer exactly with {feature}. Do without it, or use "
                "transformers.Trainer."
            )


def _allow_missing_weights(model: Any) -> Any:
    """When a folder lacks weights, the Trainer reads an attribute that a plain module lacks."""
    if not hasattr(model, "_keys_to_ignore_on_save"):
        model._keys_to_ignore_on_save = None
    return model


@contextmanager
def _empty_checkpoint() -> Iterator[Path]:
    """The Trainer takes its place in the epoch loop only from a checkpoint folder of its own."""

    def is_news(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        return not any(part in text for part in (folder, "missing keys in the checkpoint model"))

    logger = logging.getLogger("transformers.trainer")
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        safetensors.torch.save_file({}, Path(folder, "model.safetensors"))
        transformers.TrainerState().save_to_json(Path(folder, "trainer_state.json"))
        logger.addFilter(is_news)
        try:
            yield Path(folder)
        finally:
            logger.removeFilter(is_news)


class _Loader(DataLoader[Any]):
    # The Trainer cannot tell how many passes over data of unknown length were made before a resume.
    first_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(self.first_epoch + epoch)


def _collate_share(collate: Callable[[Any], Any], rank: int, ranks: int, samples: list[Any]) -> Any:
    """A short last batch is filled up from its own start, so that every rank takes the step."""
    reseed(seeds_for(sample_seed(), 0, [rank], COLLATE)[0])
    filled = len(samples) + -len(samples) % ranks
    return collate([samples[index % len(samples)] for index in range(rank, filled, ranks)])


def _exact_loader(given: Any, args: Any) -> _Loader:
    """A Waypost loader with the dataset, collator and order that the Trainer chose."""
    dataset, batches, collate = given.dataset, given.batch_sampler, given.collate_fn
    dataset = dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset
    batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
    order: dict[str, Any] = {"batch_sampler": batches}
    if isinstance(dataset, data.IterableDataset):
        order = {"batch_size": args.train_batch_size, "drop_last": args.dataloader_drop_last}
        undivided = isinstance(given, DataLoaderDispatcher) or dataset is not given.dataset
        if undivided and args.world_size > 1:
            # With no group, all ranks read it under the same seeds, and so in the same order.
            order |= {"batch_size": args.train_batch_size * args.world_size, "group": False}
            collate = partial(_collate_share, collate, args.process_index, args.world_size)
    elif type(batches) is data.BatchSampler:
        sampler: Any = batches.sampler
        order = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        shuffles = type(sampler) in (data.RandomSampler, SeedableRandomSampler)
        if shuffles and not sampler.replacement and len(sampler) == len(dataset):
            order["shuffle"] = True
        elif type(sampler) is not data.SequentialSampler:
            order["sampler"] = sampler
    return _Loader(
        dataset,
        collate_fn=collate,
        num_workers=given.num_workers,
        pin_memory=given.pin_memory,
        multiprocessing_context=given.multiprocessing_context,
        prefetch_factor=given.prefetch_factor,
        persistent_workers=given.persistent_workers,
        seed=args.seed if args.data_seed is None else args.data_seed,
        **order,
    )


class _Training(transformers.TrainerCallback):  # type: ignore[misc]
    """One call of ``train``. It runs before all other callbacks."""

    run: Run

    def __init__(self, trainer: Any, options: Mapping[str, Any], folder: Path) -> None:
        self.trainer, self.options, self.folder = trainer, options, folder
        self.logged: dict[str, Any] = {}
        self.scored = self.mid_epoch = self.closed = False
        self.epoch: int | None = None

    def __enter__(self) -> "_Training":
        self.trainer.run = None
        self.trainer.callback_handler.callbacks.insert(0, self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.trainer.remove_callback(self)
        if error:
            _trainers.abandon(self.trainer.run, error)
        else:
            self.finish()

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self.trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _callbacks_by_name(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for callback in self._stateful_callbacks():
            name = type(callback).__name__
            while name in named:
                name += "'"
            named[name] = callback
        return named

    def _progress(self) -> dict[str, Any]:
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "flos": trainer.current_flos,
            "mid_epoch": self.mid_epoch,
            "gradient_orders": _buckets.orders_in(trainer.model_wrapped),
            "scaler": scaler.state_dict() if scaler else None,
            "callbacks": {
                name: callback.state().get("attributes", {})
                for name, callback in self._callbacks_by_name().items()
            },
        }

    def _restore_callbacks(self, saved: Mapping[str, Any]) -> None:
        for name, callback in self._callbacks_by_name().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def open(self, loader: Any, steps_per_epoch: int, max_steps: int) -> None:
        """Restores the run, just before the Trainer reads its state from the folder."""
        trainer = self.trainer
        self.loader = loader if isinstance(loader, DataLoader) else None
        self.steps_per_epoch = steps_per_epoch
        trainer.create_optimizer()
        self.optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self.scheduler = Slot(lambda: trainer.lr_scheduler and trainer.lr_scheduler.state_dict())
        progress = Slot(self._progress)
        self.entries = {
            "model": trainer.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "data": self.loader,
            "trainer": progress,
        }
        self.run = trainer.run = Run(state=self.entries, **self.options)
        # What is still to be put back once the Trainer has reached the place of the save.
        self.resuming: dict[str, Any] | None = progress.saved
        self.generators = get_generators()
        self.groups = [dict(group) for group in self.optimizer.param_groups]
        if self.loader is None:
            warn(
                f"get_train_dataloader gives a {type(loader).__name__}. A resume leaves it to the "
                "Trainer to skip the batches that were used, and neither the order nor random "
                "augmentation is sure to repeat. Return a waypost.torch.DataLoader to be exact."
            )
        if self.resuming:
            self._restore_callbacks(self.resuming)
        self._hand_over(self.resuming["state"] if self.resuming else {}, max_steps)

    def _hand_over(self, progress: Mapping[str, Any], max_steps: int) -> None:
        args, callbacks = self.trainer.args, self._stateful_callbacks()
        state = transformers.TrainerState(
            train_batch_size=args.train_batch_size,
            stateful_callbacks=[*callbacks, transformers.TrainerControl()],
            **progress,
        )
        state.compute_steps(args, max_steps)
        state.save_to_json(self.folder / "trainer_state.json")
        self.counted = state.global_step
        self.epochs_done, steps = divmod(state.global_step, self.steps_per_epoch)
        self.finished = state.global_step >= max_steps or any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in callbacks
            if isinstance(each, transformers.EarlyStoppingCallback)
        )
        if self.resuming and self.finished:
            logging.getLogger("waypost").warning(
                "%s has finished at step %d, so nothing is trained. To start anew, use another "
                "output_dir or directory.",
                self.run.directory,
                state.global_step,
            )
        elif self.resuming:
            self.mid_epoch = self.resuming["mid_epoch"]
            self._check_position(steps * args.gradient_accumulation_steps)

    def _check_position(self, batches: int) -> None:
        loader = self.loader
        if loader is None:
            return
        if not transformers.trainer_utils.has_length(loader):
            if isinstance(loader, _Loader):
                loader.first_epoch = loader.epoch
            elif loader.epoch:
                warn(f"The Trainer will rewind the data from pass {loader.epoch} to the first.")
            return
        epoch, batch = divmod(loader.epoch * len(loader) + loader.batch_index, len(loader))
        if (epoch, batch) != (self.epochs_done, batches):
            warn(
                f"The data is at batch {batch} of epoch {epoch}, but from its step the Trainer "
                f"works out batch {batches} of epoch {self.epochs_done}. An epoch was cut short, "
                "or the data or the batch size has changed, so this epoch will not have the "
                "batches of an uninterrupted run."
            )

    def on_train_begin(self, *_: Any, **named: Any) -> None:
        trainer = self.trainer
        self.entries["model"] = trainer.model_wrapped  # DDP tells which tensors are replicated
        if self.scheduler.saved:
            trainer.lr_scheduler.load_state_dict(self.scheduler.saved)
            # Making the scheduler has set the rates to those of the first step.
            for group, saved in zip(self.optimizer.param_groups, self.groups, strict=True):
                group.update(saved, params=group["params"])
        if self.resuming:
            trainer.current_flos = self.resuming["flos"]
            if self.resuming["scaler"] and trainer.accelerator.scaler:
                trainer.accelerator.scaler.load_state_dict(self.resuming["scaler"])
            # The Trainer had not wrapped the model yet when that was restored.
            _buckets.recall(trainer.model_wrapped, self.resuming["gradient_orders"])
            _buckets.replay()

    def _reach(self, mid_epoch: bool) -> None:
        if self.resuming:
            if mid_epoch or not self.mid_epoch:
                # The callbacks have seen training begin, and perhaps this epoch, a second time.
                self._restore_callbacks(self.resuming)
                set_generators(self.generators)
                self.resuming = None
        elif self.trainer.state.global_step != self.counted:
            self.counted, self.mid_epoch = self.trainer.state.global_step, mid_epoch
            _trainers.advance(self.run, self.options, self.logged, self.scored)

    def on_epoch_begin(self, *_: Any, **named: Any) -> None:
        self._reach(mid_epoch=False)
        self.epoch = None

    def between_steps(self) -> None:
        epoch = None if self.loader is None else self.loader.epoch
        # The Trainer goes on asking for batches after data of unknown length has run out.
        if self.epoch in (None, epoch):
            self.epoch = epoch
            self._reach(mid_epoch=True)

    def on_optimizer_step(self, *_: Any, **named: Any) -> None:
        self.logged, self.scored = {}, False

    def on_log(self, *_: Any, logs: Mapping[str, Any], **named: Any) -> None:
        self.logged |= logs

    def on_evaluate(self, *_: Any, **named: Any) -> None:
        self.scored = True

    def finish(self) -> None:
        if not self.closed:
            self.closed = True
            self._reach(mid_epoch=self.trainer.state.global_step % self.steps_per_epoch != 0)
            self.run.close()
