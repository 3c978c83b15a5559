"""Cutting old checkpoints down to some entries."""

import logging
import shutil

import numpy as np
import pytest

import format_reader
import waypost
from command_support import command, flip_last_byte, report

SIZE = 1 << 20
RULES = dict(keep_every_steps=1, keep_only=["model"])


def new_state():
    return dict(model=np.zeros(SIZE, np.uint8), optimizer=np.zeros(2 * SIZE, np.uint8), seen=0)


def train(folder, until, state=None, **options):
    state = state or new_state()
    with waypost.Run(folder, state, every_steps=1, background=False, **RULES | options) as run:
        while run.step < until:
            for name in "model", "optimizer":
                state[name][:] = run.step + 1
            run.advance(loss=abs(run.step - 1))
    return state


def trimmed(folder):
    return {each.step: each.trimmed for each in waypost.checkpoints(folder)}


def disk_mib(folder):
    sizes = {each.stat().st_ino: each.stat().st_size for each in folder.rglob("*")}
    return round(sum(sizes.values()) / SIZE)


def test_old_checkpoints_keep_the_model_and_free_the_rest(tmp_path):
    train(tmp_path, 2)
    waypost.pin(tmp_path)
    waypost.annotate(tmp_path / "000001-step-1", score=5)
    (tmp_path / "000001-step-1" / "data-00003.safetensors").write_text("mine")
    train(tmp_path, 5)
    assert trimmed(tmp_path) == {1: True, 2: False, 3: True, 4: False, 5: False}
    assert disk_mib(tmp_path) == 2 * 1 + 3 * 3
    first = waypost.checkpoints(tmp_path)[0]
    loaded = waypost.load(first)
    assert list(loaded) == ["model"] and (loaded["model"] == 1).all()
    assert first.metrics == dict(loss=1, score=5)
    assert (first.path / "data-00003.safetensors").read_text() == "mine"
    command("verify", tmp_path)
    assert command("ls", tmp_path).stdout.count("(cut down: only model)") == 2
    assert report("ls", tmp_path)["checkpoints"][0]["trimmed"]


def test_the_best_is_cut_down_but_not_the_last_or_the_last_before_a_nan(tmp_path):
    state = dict(model=np.zeros(4), optimizer=np.zeros(4))
    rules = dict(keep_last=3, keep_best="loss", keep_every_steps=2, keep_only="model")
    with waypost.Run(tmp_path, state, every_steps=1, **rules) as run:
        while run.step < 11:
            state["model"] += np.nan if run.step == 6 else 1
            run.advance(loss=run.step)
    assert [step for step, cut in trimmed(tmp_path).items() if cut] == [1, 2, 4, 8]
    assert [step for step, cut in trimmed(tmp_path).items() if not cut] == [6, 9, 10, 11]


def test_what_does_not_change_is_not_copied_for_each_checkpoint(tmp_path):
    def disk_after(folder, **options):
        frozen = {name: np.full(4 * SIZE, len(name), np.uint8) for name in ("base", "teacher")}
        train(folder, 8, new_state() | frozen, **options)
        command("verify", folder)
        return disk_mib(folder)

    assert disk_after(tmp_path / "a", keep_only=["model", "base"]) <= 6 + 2 * 3 + 8 + 2 * 4


def test_a_tensor_that_is_stored_under_a_dropped_name_stays(tmp_path):
    state = new_state()
    train(tmp_path, 3, dict(first=state["model"]) | state)
    assert (waypost.load(tmp_path, step=1)["model"] == 1).all()


def test_a_rollback_to_one_is_refused_and_changes_nothing(tmp_path):
    train(tmp_path, 4)
    reason = "000002-step-2 was cut down by keep_only to model"
    with pytest.raises(waypost.UsageError, match=reason):
        waypost.Run(tmp_path, new_state(), resume=2, optional="*")
    with waypost.Run(tmp_path, state := new_state()) as run:
        for goal in dict(step=2), dict(before=3):
            with pytest.raises(waypost.UsageError, match=reason):
                run.restore(**goal)
        assert (run.step, state["model"][0]) == (4, 4)
    assert reason in command("rollback", tmp_path, "--to", 2, status=2).stderr
    source = dict(start_from=tmp_path / "000002-step-2", fresh=["optimizer", "seen"])
    with waypost.Run(tmp_path / "new", state, **source) as run:
        assert (run.step, state["model"][0]) == (2, 2)


def test_a_resume_passes_over_one_and_never_starts_afresh(tmp_path):
    train(tmp_path, 1)
    waypost.pin(tmp_path)
    train(tmp_path, 4)
    for each in waypost.checkpoints(tmp_path)[2:]:
        flip_last_byte(each.path / "manifest.json")
    with pytest.warns(waypost.WaypostWarning), waypost.Run(tmp_path, new_state()) as run:
        assert run.step == 1
    for each in waypost.checkpoints(tmp_path):
        if not each.trimmed:
            shutil.rmtree(each)
    with pytest.raises(waypost.CorruptError, match="cut down by keep_only"):
        waypost.Run(tmp_path, new_state(), optional="*")


def test_a_reader_that_knows_nothing_of_it_finds_an_entry_that_no_state_has(tmp_path):
    train(tmp_path, 3)
    tree = format_reader.Checkpoint(tmp_path / "000001-step-1").tree()
    assert [key for key, _ in tree.items] == ["model", "__cut_down_by_keep_only__"]


@pytest.mark.parametrize("names", [["model", "modle"], [], [3], ""])
def test_a_name_that_matches_no_entry_is_refused_at_opening(tmp_path, names):
    with pytest.raises(waypost.UsageError, match="keep_only"):
        waypost.Run(tmp_path, new_state(), keep_every_steps=1, keep_only=names)


def test_a_checkpoint_from_before_an_entry_was_added_stays_whole(tmp_path, caplog):
    train(tmp_path, 1)
    state = new_state() | dict(ema=np.zeros(1))
    with caplog.at_level(logging.WARNING):
        train(tmp_path, 5, state, optional="ema", keep_only="ema")
    assert trimmed(tmp_path) == {1: False, 2: True, 3: True, 4: False, 5: False}
    assert caplog.text.count("It stays whole") == 1


def test_a_followed_one_stays_whole_until_it_is_seen(tmp_path):
    follower = waypost.follow(tmp_path, timeout=0)
    train(tmp_path, 4)
    assert [waypost.load(each)["optimizer"][0] for each in follower] == [1, 2, 3, 4]
    assert trimmed(tmp_path) == {1: True, 2: True, 3: False, 4: False}


def test_the_mirror_keeps_it_whole_and_a_rollback_fetches_that(tmp_path, caplog):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    for until in range(1, 5):
        train(folder, until, mirror=mirror)
    waypost.annotate(folder / "000001-step-1", score=5)
    command("push", folder, mirror)
    assert trimmed(folder)[1] and not any(trimmed(mirror).values())
    assert waypost.checkpoints(mirror)[0].metrics["score"] == 5
    waypost.annotate(folder / "000001-step-1", later=6)
    with waypost.Run(folder, state := new_state(), mirror=mirror, resume=1):
        assert state["optimizer"][0] == 1
    assert waypost.checkpoints(folder)[0].metrics["later"] == 6
    assert [each.name for each in folder.glob("000001*")] == ["000001-step-1"]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_cut_copy_in_a_mirror_takes_no_whole_ones_place(tmp_path):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    train(folder, 1, mirror=mirror)
    train(folder, 4)
    command("push", folder / "000002-step-2", mirror)
    train(folder, 4, mirror=mirror, keep_every_steps=2, keep_last=2)
    assert trimmed(mirror) == {1: False, 2: True, 4: False}


def test_prune_cuts_down_by_hand(tmp_path):
    train(tmp_path, 4, keep_only=None)
    words = "prune", tmp_path, "--keep-every-steps", 2, "--keep-best", "loss", "--keep-only"
    assert "modle" in command(*words, "modle", status=2).stderr
    words = "prune", tmp_path, "--keep-every-steps", 1, "--keep-only", "model"
    assert command(*words, "--dry-run").stdout.count("would cut down") == 2
    assert disk_mib(tmp_path) == 12
    assert command(*words).stdout.count("cut down") == 2
    assert disk_mib(tmp_path) == 8
