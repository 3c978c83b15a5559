"""A run's best checkpoint. A new machine resumes from the newest, and leaves it in the mirror."""

import os
from pathlib import Path

from . import _native
from ._errors import Error, NotFoundError
from ._log import logger
from ._nodes import Checkpoint

Rule = tuple[str, int, bool]


class BestFinder:
    def __init__(self, directory: Path, mirror: bytes | None) -> None:
        self._directory = directory
        self._mirror = mirror if not mirror or b"://" in mirror else os.path.abspath(mirror)
        self._mirrored: dict[tuple[Rule, int], Checkpoint | None] = {}

    def find(self, rule: Rule, restored: Checkpoint | None) -> Checkpoint | None:
        here: Checkpoint | None = _native.checkpoints(self._directory, rule)
        there = self._left_behind(rule, restored) if restored else None
        if not here or not there:
            return here or there
        metric, _, highest = rule
        sign = -1 if highest else 1
        return min(here, there, key=lambda each: (sign * each.metrics[metric], each.commit))

    def is_in_mirror(self, checkpoint: Checkpoint) -> bool:
        return checkpoint in self._mirrored.values()

    def _left_behind(self, rule: Rule, restored: Checkpoint) -> Checkpoint | None:
        """The mirror is asked once for each restore, since all that is later passes the folder."""
        key = rule, restored.commit
        if self._mirror and key not in self._mirrored:
            self._mirrored[key] = None
            try:
                best = _native.checkpoints(self._mirror, rule)
            except NotFoundError:
                return None
            except Error as error:
                logger.warning("%s A better checkpoint may be in the mirror.", error)
                return None
            if (
                best
                and best.commit < restored.commit
                and best.step <= restored.step
                and not (self._directory / best.path.name).exists()
            ):
                self._mirrored[key] = best
        return self._mirrored.get(key)
