"""A replay buffer beside pickle, and large bytes beside a tensor of the same size."""

import gc
import os
import pickle
import shutil
import statistics
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np
from costs import memory_mib
from workload import arguments, spread, timed

import waypost

ROWS = 100_000


def state_of(memory: Any) -> dict[str, Any]:
    return {"weights": np.zeros(4), "memory": memory}


def replay_times(folder: Path) -> dict[str, float]:
    """Training fills the buffer after the run has opened, and each resume starts with it empty."""
    memory: deque[Any] = deque(maxlen=ROWS)
    states = [row.copy() for row in np.random.default_rng(0).random((ROWS + 1, 8), np.float32)]
    resumed: list[object] = []

    def dump() -> None:
        with (folder / "pickle").open("wb") as file:
            pickle.dump(memory, file, pickle.HIGHEST_PROTOCOL)
            file.flush()
            os.fsync(file.fileno())

    def load() -> None:
        with (folder / "pickle").open("rb") as file:
            resumed.append(pickle.load(file))

    def resume() -> None:
        resumed.append(state := state_of(deque(maxlen=ROWS)))
        waypost.Run(folder, state).__exit__(SystemExit, None, None)

    with waypost.Run(folder, state_of(memory), background=False) as run:
        memory.extend((states[i], i % 4, float(i), states[i + 1], False) for i in range(ROWS))
        run.advance()
        times = {"save": timed(run.save), "dump": timed(dump)}
    for action in load, resume:
        resumed.clear()
        gc.collect()
        times[action.__name__] = timed(action)
    shutil.rmtree(folder)
    return times


def resume_memory(folder: Path, frames: list[Any]) -> str:
    with waypost.Run(folder, state_of(frames)) as run:
        run.save()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib("VmRSS")
    seconds = timed(lambda: waypost.Run(folder, state_of([])).__exit__(SystemExit, None, None))
    return f"{memory_mib('VmHWM') - before:.0f} MiB, {seconds:.3f} s"


def main() -> None:
    with arguments(__doc__, rounds=9) as given:
        frames = [os.urandom(1 << 20) for _ in range(100)]
        as_bytes = resume_memory(given.folder / "bytes", frames)
        as_arrays = resume_memory(given.folder / "arrays", [np.frombuffer(f, "u1") for f in frames])
        times = defaultdict(list)
        for _ in range(given.rounds):
            for name, seconds in replay_times(given.folder / "replay").items():
                times[name].append(seconds)
        print("| Seconds | Waypost | pickle | Ratio |\n|---|---|---|---|")
        for label, own, peer in ("Blocking save", "save", "dump"), ("Resume", "resume", "load"):
            ratio = statistics.median(times[own]) / statistics.median(times[peer])
            print(f"| {label} | {spread(times[own], 3)} | {spread(times[peer], 3)} | {ratio:.2f} |")
        print(f"\nResuming 100 MiB of bytes takes {as_bytes}, and of arrays {as_arrays}.")


if __name__ == "__main__":
    main()
