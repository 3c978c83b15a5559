"""Datasets for the loaders' tests. Spawned workers import them from here, with no torch."""

import itertools
import os
import random

import numpy as np

from waypost.data import sample_seed


class Draws:
    """Each sample is its index, and a draw from each source of randomness."""

    def __init__(self, length):
        self.length = length
        self.fetched = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.fetched.append(index)
        return index, random.random(), np.random.standard_normal(), sample_seed()


class Ids(Draws):
    """Each sample is the id of the process that loaded it."""

    def __init__(self):
        super().__init__(20)

    def __getitem__(self, index):
        return os.getpid()


def plain(batch):
    """A batch as lists, which compare exactly."""
    if isinstance(batch, tuple | list):
        return [plain(part) for part in batch]
    return batch.tolist() if hasattr(batch, "tolist") else batch


def record(loader, epochs, stop=None):
    """Each batch with its epoch and index, and each epoch's end, until ``stop`` such events."""
    events = []
    for epoch in range(loader.epoch, epochs):
        if len(events) == stop:
            return events
        for batch in loader:
            events.append((loader.epoch, loader.batch_index, plain(batch)))
            if len(events) == stop:
                return events
        events.append(f"end of {epoch}")
    return events


def assert_resumes(make, *, epochs=3, stops=None, remake=None):
    """Stops a loader at each event, and checks that a new one goes on as if it had not stopped."""
    expected = record(make(), epochs)
    assert len(expected) > epochs
    for stop in stops or range(len(expected) + 1):
        first = make()
        before = record(first, epochs, stop)
        second = (remake or make)()
        second.load_state_dict(first.state_dict())
        del first
        assert before + record(second, epochs) == expected, f"stopped after {stop}"
    return expected


def read_lines(path, start):
    with open(path) as file:
        yield from map(int, itertools.islice(file, start, None))


def with_a_draw(sample):
    return sample, random.random()
