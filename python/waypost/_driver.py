"""How the adapters for Lightning, the Hugging Face Trainer and Keras drive a run.

A trainer goes on working after its optimizer's step: it validates, steps schedulers and ends the
epoch. So an adapter tells the driver of a step only when all that is done and the next has not
begun. A checkpoint then lies between two batches or between two epochs, with nothing half done.
"""

import inspect
from collections.abc import Iterable, Mapping, MutableMapping
from numbers import Real
from typing import Any

from ._errors import UsageError
from ._generators import capture_globals, restore_globals
from ._nodes import Node, Tagged
from ._reruns import Job
from ._run import Run
from .recipes import Extras

SCHEDULES = ("every_steps", "every", "max_overhead")
KEEP_RULES = ("keep_last", "keep_every", "keep_every_steps", "keep_best")


class Driver:
    """Opens a run, and is the only part of an adapter that knows its insides."""

    def __init__(self, state: MutableMapping[str, Any], **options: Any) -> None:
        self.run = Run(state=state, **options)

    @property
    def has_saved(self) -> bool:
        return self.run._engine.saved_step() >= 0

    def settle(
        self, metrics: Mapping[str, Any], *, stepped: bool, must_save: bool, loss: Any = None
    ) -> bool:
        """Counts a step if there was one, and says whether a save began.

        What a trainer logs may be text or a table: only the numbers are metrics. ``loss`` is
        the step's own, for the journal alone.
        """
        run, before = self.run, self.run._engine.saved_step()
        numbers = {name: value for name, value in metrics.items() if _is_number(value)}
        if stepped:
            run._advance(numbers, numbers if loss is None else numbers | {"loss": loss})
        if must_save and run._engine.saved_step() == before:
            run._save(numbers, () if stepped else numbers.keys() - {"loss"})
        return run._engine.saved_step() != before

    def export_with(self, extras: Extras) -> None:
        """Tells later saves what an export needs beside the state."""
        self.run._state.recipes.extras = extras

    def search_late(self) -> None:
        """For after the trainer's hooks for the start of training."""
        self.run._state.search_late()
        self.run._note_changes()

    def restore_again(self, entry: str) -> None:
        """For what those hooks may have overwritten."""
        self.run._state.restore_again(entry)

    def tell_finished(self, job: Job, step: int, setting: str = "folder") -> None:
        job.refuse_another(self.run, setting)
        self.run._tell_finished(step, setting)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (hasattr(value, "numel") and value.numel() == 1)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses a misspelt option at once, rather than when the data and the model are loaded."""
    known = [name for name in inspect.signature(Run).parameters if name != "state"]
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"{unknown[0]} is not an option of a run. They are: {', '.join(known)}.")
    return dict(options)


def lacks(options: Mapping[str, Any], names: Iterable[str]) -> bool:
    """Whether the user left all these to the trainer's own settings."""
    return all(options.get(name) is None for name in names)


def get_generators() -> Any:
    """The global generators that torch's trainers draw from, as values that an entry can hold."""
    return _without_tags(capture_globals("torch"))


def set_generators(states: Any) -> None:
    restore_globals(states, "torch")


def _without_tags(node: Node) -> Any:
    if type(node) is dict:
        return {key: _without_tags(value) for key, value in node.items()}
    return (node.value, node.detail) if type(node) is Tagged else node
