"""Each rank gets back its own attributes and its own unused gradients."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from exactness import bits, train
from rank_support import on_ranks
from resuming import with_adam


class Centred(nn.Linear):
    def __init__(self, rank):
        super().__init__(4, 6)
        self.calls, self.seen = rank, []
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.seen += [x[0]] * (self.calls % 2)
        self.centre = 0.5 * self.centre + sum(self.seen)
        return super().forward(x - self.centre) / self.calls


def accumulate(rank, folder, wrap):
    def make():
        return with_adam(wrap(Centred(rank)))

    def step(state, number):
        state["model"](torch.randn(2, 4) + rank).square().sum().backward()
        if number % 3 == 2:
            state["optimizer"].step()
            state["optimizer"].zero_grad()

    def weights(state):
        return bits([getattr(p, "full_tensor", p.detach)() for p in state["model"].parameters()])

    for stop in (2, 4, 7):
        resumed = train(make, step, stop, folder, seed=stop - 2)
    return weights(resumed), weights(train(make, step, 7))


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_ranks_resume_in_the_middle_of_accumulation(tmp_path, wrap):
    for resumed, expected in on_ranks(2, accumulate, tmp_path, wrap):
        assert resumed == expected
