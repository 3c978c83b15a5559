"""Loaders of Accelerate, Fabric and torchdata, listed in a run."""

import pytest
import torch
from torch.utils import data

import waypost
from loader_foreign_jobs import LOADERS, accelerator, fabric, ours, plain, torchdata, whole_and_cut
from rank_support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def opened(directory, loader, **options):
    return waypost.Run(directory, {"weights": torch.ones(1), "data": loader}, **options)


@pytest.mark.parametrize("name", LOADERS)
def test_a_listed_loader_resumes_exactly(tmp_path, name):
    whole, cut = whole_and_cut(0, tmp_path, [name])[name]
    assert cut == whole
    assert [len(x) for x, _ in whole] == [4, 4, 4, 4, 4, 2] * 2


def test_two_ranks_share_each_epoch_and_resume_exactly(tmp_path):
    first, second = on_ranks(2, whole_and_cut, tmp_path, list(LOADERS))
    for name in LOADERS:
        assert [cut for _, cut in (first[name], second[name])] == [first[name][0], second[name][0]]
        seen = [str(row) for each in (first, second) for x, _ in each[name][0] for row in x]
        assert (name, len(first[name][0])) == (name, 12 if "split" in name else 6)
        assert (name, len(seen), len(set(seen))) == (name, 44, 44)


def test_a_prepared_loader_keeps_the_seed_that_it_was_given(tmp_path):
    loader = accelerator().prepare(ours())
    with opened(tmp_path, loader):
        assert [x.tolist() for x, _ in loader] == [x.tolist() for x, _ in ours()]


def test_accelerate_still_steps_at_an_epochs_last_batch(tmp_path):
    def steps(loader):
        result = []
        for _ in range(2):
            for _ in loader:
                with accumulating.accumulate():
                    result.append(accumulating.sync_gradients)
        return result

    accumulating = accelerator()
    accumulating.gradient_accumulation_steps = 4
    unlisted, listed = accumulating.prepare(plain(), plain())
    expected = steps(unlisted)
    with opened(tmp_path, listed):
        assert steps(listed) == expected == [False, False, False, True, False, True] * 2
    assert isinstance(listed, data.DataLoader)


class OwnBatches(data.DataLoader):
    def __iter__(self):
        return iter([1, 2])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (plain, "torch's DataLoader cannot resume. Use waypost.torch.DataLoader"),
        (lambda: fabric(OwnBatches(range(2))), "OwnBatches makes its batches"),
        (lambda: torchdata(in_order=False), "in_order=False"),
    ],
)
def test_a_loader_that_cannot_be_exact_is_refused_unless_named_inexact(tmp_path, make, words):
    with pytest.raises(waypost.UsageError, match=rf"{words}.*inexact=\['data'\]"):
        opened(tmp_path, make())
    for step in (1, 2):
        with opened(tmp_path, make(), inexact=["data"]) as run:
            run.advance()
        assert run.step == step


def test_a_loader_that_is_prepared_after_the_run_opened_is_refused(tmp_path):
    original = ours()
    with opened(tmp_path, original) as run:
        prepared = accelerator().prepare(original)
        next(iter(prepared))
        with pytest.raises(waypost.UsageError, match="Prepare it before the run opens"):
            run.save()


def test_a_state_that_torchdata_made_goes_on_in_torchdatas_order(tmp_path):
    def order(batches):
        return [y.tolist() for _, y in batches]

    first, second = torchdata(), torchdata()
    batches = iter(first)
    next(batches)
    waypost.save(tmp_path / "first", {"weights": torch.ones(1), "data": first.state_dict()})
    with opened(tmp_path / "second", second, start_from=tmp_path / "first") as run:
        assert order(second) == order(batches)
        run.save()


def test_a_loader_that_a_listed_module_holds_is_left_alone(tmp_path):
    model = torch.nn.Linear(1, 1)
    model.validation, model.other = plain(), torchdata()
    for step in (1, 2):
        with waypost.Run(tmp_path, {"model": model}) as run:
            list(model.validation), list(model.other)
            run.advance()
        assert run.step == step
