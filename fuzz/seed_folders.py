"""Checkpoints that Waypost writes, for the seeds of several targets."""

import collections
import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import waypost

Files = dict[str, bytes]

# Their states are tens of kilobytes of digits, on which most mutations would be wasted.
without_generators = mock.patch("waypost._state.capture_globals", dict)


def read_files(folder: Path) -> Files:
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


def pack(files: Files) -> bytes:
    """The input that fuzz_write_folder takes."""
    return b"".join(b"%s\n%s\n--\n" % (name.encode(), data) for name, data in files.items())


def save_values(path: Path) -> Path:
    point = collections.namedtuple("Point", "x y")
    weights = np.arange(6, dtype="f4").reshape(2, 3)
    tree = {
        "tied": [weights, weights],
        "layouts": (np.asfortranarray(weights), np.zeros((0, 2)), np.array(1j)),
        "keys": {0: None, "0": True, (1, "a/b"): {2}},
        "values": point([2**70, -0.0, float("nan"), np.float16(1)], ["é\0", b"\xff"]),
    }
    waypost.save(path, tree)
    return path


@without_generators
def save_run(path: Path) -> Path:
    with waypost.Run(path, {"w": np.ones(2)}, keep_last=2, keep_best="loss") as run:
        run.advance(loss=0.5)
        run.save(loss=0.5)
    waypost.annotate(path, loss=float("inf"), accuracy=0.25)
    return waypost.checkpoints(path)[-1].path


@without_generators
def save_as_rank(path: Path, rank: int) -> None:
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=2)
    grid = torch.arange(15.0).view(3, 5)
    state = {
        "sharded": distribute_tensor(grid, init_device_mesh("cpu", (2,)), [Shard(1)]),
        "same": grid,
        "own": waypost.PerRank([torch.full((rank + 1,), rank), rank]),
    }
    with waypost.Run(path, state) as run:
        run.save()
    torch.distributed.destroy_process_group()


def save_on_ranks(path: Path) -> Path:
    ranks = [subprocess.Popen([sys.executable, __file__, path, rank]) for rank in "01"]
    if [rank.wait() for rank in ranks] != [0, 0]:
        sys.exit("A rank failed to save its seed.")
    return waypost.checkpoints(path)[-1].path


@functools.cache
def checkpoints() -> list[Files]:
    with tempfile.TemporaryDirectory() as scratch:
        savers = (save_values, save_run, save_on_ranks)
        return [read_files(Path(save(Path(scratch, save.__name__)))) for save in savers]


if __name__ == "__main__":
    save_as_rank(Path(sys.argv[1]), int(sys.argv[2]))
