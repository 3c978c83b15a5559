"""What the script has told the trainer: what the run follows, and what it has to refuse."""

from collections.abc import Mapping
from typing import Any

from .._driver import KEEP_RULES, SCHEDULES, lacks
from .._errors import UnsupportedError
from .._inexact import Inexact
from .._options import Best, with_directions
from ._internals import Loops, schedule_of
from ._packages import callbacks, classes

_STRATEGIES = {
    "DeepSpeedStrategy": "Use ModelCheckpoint with it.",
    "FSDPStrategy": "Use ModelParallelStrategy, and call fully_shard in configure_model.",
}


def refuse_unresumable(loops: Loops, inexact: Inexact) -> None:
    trainer = loops.trainer
    for name, advice in _STRATEGIES.items():
        if isinstance(trainer.strategy, classes("strategies", name)):
            raise UnsupportedError(
                f"{type(trainer.strategy).__name__} keeps state that WaypostCheckpoint cannot "
                f"reach. {advice}"
            )
    if loops.validates_by_time and not inexact.covers("trainer/val_check_interval"):
        raise UnsupportedError(
            "With val_check_interval as a time, validation falls on other steps in each run. Give "
            'it as a number of batches, or pass inexact="trainer/val_check_interval".'
        )


def refuse_replaced(trainer: Any, listed: Mapping[str, list[Any]], inexact: Inexact) -> None:
    """A restart would have those of ``configure_optimizers``. Only SWA's is known to come back."""
    now = {"optimizers": trainer.optimizers}
    if not callbacks(trainer, "StochasticWeightAveraging"):
        now["schedulers"] = [each.scheduler for each in trainer.lr_scheduler_configs]
    replaced = [name for name in now if list(now[name]) != listed[name]]
    if not all(map(inexact.covers, replaced)):
        raise UnsupportedError(
            f"A hook has replaced the trainer's {' and '.join(replaced)}, and a resume would not "
            "have the new ones. Make them all in configure_optimizers and change them in place, "
            f"or pass inexact={replaced}."
        )


def with_trainers_own(trainer: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[int]]:
    """The run's options, and the intervals in epochs at which to save as well."""
    options, savers = dict(given), callbacks(trainer, "ModelCheckpoint")
    schedules = [schedule_of(saver) for saver in savers if lacks(given, SCHEDULES)]
    if schedules:
        options["every_steps"] = min((n for n, _, _ in schedules if n), default=None)
        options["every"] = min((time for _, time, _ in schedules if time), default=None)
    if lacks(given, KEEP_RULES) and all(saver.save_top_k >= 0 for saver in savers):
        keeping = [saver for saver in savers if saver.save_top_k]
        rules = [Best(s.monitor, s.save_top_k, s.mode) for s in keeping if s.monitor]
        options["keep_best"] = rules
        options["keep_last"] = 1 if len(rules) < len(keeping) else None
    modes = {each.monitor: each.mode for each in callbacks(trainer, "EarlyStopping") + savers}
    options["keep_best"] = with_directions(options.get("keep_best"), modes)
    return options, [epochs for _, _, epochs in schedules if epochs]
