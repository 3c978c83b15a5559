"""Goes on from a ``checkpoint-N`` folder that ``transformers.Trainer`` wrote."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .. import _files
from .._errors import UsageError
from .._inexact import Inexact
from . import _internals
from ._progress import STATE_FIELDS


def _is_trainers(folder: Path) -> bool:
    """The Trainer writes this file last, so a folder that a kill cut short has none."""
    return (folder / _internals.STATE_FILE).is_file()


def _newest_in(output_dir: str) -> Path | None:
    found = {
        int(step): folder
        for folder in Path(output_dir).glob("checkpoint-*")
        if (step := folder.name.removeprefix("checkpoint-")).isdecimal() and _is_trainers(folder)
    }
    return found[max(found)] if found else None


def with_source(options: Mapping[str, Any], resume_from: Any, output_dir: str) -> dict[str, Any]:
    """The options of the run, with ``resume_from_checkpoint`` as one of them."""
    source = _newest_in(output_dir) if resume_from is True else resume_from
    if not source:
        return dict(options)
    if Path(source).resolve().parent == Path(options["directory"]).resolve():
        with _files.open(source) as reader:
            if reader.checkpoint:
                return {**options, "resume": reader.checkpoint.step}
    if resume_from is not True and options.get("start_from"):
        raise UsageError('Give resume_from_checkpoint or the option "start_from", not both.')
    return {**options, "start_from": source}


def source_in(options: Mapping[str, Any]) -> Path | None:
    """The folder to take over. With ``rename``, the script says itself where its tensors go."""
    source = Path(options.get("start_from") or "").expanduser()
    if not options.get("start_from") or options.get("rename") or not _is_trainers(source):
        return None
    directory = Path(options["directory"]).expanduser()
    if directory.exists() and _files.checkpoints(directory):
        return None
    if options.get("fresh"):
        raise UsageError(
            f'{source} is taken over as a whole, so leave out "fresh". To take only its weights, '
            "load the model from it with from_pretrained."
        )
    accepted = Inexact(options.get("inexact")).covers("optimizer")
    if not (accepted or (source / "scheduler.pt").exists()):
        raise UsageError(
            f"{source} has no optimizer state, as with save_only_model. To go on with a new "
            'optimizer and schedule, pass waypost={"inexact": "optimizer"}.'
        )
    return source


def read_progress(source: Path) -> dict[str, Any]:
    """Its state as the ``trainer`` entry would have saved it, and the ``max_steps`` that it had."""
    state = json.loads((source / _internals.STATE_FILE).read_text(encoding="utf-8"))
    callbacks = {
        name + "'" * index: each.get("attributes", {})
        for name, states in state.get("stateful_callbacks", {}).items()
        for index, each in enumerate(states if isinstance(states, list) else [states])
    }
    fields = {name: state[name] for name in STATE_FIELDS if name in state}
    return {"state": fields, "callbacks": callbacks, "max_steps": state["max_steps"]}


@contextmanager
def starting_at(step: int, entries: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Options with which a run that has no checkpoint restores nothing, and counts from a step."""
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        _files.save(Path(folder, "start"), {"model": np.zeros(1)}, step=step)
        yield {"start_from": Path(folder, "start"), "fresh": list(entries)}
