"""Takes a trainer's saves, tells its callbacks of them, and finds its best checkpoint."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from .._driver import Driver, get_generators, set_generators
from .._files import annotate
from .._load_into import load_into
from .._nodes import Checkpoint
from .._options import best_rules
from .._run import Run
from ._options import best_rule
from ._progress import any_handles


class Saves:
    """A save that the Trainer asks for waits until its step is complete, as does ``on_save``."""

    driver: Driver

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.best = trainer, best_rule(trainer.args)
        self.metrics: dict[str, Any] = {}
        self.metrics_to_keep: list[str] = []
        self.due = False
        self.loss: Any = None
        """Of the step in progress, summed over its batches."""
        self._on_save = trainer.callback_handler.on_save

    @property
    def run(self) -> Run:
        return self.driver.run

    def save_checkpoint(self, base: Callable[..., None], *args: Any, **named: Any) -> None:
        self.due = True
        # What is uploaded in training comes from a folder of the Trainer's own.
        if self.trainer.args.push_to_hub and self.trainer.args.hub_strategy != "end":
            base(*args, **named)

    def put_off(self, _: object, args: Any, state: Any, control: Any, **named: Any) -> Any:
        control.should_save = False
        return control

    def training_step(self, base: Callable[..., Any], *args: Any, **named: Any) -> Any:
        loss = base(*args, **named)
        self.loss = loss.detach() + (0 if self.loss is None else self.loss)
        return loss

    def note(self, logs: Mapping[str, Any]) -> None:
        self.metrics |= {name: value for name, value in logs.items() if isinstance(value, Real)}

    def settle(self, *, stepped: bool, last: bool) -> None:
        """A stream's epoch ends, and is evaluated, only after its last step was counted."""
        metrics = self.metrics
        # By itself, a run overlooks a score that comes at every step, or after the step.
        is_best = self.best and metrics.get(self.best.metric) == self.trainer.state.best_metric
        scored = (is_best or not stepped) and not metrics.keys().isdisjoint(self.metrics_to_keep)
        must_save = self.due or last or scored
        saved = self.driver.settle(metrics, stepped=stepped, must_save=must_save, loss=self.loss)
        self.metrics, self.due, self.loss = {}, False, None
        if saved:
            self._tell_callbacks()

    def _tell_callbacks(self) -> None:
        trainer = self.trainer
        if any_handles(trainer, "on_save"):
            self.run.wait()
            self.find_best()
        generators = get_generators()  # a save by the clock must not change training
        trainer.control = self._on_save(trainer.args, trainer.state, trainer.control)
        set_generators(generators)

    def end_without_saving(self) -> None:
        """The newest checkpoint has these weights, so it takes their latest scores."""
        self.run.wait()
        if self.metrics and self.driver.has_saved and self.trainer.is_world_process_zero():
            annotate(self.run.checkpoints()[-1].path, self.metrics)
        self.trainer.accelerator.wait_for_everyone()
        self.gather_best()
        self.run.abandon()
        self.find_best()

    def gather_best(self) -> None:
        """The best model is loaded after the run has closed, by ranks that may share no folder."""
        if self.trainer.args.load_best_model_at_end:
            self.run.wait()
            self.run.gather(self.find_best())

    def find_best(self) -> Checkpoint | None:
        """Points ``state.best_model_checkpoint`` at the checkpoint with the best score."""
        state, best = self.trainer.state, self.best
        if not best or state.best_metric is None:
            return None
        sign = -1 if best.mode == "max" else 1

        def cost(checkpoint: Checkpoint) -> float:
            return sign * checkpoint.metrics.get(best.metric, math.nan)

        as_good = [
            each for each in self.run.checkpoints() if cost(each) <= sign * state.best_metric
        ]
        found = min(as_good, key=cost, default=None)
        if not found:  # it may be in the mirror alone
            found = self.run._find_best(best_rules(best)[0])
            found = found if found and cost(found) <= sign * state.best_metric else None
        if found:
            state.best_model_checkpoint = str(found.path)
        return found

    def load_best_model(self, base: Callable[[], None]) -> None:
        if found := self.find_best():
            load_into(
                self.trainer.model, found, subtree="model", rank=self.trainer.args.process_index
            )
        else:
            base()  # it is from before the run was taken over
