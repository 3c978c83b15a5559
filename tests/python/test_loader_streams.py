"""The torch loader on iterable datasets."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import waypost
from loader_datasets import assert_resumes, plain, record
from loader_torch_datasets import Saved, Shuffled, own_share
from waypost.data._fingerprint import fingerprint
from waypost.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

WORKERS = [{"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}]
DATASETS = [Shuffled, Saved, lambda length: Saved(length, rewinds_at_end=False)]


class Uneven(data.IterableDataset):
    def __iter__(self):
        share = own_share(20)
        return iter(share[: 7 - 5 * (share.start % 2)])


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    "options", [{"batch_size": None}, {"batch_size": 3, "drop_last": True}, {"batch_size": 3}]
)
def test_batches_are_those_of_torch(workers, options):
    ours = DataLoader(Uneven(), num_workers=workers, **options)
    theirs = data.DataLoader(Uneven(), num_workers=workers, **options)
    assert plain(list(ours)) == plain(list(theirs))


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize(("length", "drop_last"), [(9, False), (10, False), (10, True)])
def test_a_stream_resumes_from_every_batch(dataset, length, drop_last):
    assert_resumes(lambda: DataLoader(dataset(length), 3, drop_last=drop_last, seed=0))


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("options", WORKERS)
def test_a_stream_resumes_on_workers(dataset, options):
    def make():
        return DataLoader(dataset(13), 2, seed=0, **options)

    loader, events, states = make(), [], []
    while step := record(loader, 2, 1):
        events += step
        states.append(loader.state_dict())
    assert sorted(x for event in events[:7] for x in event[2][0]) == list(range(13))
    for stop in (2, 5, 7, 8):
        resumed = make()
        resumed.load_state_dict(states[stop - 1])
        assert record(resumed, 2) == events[stop:]


def resume(dataset, stop, **options):
    first, second = DataLoader(dataset(12), 3, seed=0), DataLoader(dataset(12), 3, **options)
    record(first, 2, stop)
    second.load_state_dict(first.state_dict())
    return second


def test_a_replay_is_announced_and_a_state_dict_avoids_it(caplog):
    loader = resume(Saved, 2)
    list(loader)
    assert (loader.dataset.fetched, caplog.text) == ([8, 9, 10, 11], "")
    list(resume(Shuffled, 2))
    assert "Replaying 6 samples of Shuffled" in caplog.text


def test_workers_and_ranks_can_change_only_between_epochs():
    with pytest.raises(waypost.MismatchError, match=r"same num_workers.* was 0 or 1 and is 2"):
        resume(Saved, 2, num_workers=2)
    with pytest.raises(waypost.MismatchError, match=r"same number of ranks.* was 1 and is 2"):
        resume(Saved, 2, rank=0, world_size=2)
    assert record(resume(Saved, 2, num_workers=1), 1) == record(resume(Saved, 2), 1)
    assert len(list(resume(Saved, 5, num_workers=2))) == 4


def test_a_stream_that_got_shorter_is_refused():
    loader = resume(Shuffled, 3)
    loader.dataset.length = 5
    with pytest.raises(waypost.MismatchError, match="ends after 5 samples, but 9 had been read"):
        list(loader)


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("stop", [0, 2, 5])
def test_a_stream_rolls_back_in_the_same_process(dataset, stop):
    loader = DataLoader(dataset(10), 3, seed=0)
    record(loader, 3, stop)
    state, expected = loader.state_dict(), record(loader, 3)
    loader.load_state_dict(state)
    loader.peek()
    assert record(loader, 3) == expected


class Counter:
    def __init__(self):
        self.count = 0

    def __next__(self):
        if self.count == 5:
            raise StopIteration
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_the_state_may_be_the_iterators(caplog):
    class Counting(data.IterableDataset):
        def __iter__(self):
            return Counter()

    assert_resumes(lambda: DataLoader(Counting(), 2))
    assert not caplog.text


def test_persistent_workers_see_each_epoch_and_a_seed_for_it():
    class Telling(data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            info = data.get_worker_info()
            yield self.epoch, info.seed - info.id

    def make():
        return DataLoader(Telling(), None, num_workers=2, persistent_workers=True, seed=0)

    events = assert_resumes(make, epochs=2, stops=[3])
    first, second = events[0][2], events[3][2]
    assert (events[1][2], events[4][2]) == (first, second)
    assert (first[0], second[0]) == (0, 1)
    assert first[1] != second[1]


@pytest.mark.filterwarnings("error:.*random generator")
def test_a_data_pipe_is_sharded_and_shuffled():
    def make():
        pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(12))
        return DataLoader(pipe.shuffle().sharding_filter(), 3, True, num_workers=2, seed=0)

    events = assert_resumes(make, epochs=2, stops=[6])
    order = [x for event in events[:4] for x in event[2]]
    assert sorted(order) == list(range(12)) != order


class Forgetful(Saved):
    """Its state leaves out the buffer."""

    def state_dict(self):
        return self.state | {"buffer": []}


class OwnBuffer(Saved):
    """Nor does loading a state touch the buffer."""

    def __init__(self, length):
        super().__init__(length)
        self.buffer = []

    def __iter__(self):
        for item in super().__iter__():
            self.buffer.append(item)
            if len(self.buffer) == 4:
                yield self.buffer.pop(0)


@pytest.mark.parametrize("dataset", [Forgetful, OwnBuffer])
@pytest.mark.parametrize("size", [None, 3])
def test_a_state_that_leaves_out_a_buffer_is_found_out_and_replayed(dataset, size, caplog):
    assert_resumes(lambda: DataLoader(dataset(20), size, seed=0), epochs=1)
    assert "its state_dict leaves something out" in caplog.text


def test_a_forgetful_stream_resumes_twice_on_workers():
    def make():
        return DataLoader(Forgetful(30), 3, num_workers=2, seed=0)

    events, loader = [], make()
    for stop in (13, 3, None):
        events += record(loader, 2, stop)
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
    assert events == record(make(), 2)


class Remembering(data.IterableDataset):
    """Each epoch depends on those before, and it has no state_dict."""

    def __init__(self):
        self.passes, self.files = 0, list("abcde")

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.files)
        return (f"{name}{self.passes}" for name in self.files)


def test_a_stream_that_counts_its_passes_and_shuffles_in_place_resumes():
    assert_resumes(lambda: DataLoader(Remembering(), 2, seed=0))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_never_rewinds_still_has_epochs_on_workers(workers):
    class Once(data.IterableDataset, Counter):
        def __iter__(self):
            return self

    loader = DataLoader(Once(), 5, num_workers=workers)
    assert [len(list(loader)) for _ in range(2)] == [1, workers]


def test_an_epoch_that_is_cut_short_hands_on_the_streams_state():
    loader = DataLoader(Saved(20), 3, seed=0)
    first = next(iter(loader))[0].tolist()
    loader.set_epoch(1)
    assert sorted(first + [x for batch in loader for x in batch[0].tolist()]) == list(range(20))


class Unrepeatable(data.IterableDataset):
    def __iter__(self):
        return ({"bytes": os.urandom(8)} for _ in range(6))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_itself_is_refused_unless_named_inexact(tmp_path, workers):
    def train(**options):
        loader = DataLoader(Unrepeatable(), 2, num_workers=workers)
        with waypost.Run(tmp_path, {"weights": torch.ones(1), "data": loader}, **options) as run:
            next(iter(loader))
            run.advance()
        return loader.batch_index

    assert train() == 1
    with pytest.raises(waypost.MismatchError, match=r'not repeat its samples.*inexact=\["data"\]'):
        train()
    assert train(inexact=["data"]) == 2


@pytest.mark.parametrize("dataset", [Shuffled, Saved])
def test_a_state_of_the_first_release_resumes_and_can_be_saved_again(dataset):
    first, second, third = (DataLoader(dataset(20), 3, seed=0) for _ in range(3))
    record(first, 1, 2)
    state = {name: value for name, value in first.state_dict().items() if name != "memory"}
    names = ("samples", "ended", "dataset", "iterator")
    state["lanes"] = [{name: lane[name] for name in names} for lane in state["lanes"]]
    second.load_state_dict(state)
    taken = record(second, 2, 1)
    third.load_state_dict(second.state_dict())
    assert taken + record(third, 2) == record(first, 2)


@pytest.mark.parametrize("kind", [list, torch.tensor, bytes, lambda row: {"ids": np.array(row)}])
def test_a_fingerprint_tells_padded_samples_apart(kind):
    rows = [[1, 2] + [0] * 2000, [1, 3] + [0] * 2000, [0] * 2000 + [2, 1], [0] * 2000 + [3, 1]]
    assert len({fingerprint(kind(row)) for row in rows * 2}) == 4


def test_fingerprints_never_change():
    """A change would refuse the resume of every existing run."""
    assert fingerprint({"a": [1, 2.5, None], "b": "é" * 999, "c": torch.arange(99)}) == 2091182827
