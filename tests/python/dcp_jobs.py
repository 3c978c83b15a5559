"""Jobs that save with torch.distributed.checkpoint, as its tutorials write them."""

import functools
import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

import waypost

SAVED, LAST = 3, 7


class Tiles(torch.Tensor):
    """A tensor that one process saves in chunks, as ranks on a mesh do. ``cuts`` are by axis."""

    def __new__(cls, whole, cuts):
        self = whole.as_subclass(cls)
        self.whole = whole
        edges = [[0, *cuts.get(axis, []), size] for axis, size in enumerate(whole.shape)]
        self.boxes = {
            torch.Size(low for low, _ in box): tuple(slice(*pair) for pair in box)
            for box in itertools.product(*map(itertools.pairwise, edges))
        }
        return self

    def __create_chunk_list__(self):
        return [
            metadata.ChunkStorageMetadata(start, self.whole[box].shape)
            for start, box in self.boxes.items()
        ]

    def __create_write_items__(self, fqn, _):
        properties = metadata.TensorProperties.create_from_tensor(self.whole)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.whole.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.whole[self.boxes[index.offset]]


def make(seed, optimizer=torch.optim.AdamW):
    """The last layer has one row, so a second rank's shard of it is empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 5)), nn.Tanh(), nn.Linear(5, 1))
    if dist.is_initialized():
        fully_shard(model)
    groups = [{"params": model[2].parameters(), "lr": 0.03}, {"params": model[0].parameters()}]
    optimizer = optimizer(groups, lr=0.01)
    # Saving turns the milestones into text, and drops the empty state of a partial.
    scheduler = lr_scheduler.ChainedScheduler(
        [
            lr_scheduler.LambdaLR(optimizer, functools.partial(pow, 0.9)),
            lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5),
        ]
    )
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, step):
    """Every rank takes the same batch, so that their number does not change the mean."""
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    state["optimizer"].zero_grad()
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()


def weights(state):
    return {
        name: (each.full_tensor() if dist.is_initialized() else each).tolist()
        for name, each in state["model"].state_dict().items()
    }


class AppState:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        model, optimizer = get_state_dict(self.state["model"], self.state["optimizer"])
        scheduler = self.state["scheduler"].state_dict()
        return {"model": model, "optim": optimizer, "lr_scheduler": scheduler, "step": SAVED}

    def load_state_dict(self, state):
        raise NotImplementedError


def flat(state):
    """With the model's names at the top, a flat optimizer and the step as a tensor."""
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=options)
    counter = {"step": torch.tensor(SAVED, dtype=torch.int32)}
    return model | {"optimizer": optimizer, "scheduler": state["scheduler"], "train_state": counter}


def uninterrupted(folder, **options):
    """Saves in three layouts on its way, and returns its last weights."""
    state = make(0, **options)
    for step in range(LAST):
        if step == SAVED:
            dcp.async_save({"app": AppState(state)}, checkpoint_id=folder / "app").result()
            dcp.save(flat(state), checkpoint_id=folder / "flat")
            dcp.save(dict(state), checkpoint_id=folder / f"step-{SAVED}")
        train(state, step)
    return weights(state)


def take_over(source, directory, **options):
    state = make(1, **options)
    with waypost.Run(directory, state, start_from=source) as run:
        assert run.step == SAVED
        while run.step < LAST:
            train(state, run.step)
            run.advance()
    return weights(state)


LAYOUTS = ("app", "flat", f"step-{SAVED}")


def save_and_take_over(rank, folder, single):
    expected = uninterrupted(folder)
    sources = {name: folder / name for name in LAYOUTS} | {"single": single / "app"}
    return expected, {name: take_over(at, folder / "runs" / name) for name, at in sources.items()}
