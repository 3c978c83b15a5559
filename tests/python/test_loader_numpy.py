"""The loader of NumPy batches."""

import itertools
import random
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import waypost
from loader_datasets import Draws, assert_resumes, record
from waypost.data import DataLoader

Pair = namedtuple("Pair", "x y")


def test_it_has_the_order_and_seeds_of_the_torch_loader():
    from waypost.torch import DataLoader as TorchLoader

    assert_resumes(
        lambda: DataLoader(Draws(10), 4, shuffle=True, seed=5),
        remake=lambda: TorchLoader(Draws(10), 4, shuffle=True, seed=5),
    )


def test_it_imports_no_framework():
    script = (
        "import sys; from waypost.data import DataLoader; "
        "print(*DataLoader(range(3), 2), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "[0 1] [2] False\n"


@pytest.mark.parametrize("context", ["spawn", "fork", "forkserver"])
def test_workers_change_no_batch(context):
    assert_resumes(
        lambda: DataLoader(Draws(10), 2, True),
        remake=lambda: DataLoader(
            Draws(10), 2, True, num_workers=2, multiprocessing_context=context
        ),
        stops=[2],
    )


def test_samplers_and_iterables_resume():
    class Noise:
        def __iter__(self):
            return (np.random.random(2) for _ in range(5))

    assert_resumes(lambda: DataLoader(Noise(), 2))
    assert_resumes(lambda: DataLoader(Draws(10), 2, sampler=[4, 1, 1]))
    assert record(DataLoader(range(9), batch_sampler=[[8, 2]]), 1)[0] == (0, 1, [8, 2])


def test_batches_keep_their_structure_and_dtypes():
    sample = {"pair": Pair(np.ones((2, 3), np.float16), np.int8(1)), "name": "a", "flag": True}
    [batch] = DataLoader([sample] * 4, 4)
    assert (batch["pair"].x.shape, batch["pair"].x.dtype) == ((4, 2, 3), np.float16)
    assert (batch["pair"].y.dtype, batch["flag"].dtype) == (np.int8, bool)
    assert batch["name"] == ["a"] * 4


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: list(DataLoader([np.ones(2), np.ones(())], 2)), r"shapes \(2,\) and \(\)"),
        (lambda: list(DataLoader([[1], [1, 2]], 2)), "differ in length"),
        (lambda: DataLoader(range(3), 0), "batch_size must be at least 1"),
        (lambda: DataLoader(range(3), shuffle=True, sampler=[0]), "only one of"),
        (lambda: DataLoader(range(3), 2, batch_sampler=[[0]]), "no room for batch_size"),
        (lambda: DataLoader(iter([1]), shuffle=True), "list_iterator lacks"),
        (lambda: DataLoader(5), "int has neither"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(waypost.Error, match=words):
        misuse()


def test_the_seeds_never_change():
    """A change would break the exact resume of every existing run."""
    seed = 0x7D3ED32EDBFF2631  # wp_order_seed(0, 0, 0, 0), as the C tests pin it
    _, drawn, *_ = DataLoader(Draws(1), None, seed=0).peek()
    assert drawn == random.Random(seed).random()


def test_an_epoch_that_islice_leaves_empty_is_reported(caplog):
    loader, resumed = DataLoader(range(4), 2), DataLoader(range(4), 2)
    assert len(list(itertools.islice(loader, 2))) == 2
    resumed.load_state_dict(loader.state_dict())
    assert ([len(list(resumed)) for _ in range(2)], caplog.text) == ([0, 2], "")
    assert not list(loader)
    assert "set_epoch" in caplog.text
