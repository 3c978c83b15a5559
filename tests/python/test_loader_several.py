"""Two loaders in one loop."""

import itertools

import numpy as np
import pytest
import torch

import waypost
from loader_datasets import plain
from waypost.data import DataLoader
from waypost.torch import DataLoader as TorchLoader


def shuffled(length, kind=DataLoader, **options):
    return kind(np.arange(length), 2, shuffle=True, **options)


def train(directory, lengths, pair, stop=None):
    """The batches of each step and each epoch's end, with a save after each of them."""
    loaders = [shuffled(length, seed=number) for number, length in enumerate(lengths)]
    state = {"weights": np.zeros(1), "data": loaders, "events": []}
    with waypost.Run(directory, state, background=False) as run:
        for epoch in range(loaders[0].epoch, 3):
            steps = pair(*loaders)
            for event in itertools.chain(steps, [f"end of {epoch}"]):
                state["events"].append(plain(event))
                run.advance()
                if run.step == stop:
                    return None
    return state["events"]


def counted(a, b):
    return (pair[::-1] for pair in ((x, y) for (_, x), y in zip(enumerate(a), b, strict=False)))


@pytest.mark.parametrize(
    ("lengths", "pair"),
    [((4, 4), zip), ((4, 8), zip), ((8, 4), zip), ((6, 4, 8), zip), ((8, 4), counted)],
)
def test_zip_gives_whole_epochs_and_resumes_anywhere(tmp_path, lengths, pair):
    expected = train(tmp_path / "whole", lengths, pair)
    assert [isinstance(event, str) for event in expected] == [False, False, True] * 3
    for stop in range(1, 9):
        train(tmp_path / "cut", lengths, pair, stop)
    assert train(tmp_path / "cut", lengths, pair) == expected


def test_a_second_loader_cycles_through_its_own_epochs(tmp_path):
    def pair(a, b):
        return zip(a, b.cycle(), strict=False)

    expected = train(tmp_path / "whole", (10, 4), pair)
    alone = shuffled(4, seed=1)
    of_second = [event[1] for event in expected if not isinstance(event, str)]
    assert of_second == [plain(batch) for _ in range(8) for batch in alone][:15]
    for stop in range(1, 18):
        train(tmp_path / "cut", (10, 4), pair, stop)
    assert train(tmp_path / "cut", (10, 4), pair) == expected


def test_itertools_cycle_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(waypost.UsageError, match=r"Use loader\.cycle\(\)"):
        train(tmp_path, (10, 4), lambda a, b: zip(a, itertools.cycle(b), strict=False))
    with pytest.raises(waypost.UsageError, match="empty"):
        next(shuffled(0).cycle())


def test_only_zips_own_iterators_end_with_it():
    a, b = shuffled(2), shuffled(10)
    held = iter(b)
    assert [len(list(zip(a, held, strict=False))) for _ in range(2)] == [1, 1]
    for _ in b:
        list(a)
        break
    assert (b.epoch, b.batch_index) == (0, 3)


@pytest.mark.parametrize("kind", [DataLoader, TorchLoader])
def test_unseeded_loaders_have_unrelated_orders_that_a_seeded_script_repeats(kind):
    def orders():
        torch.manual_seed(0)
        return [str(plain(list(loader))) for loader in [shuffled(30, kind) for _ in range(3)]]

    assert len(set(orders())) == 3
    assert orders() == orders()


def test_ranks_agree_on_unrelated_seeds_for_the_loaders_that_they_list(tmp_path):
    def seeds(rank):
        loaders = [shuffled(30, TorchLoader, rank=rank, world_size=2) for _ in range(2)]
        with waypost.Run(tmp_path / str(rank), {"weights": np.zeros(1), "data": loaders}):
            return [loader.seed for loader in loaders]

    first = seeds(0)
    assert first == seeds(1)
    assert first[0] != first[1]


def test_a_checkpoint_in_which_two_loaders_had_one_seed_keeps_its_orders():
    saved = {"order": "shuffled", "seed": 0, "epoch": 0, "position": 2, "length": 30}
    a, b = shuffled(30), shuffled(30)
    a.load_state_dict(saved)
    b.load_state_dict(saved)
    assert plain(list(a)) == plain(list(b)) == plain(list(shuffled(30, seed=0)))[1:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled(5, seed=0),
        lambda: DataLoader(range(9), 2, sampler=[4, 1, 1, 7, 8], seed=0),
        lambda: DataLoader({1, 2, 3, 4, 5}, 2, seed=0),
    ],
)
def test_skipping_leads_where_taking_does(make):
    for count in (0, 2, 3, 7):
        taking, skipping = make(), make()
        list(itertools.islice(taking.cycle(), count))
        skipping.skip(count)
        assert skipping.state_dict() == taking.state_dict()
        assert skipping.batches_left == len(list(skipping))
