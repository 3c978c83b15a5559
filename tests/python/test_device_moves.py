"""What a resume puts on which device, with simulated GPUs."""

from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from simulated_gpu import Gpus


def layer(index):
    made = nn.Module()
    made.weight = nn.Parameter(torch.ones(4, device=f"cuda:{index}"))
    return made


class Agent:
    def __init__(self, model):
        self.model = model


class Marked(torch.Tensor):
    pass


def draws(folder, steps, count, current, used, wrap=lambda model: model):
    """Each layer draws from its own device's generator."""
    found = []
    with Gpus(count, current) as gpus:
        for number, index in enumerate(used):
            gpus.generators[index].seed += number
        state = {"model": wrap(nn.ModuleList(map(layer, used)))}
        with waypost.Run(folder, state) as run:
            while run.step < steps:
                found.append([gpus.generators[index].draw() for index in used])
                run.advance()
    return found


@pytest.mark.parametrize("wrap", [lambda model: model, Agent])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, 1, [1]), (2, 1, [1])),
        ((2, 1, [1]), (1, 0, [0])),
        ((4, 1, [1]), (8, 5, [5])),
        ((2, 0, [1]), (2, 0, [0])),
        ((1, 0, [0]), (2, 0, [1])),
        ((4, 0, [0, 1]), (4, 0, [3, 0])),
    ],
)
def test_generators_follow_the_model_to_other_devices(tmp_path, before, after, wrap):
    whole = draws(tmp_path / "whole", 6, *before, wrap)
    parts = draws(tmp_path / "cut", 3, *before, wrap) + draws(tmp_path / "cut", 6, *after, wrap)
    assert parts == whole


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2, 0, [1]), (2, 0, [1])),
        ((2, 1, [1]), (1, 0, [0])),
        ((2, 0, [1, 0]), (2, 0, [1, 0])),
    ],
)
def test_a_checkpoint_with_only_a_list_of_generators_resumes(tmp_path, before, after):
    capture = waypost._state.State.capture

    def as_released(state):
        tree = capture(state)
        del tree["__rng__"]["devices"], tree["__rng__"]["current_device"]
        return tree

    whole = draws(tmp_path / "whole", 6, *before)
    with mock.patch.object(waypost._state.State, "capture", as_released):
        parts = draws(tmp_path / "cut", 3, *before)
    assert parts + draws(tmp_path / "cut", 6, *after) == whole


@pytest.mark.parametrize(
    ("used", "expected"), [([1, 2], [1, 2, 3]), ([3, 0], [3, 0, 3]), ([0, 0], [0, 0, 3])]
)
def test_entries_that_began_as_none_land_beside_the_layers_that_they_lay_beside(
    tmp_path, used, expected
):
    def make(indices):
        layers = {"front": layer(indices[0]), "back": layer(indices[1])}
        return layers | {"averages": None, "host": None, "marked": None}

    with Gpus(4), waypost.Run(tmp_path, state := make([1, 2])) as run:
        state["averages"] = [torch.full([2], 5.0, device=f"cuda:{index}") for index in (1, 2, 3)]
        state["marked"] = torch.ones(2, device="cuda:2").as_subclass(Marked)
        state["host"] = torch.ones(2)
        run.advance()
    with Gpus(4), waypost.Run(tmp_path, state := make(used)):
        assert [each.device.index for each in state["averages"]] == expected
        assert [each.tolist() for each in state["averages"]] == [[5, 5]] * 3
        assert state["marked"].device.index == expected[1]
        assert state["host"].is_cpu
        assert waypost.load(tmp_path)["averages"][1].is_cpu


@pytest.mark.parametrize("by_run", [True, False])
@pytest.mark.parametrize("flag", ["fused", "capturable"])
@pytest.mark.parametrize(("saved", "live"), [(True, False), (False, True), (True, True)])
def test_step_lies_where_the_flag_that_counts_needs_it(tmp_path, by_run, flag, saved, live):
    def make(on):
        model = layer(0)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.param_groups[0][flag] = on
        return {"model": model, "optimizer": optimizer}

    with Gpus():
        state = make(saved)
        with waypost.Run(tmp_path, state) as run:
            slots = state["optimizer"].state[state["model"].weight]
            slots["step"] = torch.tensor(3.0, device="cuda" if saved else "cpu")
            slots["exp_avg"] = torch.ones(4, device="cuda")
            run.advance()
        state = make(live)
        if by_run:
            waypost.Run(tmp_path, state).abandon()
        else:
            waypost.load_into(state, tmp_path)
        step = state["optimizer"].state[state["model"].weight]["step"]
        counts = live if by_run else saved  # in a run, the script's change of a setting does
        assert state["optimizer"].param_groups[0][flag] == counts
        assert (step.is_cuda, step.item()) == (counts, 3)


def test_dropout_in_cudnn_rnns_resumes_exactly_wherever_the_saves_fall(tmp_path):
    def masks(folder, steps, **options):
        found = []
        with Gpus() as gpus, waypost.Run(tmp_path / folder, {"rnn": layer(0)}, **options) as run:
            while run.step < steps:
                found.append([gpus.generators[0].draw_in_rnn() for _ in range(2)])
                run.advance()
        return found

    whole = masks("whole", 6)
    assert len({mask for step in whole for mask in step}) == 12
    assert masks("cut", 3, every_steps=2) + masks("cut", 6) == whole
