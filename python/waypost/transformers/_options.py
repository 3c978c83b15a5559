"""Completes the options of a run from the trainer's own arguments."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._driver import KEEP_RULES, SCHEDULES, lacks
from .._inexact import Inexact
from .._options import Best, names, with_directions

_SEARCHED = ("attributes", "callbacks", "datasets", "globals")


def best_rule(args: Any) -> Best | None:
    if args.metric_for_best_model is None:
        return None
    metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    return Best(metric, mode="max" if args.greater_is_better else "min")


def with_arguments(options: Mapping[str, Any], args: Any, save_steps: int) -> dict[str, Any]:
    """The options of the run, completed from the ``TrainingArguments``."""
    options = {name: value for name, value in options.items() if value is not None}
    if args.save_strategy == "steps" and save_steps > 0 and lacks(options, SCHEDULES):
        options["every_steps"] = int(save_steps)
    if args.save_total_limit and args.save_total_limit > 0:
        options.setdefault("keep_last", args.save_total_limit)
    if best := best_rule(args):
        directions = dict.fromkeys([best.metric, args.metric_for_best_model], best.mode or "min")
        rules = [
            replace(rule, metric=best.metric) if rule.metric in directions else rule
            for rule in with_directions(options.get("keep_best"), directions)
        ]
        if args.save_strategy != "no" or args.load_best_model_at_end:
            if lacks(options, KEEP_RULES):
                options["keep_last"] = sys.maxsize  # the rule alone would delete all the others
            rules += [] if best in rules else [best]
        options["keep_best"] = rules
    return options


def with_searched(options: Mapping[str, Any], args: Any) -> dict[str, Any]:
    """The searched entries go with ``trainer``. Checkpoints of the first release lack them."""
    lists = {name: names(name, options.get(name)) for name in ("optional", "fresh", "inexact")}
    lists["optional"] += _SEARCHED
    if Inexact(lists["inexact"]).covers("trainer"):
        lists["inexact"] += _SEARCHED
    if "trainer" in lists["fresh"]:
        # A count of epochs can start again only if the data does.
        lists["fresh"] = list({*lists["fresh"], *_SEARCHED, *["data"] * (args.max_steps <= 0)})
    return {**options, **lists}
