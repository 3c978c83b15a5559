"""With default settings, the checkpoints that people will want are saved and stay."""

import shutil
import threading

import numpy as np
import pytest
import torch

import waypost
from command_support import command, report
from rank_support import on_ranks


def kept(folder):
    return [(each.step, each.poisoned) for each in waypost.checkpoints(folder)]


def train(folder, until, change, **options):
    state = dict(
        weights=torch.zeros(4, dtype=torch.bfloat16),
        means=np.zeros(3),
        placeholder=np.full(50, np.nan),
        mask=np.full(2, -np.inf),
    )
    with waypost.Run(folder, state, every_steps=2, keep_last=1, **options) as run:
        while run.step < until:
            state["weights"] += 1
            state["placeholder"][run.step] = 0
            change(state, run.step + 1)
            run.advance()


def poison(**steps):
    def change(state, step):
        for name, (at, value) in steps.items():
            if step == at:
                state[name][0] = value

    return change


@pytest.mark.parametrize("background", [True, False])
def test_the_last_checkpoint_before_a_nan_stays_across_restarts(tmp_path, background):
    for until in (4, 8, 12):
        train(tmp_path, until, poison(weights=(5, np.nan)), background=background)
    assert kept(tmp_path) == [(4, False), (12, True)]
    assert [c["poisoned"] for c in report("ls", tmp_path)["checkpoints"]] == [False, True]
    listed = command("ls", tmp_path).stdout
    assert "last before NaN" in listed
    assert "1 tensor has gained NaN, first weights. Commit 2 is the last from before" in listed


def test_a_nan_or_infinity_from_the_start_is_no_poison(tmp_path):
    for until in (4, 8):
        train(tmp_path, until, poison())
    assert kept(tmp_path) == [(8, False)]


def test_a_harmless_nan_does_not_hide_a_later_one(tmp_path):
    train(tmp_path, 14, poison(means=(3, np.nan), weights=(9, np.nan)))
    assert kept(tmp_path) == [(2, False), (8, True), (14, True)]


def test_the_last_checkpoint_before_an_overflow_stays(tmp_path):
    train(tmp_path, 10, poison(weights=(5, np.inf)))
    assert kept(tmp_path) == [(4, False), (10, False)]


def test_a_nan_before_the_first_save_is_marked(tmp_path):
    train(tmp_path, 4, poison(weights=(1, np.nan)))
    assert kept(tmp_path) == [(4, True)]


def test_a_score_from_before_the_poisoning_update_does_not_displace_the_best(tmp_path):
    state = dict(weights=np.zeros(2))
    with waypost.Run(tmp_path, state, every_steps=1, keep_best="loss") as run:
        for loss, change in (2, 1), (3, 1), (1, np.nan), (np.nan, 1):
            state["weights"] += change
            run.advance(loss=loss)
    assert run.best.step == 1


def diverge_and_evaluate(rank, folder):
    state = dict(shared=np.zeros(4), own=waypost.PerRank(np.zeros(2)))
    with waypost.Run(folder, state, every_steps=4, keep_last=1, keep_best="val") as run:
        while run.step < 16:
            state["shared"] += 1
            state["own"].value[0] += np.nan if (rank, run.step) == (1, 9) else 1
            run.advance(val={2: 1.0, 5: 2.0}.get(run.step) if rank == 0 else None)


def test_one_ranks_nan_and_rank_zeros_score_count_for_all(tmp_path):
    on_ranks(2, diverge_and_evaluate, tmp_path)
    assert kept(tmp_path) == [(3, False), (8, False), (16, True)]


SCORES = {5: 3.0, 10: 3.5, 15: 2.0, 20: 2.5}


@pytest.mark.parametrize("repeat", [False, True], ids=["only when evaluated", "at every step"])
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_new_best_score_is_saved_with_no_save_due(tmp_path, repeat, kind):
    state, saved, score = dict(weights=np.zeros(1)), [], None
    with waypost.Run(
        tmp_path, state, keep_best="val", on_commit=lambda c: saved.append(c.step)
    ) as run:
        for step in range(1, 24):
            state["weights"] += 1
            score = kind(SCORES[step]) if step in SCORES else score if repeat else None
            run.advance(val=score)
    assert saved == [5, 15, 23]
    assert waypost.load(run.best)["weights"] == 15


def test_a_score_is_measured_against_those_from_before_the_restart(tmp_path):
    for until in (9, 14, 22):
        state = dict(weights=np.zeros(1))
        with waypost.Run(tmp_path, state, keep_best=waypost.Best("val", n=2)) as run:
            while run.step < until:
                state["weights"] += 1
                run.advance(val=SCORES.get(run.step + 1))
    assert [each.step for each in run.checkpoints()] == [15, 20, 22]


def test_a_value_that_is_new_at_every_step_is_waited_for_only_at_saves(tmp_path):
    reads = []

    class OnDevice:
        def item(self):
            if threading.current_thread() is threading.main_thread():
                reads.append(run.step)
            return -run.step

    state = dict(weights=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=10, keep_best="loss") as run:
        while run.step < 20:
            state["weights"] += 1
            run.advance(loss=OnDevice())
    assert reads == [10, 20]


@pytest.mark.parametrize(
    "name",
    ["val_acc", "eval/Accuracy", "valAcc", "acc@1", "top5", "mAP50", "val_mIoU", "rougeL", "f1"],
)
def test_a_name_for_which_higher_is_better_needs_its_mode(tmp_path, name):
    state = dict(weights=np.zeros(1))
    for rule in name, waypost.Best(name, n=2):
        with pytest.raises(waypost.UsageError, match='mode="max"'):
            waypost.Run(tmp_path, state, keep_best=rule)
    with waypost.Run(tmp_path, state, keep_best=waypost.Best(name, mode="max")) as run:
        run.save({name: 1})
    assert f"{name}:max" in command("prune", tmp_path, "--keep-best", name, status=2).stderr


@pytest.mark.parametrize("name", ["val_loss", "dice_loss", "top1_error", "mape", "accumulated"])
def test_other_names_keep_the_lowest(tmp_path, name):
    state = dict(weights=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=1, keep_best=name) as run:
        for value in 2, 1, 3:
            run.advance({name: value})
    assert run.best.step == 2


def test_ls_tells_two_runs_apart(tmp_path):
    train(tmp_path / "a", 2, poison())
    train(tmp_path / "b", 4, poison())
    shutil.copytree(tmp_path / "b/000002-step-4", tmp_path / "a/000002-step-4")
    assert "two runs" in command("ls", tmp_path / "a", status=1).stdout
    assert len({c["run"] for c in report("ls", tmp_path / "a", status=1)["checkpoints"]}) == 2


def fine_tune(rank, folder, until):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(600, size) for size in (600, 600, 1)))
    model[:2].requires_grad_(False)
    with waypost.Run(folder, dict(model=model), every_steps=1, keep_last=2) as run:
        start = run.step
        while run.step < until:
            model[2].bias.data += 1
            run.advance()
    return start, sum(p.double().sum().item() for p in model.parameters())


def test_ranks_store_the_scripts_base_once_and_heal_it(tmp_path):
    expected = on_ranks(2, fine_tune, tmp_path / "whole", 5)[0][1]
    on_ranks(2, fine_tune, tmp_path / "run", 3)
    linked = [p for p in (tmp_path / "run").glob("*-step-3/data-*") if p.stat().st_size > 1 << 20]
    assert [path.stat().st_nlink for path in linked] == [2, 2]
    for path in linked:
        with path.open("r+b") as file:
            file.seek(500_000)
            file.write(b"rot")
    assert on_ranks(2, fine_tune, tmp_path / "run", 5) == [(3, expected)] * 2
    command("verify", tmp_path / "run")


@pytest.mark.parametrize("restart", [7, 9, 12, 14])
def test_a_score_passed_at_every_step_counts_once_whenever_the_job_restarts(tmp_path, restart):
    for until in (restart, 22):
        state = dict(weights=np.zeros(1), val=None)
        best = waypost.Best("val", n=2)
        with waypost.Run(tmp_path, state, every_steps=3, keep_best=best) as run:
            while run.step < until:
                state["weights"] += 1
                state["val"] = SCORES.get(run.step + 1, state["val"])
                run.advance(val=state["val"])
    assert [each.step for each in run.checkpoints()] == [15, 20, 22]


def test_a_nan_that_start_from_brings_is_no_poison(tmp_path):
    train(tmp_path / "a", 4, poison(means=(1, np.nan)))
    train(tmp_path / "b", 8, poison(), start_from=tmp_path / "a")
    assert kept(tmp_path / "b") == [(8, False)]


def test_a_nan_that_training_outlives_does_not_hide_the_best(tmp_path):
    state = dict(weights=np.zeros(1), means=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=1, keep_best="loss") as run:
        for loss, change in (2, 1), (1, np.nan), (3, 1):
            state["means"] += change
            run.advance(loss=loss)
    assert run.best.step == 2


def test_what_training_froze_keeps_its_spare_when_the_same_objects_reopen_the_run(tmp_path):
    state = dict(base=np.zeros(1 << 18), head=np.zeros(1))
    for until in (4, 9):
        with waypost.Run(tmp_path, state, every_steps=1, keep_last=2) as run:
            while run.step < until:
                state["base"][:] = 1
                state["head"] += 1
                run.advance()
    large = [path.stat() for path in tmp_path.glob("*/data-*") if path.stat().st_size > 1 << 20]
    assert len({each.st_ino for each in large}) == 2
