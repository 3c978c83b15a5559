"""What exact resume costs a data loader: time per sample beside torch's, and the time to seek.

The dataset does no work, so that all of the time is the loader's own.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

import waypost.torch

SHARD_LINES = 10_000


class Numbers(torch.utils.data.Dataset[int]):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return index


def epoch_seconds(loader: Iterable[object]) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def per_sample_us(samples: int, batch_size: int, workers: int, rounds: int) -> list[float]:
    """The medians of torch's loader and Waypost's, which take turns to share any noise."""
    loaders = [
        kind(
            Numbers(samples), batch_size, True, num_workers=workers, persistent_workers=workers > 0
        )
        for kind in (torch.utils.data.DataLoader, waypost.torch.DataLoader)
    ]
    _warm_up, *times = [[epoch_seconds(loader) for loader in loaders] for _ in range(rounds + 1)]
    return [statistics.median(column) / samples * 1e6 for column in zip(*times, strict=True)]


def seek_ms(batch: int, batch_size: int) -> float:
    """From loading a state to holding its next batch."""
    loader = waypost.torch.DataLoader(Numbers(5_000_000_000), batch_size, shuffle=True, seed=0)
    state = loader.state_dict() | {"position": batch * batch_size}
    start = time.perf_counter()
    loader.load_state_dict(state)
    next(iter(loader))
    return (time.perf_counter() - start) * 1e3


def read_lines(path: Path, start: int) -> Iterator[str]:
    with path.open() as file:
        yield from itertools.islice(file, start, None)


def stream_resume_ms(paths: list[Path], sample: int, batches: int) -> float:
    """The processor time from loading a state to having taken some batches of 50."""
    stream = waypost.torch.ShuffledStream(
        paths, read_lines, lengths=[SHARD_LINES] * len(paths), transform=json.loads
    )
    loader = waypost.torch.DataLoader[object](stream, 50, collate_fn=list, seed=0)
    state = loader.state_dict() | {"position": sample}
    start = time.process_time()
    loader.load_state_dict(state)
    list(itertools.islice(loader, batches))
    return (time.process_time() - start) * 1e3


def print_stream_resumes(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{shard}.jsonl") for shard in range(120)]
        for path in paths:
            path.write_text((json.dumps({"text": "word " * 20}) + "\n") * SHARD_LINES)
        print("Resume a ShuffledStream at sample  10,000  1,000,000  (ms)")
        for batches, until in [(1, "the first batch"), (64, "every window is back")]:
            times = [
                [stream_resume_ms(paths, sample, batches) for sample in (10_000, 1_000_000)]
                for _ in range(rounds)
            ]
            near, far = map(statistics.median, zip(*times, strict=True))
            print(f"  until {until:25}{near:8.2f}{far:11.2f}  ratio {far / near:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=20_000, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    print("batch  workers   torch  waypost   added  (µs a sample)")
    for batch_size, workers in [(8, 0), (32, 0), (64, 0), (256, 0), (64, 2)]:
        theirs, ours = per_sample_us(arguments.samples, batch_size, workers, arguments.rounds)
        print(f"{batch_size:5}  {workers:7}  {theirs:6.1f}  {ours:7.1f}  {ours - theirs:6.1f}")
    seek = statistics.median(seek_ms(1_000_000, 64) for _ in range(arguments.rounds))
    print(f"Seek to batch 1,000,000 and load it: {seek:.2f} ms")
    print_stream_resumes(rounds=15)


if __name__ == "__main__":
    main()
