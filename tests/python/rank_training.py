"""A small job in each style of parallelism. Run as a script, it is a job for torchrun."""

import os
import pickle
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import waypost
from waypost.torch import DataLoader

GLOBAL_BATCH = 12


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * GLOBAL_BATCH

    def __getitem__(self, index):
        return torch.randn(7) + index % 2, index


class Net(nn.Module):
    """The widths split unevenly, and leave some ranks no row of the head. The layers are declared
    in another order than they run in, so DDP's first guess at its buckets is wrong."""

    def __init__(self, norm):
        super().__init__()
        self.down = nn.Linear(22, 13)
        self.head = nn.Linear(13, 2)
        self.up = nn.Linear(7, 22)
        self.norm = nn.BatchNorm1d(13) if norm else nn.Identity()

    def forward(self, x):
        x = self.norm(self.down(self.up(x).relu()))
        return self.head(nn.functional.dropout(x, 0.1, self.training))


def parallelize(model, style):
    """The model, and the group among which the data is divided."""
    if not dist.is_initialized():
        return model, None
    if style == "ddp-odd":
        model.head.weight.register_hook(lambda gradient: gradient + torch.rand(()))
        model.table = nn.Embedding(2, 7, sparse=True)
        model.register_forward_pre_hook(lambda _, x: x[0] + model.table((x[0][:, 0] > 0).long()))
    if style == "zero" or style.startswith("ddp"):
        return DistributedDataParallel(
            model,
            find_unused_parameters=style == "ddp-unused",
            static_graph=style == "ddp-static",
            gradient_as_bucket_view=style == "ddp-views",
            bucket_cap_mb=0.0005 if style == "ddp-views" else None,
        ), None
    shape = (dist.get_world_size(),) if style == "fsdp" else (2, dist.get_world_size() // 2)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    if style == "fsdp-tp":
        parallelize_module(model, mesh["inner"], dict(up=ColwiseParallel(), down=RowwiseParallel()))
        mesh = mesh["outer"]
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh), mesh.get_group() if style == "fsdp-tp" else None


def build(rank, style):
    torch.manual_seed(0)
    model, data_group = parallelize(Net(norm=style != "fsdp-tp"), style)
    if style == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    elif style == "ddp-odd":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sharers = dist.get_world_size(data_group) if dist.is_initialized() else 1
    data = DataLoader(Noisy(), GLOBAL_BATCH // sharers, shuffle=True, seed=0, group=data_group)
    torch.manual_seed(1 + (dist.get_rank(data_group) if data_group else rank))
    return dict(optimizer=optimizer, model=model, scheduler=scheduler, data=data)


def whole_tensors(state):
    """Parameters and optimizer state as torch itself joins them, and this rank's buffers."""
    model = getattr(state["model"], "module", state["model"])
    optimizer = getattr(state["optimizer"], "optim", state["optimizer"])
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors[f"optimizer/state/{name}/{key}"] = value
    return {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).numpy().tobytes()
        for name, value in tensors.items()
    }


def fit(state, steps, done, after_step):
    seen = []
    while done < steps:
        for x, index in state["data"]:
            state["optimizer"].zero_grad()
            nn.functional.cross_entropy(state["model"](x), index % 2).backward()
            state["optimizer"].step()
            state["scheduler"].step()
            seen.append(index.tolist())
            done += 1
            after_step()
            if done == steps:
                break
    return seen


def train_without_waypost(rank, style, steps):
    state = build(rank, style)
    return dict(seen=fit(state, steps, 0, lambda: None), final=whole_tensors(state))


def train(rank, folder, style, steps, *, evaluate=False, after_step=None, **options):
    state = build(rank, style)
    listed = state | {"model": state["model"].module} if style == "ddp-odd" else state
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", waypost.WaypostWarning)
        run = waypost.Run(folder, listed, **{"every_steps": 2} | options)

    def advance():
        if evaluate:
            with torch.no_grad():
                state["model"].eval()(torch.ones(2, 7))
            state["model"].train()
        run.advance()
        if after_step:
            after_step(run)

    with run:
        result = dict(start=run.step, resumed=whole_tensors(state))
        result["seen"] = fit(state, steps, run.step, advance)
    return result | dict(final=whole_tensors(state), warnings=[str(w.message) for w in caught])


def main(folder, steps):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's store still holds the addresses of the ranks before the restart.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size
    )

    def die_once(run):
        if (attempt, rank, run.step) == ("0", 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)

    result = train(rank, folder / "run", "ddp", steps, after_step=die_once)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
