"""Saves and restores of a state on a GPU: both of Waypost's paths, beside DCP and the disk."""

import argparse
import mmap
import os
import statistics
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from savers import Dcp, DcpAsync, Saver, Waypost
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from workload import Workload, evict, files_in, spread, timed

import waypost

PAUSE, LOST, DURABLE, RESTORE, DISK = COLUMNS = (
    "Pause",
    "Lost, with the next step",
    "Until durable",
    "Restore, cold",
    "Direct read",
)
DCP = "DCP, async with pinned staging"
WAYS: dict[str, dict[str, Any]] = {
    "": {},
    ", `overlap=True`": {"overlap": True},
    ", `background=False`": {"background": False},
}
READ_BYTES = 4 << 20


class DeviceWorkload(Workload):
    """With a step that is long enough to hide a copy. A frozen one trains only its last norm."""

    def __init__(self, layers: int, device: str, frozen: bool) -> None:
        with torch.device(device):
            super().__init__(layers)
            self.tokens = torch.randint(50257, (8, 1024) if device == "cuda" else (1, 8))
        self.model.requires_grad_(not frozen).norm.requires_grad_(True)
        self.step()

    def wait(self) -> None:
        if self.tokens.is_cuda:
            torch.cuda.synchronize()

    def step(self) -> None:
        self.optimizer.zero_grad()
        with self.tokens.device:
            self.model(self.tokens).square().mean().backward()
        self.optimizer.step()
        self.wait()


class WaypostWith(Waypost):
    def __init__(self, work: Workload, folder: Path, fast: bool, **options: Any) -> None:
        Saver.__init__(self, work, folder)
        os.environ["WAYPOST_FAST_GPU"] = str(int(fast))
        self.run = waypost.Run(folder, work.state, every_steps=1, keep_last=2, **options)

    def discard(self) -> None:
        """Retention does, and leaves what the next save links to."""

    def restore(self) -> None:
        self.run.restore()

    def newest(self) -> Path:
        return self.run.checkpoints()[-1].path


class PinnedStager:
    """What DefaultStager does with pinned memory, but 2.11's cannot be used a second time."""

    should_synchronize_after_execute = False

    def __init__(self, work: DeviceWorkload) -> None:
        self.work, self.on_gpu = work, work.tokens.is_cuda
        self.inner = StateDictStager(pin_memory=self.on_gpu, share_memory=self.on_gpu)
        self.close = self.inner.close

    def stage(self, state: dict[str, Any]) -> Any:
        staged = self.inner.stage(state, non_blocking=self.on_gpu)
        self.work.wait()
        return staged


class DcpPinned(DcpAsync):
    def __init__(self, work: DeviceWorkload, folder: Path) -> None:
        Dcp.__init__(self, work, folder)
        self.stager = PinnedStager(work)
        self.tensors = work.tensors()


def read_directly(folder: Path) -> None:
    """On eight threads, past the page cache where the file system allows that."""
    stretches = [
        (path, at) for path in files_in(folder) for at in range(0, path.stat().st_size, READ_BYTES)
    ]

    def read(first: int) -> None:
        room = mmap.mmap(-1, READ_BYTES)
        for path, at in stretches[first::8]:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            except OSError:
                descriptor = os.open(path, os.O_RDONLY)
            os.preadv(descriptor, [room], at)
            os.close(descriptor)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, range(8)))


def measure(saver: Saver, work: DeviceWorkload) -> dict[str, float]:
    step = min(timed(work.step) for _ in range(2))
    expected = work.checksum()
    start = time.perf_counter()
    saver.save()
    times = {PAUSE: time.perf_counter() - start}
    work.step()
    times[LOST] = time.perf_counter() - start - step
    saver.finish()
    times[DURABLE] = time.perf_counter() - start
    evict(saver.folder)
    times[RESTORE] = timed(lambda: (saver.restore(), work.wait()))
    if work.checksum() != expected:
        raise RuntimeError("A restore gave other values than were saved.")
    if isinstance(saver, WaypostWith):
        evict(saver.folder)
        times[DISK] = timed(partial(read_directly, saver.newest()))
    saver.discard()
    return times


def compare(work: DeviceWorkload, folder: Path, rounds: int) -> dict[str, dict[str, float]]:
    """Prints a table, and gives its medians. Each saver's first round only warms it up."""
    makers: dict[str, Any] = {DCP: DcpPinned}
    for fast, path in enumerate(("default", "fast")):
        for way, options in WAYS.items():
            makers[f"Waypost, {path}{way}"] = partial(WaypostWith, fast=bool(fast), **options)
    print(f"| Seconds | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    medians = {}
    for name, make in makers.items():
        try:
            with (
                tempfile.TemporaryDirectory(dir=folder) as scratch,
                closing(make(work, Path(scratch, "saves"))) as saver,
            ):
                taken = [measure(saver, work) for _ in range(rounds + 1)][1:]
        except Exception:  # time on a GPU is dear, so the other rows are still measured
            traceback.print_exc()
            continue
        row = {column: [each[column] for each in taken] for column in taken[0]}
        print(f"| {name} | {' | '.join(spread(row.get(column, []), 3) for column in COLUMNS)} |")
        medians[name] = {column: statistics.median(values) for column, values in row.items()}
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the disk that is to be measured")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    given = parser.parse_args()
    name = torch.cuda.get_device_name() if given.device == "cuda" else "No GPU"
    print(f"{name}, torch {torch.__version__}\n\nGPT-2 with AdamW:\n")
    times = compare(DeviceWorkload(given.layers, given.device, False), given.folder, given.rounds)
    print("\nWith all but the last norm frozen:\n")
    frozen = compare(DeviceWorkload(given.layers, given.device, True), given.folder, given.rounds)
    if min(len(times), len(frozen)) < 1 + 2 * len(WAYS):
        raise SystemExit("Some rows failed.")
    print("\n| Path | Pause, over DCP's | With `overlap=True` | Restore, of the disk's speed |")
    print("|---|---|---|---|")
    for path in ("Waypost, default", "Waypost, fast"):
        own, overlapped = times[path], times[f"{path}, `overlap=True`"]
        pauses = " | ".join(f"{each[PAUSE] / times[DCP][PAUSE]:.2f}" for each in (own, overlapped))
        print(f"| {path} | {pauses} | {own[DISK] / own[RESTORE]:.2f} |")


if __name__ == "__main__":
    main()
