"""Going back past a spike, in the job and from outside."""

import copy
import shlex

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from command_support import command
from rank_support import on_ranks
from waypost.torch import DataLoader


def build():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(torch.arange(20.0)[:, None], 2, shuffle=True, seed=0)
    return dict(model=model, optimizer=optimizer, data=loader)


def step(run, state, x):
    loss = state["model"](x).square().mean()
    state["optimizer"].zero_grad()
    loss.backward()
    state["optimizer"].step()
    run.advance(loss=loss, first=x[0, 0])


def by_epochs(loader):
    return loader.epochs(3)


def by_range(loader):
    return range(loader.epoch, 3)


def by_range_with_a_log(loader):
    for epoch in range(loader.epoch, 3):
        yield epoch
        print(f"Now in epoch {loader.epoch}.")


def by_new_ranges(loader):
    while epochs := range(loader.epoch, 3):
        yield epochs[0]


def by_asking(loader):
    while loader.epoch < 3:
        yield


def train(folder, actions=(), epochs=by_epochs):
    state, actions = build(), dict(actions)
    with waypost.Run(folder, state, every_steps=4) as run:
        for _ in epochs(state["data"]):
            for x in state["data"]:
                if action := actions.pop(run.step, None):
                    action(run, state)
                    continue
                step(run, state, x)
    return run, state


def column(folder, name):
    return [row[name] for row in waypost.history(folder)]


def die(run, state):
    raise KeyError


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    train(folder)
    return folder


@pytest.mark.parametrize("epochs", [by_epochs, by_asking, by_new_ranges])
@pytest.mark.parametrize(("at", "before"), [(14, 14), (14, 12), (29, 5), (20, 20)])
def test_a_rollback_repeats_the_unbroken_run(tmp_path, straight, epochs, at, before):
    train(tmp_path, {at: lambda run, _: run.restore(before=before)}, epochs)
    assert waypost.history(tmp_path) == waypost.history(straight)
    live = [each.step for each in waypost.checkpoints(tmp_path) if not each.abandoned]
    assert live == [each.step for each in waypost.checkpoints(straight)]


@pytest.mark.parametrize("at", [14, 25])
@pytest.mark.parametrize("epochs", [by_range, by_range_with_a_log])
def test_a_loop_that_counts_for_itself_is_refused_with_good_advice(tmp_path, straight, epochs, at):
    with pytest.raises(waypost.UsageError, match=r"loader\.epochs\(n\)"):
        train(tmp_path, {at: lambda run, _: run.restore(8)}, epochs)
    train(tmp_path)
    assert waypost.history(tmp_path) == waypost.history(straight)


def test_a_range_over_steps_is_told_that_it_ends_early(tmp_path, caplog):
    state = dict(w=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=4) as run:
        for index in range(run.step, 20):
            if index == 11:
                run.restore(before=8)
            state["w"] += 1
            run.advance()
        (line,) = [text for text in caplog.messages if "early" in text]
        assert f"ends {20 - run.step} steps early" in line and "while run.step < n" in line


def test_a_loop_by_epochs_may_break_validate_and_pass_once_more(tmp_path, caplog):
    state, spikes = build() | dict(held_out=DataLoader([0])), {14}
    with waypost.Run(tmp_path, state, every_steps=4) as run:
        for _ in state["data"].epochs(3):
            for x in state["data"]:
                if run.step in spikes:
                    run.restore(before=spikes.pop() - 2, keep="data")
                    break
                step(run, state, x)
            list(state["held_out"])
        assert run.step == 8 + 15
        run.restore(4)
        assert len(list(state["data"])) == 6
    assert "early" not in caplog.text


def test_a_skip_and_a_lower_rate_survive_a_requeue(tmp_path, straight):
    def recover(run, state):
        run.restore(before=12, keep="data")
        state["optimizer"].param_groups[0]["lr"] /= 2
        run.save()

    train(tmp_path / "whole", {14: recover})
    with pytest.raises(KeyError):
        train(tmp_path / "cut", {14: lambda *both: (recover(*both), die(*both))})
    _, state = train(tmp_path / "cut")
    assert state["optimizer"].param_groups[0]["lr"] == 0.005
    assert waypost.history(tmp_path / "cut") == waypost.history(tmp_path / "whole")
    batches = column(straight, "first")
    assert column(tmp_path / "cut", "first") == batches[:8] + batches[15:]


@pytest.mark.parametrize("batches", [2, 6, 9])
def test_skip_moves_on_from_inside_the_loop(tmp_path, straight, batches):
    train(tmp_path, {3: lambda _, state: state["data"].skip(batches)})
    every = column(straight, "first")
    assert column(tmp_path, "first") == every[:3] + every[4 + batches :]


def test_a_wrong_request_changes_nothing(tmp_path):
    _, state = train(tmp_path)
    with waypost.Run(tmp_path, state) as run:
        with pytest.raises(waypost.UsageError, match="keep names 'loader'"):
            run.restore(8, keep="loader")
        with pytest.raises(waypost.UsageError, match="not both"):
            run.restore(8, before=8)
        with pytest.raises(waypost.NotFoundError, match="before step 4"):
            run.restore(before=4)
        assert run.step == 30


def test_the_command_rolls_back_and_the_next_job_proves_it(tmp_path, straight):
    train(tmp_path)
    assert "step 8" in command("rollback", tmp_path, "--to", 8).stdout
    assert "(abandoned)" in command("ls", tmp_path).stdout
    assert column(tmp_path, "step") == list(range(1, 9))
    run, _ = train(tmp_path)
    assert (run.restored.step, run.proof.verdict, run.proof.steps) == (8, "exact", 22)
    assert waypost.history(tmp_path) == waypost.history(straight)
    assert "from step 30 to step 8" in command("log", tmp_path).stdout


@pytest.mark.parametrize("kept", ["data", "optimizer", "model"])
def test_the_command_keeps_entries_as_restore_does(tmp_path, kept):
    def go_back(run, _):
        run.restore(8, keep=kept)

    def end(run, state):
        run.save()
        die(run, state)

    _, inside = train(tmp_path / "inside", {16: go_back})
    with pytest.raises(KeyError):
        train(tmp_path / "outside", {16: end})
    command("rollback", tmp_path / "outside", "--to", 8, "--keep", kept)
    command("verify", tmp_path / "outside")
    run, outside = train(tmp_path / "outside")
    assert run.proof.verdict == "unproven"
    assert torch.equal(inside["model"].weight, outside["model"].weight)


def test_tied_entries_are_not_parted(tmp_path):
    state = dict(a=np.zeros(2))
    state["b"] = state["a"]
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for _ in range(2):
            state["a"] += 1
            run.advance()
    result = command("rollback", tmp_path, "--to", 1, "--keep", "b", status=3)
    assert "Keep both" in result.stderr and len(waypost.checkpoints(tmp_path)) == 2


def count_on_rank(rank, folder, last):
    state = dict(w=np.zeros(2), own=waypost.PerRank(np.zeros(2)), seen=waypost.PerRank(0))
    with waypost.Run(folder, state, every_steps=1) as run:
        began = copy.deepcopy((run.step, state["w"][0], state["own"].value[0], state["seen"].value))
        while run.step < last:
            state["w"] += 1
            state["own"].value += 1 + rank
            state["seen"].value += 10 + rank
            run.advance()
    return began


def test_the_command_keeps_each_rank_s_own(tmp_path):
    on_ranks(2, count_on_rank, tmp_path, 3)
    command("rollback", tmp_path, "--to", 1, "--keep", "own", "--keep", "seen")
    assert on_ranks(2, count_on_rank, tmp_path, 1) == [(1, 1, 3, 30), (1, 1, 6, 33)]


def test_a_resume_from_nan_names_a_command_that_works(tmp_path, caplog):
    def job(last, nan_at=None):
        state = dict(w=np.zeros(2))
        with waypost.Run(tmp_path / "it's a run", state, every_steps=2, keep_last=1) as run:
            while run.step < last:
                state["w"] += np.nan if run.step == nan_at else 1
                run.advance()
        return state["w"][0]

    job(10, nan_at=4)
    assert "have become NaN" in caplog.text and "rebinds" not in caplog.text
    job(10)
    (line,) = [text for text in caplog.messages if "holds NaN in w" in text]
    assert "of step 4" in line
    command(*shlex.split(line.partition("run: ")[2])[1:])
    assert job(10) == 10


def test_a_validation_loss_that_is_not_known_yet_is_no_alarm(tmp_path, caplog):
    for _ in range(2):
        with waypost.Run(tmp_path, dict(w=np.zeros(2))) as run:
            run.advance(loss=1.0, val_loss=np.nan)
    assert "holds NaN" not in caplog.text


@pytest.mark.parametrize(
    ("epochs", "warns"),
    [
        ("range(3)", True),
        ("range(1, 4)", True),
        ("iter(range(3))", True),
        ("loader.epochs(3)", False),
        ("range(loader.epoch, 3)", False),
        ("range(state['epoch'], 3)", False),
    ],
)
def test_a_loop_that_counts_from_its_start_after_a_resume_is_told(tmp_path, caplog, epochs, warns):
    script = f"""
for seed in range(1):
    with waypost.Run(folder, state) as run:
        for epoch in {epochs}:
            state["epoch"] = epoch
            for x in loader:
                if run.step == last:
                    break
                step(run, state, x)
            else:
                continue
            break
"""
    for last in (15, 25):
        assert "counts from its start" not in caplog.text
        state = build() | {"epoch": 0}
        exec(
            script, globals() | dict(folder=tmp_path, state=state, loader=state["data"], last=last)
        )
    assert caplog.text.count("resumes in epoch 1, but the loop") == warns
