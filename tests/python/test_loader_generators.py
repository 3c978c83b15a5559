"""Generators that a dataset owns or reaches, and workers that outlive an epoch."""

import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils import data

from loader_datasets import assert_resumes, plain, record
from loader_torch_datasets import Saved, own_share
from waypost.data import DataLoader as NumpyLoader
from waypost.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SHARED = np.random.default_rng()
SETTINGS = {"scale": 1}
helpers = types.ModuleType("helpers")
helpers.generator = random.Random()


class Calls(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return float(self.function())


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = np.random.RandomState()

    def __call__(self):
        return self.generator.random()


class OfTheClass:
    generator = random.Random()

    def __call__(self):
        return self.generator.random()


class Lazy:
    def __call__(self):
        if not hasattr(self, "generator"):
            self.generator = np.random.default_rng()
        return self.generator.random()


def closure():
    generator = torch.Generator()
    generator.seed()
    return lambda: torch.rand((), generator=generator, dtype=torch.float64)


def through_a_helper():
    return SHARED.random()


DRAWS = {
    "method": lambda: random.Random().random,
    "slot": Slotted,
    "class": OfTheClass,
    "lazy": Lazy,
    "closure": closure,
    "global": lambda: lambda: 1 - through_a_helper(),
    "module": lambda: lambda: helpers.generator.random(),
    "default": lambda: lambda generator=random.Random(): generator.random(),  # noqa: B008
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_is_seeded_for_each_sample_wherever_it_is_kept(name):
    def make(**options):
        return DataLoader(data.Subset(Calls(DRAWS[name]()), range(6)), 2, seed=0, **options)

    events = assert_resumes(make, epochs=2)
    assert len({x for event in events if isinstance(event, tuple) for x in event[2]}) == 12
    if name in ("lazy", "global"):
        assert record(make(num_workers=2), 2) == events


def test_generators_are_found_in_collate_fn_in_samplers_and_in_many_datasets():
    class Sampler:
        def __iter__(self):
            return iter([*SHARED.permutation(300)[:4].tolist(), 299])

    def make():
        parts = data.ConcatDataset([Calls(random.Random().random) for _ in range(50)])
        collate = closure()
        return DataLoader(
            parts, 2, sampler=Sampler(), collate_fn=lambda xs: [*xs, collate().item()], seed=0
        )

    assert_resumes(make, epochs=2)


def test_training_draws_from_a_shared_generator_what_it_would_without_a_loader():
    generator = np.random.default_rng(0)
    loader = DataLoader(Calls(generator.random), 2)
    assert [generator.random() for _ in loader] == np.random.default_rng(0).random(3).tolist()


class Divided(data.IterableDataset):
    """All workers make the same shuffle, and each takes its part."""

    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        left, mine = list(range(12)), own_share(12)
        for place in range(12):
            item = left.pop(int(self.generator.random() * len(left)))
            if place in mine:
                yield item


@pytest.mark.parametrize(
    ("generator", "workers"),
    [(lambda: random.Random(1), 0), (lambda: random.Random(1), 2), (np.random.default_rng, 2)],
)
def test_workers_still_divide_a_shuffle_that_the_streams_own_generator_makes(generator, workers):
    def make():
        return DataLoader(Divided(generator()), 6, num_workers=workers, seed=0)

    a, b, _, c, d, _ = assert_resumes(make, epochs=2, stops=[4])
    assert sorted(a[2] + b[2]) == sorted(c[2] + d[2]) == list(range(12))
    assert a[2] != c[2]


def test_streams_that_ranks_seeded_differently_stay_different():
    shares = [DataLoader(Divided(random.Random(r)), 12, rank=r, world_size=2) for r in (0, 1)]
    assert plain(shares[0].peek()) != plain(shares[1].peek())


class Adjustable(data.Dataset):
    bias = 0

    def __init__(self):
        self.options = types.SimpleNamespace(shift=0)
        self.array, self.tensor = np.zeros(2), torch.zeros(2)
        self.rows = [[0] for _ in range(100)]

    def __len__(self):
        return 1

    def __getitem__(self, index):
        own = self.options.shift + self.array[1] + self.tensor[1].item() + self.rows[99][0]
        return (own + self.bias) * SETTINGS["scale"], os.getpid()


@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: DataLoader(dataset, num_workers=1, persistent_workers=True),
        lambda dataset: NumpyLoader(dataset, num_workers=1, multiprocessing_context="fork"),
    ],
)
def test_kept_workers_follow_the_dataset_and_stay_while_it_is_unchanged(make, monkeypatch):
    dataset = Adjustable()
    loader = make(data.Subset(dataset, [0]))
    assert plain(list(loader)) == plain(list(loader))
    for change in [
        lambda: setattr(dataset.options, "shift", 1),
        lambda: dataset.array.fill(2),
        lambda: dataset.tensor.add_(4),
        lambda: dataset.rows[99].insert(0, 8),
        lambda: monkeypatch.setattr(Adjustable, "bias", 16),
        lambda: monkeypatch.setattr(sys.modules[__name__], "SETTINGS", {"scale": 2}),
    ]:
        change()
        [(value, _)] = loader
        assert value.item() == dataset[0][0]


def test_a_stream_gives_the_same_on_persistent_workers_fresh_ones_and_none():
    options = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
    alone, fresh, kept = (record(DataLoader(Saved(5), 3, seed=0, **each), 2) for each in options)
    assert alone == fresh == kept
