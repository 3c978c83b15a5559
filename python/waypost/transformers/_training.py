"""One call of ``train``: opens the run, and tells it of each step once that step is complete."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import transformers

from .._driver import Driver, get_generators, set_generators
from .._errors import MismatchError
from .._inexact import Inexact
from .._log import logger
from .._options import best_rules
from .._reruns import Job
from ..recipes import Extras
from . import _internals, _takeover
from ._loader import exact_loader
from ._options import with_arguments, with_searched
from ._position import Position, refuse_disagreement
from ._progress import Progress, any_handles, searched_entries
from ._restored import Restored
from ._saves import Saves


class Training(transformers.TrainerCallback):  # type: ignore[misc]
    """It runs before all other callbacks. A method with ``base`` wraps one of the trainer's."""

    def __init__(self, trainer: Any, options: Mapping[str, Any], resume_from: Any) -> None:
        self.trainer, self.args = trainer, trainer.args
        options = {"directory": Path(self.args.output_dir, "waypost"), **options}
        self.options = _takeover.with_source(options, resume_from, self.args.output_dir)
        self.data = Position(self.args, not Inexact(options.get("inexact")).covers("data"))
        self.progress = Progress(trainer)
        self.saves = Saves(trainer)
        self.job = Job(self._job_parts)
        self.restored: Restored | None = None
        """What is put back once the Trainer has reached the place of the save."""
        self.epoch_ended = self.interrupted = self.must_stop = False

    def _job_parts(self) -> dict[str, Any]:
        args = self.args
        settings = args.learning_rate, args.weight_decay, args.warmup_steps, args.lr_scheduler_type
        return {"data": self.trainer.train_dataset, "arguments": [*settings, args.seed]}

    def __enter__(self) -> Self:
        self.trainer.callback_handler.callbacks.insert(0, self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.trainer.remove_callback(self)
        if error and self.trainer.run:
            self.trainer.run.abandon()
        elif self.trainer.run:
            self.job.note_end(self.trainer.run)

    def get_train_dataloader(self, base: Callable[[], Any]) -> Any:
        self.data.loader = exact_loader(base(), self.trainer)
        return self.data.loader

    def set_initial_training_values(self, base: Callable[..., Any], *args: Any) -> Any:
        self.epochs, self.steps_per_epoch, *others = base(*args)
        self.max_steps = others[-1]
        # Short epochs or smaller batches must not end the run before the max_steps that were asked.
        self.epoch_limit = sys.maxsize if self.args.max_steps > 0 else self.epochs
        return (self.epoch_limit, self.steps_per_epoch, *others)

    def open(self) -> int:
        """Restores the run. Gives the step from which the Trainer works out the right place."""
        trainer, progress = self.trainer, self.progress
        trainer.state = transformers.TrainerState()
        trainer.state.compute_steps(self.args, self.max_steps)
        progress.steps_per_epoch = self.steps_per_epoch
        entries = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "data": self.data.loader,
            "trainer": progress,
        }
        options = with_arguments(self.options, self.args, trainer.state.save_steps)
        self._open_run(entries | searched_entries(trainer), with_searched(options, self.args))
        self.step = progress.saved.get("state", {}).get("global_step", 0)
        self.counted, self.run_offset = self.step, self.run.step - self.step
        self.data.follow_loader(progress.saved.get("mid_epoch"))
        self._check_epoch_length()
        self.finished = False
        if progress.saved:
            progress.restore_callbacks()
            self.finished = self._has_finished()
            self.restored = Restored(trainer, progress)
        if self.finished:
            self.driver.tell_finished(self.job, self.step, "output_dir or directory")
            return int(self.epoch_limit * self.steps_per_epoch)
        steps = self.data.batches // self.args.gradient_accumulation_steps
        return int(self.data.epoch * self.steps_per_epoch + steps)

    def _open_run(self, entries: dict[str, Any], options: dict[str, Any]) -> None:
        self.saves.metrics_to_keep = [rule[0] for rule in best_rules(options.get("keep_best"))]
        if not (source := _takeover.source_in(options)):
            self._drive(Driver(entries, **options))
            return
        taken = _takeover.read_progress(source)
        with _takeover.starting_at(taken["state"]["global_step"], entries) as start:
            self._drive(Driver(entries, **options | start))
        if not self.run.restored:  # a mirror may have had one
            self.data.seek(taken["state"]["epoch"], taken["max_steps"])
            _internals.load_own_checkpoint(self.trainer, str(source))
            self.progress.saved = taken | {"mid_epoch": True}
            logger.info("Took over %s, at step %d.", source, self.run.step)

    def _drive(self, driver: Driver) -> None:
        self.driver = self.saves.driver = driver
        self.run = self.trainer.run = driver.run
        driver.export_with(Extras(self._tokenizers, self._arguments))

    def _tokenizers(self) -> list[object]:
        """Those that ``save_model`` looks for."""
        trainer = self.trainer
        return [trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)]

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.to_dict().items() if name != "local_rank"}

    def _has_finished(self) -> bool:
        stopped_early = any(
            each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
            for each in self.trainer.callback_handler.callbacks
            if isinstance(each, transformers.EarlyStoppingCallback)
        )
        return stopped_early or self.step >= self.max_steps or self.data.epoch >= self.epoch_limit

    def _check_epoch_length(self) -> None:
        """The Trainer turns epochs into steps as if every step had been of the present size."""
        before, data = self.progress.saved.get("steps_per_epoch"), self.data
        if before in (None, self.steps_per_epoch) or self.args.max_steps > 0 or not data.checked:
            return
        left = self.max_steps - (data.epoch + 1) * self.steps_per_epoch + data.steps_left
        if 0 < left < self.max_steps:
            raise MismatchError(
                f"An epoch had {before} steps and now has {self.steps_per_epoch}, so "
                "num_train_epochs no longer tells where training and its schedule end. Keep the "
                "product of batch size, accumulation and ranks as it was, or set "
                f"max_steps={self.step + left}, which completes the same epochs."
            )

    def begin_training(self, base: Callable[..., Any], *args: Any, **named: Any) -> Any:
        trainer, loader = self.trainer, self.data.loader
        self.progress.restore_trainer()
        trainer.state.compute_steps(self.args, self.max_steps)
        trainer.state.num_train_epochs = self.epochs
        # A callback that looks at a batch must not take it from training.
        trainer.callback_handler.train_dataloader = getattr(loader, "original", loader)
        self.saves.find_best()
        control = base(*args, **named)
        self.driver.search_late()
        if self.finished:
            self._close()
        return control

    def evaluate(self, base: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """``eval_on_start`` is for the start of the run, and not for each resume."""
        return None if self.restored else base(*args, **named)

    def on_epoch_begin(self, args: Any, state: Any, *_: Any, **named: Any) -> None:
        progress = self.progress
        if not (self.restored and self.data.batches):
            self._end_resume()
            progress.epoch_began = None
            if any_handles(self.trainer, "on_epoch_begin"):
                place = {"epoch": state.epoch, "global_step": state.global_step}
                progress.epoch_began = {"state": place, "generators": get_generators()}
        elif began := progress.saved.get("epoch_began"):
            # The callbacks set this epoch up a second time, so they see what they saw at the first.
            progress.epoch_began = began
            vars(state).update(began["state"])
            set_generators(began["generators"])

    def _end_resume(self) -> None:
        restored, self.restored = self.restored, None
        if restored:
            restored.put_back(self.driver)

    def get_batch_samples(self, base: Callable[..., Any], *args: Any, **named: Any) -> Any:
        self._end_resume()
        if not self.data.ran_out:
            self.data.check_loader()
            if self._stepped():
                self.progress.mid_epoch = True
                self._settle(last=False)
                if self.trainer.control.should_training_stop:  # asked for by on_save
                    return [], None
        batches, item_count = base(*args, **named)
        self.data.count(len(batches))
        return batches, item_count

    def end_substep(self, base: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """A stop within a step waits for its end, as half a step could not be resumed."""
        control = base(*args, **named)
        self.must_stop |= control.should_training_stop
        control.should_training_stop = False
        return control

    def on_step_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        control.should_training_stop |= self.must_stop
        self.data.check_trainer(state)
        self.step += 1
        self.saves.metrics = {}

    def on_log(self, *_: Any, logs: Mapping[str, Any], **named: Any) -> None:
        self.saves.note(logs)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        stopped = control.should_training_stop and not control.should_epoch_stop
        self.epoch_ended, self.progress.mid_epoch = True, stopped and self.data.has_more
        # An unbroken run would not end its epoch here, so what follows is kept out of the save.
        self.interrupted = self.progress.mid_epoch and self.step < self.max_steps
        if self.interrupted and self._stepped():
            self._settle(last=True)

    def log_save_evaluate(self, base: Callable[..., None], *args: Any, **named: Any) -> None:
        base(*args, **named)
        if self.interrupted:
            self.saves.end_without_saving()
        elif self.epoch_ended:
            self.epoch_ended = False
            self.data.next_epoch()
            self._settle(last=self._is_over())
            if self._is_over():  # which on_save may have asked for
                self._close()

    def _is_over(self) -> bool:
        return self.trainer.control.should_training_stop or self.data.epoch >= self.epoch_limit

    def _stepped(self) -> bool:
        return bool(self.step != self.counted)

    def _settle(self, *, last: bool) -> None:
        step = self.trainer.state.global_step
        if (step, self.run.step) != (self.step, self.counted + self.run_offset):
            refuse_disagreement(
                f"it is at step {step}, but it took {self.step} steps, "
                f"and its run has counted {self.run.step - self.run_offset + self._stepped()}"
            )
        stepped, self.counted = self._stepped(), self.step
        self.saves.settle(stepped=stepped, last=last)

    def _close(self) -> None:
        self._end_resume()
        self.saves.gather_best()
        self.run.close()
        self.saves.find_best()
