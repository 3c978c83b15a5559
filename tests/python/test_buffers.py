"""Replay buffers are stored by column and large bytes as tensors, and both come back unchanged."""

import os
import random
from collections import deque, namedtuple
from itertools import pairwise

import numpy as np
import pytest

import waypost
from command_support import command
from exactness import assert_resumes_exactly, bits, flip_bit, train

ROWS = 1500
Transition = namedtuple("Transition", "state action reward following done")


def observe(shape=4):
    return np.random.random(shape).astype("f")


def chained(count=ROWS, row=lambda *cells: cells):
    states = [observe() for _ in range(count + 1)]
    return [row(states[i], i % 4, float(i), states[i + 1], i % 7 == 0) for i in range(count)]


def tensor_count(path):
    with waypost.open(path) as reader:
        return len(reader)


def manifest_bytes(path):
    return (path / "manifest.json").stat().st_size


SEQUENCES = {
    "deque": lambda: deque(chained(), maxlen=2000),
    "list": chained,
    "namedtuples": lambda: chained(row=Transition),
    "bare arrays": lambda: deque(observe((2, 3)) for _ in range(ROWS)),
    "views": lambda: [(row, 1) for row in observe((ROWS, 6))[:, ::2]],
    "repeats": lambda: [
        (np.full(3, i % 5, "u1"), np.array([0.0, -0.0])[i % 2 :][:1]) for i in range(ROWS)
    ],
    "mixed": lambda: [
        (
            observe(1 + i % 3),
            None if i % 5 else np.arange(2, dtype="u1"),
            [1, -0.0, float("nan"), np.float32(2), np.int64(3), True][i % 6],
            ("é", b"\0", 1 << 70, -(1 << 63), ())[: i % 6],
        )
        for i in range(ROWS)
    ],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_like_rows_take_few_tensors_and_come_back_as_they_were(tmp_path, name):
    rows = SEQUENCES[name]()
    waypost.save(tmp_path / "c", {"rows": rows})
    loaded = waypost.load(tmp_path / "c")["rows"]
    assert tensor_count(tmp_path / "c") < 12
    assert bits(loaded) == bits(rows)
    assert getattr(loaded, "maxlen", 0) == getattr(rows, "maxlen", 0)
    assert type(loaded[-1]) is type(rows[-1])


@pytest.mark.parametrize(
    "odd",
    [
        {"lives": 3},
        np.zeros(5000),
        np.zeros((2, 3), order="F"),
        np.zeros(2, ">f4"),
        np.zeros(()),
        np.zeros(0),
        np.datetime64("2020-01-01"),
    ],
    ids=repr,
)
def test_a_cell_that_no_column_can_hold_loses_nothing(tmp_path, odd):
    rows = [*chained(), (observe(), odd)]
    waypost.save(tmp_path / "c", rows)
    loaded = waypost.load(tmp_path / "c")
    assert bits(loaded) == bits(rows)
    assert np.isfortran(np.asarray(loaded[-1][1])) == np.isfortran(np.asarray(odd))


def test_a_long_list_of_bare_arrays_keeps_its_names(tmp_path):
    waypost.save(tmp_path / "c", {"layers": [observe() for _ in range(ROWS)]})
    with waypost.open(tmp_path / "c") as reader:
        assert reader["layers/1200"].shape == (4,)


class Agent:
    def __init__(self):
        self.memory, self.seen = deque(maxlen=2000), np.zeros(4, "f")


class StatefulAgent(Agent):
    def state_dict(self):
        return {"memory": list(self.memory)}

    def load_state_dict(self, state):
        self.memory = deque(state["memory"], maxlen=2000)


def play(memory, seen, weights):
    for _ in range(600):
        following = observe()
        memory.append(Transition(seen, random.randrange(4), random.random(), following, False))
        seen = following
    seen += 1  # which the last row must show too
    weights += sum(row.state * row.reward + row.following for row in random.sample(memory, 300))
    return seen


def listed():
    def step(state, number):
        state["seen"] *= 0.5
        state["seen"] = play(state["memory"], state["seen"], state["weights"])

    return lambda: {**vars(Agent()), "weights": np.zeros(4)}, step, lambda state: state


def owned(cls):
    def step(state, number):
        agent = state["agent"]
        agent.seen *= 0.5
        agent.seen = play(agent.memory, agent.seen, state["weights"])

    return lambda: {"agent": cls(), "weights": np.zeros(4)}, step, lambda s: vars(s["agent"])


@pytest.mark.parametrize("job", [listed(), owned(Agent), owned(StatefulAgent)])
def test_a_replay_buffer_resumes_with_what_it_shared(tmp_path, job):
    make, step, parts = job
    whole = train(make, step, 5, tmp_path / "whole")
    train(make, step, 3, tmp_path / "parts")
    opened = parts(train(make, step, 3, tmp_path / "parts", seed=1))
    assert opened["memory"][-1].following is opened["seen"]
    assert opened["memory"][7].following is opened["memory"][8].state
    assert opened["memory"][7].state.base is None
    resumed = train(make, step, 5, tmp_path / "parts", seed=2)
    assert bits([parts(resumed), resumed["weights"]]) == bits([parts(whole), whole["weights"]])
    assert tensor_count(tmp_path / "parts") < 20
    command("diff", tmp_path / "whole", tmp_path / "parts")


class Memory:
    """No name leads to the class of its rows."""

    def __init__(self):
        self.rows, self.row = deque(maxlen=5000), namedtuple("Experience", "state action")


@pytest.mark.parametrize("count", [5, 600])
def test_rows_of_a_class_that_an_object_made_resume_again_and_again(tmp_path, count):
    def make():
        return {"memory": Memory(), "weights": np.zeros(1)}

    def step(state, number):
        memory = state["memory"]
        memory.rows.extend(memory.row(observe(), i) for i in range(count))

    whole = train(make, step, 6, tmp_path / "whole")
    for until in 2, 4, 6:
        resumed = train(make, step, until, tmp_path / "parts")
    assert bits(resumed["memory"].rows) == bits(whole["memory"].rows)
    command("diff", tmp_path / "whole", tmp_path / "parts")


def test_equal_rows_give_equal_checkpoints_whichever_arrays_they_share(tmp_path):
    terminal = np.zeros(4, "f")

    def make():
        return {"rows": [], "seen": observe((4, 4))}

    def step(state, number):
        for turn in range(150):
            seen, state["seen"] = state["seen"], observe((4, 4))
            state["rows"] += zip(seen, state["seen"] if turn % 9 else [terminal] * 4, strict=True)

    train(make, step, 5, tmp_path / "whole")
    for until in 3, 5:
        train(make, step, until, tmp_path / "parts")
    command("diff", tmp_path / "whole", tmp_path / "parts")


def test_equal_arrays_stay_apart_and_shared_ones_stay_one(tmp_path):
    def make(value):
        states = [np.full(4, i % 3 + value) for i in range(ROWS + 1)]
        return {"rows": list(pairwise(states))}

    waypost.save(tmp_path / "c", make(0))
    target = make(7)
    first = target["rows"][0][0]
    waypost.load_into(target, tmp_path / "c")
    assert target["rows"][0][0] is first
    for state in target, waypost.load(tmp_path / "c"):
        assert bits(state) == bits(make(0))
        assert all(row[1] is after[0] for row, after in pairwise(state["rows"]))
        assert len({id(row[0]) for row in state["rows"]}) == ROWS


def test_rename_rules_leave_the_inside_of_a_buffer_alone(tmp_path):
    rows = chained()
    with waypost.Run(tmp_path, {"old": rows, "layers": {"0": np.ones(1)}}) as run:
        run.save()
    state = {"new": [], "layers": {"first": np.zeros(1)}}
    waypost.Run(tmp_path, state, rename={"old": "new", "0": "first"}).close()
    assert bits(state) == bits({"new": rows, "layers": {"first": np.ones(1)}})


@pytest.mark.parametrize("name", ["flat.safetensors", "flat.npz"])
def test_a_flat_format_leaves_out_large_bytes_like_any_value(tmp_path, name):
    waypost.save(tmp_path / "c", {"rows": chained(), "blob": bytes(20_000), "w": np.ones(1)})
    assert "left out" in command("convert", tmp_path / "c", tmp_path / name).stderr
    assert set(waypost.load(tmp_path / name)) == {"rows/arrays/0", "w"}
    command("diff", tmp_path / "c", tmp_path / name)


def test_convert_takes_a_buffer_whole_or_not_at_all(tmp_path):
    waypost.save(tmp_path / "c", {"rows": chained(), "w": np.ones(1)})
    arguments = "convert", tmp_path / "c", tmp_path / "less", "--skip"
    assert "the whole sequence" in command(*arguments, "*/arrays", status=3).stderr
    command(*arguments, "rows")
    assert list(waypost.load(tmp_path / "less")) == ["w"]


def test_rows_that_are_views_of_a_listed_array_stay_views(tmp_path):
    def step(state, number):
        state["table"] += 1
        state["rows"] += [(row, number) for row in state["table"]]

    assert_resumes_exactly(tmp_path, lambda: {"rows": [], "table": np.zeros((600, 2))}, step)


def test_the_scripts_own_arrays_are_filled_and_those_that_left_are_not(tmp_path):
    def make():
        memory = np.zeros((ROWS, 2))
        memories.append(memory)
        return {"rows": deque(((row, 0) for row in memory), maxlen=ROWS)}

    def step(state, number):
        memories[-1][100:] += 1
        state["rows"].append((np.full(2, 9.0), 1))

    memories = []
    assert_resumes_exactly(tmp_path, make, step)
    assert bits(memories[-1]) == bits(memories[0])


def test_a_rollback_brings_back_a_buffer_that_has_moved_on(tmp_path):
    make, step, _ = listed()
    state, seen = make(), {}
    memory = state["memory"]
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        while run.step < 5:
            step(state, run.step)
            seen[run.step + 1] = bits(state)
            run.advance()
        for earlier in 2, 1, 4:
            run.restore(earlier)
            assert bits(state) == seen[earlier]
    assert state["memory"] is memory


def test_load_into_fills_an_empty_buffer_and_a_like_one(tmp_path):
    rows = chained()
    waypost.save(tmp_path / "c", {"rows": rows})
    for live in [], chained():
        arrays = [row[0] for row in live]
        waypost.load_into({"rows": live}, tmp_path / "c")
        assert bits(live) == bits(rows)
        assert all(row[0] is array for row, array in zip(live, arrays, strict=False))


def test_load_into_refuses_a_buffer_by_itself(tmp_path):
    waypost.save(tmp_path / "c", chained())
    with pytest.raises(waypost.UsageError, match="only within a dict"):
        waypost.load_into(chained(), tmp_path / "c")


def test_a_buffer_does_not_fit_a_dict_of_arrays(tmp_path):
    with waypost.Run(tmp_path, {"rows": chained()}) as run:
        run.save()
    with pytest.raises(waypost.MismatchError, match="is a sequence of 1500 rows in the checkpoint"):
        waypost.Run(tmp_path, {"rows": {"arrays": np.zeros(1)}})


def test_large_bytes_and_many_bytes_stay_out_of_the_manifest(tmp_path):
    blob = os.urandom(1 << 20)
    state = {
        "frames": [blob, blob, b"small"],
        "mutable": bytearray(os.urandom(1 << 20)),
        "many": {number: os.urandom(4000) for number in range(2000)},
    }
    waypost.save(tmp_path / "c", state)
    loaded = waypost.load(tmp_path / "c")
    assert bits(loaded) == bits(state)
    assert loaded["frames"][0] is loaded["frames"][1]
    assert manifest_bytes(tmp_path / "c") < 3 << 20
    with waypost.open(tmp_path / "c") as reader:
        assert reader["frames/0"].tobytes() == reader["frames/0"].numpy().tobytes() == blob


def test_large_bytes_may_be_keys_and_members(tmp_path):
    blob = os.urandom(1 << 16)
    state = {blob: 1, (1, blob): {blob}, "frozen": frozenset([(blob,)]), "w": np.ones(1)}
    waypost.save(tmp_path / "c", state)
    assert bits(waypost.load(tmp_path / "c")) == bits(state)


def test_large_bytes_resume_past_damage_and_fill_a_target(tmp_path):
    state = {"blob": b"", "w": np.ones(1)}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for number in 1, 2:
            state["blob"] = bytes([number]) * 100_000
            run.advance()
    first, last = waypost.checkpoints(tmp_path)
    flip_bit(max(last.path.glob("*.safetensors"), key=os.path.getsize), -5000)
    resumed, target = {"blob": None, "w": np.ones(1)}, {"blob": b"other", "w": np.ones(1)}
    with pytest.warns(waypost.WaypostWarning, match="blob is damaged"):
        waypost.Run(tmp_path, resumed).close()
    waypost.load_into(target, first)
    assert resumed["blob"] == target["blob"] == b"\1" * 100_000
