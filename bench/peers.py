"""Pause, time until durable, and restore: Waypost beside its peers and the machine's limits."""

import ctypes
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import psutil
from savers import Saver, Waypost, WaypostOverlap, make_savers
from workload import Workload, arguments, cache, evict, spread, timed

MEASURES = ["Pause", "Until durable", "Restore, cold", "Restore, warm"]
PROCESSOR = "Processor, for a save"
COLUMNS = [*MEASURES, PROCESSOR]
RAW = "The machine: memcpy, direct write, direct read"

Times = dict[str, dict[str, list[float]]]


class Machine:
    def __init__(self, size: int, folder: Path) -> None:
        self.raw = ctypes.CDLL(Path(__file__).parents[1] / "build/bench/libbench_raw.so")
        self.raw.raw_allocate.restype = ctypes.c_void_p
        for function in (self.raw.raw_copy, self.raw.raw_write, self.raw.raw_read):
            function.restype = ctypes.c_double
        self.size, self.path = ctypes.c_size_t(size), os.fsencode(folder / "raw")
        self.source, self.target = (ctypes.c_void_p(self.raw.raw_allocate(self.size)) for _ in "ab")

    def measure(self) -> dict[str, float]:
        times = [
            self.raw.raw_copy(self.target, self.source, self.size),
            self.raw.raw_write(self.path, self.source, self.size, 8),
            self.raw.raw_read(self.path, self.target, self.size, 8),
        ]
        os.unlink(self.path)
        os.sync()
        return dict(zip(MEASURES, times, strict=False))


def processor_seconds() -> float:
    """Of this process and its children, since a peer may write in one of those."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def measure(saver: Saver, work: Workload) -> dict[str, float]:
    work.change()
    expected, used = work.checksum(), -processor_seconds()
    start = time.perf_counter()
    saver.save()
    times = [time.perf_counter() - start]
    saver.finish()
    times.append(time.perf_counter() - start)
    used += processor_seconds()
    for prepare in () if isinstance(saver, WaypostOverlap) else (evict, cache):
        work.change()
        prepare(saver.folder)
        times.append(timed(saver.restore))
        if work.checksum() != expected:
            raise SystemExit(f"{saver.name} restored other values.")
    saver.discard()
    return dict(zip(MEASURES, times, strict=False)) | {PROCESSOR: used}


def report(times: Times, savers: list[Saver]) -> None:
    print(f"| Seconds | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|---|")
    for name, row in times.items():
        print(f"| {name} | {' | '.join(spread(row[measured], 3) for measured in COLUMNS)} |")
    cells = []
    for name in COLUMNS:
        rivals = [
            s for s in savers if s.family == "PyTorch" or (s.family == "JAX" and name != "Pause")
        ]
        best = min((statistics.median(times[s.name][name]) for s in rivals), default=float("nan"))
        cells.append(f"{statistics.median(times[Waypost.name][name]) / best:.2f}")
    print(f"| Waypost over the fastest peer | {' | '.join(cells)} |")


def draw(times: Times, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    names = [name for name in times if name != RAW]
    for axes, name in zip(figure.subplots(1, len(MEASURES), sharey=True), MEASURES, strict=True):
        values = [statistics.median(times[row][name] or [0]) for row in names]
        colours = ["#1f6feb" if row.startswith("Waypost") else "#9aa4af" for row in names]
        bars = axes.barh([row.replace("`", "") for row in names], values, color=colours)
        axes.bar_label(bars, [f"{value:.2g}" if value else "" for value in values], padding=2)
        axes.set(
            title=f"{name} (s)",
            xticks=[],
            xlim=(0, 1.25 * max(values)),
            ylim=(len(names) - 0.4, -0.6),
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    with arguments(__doc__, rounds=9) as given:
        work = Workload(given.layers)
        work.step()
        savers = make_savers(work, given.folder, given.only and [Waypost.name, *given.only])
        work.step()  # a run saves the gradients until it has seen a step use them
        machine = Machine(sum(tensor.nbytes for tensor in work.tensors().values()), given.folder)
        times: Times = {name: defaultdict(list) for name in [*(s.name for s in savers), RAW]}
        for turn in range(given.rounds):
            first = turn % len(savers)
            rows = {RAW: machine.measure()}
            rows |= {saver.name: measure(saver, work) for saver in savers[first:] + savers[:first]}
            for name, row in rows.items():
                for measured, value in row.items():
                    times[name][measured].append(value)
        for saver in savers:
            saver.close()
        report(times, savers)
        if given.chart:
            draw(times, given.chart)


if __name__ == "__main__":
    main()
