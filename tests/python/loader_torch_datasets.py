"""Torch datasets for the loaders' tests, importable by spawned workers."""

import random

import numpy as np
import torch
from torch.utils import data

from loader_datasets import Draws


class TorchDraws(Draws):
    def __getitem__(self, index):
        return *super().__getitem__(index), torch.rand((), dtype=torch.float64).item()


def noisy_collate(samples):
    noise = [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]
    return [*data.default_collate(samples), noise]


def own_share(length):
    info = data.get_worker_info()
    return range(info.id, length, info.num_workers) if info else range(length)


class Shuffled(data.IterableDataset):
    """A shuffle buffer with no state_dict."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        buffer = []
        for item in own_share(self.length):
            buffer.append(item)
            if len(buffer) == 4:
                yield buffer.pop(random.randrange(4)), torch.rand(()).item()
        random.shuffle(buffer)
        yield from ((item, np.random.random()) for item in buffer)


class Saved(data.IterableDataset):
    """A shuffle buffer that saves itself, and rewinds at its end or at its next start."""

    def __init__(self, length, rewinds_at_end=True):
        self.length, self.rewinds_at_end = length, rewinds_at_end
        self.state = {"read": 0, "buffer": [], "passes": 0}
        self.loaded = False
        self.fetched = []

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loaded = state, True

    def __iter__(self):
        state, share = self.state, own_share(self.length)
        if not self.rewinds_at_end and not self.loaded:
            state["read"] = 0
        self.loaded = False
        while state["buffer"] or state["read"] < len(share):
            while len(state["buffer"]) < 3 and state["read"] < len(share):
                self.fetched.append(share[state["read"]])
                state["buffer"].append(torch.tensor(share[state["read"]]))
                state["read"] += 1
            yield state["buffer"].pop(random.randrange(len(state["buffer"]))), state["passes"]
        if self.rewinds_at_end:
            state["read"] = 0
            state["passes"] += 1
