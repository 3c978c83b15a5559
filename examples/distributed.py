"""Trains with DDP or FSDP2 on the CPU. Kill any rank, or the whole job: it ends with the same bits.
It also resumes on another number of ranks, and in the other style.

    torchrun --nproc-per-node=2 examples/distributed.py runs/sharded fsdp
"""

import argparse
import logging

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from waypost.torch import DataLoader

GLOBAL_BATCH = 48


def main(folder: str, style: str, epochs: int) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    points = torch.randn(20 * GLOBAL_BATCH, 2)
    dataset = torch.utils.data.TensorDataset(points, (points.norm(dim=1) > 1).long())
    model: nn.Module = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
    if style == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + rank)  # each rank drops out other units

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(dataset, batch_size=GLOBAL_BATCH // world_size, shuffle=True, seed=0)
    state = dict(model=model, optimizer=optimizer, data=loader)

    with waypost.Run(folder, state, every_steps=50, keep_last=2) as run:
        for _ in loader.epochs(epochs):
            for x, y in loader:
                loss = nn.functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.advance(loss=loss)
                if rank == 0 and run.step % 20 == 0:
                    print(f"step {run.step}: loss {loss.item()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("style", choices=["ddp", "fsdp"])
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
