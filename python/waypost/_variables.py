"""What the variables of Keras and TensorFlow share: both are filled through ``assign``."""

from typing import Any

from . import _arrays
from ._kinds import Later
from ._nodes import Node, Shape, Stored, untag
from ._restore import Restorer, Turn, describe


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
