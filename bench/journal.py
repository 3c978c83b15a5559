"""What the journal costs: time and bytes for a step, memory, and opening a long run."""

import logging
import timeit
from pathlib import Path

import torch
from costs import memory_mib
from workload import arguments, spread, timed

import waypost

STEPS = 10_000_000
ROUNDS = 10


def new_state() -> dict[str, object]:
    model = torch.nn.Linear(1, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def microseconds(run: waypost.Run, call: str, steps: int) -> str:
    names = {"run": run, "tensor": torch.tensor(0.5)}
    runs = timeit.repeat(call, globals=names, number=steps // ROUNDS, repeat=ROUNDS)
    return f"{spread([seconds * 1e6 * ROUNDS / steps for seconds in runs])} µs"


def main() -> None:
    with arguments(__doc__, rounds=9) as given:
        folder: Path = given.folder
        logging.getLogger("waypost").setLevel("WARNING")
        three = "run.advance(loss=0.1, rate=0.2, norm=0.3)"
        print("| | Measured |\n|---|---|")
        for title, call, journal in [
            ("`advance` with `journal=False`", three, False),
            ("`advance` with no metric", "run.advance()", True),
            ("`advance` with a tensor on the CPU", "run.advance(loss=tensor)", True),
            ("A fingerprint", "run._recorder.fingerprint()", True),
        ]:
            with waypost.Run(folder / title, new_state(), journal=journal, keep_last=1) as run:
                print(f"| {title} | {microseconds(run, call, STEPS // 20)} |")
        with waypost.Run(folder / "long", new_state(), keep_last=1) as run:
            before = memory_mib("VmRSS")
            print(f"| `advance` with three plain numbers | {microseconds(run, three, STEPS)} |")
            print(f"| Memory gained in {STEPS:,} steps | {memory_mib('VmRSS') - before:.1f} MiB |")
        size = (folder / "long" / ".waypost.journal").stat().st_size
        print(f"| Bytes for each of them | {size / STEPS:.0f} |")
        opens = [
            timed(lambda: waypost.Run(folder / "long", new_state()).abandon())
            for _ in range(given.rounds)
        ]
        print(f"| Opening that run | {spread([seconds * 1e3 for seconds in opens], 1)} ms |")


if __name__ == "__main__":
    main()
