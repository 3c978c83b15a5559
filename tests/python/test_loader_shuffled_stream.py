"""Waypost's own shuffle of data that is read in sequence."""

import itertools
import random
from pathlib import Path

import pytest

import waypost
from loader_datasets import assert_resumes, plain, read_lines, record, with_a_draw
from waypost.data import DataLoader, ShuffledStream
from waypost.torch import DataLoader as TorchLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTHS = [30, 0, 17, 25, 1, 23]


@pytest.fixture
def paths(tmp_path):
    numbers = itertools.count()
    for shard, length in enumerate(LENGTHS):
        lines = [f"{number}\n" for number in itertools.islice(numbers, length)]
        (tmp_path / f"{shard}.txt").write_text("".join(lines))
    return sorted(tmp_path.glob("*.txt"))


def stream(paths, **options):
    usual = {"window": 5, "virtual_shards": 4, "transform": with_a_draw}
    return ShuffledStream(paths, read_lines, **usual | options)


def samples(batch):
    return list(zip(*plain(batch), strict=True))


def test_each_epoch_is_another_shuffle_of_every_sample(paths):
    loader = DataLoader(stream(paths), 7)
    orders = [[number for batch in loader for number in batch[0]] for _ in range(3)]
    assert all(sorted(order) == list(range(96)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3
    assert all(sum(b == a + 1 for a, b in itertools.pairwise(order)) < 40 for order in orders)


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"batch_size": 20, "drop_last": True}])
def test_it_resumes_from_every_batch(paths, options):
    assert_resumes(lambda: DataLoader(stream(paths), **options), epochs=2)


@pytest.mark.parametrize("kind", [DataLoader, TorchLoader])
def test_workers_can_change_in_mid_epoch(paths, kind):
    def make(workers):
        context = "fork" if workers else None
        return kind(stream(paths), 7, seed=0, num_workers=workers, multiprocessing_context=context)

    assert_resumes(lambda: make(0), remake=lambda: make(3), epochs=2, stops=[5])


@pytest.mark.parametrize("after", [1, 3, 4])
def test_ranks_can_change_in_mid_epoch(paths, after):
    def ranks(count):
        share = {"batch_size": 12 // count, "world_size": count}
        return [DataLoader(stream(paths), rank=rank, **share) for rank in range(count)]

    def steps(loaders):
        return (
            [x for batch in step for x in samples(batch)] for step in zip(*loaders, strict=True)
        )

    expected, first, second = list(steps(ranks(2))), ranks(2), ranks(after)
    taken = list(itertools.islice(steps(first), 3))
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    assert taken + list(steps(second)) == expected
    assert sorted(number for step in expected for number, _ in step) == list(range(96))


def test_all_ranks_take_the_last_step(paths):
    loaders = [DataLoader(stream(paths), 5, rank=rank, world_size=7) for rank in range(7)]
    batches = [[batch[0].tolist() for batch in loader] for loader in loaders]
    assert {tuple(map(len, each)) for each in batches} == {(5, 5, 4)}
    assert {x for each in batches for batch in each for x in batch} == set(range(96))


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (1, 2)])
def test_a_resume_reads_at_most_one_window_again_in_each_virtual_shard(rank, world_size):
    def read(shard, start):
        for number in shard[start:]:
            was_read.append(number)
            yield number

    def make():
        shards = [range(first, first + 1000) for first in range(0, 4000, 1000)]
        dataset = ShuffledStream(shards, read, lengths=[1000] * 4, window=50, virtual_shards=4)
        return DataLoader(dataset, 8, rank=rank, world_size=world_size)

    first, second, was_read = make(), make(), []
    first.skip(170)
    second.load_state_dict(first.state_dict())
    given = [number for batch in second for number in batch]
    assert 0 < len(was_read) - len(given) <= 50 * 4 // world_size


def test_sequences_need_no_reader_and_a_sample_that_was_changed_is_read_again():
    def double(sample):
        sample[0] *= 2
        return sample[0] + random.random()

    def fresh(shard, start):
        return ([number] for number in shard[start:])

    assert sorted(DataLoader(ShuffledStream([range(3), [3, 4]]), None)) == list(range(5))
    loader = DataLoader(ShuffledStream([range(9)], fresh, transform=double, virtual_shards=1), 2)
    state, expected = loader.state_dict(), record(loader, 1, 2)
    loader.load_state_dict(state)
    assert record(loader, 1, 2) == expected


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (lambda paths: stream(paths[::-1]), "shards' names and lengths"),
        (lambda paths: stream(paths, window=6), "window was 5 and is 6"),
        (lambda paths: stream(paths, virtual_shards=2), "virtual_shards was 4 and is 2"),
    ],
)
def test_a_changed_stream_is_refused(paths, changed, words):
    with pytest.raises(waypost.MismatchError, match=words):
        DataLoader(changed(paths)).load_state_dict(DataLoader(stream(paths)).state_dict())


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda paths: stream(paths, lengths=[31, *LENGTHS[1:]]), "0.txt has fewer than its 31"),
        (lambda paths: stream(paths, lengths=[29, *LENGTHS[1:]]), "0.txt has more than its 29"),
        (lambda paths: stream(paths, lengths=[1]), "6 shards, but 1 lengths"),
        (lambda paths: stream(paths, window=0), "window must be at least 1"),
        (lambda paths: stream([]), "at least one shard"),
        (lambda paths: stream(Path("data")), "must be a list"),
        (ShuffledStream, "need read="),
        (lambda paths: DataLoader(stream(paths), sampler=[0]), "takes no sampler"),
    ],
)
def test_misuse_is_explained(paths, misuse, words):
    with pytest.raises(waypost.Error, match=words):
        list(DataLoader(misuse(paths), 8))
