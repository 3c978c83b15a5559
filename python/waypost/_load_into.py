"""``waypost.load_into``."""

from collections.abc import MutableMapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ._encode import Encoder
from ._errors import MismatchError, UsageError
from ._files import open_source
from ._log import logger
from ._nodes import Node, Stored, untag
from ._options import PathLike
from ._outline import Outline, retag
from ._restore import Origin, Restorer
from ._rows import is_table
from ._rules import Match, Outcome, Pair, Patterns, Rename, match, rule_steps


@dataclass(frozen=True)
class Report:
    """What ``load_into`` did. It prints as a table."""

    __module__ = "waypost"

    loaded: list[str]
    """The target's names."""
    missing: list[str]
    """The target's names that nothing filled."""
    mismatched: list[str]
    """The target's names whose shape or dtype differs from the checkpoint's."""
    unused: list[str]
    """The checkpoint's tensors that have no place, named within the subtree."""
    skipped: list[str]
    """The checkpoint's tensors that ``only`` and ``skip`` left out."""
    proposal: str | None
    """Arguments that would load more, as Python text. It is a guess."""
    _table: str = field(compare=False)

    def __str__(self) -> str:
        advice = f"\nTo load more, try {self.proposal}." if self.proposal else ""
        return self._table + advice

    def __repr__(self) -> str:
        return f"<waypost.Report {self._table.splitlines()[0]}>"


def _report(found: Match) -> Report:
    names: dict[int, list[str]] = {outcome: [] for outcome in Outcome}
    for pair in found.pairs:
        names[pair.outcome].append(pair.source_name if pair.target is None else pair.target_name)
    return Report(
        loaded=names[Outcome.LOADED],
        missing=names[Outcome.MISSING],
        mismatched=names[Outcome.MISMATCHED],
        unused=names[Outcome.UNUSED],
        skipped=names[Outcome.SKIPPED],
        proposal=found.proposal,
        _table=found.table,
    )


def _log_leftovers(report: Report, path: str) -> None:
    shown = 5
    groups = {"missing": report.missing, "mismatched": report.mismatched, "unused": report.unused}
    leftovers = [
        f"{len(names)} {word} {names[:shown]}" + " and more" * (len(names) > shown)
        for word, names in groups.items()
        if names
    ]
    if leftovers:
        logger.warning("%s: %d loaded, but %s.", path, len(report.loaded), ", ".join(leftovers))


class _TargetEncoder(Encoder):
    is_target = True

    def where(self, *below: object) -> str:
        return super().where(*below) if self.path else "The target"

    def refuse(self, cause: str, advice: str = "") -> NoReturn:
        raise UsageError(f"{self.where()} cannot be filled: {cause}. {advice}".strip())


def _source_of(pair: Pair, plan: Restorer) -> Node:
    stored = untag(pair.source)
    if type(stored) is not Stored:
        return pair.source
    changed = plan.change(stored, pair.axes, pair.dtype)
    if pair.source_name is not None:
        key = pair.source_name.rpartition("/")[2]
        plan.origins[pair.target_name] = Origin(stored.name, key, stored, pair.axes, changed.dtype)
    return retag(pair.source, changed)


def load_into(
    target: Any,
    path: PathLike,
    *,
    subtree: str | None = None,
    only: Patterns | None = None,
    skip: Patterns | None = None,
    rename: Rename | None = None,
    strict: bool = True,
    step: int | None = None,
    rank: int = 0,
) -> Report:
    """Fills a model or a dict from a run, a checkpoint or another tool's file.

    In order: ``subtree`` picks a branch, ``only`` and ``skip`` filter the checkpoint's names, and
    ``rename`` maps them to the target's. The whole plan is checked before any tensor changes.
    ``strict=False`` allows names that are missing, unused or mismatched, but it is still an error
    if nothing would load. docs/renaming.md has the details.
    """
    steps = rule_steps(rename, subtree, only, skip)
    live = _TargetEncoder(target).encode(target)
    if type(untag(live)) not in (dict, list):
        raise UsageError(
            f"The target must be a model or a dict, not a {type(target).__name__}. "
            "The arguments are load_into(target, path)."
        )
    if is_table(live):
        raise UsageError(
            "A buffer of rows is filled only within a dict. Take one that was saved by itself "
            "from waypost.load(path)."
        )
    label = "the target" if isinstance(target, MutableMapping | list) else "the model"
    reader = open_source(path, step, rank, like=live).reader
    with closing(reader), closing(Outline(live, label)) as outline:
        found = match(reader, outline.reader, steps, bool(strict))
        report = _report(found)
        if found.refusal:
            error = MismatchError(found.refusal)
            error.report = report
            raise error
        plan = Restorer(reader, target)
        loaded = [pair for pair in found.pairs if pair.outcome == Outcome.LOADED]
        later = plan.into(target, outline.fill([(p.target, _source_of(p, plan)) for p in loaded]))
        plan.read()
        result = later()
        plan.apply()
        _log_leftovers(report, reader.describe()[0])
    # A container of immutable arrays is rebuilt, but the caller has only this one.
    if result is not target:
        if isinstance(target, MutableMapping):
            target.update(result)
        elif isinstance(target, list):
            target[:] = result
        else:
            raise UsageError(
                f"A {type(target).__name__} cannot be changed. Pass it within a dict, "
                "and take the new one from there."
            )
    return report
