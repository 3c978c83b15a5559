"""What was one object is one afterwards, and a restore writes to nothing outside the state."""

from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from exactness import bits, train
from resuming import Sample, assert_comes_back, descend, with_adam

LIBRARIES = pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])


def test_containers_that_were_one_are_one_and_others_are_apart(tmp_path):
    def make():
        losses, both, model = [], [], nn.Linear(1, 1)
        model.losses = losses
        return dict(a=both, b=both, joined=None, losses=losses, model=model, stop={"seen": losses})

    def step(state, number):
        state["losses"].append(number)
        state["a"] = [*state["a"], number]
        state["b"].append(-number)
        state["joined"] = state["joined"] or state["b"]

    state = assert_comes_back(tmp_path, make, step)
    assert state["losses"] is state["stop"]["seen"] is state["model"].losses
    assert state["a"] is not state["b"] is state["joined"]


@LIBRARIES
def test_arrays_that_were_one_are_one_and_others_are_apart(tmp_path, zeros):
    def make():
        both = zeros(2)
        return dict(alias=None, joined=zeros(2), moved=both, w=both)

    def step(state, number):
        state["w"] += 1
        state["moved"] = state["moved"] * 2
        if number == 1:
            state["alias"] = state["joined"] = state["w"]

    state = assert_comes_back(tmp_path, make, step)
    assert state["alias"] is state["joined"] is state["w"] is not state["moved"]


@LIBRARIES
def test_a_view_that_moves_on_stays_a_view_of_its_array(tmp_path, zeros):
    def make():
        rollout = zeros((9, 2))
        return dict(current=rollout[0], rollout=rollout, column=rollout[:, 1])

    def step(state, number):
        state["current"] += 1
        state["rollout"][number + 1] = state["current"] * 2
        state["current"] = state["rollout"][number + 1]

    assert_comes_back(tmp_path, make, step)


@LIBRARIES
def test_data_outside_the_state_is_never_written(tmp_path, zeros):
    rows, arrays = zeros((9, 2)), [zeros(2) + number for number in range(9)]
    batches = [{"x": each, "ids": [1]} for each in arrays]
    rows += zeros(2) + 7
    before = bits([rows, arrays, batches])

    def make():
        return dict(centre=rows[0], last=arrays[0], batch=batches[0], replay=deque(maxlen=2))

    def step(state, number):
        state["centre"] = state["centre"] + 1
        state["last"], state["batch"] = arrays[number + 1], batches[number + 1]
        state["replay"].append((rows[number], arrays[number]))

    assert_comes_back(tmp_path, make, step)
    assert bits([rows, arrays, batches]) == before


@LIBRARIES
def test_a_view_that_training_writes_through_is_restored_through(tmp_path, zeros):
    def step(state, number):
        state["part"] += 1

    train(lambda: {"part": zeros(4)[:2]}, step, 3, tmp_path)
    whole = zeros(4)
    waypost.Run(tmp_path, {"part": whole[:2]}).close()
    assert whole.tolist() == [3, 3, 0, 0]


def test_an_array_that_the_loop_replaces_is_still_filled_in_place(tmp_path):
    def job(until):
        weights = np.zeros(2)
        with waypost.Run(tmp_path, state := {"w": weights}) as run:
            while run.step < until:
                weights = state["w"] = weights + 1
                run.advance()
        return weights.tolist()

    assert (job(2), job(5)) == ([2, 2], [5, 5])


def test_replay_buffers_and_arrays_that_grow_come_back(tmp_path):
    def make():
        first = torch.zeros(1)
        return dict(now=first, replay=deque([Sample(first, 0)], maxlen=4), points=np.ones((1, 2)))

    def step(state, number):
        state["now"] = torch.randn(1) if number % 3 else torch.randn(2)
        state["replay"].append(Sample(state["now"], state["replay"][0].reward + 1))
        state["points"] = np.concatenate([state["points"], state["points"][-1:] + 1])

    state = assert_comes_back(tmp_path, make, step)
    assert state["now"] is state["replay"][-1].x


def test_an_entry_that_points_at_another_module_follows(tmp_path):
    def make():
        nets = [nn.Linear(1, 1) for _ in range(3)]
        return dict(current=nets[0], nets=nets)

    def step(state, number):
        state["current"].weight.data += number
        state["current"] = state["nets"][number % 3]

    assert_comes_back(tmp_path, make, step)


def test_a_buffer_that_began_as_a_view_of_the_data_leaves_it_alone(tmp_path):
    rows = torch.randn(9, 2)
    before = bits(rows)

    def make():
        model = nn.Linear(1, 1)
        model.register_buffer("centre", rows[0])
        return {"model": model}

    def step(state, number):
        state["model"].centre = rows[number] if number % 2 else state["model"].centre + 1

    assert_comes_back(tmp_path, make, step)
    assert bits(rows) == before


class Lagging(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            slots = self.state[parameter]
            slots["count"] = slots.get("count", 0) + 1
            slots["old"] = slots.get("new", torch.zeros_like(parameter))
            slots["new"] = parameter.grad if slots["count"] % 2 else slots["old"]
            parameter.data -= 0.01 * slots["old"].mul_(0.5) + 0.01 * slots["new"]


def test_slots_that_are_one_tensor_only_at_times_come_back_so(tmp_path):
    def make():
        model = nn.Linear(4, 1)
        return {"model": model, "optimizer": Lagging(model.parameters(), {})}

    assert_comes_back(tmp_path, make, descend, stops=(3, 4))
    assert_comes_back(tmp_path / "even", make, descend, stops=(4, 5), until=7)


def point_at(state):
    for each, other in zip(state["twin"].parameters(), state["model"].parameters(), strict=True):
        each.data = other.data


def set_apart(state):
    for each in state["twin"].parameters():
        each.data = each.data.clone()


def flatten(state):
    state["flat"] = torch.randn(5)
    nn.utils.vector_to_parameters(state["flat"], state["model"].parameters())


def take_a_part(state):
    state["flat"] = state["model"].weight.data[0, 1:]


@pytest.mark.parametrize("at", [1, 4])
@pytest.mark.parametrize(
    ("first", "then"), [(id, point_at), (point_at, set_apart), (id, flatten), (id, take_a_part)]
)
def test_parameters_share_memory_as_they_did(tmp_path, first, then, at):
    def make():
        first(state := with_adam(nn.Linear(4, 1), twin=nn.Linear(4, 1), flat=None))
        return state

    def step(state, number):
        if number == at:
            then(state)
        descend(state)

    assert_comes_back(tmp_path, make, step)


def test_a_rollback_does_not_write_through_a_parameter_into_the_data(tmp_path):
    data, model = torch.zeros(9, 4), nn.Linear(4, 2)
    expected = model.weight.tolist()
    with waypost.Run(tmp_path, {"model": model}) as run:
        run.save()
        model.weight.data = data[:2]
        run.restore()
    assert (model.weight.tolist(), data.any()) == (expected, False)
