"""The torch loader with the user's samplers, and shared among ranks."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import waypost
from loader_datasets import Draws, assert_resumes, plain, record
from waypost.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class InPlace:
    """Each epoch's order depends on all the earlier ones."""

    def __init__(self):
        self.indices = list(range(10))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Unseeded:
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        return iter(self.generator.permutation(10))


class Buckets:
    """Draws as it goes, and fills one list again and again."""

    def __iter__(self):
        batch = []
        for _ in range(11):
            batch[:] = random.sample(range(10), np.random.randint(1, 4))
            yield batch

    def __len__(self):
        return 11


SAMPLERS = {
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(10), 9), "batch_size": 4},
    "dropping": lambda: {
        "sampler": data.RandomSampler(range(10), generator=torch.Generator()),
        "batch_size": 4,
        "drop_last": True,
    },
    "in place": lambda: {"sampler": InPlace(), "batch_size": 4},
    "unseeded": lambda: {"sampler": Unseeded(), "batch_size": 4},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(10), 2, 1), "batch_size": 2},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "batches": lambda: {"batch_sampler": data.BatchSampler(InPlace(), 3, False)},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_resumes_from_every_batch(name):
    events = assert_resumes(lambda: DataLoader(Draws(10), seed=0, **SAMPLERS[name]()))
    batches = [event for event in events if isinstance(event, tuple)]
    orders = {str([batch[0] for at, _, batch in batches if at == epoch]) for epoch in range(3)}
    assert len(orders) == 3


def test_a_sampler_resumes_on_workers_that_read_ahead():
    def make(**options):
        return DataLoader(Draws(10), 4, sampler=InPlace(), seed=0, **options)

    assert_resumes(lambda: make(num_workers=1, persistent_workers=True), remake=make, stops=[5, 7])


def test_an_endless_sampler_resumes_without_loading_what_was_used():
    def make():
        endless = (random.randrange(10) for _ in itertools.count())
        return DataLoader(Draws(10), 100, sampler=endless, seed=0)

    first, second = make(), make()
    record(first, 1, 7)
    second.load_state_dict(first.state_dict())
    assert record(second, 1, 1) == record(first, 1, 1)
    assert len(second.dataset.fetched) == 100


def test_a_sampler_that_does_not_repeat_itself_is_refused():
    first = DataLoader(Draws(10), 2, sampler=[1, 2, 3, 4])
    second = DataLoader(Draws(10), 2, sampler=[4, 3, 2, 1])
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(waypost.MismatchError, match="list did not repeat its order for epoch 0"):
        next(iter(second))


def in_step(loaders):
    """The samples of each global batch, and a check that the ranks' states agree."""
    for batches in zip(*loaders, strict=True):
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
        of_ranks = [zip(*plain(batch), strict=True) for batch in batches]
        yield [sample for turn in zip(*of_ranks, strict=True) for sample in turn]


def ranks(world_size, length, order):
    return [
        DataLoader(
            Draws(length),
            12 // world_size,
            **order(rank, world_size),
            rank=rank,
            world_size=world_size,
        )
        for rank in range(world_size)
    ]


@pytest.mark.parametrize(
    "order",
    [
        lambda *_: {"shuffle": True, "seed": 0},
        lambda *_: {"sampler": data.WeightedRandomSampler(range(36), 36), "seed": 0},
        lambda rank, size: {"sampler": data.DistributedSampler(range(36), size, rank), "seed": 0},
    ],
)
def test_the_global_sequence_survives_a_change_of_ranks(order):
    expected = list(in_step(ranks(1, 36, order)))
    four, three = ranks(4, 36, order), ranks(3, 36, order)
    first = next(in_step(four))
    for loader in three:
        loader.load_state_dict(four[0].state_dict())
        assert (len(loader), loader.batch_index) == (3, 1)
    assert [first, *in_step(three)] == expected


@pytest.mark.parametrize("order", [lambda *_: {}, lambda *_: {"sampler": range(13)}])
def test_an_uneven_last_batch_is_filled_from_the_start(order):
    *_, last = in_step(ranks(4, 13, order))
    assert [sample[0] for sample in last] == [12, 0, 1, 2]


def test_ranks_take_a_batch_samplers_batches_in_turn():
    batches = [[0, 1], [2], [3, 4, 5]]
    loaders = [DataLoader(Draws(6), batch_sampler=batches, rank=r, world_size=2) for r in (0, 1)]
    assert [len(loader) for loader in loaders] == [2, 2]
    taken = [[batch[0].tolist() for batch in loader] for loader in loaders]
    assert taken == [[[0, 1], [3, 4, 5]], [[2], [0, 1]]]


def test_a_sampler_whose_weights_follow_the_loss_resumes(tmp_path):
    def train(directory, stop=None):
        sampler = data.WeightedRandomSampler([1.0] * 6, 6)
        loader = DataLoader(range(6), 2, sampler=sampler, seed=0)
        state = {"weights": torch.ones(1), "data": loader, "seen": []}
        with waypost.Run(directory, state, background=False) as run:
            for _ in range(loader.epoch, 3):
                for batch in loader:
                    sampler.weights[batch] /= 100
                    state["seen"] += batch.tolist()
                    run.advance()
                    if run.step == stop:
                        return None
        return state["seen"]

    for stop in range(1, 9):
        train(tmp_path / "cut", stop)
    assert train(tmp_path / "cut") == train(tmp_path / "whole")


def test_a_sampler_that_shuffles_in_place_rolls_back_and_resumes_from_the_first_release():
    loader, resumed = (DataLoader(Draws(10), 4, sampler=InPlace(), seed=0) for _ in range(2))
    record(loader, 4, 9)
    state, expected = loader.state_dict(), record(loader, 4)
    loader.load_state_dict(state)
    resumed.load_state_dict({name: value for name, value in state.items() if name != "memory"})
    assert record(loader, 4) == record(resumed, 4) == expected
