"""Whether ten times the size costs at most twelve times the time."""

import os
import shutil
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
from workload import arguments, timed

import waypost

COMMAND = Path(__file__).parents[1] / "build" / "waypost"
Times = dict[str, float]


def save_and_restore(folder: Path, count: int, size: int) -> Times:
    state = {"tensors": [np.full(size // 4, index, np.float32) for index in range(count)]}
    with waypost.Run(folder, state, background=False) as run:
        times = {"blocking save": timed(run.save)}
    state["tensors"][-1][-1] = -1
    times["resume"] = timed(lambda: waypost.Run(folder, state, background=False).close())
    if state["tensors"][-1][-1] != count - 1:
        raise SystemExit("A wrong restore.")
    return times


def long_run(folder: Path, count: int) -> Times:
    """The checkpoints are copies of one, since only their number matters."""
    state = {"weights": np.zeros(1000)}
    with waypost.Run(folder, state, every_steps=1) as run:
        run.advance()
    first = waypost.checkpoints(folder)[0].path
    for number in range(2, count + 1):
        shutil.copytree(first, folder / f"{number:06}-step-1")
    os.sync()
    listing = [COMMAND, "ls", folder]
    times = {"`ls`": timed(lambda: subprocess.run(listing, check=True, stdout=subprocess.DEVNULL))}
    runs = []
    times["open"] = timed(
        lambda: runs.append(waypost.Run(folder, state, background=False, every_steps=1))
    )
    state["weights"] += 1
    times["one more save"] = timed(runs[0].advance)
    runs[0].close()
    return times


CASES: dict[str, Callable[[Path, int], Times]] = {
    "100,000 tensors of 1 KiB": lambda folder, n: save_and_restore(folder, 10_000 * n, 1024),
    "12 GB in 400 tensors": lambda folder, n: save_and_restore(folder, 40 * n, 30_000_000),
    "One tensor of 5 GB": lambda folder, n: save_and_restore(folder, 1, 500_000_000 * n),
    "10,000 checkpoints": lambda folder, n: long_run(folder, 1000 * n),
}


def main() -> None:
    with arguments(__doc__, rounds=3) as given:
        print("| | At a tenth of the size, s | At full size, s | Ratio |\n|---|---|---|---|")
        for name, case in CASES.items():
            if given.only and not any(word in name for word in given.only):
                continue
            results: dict[int, list[Times]] = {1: [], 10: []}
            for factor in [1, 10] * given.rounds:
                results[factor].append(case(given.folder / "run", factor))
                shutil.rmtree(given.folder / "run")
                os.sync()
            for what in results[1][0]:
                small, large = (
                    statistics.median(t[what] for t in each) for each in results.values()
                )
                print(
                    f"| {name}: {what} | {small:.3f} | {large:.3f} | {large / small:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
