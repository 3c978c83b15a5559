"""Copying during the next step, and linking what has not changed."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from exactness import bits, steps


def make_state(width=768):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, 4))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}


def step(state):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(2, state["model"][0].in_features)).square().mean().backward()
    state["optimizer"].step()


def disk_bytes(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in folder.glob("*/*")}.values())


def test_overlapped_checkpoints_equal_blocking_ones(tmp_path):
    for name, options in {"overlap": {"overlap": True}, "blocking": {"background": False}}.items():
        state = make_state()
        with waypost.Run(tmp_path / name, state, every_steps=1, **options) as run:
            for _ in range(5):
                step(state)
                run.advance()
    for number in range(1, 6):
        trees = [waypost.load(tmp_path / name, step=number) for name in ("overlap", "blocking")]
        assert bits(trees[0]) == bits(trees[1])


def test_a_change_before_the_fence_fails_that_save_and_no_other(tmp_path):
    state = make_state()
    with waypost.Run(tmp_path, state, overlap=True) as run:
        run.save()
        with torch.no_grad():
            state["model"][0].weight.add_(1)
        with pytest.raises(waypost.Error, match=r"model/0.weight was changed"):
            run.wait()
        assert steps(tmp_path) == []
        expected = bits(state["model"])
        run.save()
        run.fence()
        with torch.no_grad():
            state["model"][0].weight.add_(1)
    assert bits(waypost.load(tmp_path)["model"]) == expected


def test_assigning_data_does_not_free_what_is_being_copied(tmp_path):
    state = make_state(3072)
    expected = bits(state["model"])
    with waypost.Run(tmp_path, state, overlap=True) as run:
        run.save()
        state["model"][0].weight.data = torch.zeros(3072, 3072)
    assert bits(waypost.load(tmp_path)["model"]) == expected


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"background": False}])
def test_frozen_weights_are_stored_once_across_restarts(tmp_path, options):
    for until in (4, 10):
        state = make_state(1536)
        state["model"][0].requires_grad_(False)
        with waypost.Run(tmp_path, state, every_steps=1, **options) as run:
            while run.step < until:
                step(state)
                run.advance()
    first, *later = waypost.checkpoints(tmp_path)
    changing = first.size_bytes - sum(p.nbytes for p in state["model"][0].parameters())
    assert len(later) == 9
    assert all(checkpoint.new_bytes <= changing for checkpoint in later)
    assert disk_bytes(tmp_path) < 1.15 * first.size_bytes


def test_arrays_that_never_change_are_stored_once_with_no_hint(tmp_path):
    state = {f"w{index}": np.full(1 << 14, float(index)) for index in range(100)}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for _ in range(10):
            state["w50"] += 1
            run.advance()
    assert disk_bytes(tmp_path) < 1.15 * waypost.checkpoints(tmp_path)[0].size_bytes
    assert bits(waypost.load(tmp_path)) == bits(state)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_frozen_tensor_that_was_changed_through_data_is_saved(tmp_path, overlap):
    state = make_state()
    frozen = state["model"][0].requires_grad_(False).weight
    with waypost.Run(tmp_path, state, every_steps=1, overlap=overlap) as run:
        for number in range(4):
            step(state)
            frozen.data[400, 7] += number == 3
            run.advance()
    assert bits(waypost.load(tmp_path)["model"]) == bits(state["model"])


def test_linking_can_be_turned_off(tmp_path):
    state = {"same": np.zeros(1 << 18), "count": np.zeros(1)}
    with waypost.Run(tmp_path, state, every_steps=1, link=False) as run:
        for _ in range(3):
            state["count"] += 1
            run.advance()
    assert {file.stat().st_nlink for file in tmp_path.glob("*/*")} == {1}


@pytest.mark.parametrize("limit", [1, "3 MB", "1GiB"])
def test_a_cap_on_staging_never_changes_what_is_saved(tmp_path, limit):
    state = make_state() | {"strided": torch.randn(900, 700).T}
    with waypost.Run(tmp_path, state, max_staging=limit) as run:
        step(state)
        expected = bits([state["model"], state["strided"]])
        run.save()
        step(state)
        state["strided"].zero_()
    loaded = waypost.load(tmp_path)
    assert bits([loaded["model"], loaded["strided"]]) == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.resize_(1 << 23),
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.set_(torch.zeros(3)),
        lambda tensor: tensor.share_memory_(),
    ],
)
def test_memory_that_is_being_copied_is_never_freed(tmp_path, change):
    model = torch.nn.Linear(2048, 2048)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.randn(2048)).sum().backward()
    optimizer.step()
    moment = optimizer.state[model.weight]["momentum_buffer"]
    expected = bits(moment.clone())[3]
    with waypost.Run(tmp_path, {"model": model, "optimizer": optimizer}, overlap=True) as run:
        run.save()
        change(moment)
        with contextlib.suppress(waypost.UsageError):  # set_ counts as a change
            run.wait()
    for checkpoint in run.checkpoints():
        with waypost.open(checkpoint) as reader:
            assert reader["optimizer/state/weight/momentum_buffer"].tobytes() == expected
    assert "resize_" not in vars(torch.Tensor)
