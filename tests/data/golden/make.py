"""Wrote v1/. Those files stand for what users have on disk, so they are never written again.

For a new format version, add a folder beside it:

    PYTHONPATH=python:tests/python .venv/bin/python tests/data/golden/make.py tests/data/golden/v2
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import golden_states as golden
import waypost
from waypost.torch import DataLoader


def write_kinds(folder):
    state = {"first": np.arange(2)}
    with waypost.Run(folder, state, every_steps=1, keep_last=2) as run:
        run.advance(loss=0.5)
        state.clear()
        state.update(golden.every_kind())
        run.advance(loss=0.25)
    parent = waypost.checkpoints(folder)[0]
    waypost.pin(parent)
    waypost.annotate(parent, accuracy=0.75)


def write_training(folder):
    def make_loader():
        return DataLoader(golden.SAMPLES, golden.BATCH_SIZE, shuffle=True, seed=5)

    def batches(loader):
        return (batch for _ in range(golden.EPOCHS) for batch in loader)

    order = [(batch[:, 0] / 3).long().tolist() for batch in batches(make_loader())]
    folder.with_name("batches.json").write_text(json.dumps(order) + "\n")
    state = golden.training_state(1) | {"data": make_loader()}
    with waypost.Run(folder, state) as run:
        for batch in batches(state["data"]):
            golden.training_step(state, batch)
            run.advance()
            if run.step == golden.SAVED_STEP:
                break


def write_rank(rank, folder, meeting):
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        "rows": distribute_tensor(golden.WHOLE, mesh, [Shard(0)]),
        "columns": distribute_tensor(-golden.WHOLE, mesh, [Shard(1)]),
        "same": torch.arange(4),
        "own": waypost.PerRank(torch.full((2,), rank)),
        "label": f"rank {rank}",
    }
    with waypost.Run(folder, state) as run:
        run.advance()
    dist.destroy_process_group()


def main(root):
    root.mkdir()
    write_kinds(root / "kinds")
    write_training(root / "training")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(
            write_rank, (root / "sharded", meeting), 2, start_method="fork"
        )
    # A lock file names the machine that wrote it.
    for path in root.glob("*/*"):
        if path.is_file():
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
