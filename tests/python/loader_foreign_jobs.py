"""Plain loops over other libraries' loaders. Ranks import them from here."""

import gc
import os

import torch
import torch.distributed as dist
from torch.utils import data

import waypost.torch
from loader_job import Augmented, Interrupted


class Stream(data.IterableDataset):
    def __iter__(self):
        return map(Augmented(22).__getitem__, torch.randperm(22).tolist())


def accelerator(**options):
    import accelerate

    if dist.is_initialized():
        size = str(dist.get_world_size())
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def fabric(loader):
    import lightning

    if not dist.is_initialized():
        return lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.strategies import DDPStrategy

    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    strategy = DDPStrategy(cluster_environment=LightningEnvironment())
    made = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy)
    made.launch()
    return made.setup_dataloaders(loader)


def plain(**options):
    return data.DataLoader(Augmented(22), 4, shuffle=True, **options)


def ours():
    return waypost.torch.DataLoader(Augmented(22), 4, shuffle=True, seed=3)


def torchdata(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(22), 4, **{"shuffle": True} | options)


def beside(original, prepare):
    return prepare(original), original


# Each gives the loader that the loop reads, and the one that is listed if that is another.
LOADERS = {
    "accelerate": lambda: accelerator().prepare(plain()),
    "accelerate, stateful": lambda: accelerator(
        use_stateful_dataloader=True, use_seedable_sampler=True
    ).prepare(plain()),
    "accelerate, split": lambda: accelerator(split_batches=True).prepare(plain()),
    "accelerate, dispatched": lambda: accelerator(dispatch_batches=True).prepare(plain()),
    "accelerate, stream": lambda: accelerator().prepare(data.DataLoader(Stream(), 4)),
    "accelerate, sharded stream": lambda: accelerator(dispatch_batches=False).prepare(
        data.DataLoader(Stream(), 4)
    ),
    "accelerate, ours": lambda: accelerator().prepare(ours()),
    "accelerate, the original": lambda: beside(ours(), accelerator().prepare),
    "fabric": lambda: fabric(plain()),
    "fabric, ours": lambda: fabric(ours()),
    "fabric, the original": lambda: beside(ours(), fabric),
    "fabric, torchdata": lambda: fabric(torchdata()),
    "torchdata": lambda: torchdata(
        **(
            {"shuffle": None, "sampler": data.DistributedSampler(range(22))}
            if dist.is_initialized()
            else {}
        )
    ),
}


def train(directory, make, stop=None, **options):
    """Each step's samples, with a draw such as dropout makes."""
    torch.manual_seed(0)
    made = make()
    loader, listed = made if isinstance(made, tuple) else (made, made)
    state = {"weights": torch.ones(1), "data": listed, "seen": waypost.PerRank([])}
    try:
        with waypost.Run(directory, state, background=False, **options) as run:
            for _ in range(listed.epoch, 2):
                for x, _ in loader:
                    state["seen"].value.append((x.tolist(), torch.rand(()).item()))
                    run.advance()
                    if run.step == stop:
                        run.save()
                        raise Interrupted
    except Interrupted:
        return None
    return state["seen"].value


def whole_and_cut(rank, directory, names):
    results = {}
    for name in names:
        whole = train(directory / name / "whole", LOADERS[name])
        if dist.is_initialized():  # each run looks through all objects, and most are the imports'
            gc.freeze()
        for stop in (2, len(whole) // 2, len(whole) // 2 + 1):
            train(directory / name / "cut", LOADERS[name], stop)
        results[name] = whole, train(directory / name / "cut", LOADERS[name])
    return results
