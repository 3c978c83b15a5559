"""What the kinds of Keras, TensorFlow and MXNet share."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from . import _arrays
from ._attributes import Attributes
from ._encode import Encoder
from ._kinds import Later
from ._nodes import Node, Shape, Stored, untag
from ._restore import Restorer, Turn, describe
from .search.recall import Edit, Recall


def refuse_below(name: str, cause: str, walk: Encoder) -> None:
    """For a part whose state cannot be read. ``inexact`` may name that part alone."""
    walk.path.append(name)
    walk.refuse_later(cause)
    walk.path.pop()


def plan_assignment(variable: Any, dtype: str, shape: Shape, saved: Node, plan: Restorer) -> Later:
    if not plan.in_place:
        return plan.build(saved)
    stored = untag(saved)
    if type(stored) is not Stored:
        plan.problem(f"is {describe(saved)} in the checkpoint, but a variable here")
    elif plan.fits(stored, dtype, shape):
        host = _arrays.read_once(stored, plan)
        plan.then(Turn.MODULES, lambda: variable.assign(host()))
    return lambda: variable


def scale_rates(recall: Recall, is_rate: Callable[[Edit], bool]) -> None:
    """A rate that both the script and training have changed keeps its fraction of the base."""
    for edit in filter(is_rate, recall.edits):
        numbers = edit.trained, edit.old, edit.new
        if all(isinstance(each, int | float) for each in numbers) and edit.old:
            edit.settled = True
            live, rate = recall.plan.survey.live[edit.owner], edit.new * (edit.trained / edit.old)
            recall.plan.then(Turn.SCHEDULES, partial(edit.owner.view.write, live, edit.name, rate))


class Group(Attributes):
    """Searches several objects as one, whose attributes have names such as ``dense/trainable``."""

    def group(self, live: Any) -> Mapping[str, Any]:
        raise NotImplementedError

    def read_one(self, one: Any) -> dict[str, Any]:
        raise NotImplementedError

    def write_one(self, one: Any, name: str, value: Any) -> None:
        super().write(one, name, value)

    def read(self, live: Any) -> dict[str, Any]:
        return {
            f"{label}/{name}".lstrip("/"): value
            for label, one in self.group(live).items()
            for name, value in self.read_one(one).items()
        }

    def write(self, live: Any, name: str, value: Any) -> None:
        label, _, name = name.rpartition("/")
        if (one := self.group(live).get(label)) is not None:
            self.write_one(one, name, value)
