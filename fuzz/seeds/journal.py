from collections.abc import Iterator
from pathlib import Path

import numpy as np

import waypost


def seeds(scratch: Path) -> Iterator[bytes]:
    state = {"weights": np.zeros(1)}
    for last in (3, 7):
        run = waypost.Run(scratch / "run", state, every_steps=2, keep_last=3)
        while run.step < last:
            state["weights"] += 1
            run.advance(loss=1 / (run.step + 1))
        if last == 7:
            run.restore(before=5)
            run.save(score=0.5)
        run.abandon()
        yield (scratch / "run" / ".waypost.journal").read_bytes()
