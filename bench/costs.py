"""What a run costs besides its saves: the first save, frozen weights, memory."""

import re
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from workload import Workload, arguments, files_in, spread, timed

import waypost


def memory_mib(key: str) -> float:
    found = re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def first_pause(folder: Path, layers: int, rounds: int) -> str:
    firsts, laters = [], []
    for _ in range(rounds):
        work = Workload(layers)
        with waypost.Run(folder, work.state) as run:
            for pauses, steps in ((firsts, 4), (laters, 1), (laters, 1)):
                for _ in range(steps):
                    work.step()
                    run.advance()
                pauses.append(timed(run.save))
                run.wait()
        shutil.rmtree(folder)
    ratio = statistics.median(firsts) / statistics.median(laters)
    return f"{spread(firsts, 3)} s, {ratio:.2f} of the later ones"


def restore_memory(folder: Path, layers: int) -> str:
    work = Workload(layers)
    with waypost.Run(folder, work.state, background=False) as run:
        work.step()
        run.save()
    work = Workload(layers)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mib("VmRSS")
    waypost.Run(folder, work.state, background=False).close()
    moments = sum(t.nbytes for slots in work.optimizer.state.values() for t in slots.values())
    return f"{memory_mib('VmHWM') - before - moments / 2**20:.0f} MiB"


def frozen(folder: Path) -> str:
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(100)))
    model[:99].requires_grad_(False)
    pauses = []
    with waypost.Run(folder, {"model": model}, every_steps=1) as run:
        for _ in range(10):
            model[99].weight.data += 1
            pauses.append(timed(run.advance))
            run.wait()
    used = sum({path.stat().st_ino: path.stat().st_size for path in files_in(folder)}.values())
    one = run.checkpoints()[0].size_bytes
    return f"{used / one:.2f} of one ({one / 1e6:.0f} MB); pause {spread(pauses[1:], 3)} s"


def finding_nan(folder: Path, rounds: int) -> str:
    """The same bytes as floats and as integers, in which there is nothing to find."""
    floats = np.random.default_rng(0).random(1 << 27, np.float32)
    seconds: dict[str, list[float]] = {"float32": [], "int32": []}
    state = {"weights": floats}
    with waypost.Run(folder, state, keep_last=1, link=False) as run:
        run.advance()
        for turn in range(20 * rounds):
            for dtype, taken in sorted(seconds.items(), reverse=turn % 2 == 1):
                state["weights"] = floats.view(dtype)
                began = time.process_time()
                run.save()
                run.wait()
                taken.append(time.process_time() - began)
    with_search, without = map(statistics.median, seconds.values())
    return f"{with_search / without - 1:.1%} ({with_search:.3f} s against {without:.3f} s)"


def main() -> None:
    with arguments(__doc__, rounds=3) as given:
        print("| | Measured |\n|---|---|")
        memory = restore_memory(given.folder / "memory", given.layers)
        print(f"| Peak memory of a resume, beyond the state | {memory} |")
        pause = first_pause(given.folder / "first", given.layers, given.rounds)
        print(f"| The first save's pause, after four steps | {pause} |")
        added = finding_nan(given.folder / "nan", given.rounds)
        print(f"| Processor time that looking for NaN adds to a save of 537 MB | {added} |")
        print(f"| Ten checkpoints with 99% frozen | {frozen(given.folder / 'frozen')} |")


if __name__ == "__main__":
    main()
