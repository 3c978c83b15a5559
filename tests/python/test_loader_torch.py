"""The torch loader on datasets that are read by index."""

import copy
import json
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import waypost
from loader_datasets import Draws, assert_resumes, plain, record
from loader_torch_datasets import TorchDraws, noisy_collate
from waypost.torch import DataLoader, sample_seed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def shuffled(length=10, batch_size=4, **options):
    return DataLoader(TorchDraws(length), batch_size, shuffle=True, **{"seed": 1} | options)


def indices(loader):
    return [index for batch in loader for index in batch[0].tolist()]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 4, "sampler": [5, 3, 3, 9, 0]},
        {"batch_sampler": [[1, 2, 3], [9], [4, 0]]},
        {"batch_size": 3, "num_workers": 2, "prefetch_factor": 1, "timeout": 60},
    ],
)
def test_unshuffled_batches_are_those_of_torch(options):
    dataset = data.TensorDataset(torch.arange(10), torch.rand(10, 2))
    ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options)
    assert isinstance(ours, data.DataLoader)
    assert ours.dataset is dataset
    assert len(ours) == len(theirs)
    assert plain(list(ours)) == plain(list(theirs)) == plain(list(ours))


def test_each_epoch_is_a_new_permutation():
    loader = shuffled(50)
    orders = [indices(loader), indices(loader), indices(shuffled(50, seed=2))]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"batch_size": None}])
def test_it_resumes_from_every_batch_and_every_epoch_end(options):
    assert_resumes(lambda: shuffled(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 3},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
)
def test_batches_do_not_depend_on_the_workers(options):
    def alone():
        return shuffled(collate_fn=noisy_collate)

    def with_workers():
        return shuffled(collate_fn=noisy_collate, **options)

    assert_resumes(alone, remake=with_workers, stops=[1])
    if "multiprocessing_context" not in options:
        assert_resumes(with_workers, remake=alone, stops=[3, 9])


def test_no_random_number_comes_twice():
    loader = shuffled(40, collate_fn=noisy_collate, num_workers=2, persistent_workers=True)
    draws = [x for _ in range(3) for batch in loader for part in plain(batch)[1:] for x in part]
    assert len(set(draws)) == len(draws) == 3 * (40 * 4 + 10 * 3)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [1, 2])
@pytest.mark.parametrize("workers", [0, 1])
def test_training_draws_what_it_would_without_a_loader(bits, normals, workers):
    def draws(between):
        np.random.set_bit_generator(bits(0))
        seed_all(3)
        return [
            (random.gauss(), np.random.randn(normals).tolist(), torch.randn(1).item())
            for _ in between()
        ]

    def batches():
        for batch in shuffled(9, 3, num_workers=workers):
            yield loaded.append(plain(batch))

    loaded, expected = [], plain(list(shuffled(9, 3)))
    original = np.random.get_bit_generator()
    try:
        assert draws(batches) == draws(lambda: range(3))
    finally:
        np.random.set_bit_generator(original)
    assert loaded == expected


def test_a_far_seek_fetches_no_consumed_sample():
    loader = shuffled(5_000_000_000, 8)
    loader.load_state_dict(loader.state_dict() | {"position": 8_000_000})
    assert loader.batch_index == 1_000_000
    assert next(iter(loader))[0].tolist() == loader.dataset.fetched


def test_the_state_is_plain_data_and_survives_a_new_batch_size():
    first, second = shuffled(20, 4), shuffled(20, 5)
    taken = next(iter(first))[0].tolist()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert taken + indices(second) == indices(shuffled(20))


def test_with_no_seed_it_follows_torchs_and_adopts_the_saved_one():
    def make(seed):
        torch.manual_seed(seed)
        return shuffled(30, seed=None)

    assert indices(make(1)) == indices(make(1)) != indices(make(2))
    assert_resumes(lambda: make(1), remake=lambda: make(2), stops=[0, 5])
    make(1)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())
    given = [shuffled(30, seed=None, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2)]
    assert indices(given[0]) == indices(given[1]) != indices(given[2])


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (lambda: shuffled(11), "length was 10 and is 11"),
        (lambda: shuffled(seed=2), "seed was 1 and is 2"),
        (lambda: DataLoader(Draws(10), seed=1), "order was 'shuffled' and is 'sequential'"),
    ],
)
def test_a_change_is_named_with_the_way_to_start_afresh(changed, words):
    loader = changed()
    before = loader.state_dict()
    with pytest.raises(waypost.MismatchError, match=words + r'.*fresh=\["data"\]'):
        loader.load_state_dict(shuffled().state_dict())
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: shuffled(in_order=False), "in_order=False"),
        (lambda: shuffled(seed=1.5), "seed must be an integer"),
        (lambda: shuffled(rank=2, world_size=2), "below world_size"),
        (lambda: shuffled(rank=0), "both rank and world_size"),
        (lambda: shuffled().set_epoch(-1), "at least 0"),
        (lambda: shuffled().load_state_dict({"_num_yielded": 3}), "not the state of a Waypost"),
        (lambda: shuffled().state_dict(after=1), "not after 1"),
        (lambda: shuffled(3, drop_last=True).peek(), "empty"),
        (sample_seed, "only while"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(waypost.Error, match=words):
        misuse()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_break_peek_and_set_epoch_keep_the_sequence(options):
    reference, loader = shuffled(), shuffled(**options)
    expected = [plain(list(reference)) for _ in range(4)]
    for batch in expected[0]:
        loader.set_epoch(0)
        assert plain(loader.peek()) == batch == plain(next(iter(loader)))
    assert plain(loader.peek()) == expected[1][0]
    assert (loader.epoch, list(loader), loader.epoch) == (0, [], 1)
    next(iter(loader))
    loader.set_epoch(3)
    assert plain(list(loader)) == expected[3]


def test_an_iterator_that_ended_stays_ended():
    loader = shuffled()
    batches = iter(loader)
    assert (len(list(batches)), list(batches), loader.epoch) == (3, [], 1)


def test_a_rollback_takes_effect_within_the_loop():
    loader = shuffled(num_workers=1)
    batches = iter(loader)
    next(batches)
    state, second = loader.state_dict(), plain(next(batches))
    loader.load_state_dict(state)
    assert plain(next(batches)) == second


def test_a_prefetching_wrapper_can_ask_for_the_state_of_what_was_trained():
    reference, loader = shuffled(), shuffled()
    expected = [reference.state_dict()]
    for _ in range(2):
        expected += [reference.state_dict() for _ in reference]
        list(loader)
    assert loader.batches_taken == 6
    assert [loader.state_dict(after=count) for count in range(7)] == expected


def test_a_copy_goes_on_from_the_same_place():
    loader = shuffled(num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    assert plain(list(copy.deepcopy(loader))) == plain(list(batches))


def test_workers_end_after_a_break_and_with_the_loader():
    before = set(multiprocessing.active_children())
    loader = shuffled(num_workers=1)
    next(iter(loader))
    assert set(multiprocessing.active_children()) <= before
    loader = shuffled(num_workers=1, persistent_workers=True)
    next(iter(loader))
    assert set(multiprocessing.active_children()) - before
    del loader
    assert set(multiprocessing.active_children()) <= before


class Faulty(Draws):
    failure = OSError

    def __getitem__(self, index):
        if index == 1:
            raise self.failure("bad sample")
        return [index]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_batch_is_not_counted_but_can_be_skipped(workers):
    loader = DataLoader(Faulty(3), num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError, match="bad sample"):
        next(batches)
    assert loader.batch_index == 1
    assert indices(batches) == [2]


def test_a_stray_stop_iteration_does_not_end_the_epoch():
    dataset = Faulty(3)
    dataset.failure = StopIteration
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(dataset))


class Bulk(Draws):
    def __getitems__(self, indices):
        return [(index, len(indices), random.random()) for index in indices]


def test_getitems_gets_whole_batches_but_a_subset_keeps_a_seed_for_each_sample():
    events = assert_resumes(lambda: DataLoader(data.Subset(Bulk(9), range(8)), 4, True, seed=0))
    assert events[0][2][1] == [4] * 4
    [batch] = DataLoader(data.Subset(Draws(9), range(8)), 8)
    assert len(set(batch[3].tolist())) == 8


def test_worker_init_fn_sees_the_users_dataset():
    class Tagged(Draws):
        def __getitem__(self, index):
            return [self.tag]

    def tag(worker):
        dataset = data.get_worker_info().dataset
        dataset.tag = worker + 10 * isinstance(dataset, Tagged)

    assert indices(DataLoader(Tagged(4), num_workers=2, worker_init_fn=tag)) == [10, 11, 10, 11]


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_asking_for_pinned_memory_changes_no_batch():
    assert record(shuffled(pin_memory=True), 2) == record(shuffled(), 2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned(workers):
    batches = list(shuffled(pin_memory=True, num_workers=workers))
    assert [batch[0].is_pinned() for batch in batches] == [True] * 3
