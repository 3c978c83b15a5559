"""When a trainer's run saves and what it keeps: the trainer's own arguments, honoured."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from .._load_into import load_into
from .._nodes import Checkpoint
from .._options import Best, with_directions
from .._run import Run
from ..torch._trainers import get_generators, set_generators
from ._progress import Progress, any_handles

_SCHEDULES = ("every_steps", "every", "max_overhead")
_KEEP_RULES = ("keep_last", "keep_every", "keep_every_steps", "keep_best")


def _best_rule(args: Any) -> Best | None:
    if args.metric_for_best_model is None:
        return None
    metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    return Best(metric, mode="max" if args.greater_is_better else "min")


def with_arguments(options: Mapping[str, Any], args: Any, save_steps: int) -> dict[str, Any]:
    """The options of the run, completed from the ``TrainingArguments``."""
    options = {name: value for name, value in options.items() if value is not None}
    if args.save_strategy == "steps" and save_steps > 0 and options.keys().isdisjoint(_SCHEDULES):
        options["every_steps"] = int(save_steps)
    if args.save_total_limit and args.save_total_limit > 0:
        options.setdefault("keep_last", args.save_total_limit)
    if best := _best_rule(args):
        directions = dict.fromkeys([best.metric, args.metric_for_best_model], best.mode or "min")
        rules = [
            replace(rule, metric=best.metric) if rule.metric in directions else rule
            for rule in with_directions(options.get("keep_best"), directions)
        ]
        if args.save_strategy != "no" or args.load_best_model_at_end:
            if options.keys().isdisjoint(_KEEP_RULES):
                options["keep_last"] = sys.maxsize  # the rule alone would delete all the others
            rules += [] if best in rules else [best]
        options["keep_best"] = rules
    return options


class Saves:
    """Takes the Trainer's saves when its step is complete, and only then tells the callbacks."""

    run: Run

    def __init__(self, trainer: Any, progress: Progress) -> None:
        self.trainer, self.progress = trainer, progress
        self.metrics: dict[str, Any] = {}
        self.metrics_to_keep: list[str] = []
        self.due = self.advanced = False
        self.told_of = 0
        self._on_save = trainer.callback_handler.on_save

    def save_checkpoint(self, base: Callable[..., None], *args: Any, **named: Any) -> None:
        self.due = True
        # What is uploaded in training comes from a folder of the Trainer's own.
        if self.trainer.args.push_to_hub and self.trainer.args.hub_strategy != "end":
            base(*args, **named)

    def put_off(self, _: object, args: Any, state: Any, control: Any, **named: Any) -> Any:
        control.should_save = False
        return control

    def note(self, logs: Mapping[str, Any]) -> None:
        self.metrics |= {name: value for name, value in logs.items() if isinstance(value, Real)}

    def settle(self, stepped: bool) -> None:
        """A stream's epoch ends, and is evaluated, only after its last step was counted."""
        state, best = self.trainer.state, _best_rule(self.trainer.args)
        self.progress.read_at = None
        if stepped:
            self.run.advance(self.metrics)
            if self.progress.read_at is not None and not self.advanced:
                # The first step reads the state even if it does not save.
                self.run.wait()
                if [each.step for each in self.run.checkpoints()[-1:]] != [self.run.step]:
                    self.progress.read_at = None
            self.advanced = True
        scored = not self.metrics.keys().isdisjoint(self.metrics_to_keep)
        is_best = best and self.metrics.get(best.metric) == state.best_metric is not None
        if self.progress.read_at is None and (self.due or (scored and (is_best or not stepped))):
            self.run.save(self.metrics)
        self.metrics, self.due = {}, False
        self._tell_callbacks()

    def close(self) -> None:
        self.run.close()
        self.find_best()
        self._tell_callbacks(closed=True)

    def _tell_callbacks(self, closed: bool = False) -> None:
        trainer, step = self.trainer, self.progress.read_at
        if step is None or step == self.told_of:
            return
        self.told_of = step
        if not closed and any_handles(trainer, "on_save"):
            self.run.wait()
            self.find_best()
        generators = get_generators()  # a save by the clock must not change training
        trainer.control = self._on_save(trainer.args, trainer.state, trainer.control)
        set_generators(generators)

    def find_best(self) -> Checkpoint | None:
        """Points ``state.best_model_checkpoint`` at the checkpoint with the best score."""
        state, best = self.trainer.state, _best_rule(self.trainer.args)
        if best and state.best_metric is not None:
            for checkpoint in self.run.checkpoints():
                if checkpoint.metrics.get(best.metric) == state.best_metric:
                    state.best_model_checkpoint = str(checkpoint.path)
                    return checkpoint
        return None

    def load_best_model(self, base: Callable[[], None]) -> None:
        if best := self.find_best():
            load_into(
                self.trainer.model, best, subtree="model", rank=self.trainer.args.process_index
            )
        else:
            base()  # it is from before the run was taken over
