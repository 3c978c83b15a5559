"""Saving, resuming and retention, as a Python program sees them."""

import logging
import math
import os
import shutil
import threading
from datetime import timedelta

import numpy as np
import pytest

import waypost
from exactness import flip_bit, steps


def new_state():
    return {"weights": np.zeros(1000), "count": 0, "log": []}


def take_steps(run, state, count, **metrics):
    for _ in range(count):
        state["weights"] += 1
        state["count"] += 1
        run.advance(**metrics)


def make_run(folder, count, **options):
    state = new_state()
    with waypost.Run(folder, state, **{"every_steps": 1, **options}) as run:
        take_steps(run, state, count)
    return waypost.checkpoints(folder)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


DAMAGE = {
    "emptied": lambda folder: [file.unlink() for file in folder.iterdir()],
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no data": lambda folder: (folder / "data-00001.safetensors").unlink(),
    "short data": lambda folder: truncate(folder / "data-00001.safetensors"),
    "short manifest": lambda folder: truncate(folder / "manifest.json"),
    "bit in data": lambda folder: flip_bit(folder / "data-00001.safetensors"),
    "bit in header": lambda folder: flip_bit(folder / "data-00001.safetensors", 3000),
    "bit in manifest": lambda folder: flip_bit(folder / "manifest.json", 56),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_resume_names_damage_falls_back_and_never_deletes_it(tmp_path, name):
    damaged = make_run(tmp_path, 3)[-1].path
    DAMAGE[name](damaged)
    with pytest.raises(waypost.CorruptError, match=damaged.name):
        waypost.Run(tmp_path, new_state(), resume=3)
    state = new_state()
    with pytest.warns(waypost.WaypostWarning, match=rf"(?s){damaged.name}.*from step 2 instead"):
        run = waypost.Run(tmp_path, state, every_steps=2, keep_last=1)
    with run:
        assert (run.step, run.restored.step, state["count"], state["weights"][-1]) == (2, 2, 2, 2)
        take_steps(run, state, 2)
    make_run(tmp_path, 1, keep_last=1)
    assert [(c.step, bool(c.damage)) for c in waypost.checkpoints(tmp_path)] == [(3, 1), (5, 0)]


def test_no_usable_checkpoint_is_an_error_and_not_a_fresh_start(tmp_path):
    for checkpoint in make_run(tmp_path, 2):
        DAMAGE["bit in data"](checkpoint.path)
    with pytest.raises(waypost.CorruptError, match=r"No checkpoint .* is usable"):
        waypost.Run(tmp_path, new_state())


def test_a_failed_read_is_no_damage_and_causes_no_fall_back(tmp_path):
    data = make_run(tmp_path, 2)[-1].path / "data-00001.safetensors"
    data.unlink()
    data.symlink_to(data.name)
    with pytest.raises(waypost.StorageError, match=data.name) as caught:
        waypost.Run(tmp_path, new_state())
    assert isinstance(caught.value, OSError)
    assert caught.value.errno


def test_a_rollback_leaves_live_state_alone_if_the_checkpoint_is_damaged(tmp_path):
    state = {"weights": np.zeros(1 << 19), "count": 0}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        take_steps(run, state, 2)
        run.wait()
        DAMAGE["bit in data"](run.checkpoints()[0].path)
        with pytest.raises(waypost.CorruptError):
            run.restore(1)
        assert run.step == 2
        assert (state["weights"] == 2).all()


def test_an_optional_entry_is_not_left_half_read_by_a_fall_back(tmp_path):
    make_run(tmp_path, 1)
    state = new_state() | {"extra": np.ones(1 << 19)}
    with waypost.Run(tmp_path, state, optional="extra") as run:
        take_steps(run, state, 1)
    newest = waypost.checkpoints(tmp_path)[-1].path
    flip_bit(min(newest.glob("data-*"), key=os.path.getsize))
    state = new_state() | {"extra": np.zeros(1 << 19)}
    with pytest.warns(waypost.WaypostWarning):
        waypost.Run(tmp_path, state, optional="extra").close()
    assert not state["extra"].any()


def test_the_checkpoint_holds_the_values_at_the_call(tmp_path):
    state = {"weights": np.ones(1 << 22), "count": 1, "log": [1]}
    with waypost.Run(tmp_path, state) as run:
        run.save()
        state["weights"][::-1] = state["log"][0] = state["count"] = 2
    loaded = waypost.load(tmp_path)
    assert (loaded["weights"].max(), loaded["count"], loaded["log"]) == (1, 1, [1])


def test_state_that_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(waypost.Error, match="no tensors"):
        waypost.Run(tmp_path, {"count": 0})
    with pytest.raises(waypost.Error, match="log/0 cannot be saved"):
        waypost.Run(tmp_path, new_state() | {"log": [threading.Lock()]})
    assert steps(tmp_path) == []


def test_readers_always_get_the_newest_whole_while_retention_deletes(tmp_path):
    make_run(tmp_path, 1)
    writer = threading.Thread(target=make_run, args=(tmp_path, 150), kwargs={"keep_last": 1})
    writer.start()
    seen = set()
    while writer.is_alive():
        loaded = waypost.load(tmp_path)
        assert (loaded["weights"] == loaded["count"]).all()
        seen.add(loaded["count"])
    assert len(seen) > 1


def test_the_commit_hook_sees_each_checkpoint_whole_and_once(tmp_path):
    def upload(checkpoint):
        shutil.copytree(checkpoint, tmp_path / "uploads" / checkpoint.path.name)

    make_run(tmp_path / "run", 4, keep_last=1, on_commit=upload)
    assert [waypost.load(c)["count"] for c in waypost.checkpoints(tmp_path / "uploads")] == [
        1,
        2,
        3,
        4,
    ]


def test_a_failing_commit_hook_is_raised_and_nothing_is_pruned(tmp_path):
    make_run(tmp_path, 1)
    with pytest.raises(ZeroDivisionError):
        make_run(tmp_path, 1, keep_last=1, on_commit=lambda checkpoint: 1 / 0)
    assert steps(tmp_path) == [1, 2]


def test_a_commit_hook_that_calls_into_its_run_gets_an_error_and_no_deadlock(tmp_path):
    run = waypost.Run(tmp_path, new_state(), on_commit=lambda checkpoint: run.wait())
    run.save()
    with pytest.raises(waypost.UsageError, match="hook"):
        run.wait()
    run.close()


def test_leaving_saves_only_steps_and_changes_that_are_not_saved_yet(tmp_path):
    assert make_run(tmp_path, 0) == []
    assert [c.commit for c in make_run(tmp_path, 2, every_steps=2)] == [1]
    state = new_state()
    with waypost.Run(tmp_path, state, every_steps=2) as run:
        take_steps(run, state, 2, loss=1)
        state["log"].append("end of epoch")
    assert [(c.step, c.metrics) for c in run.checkpoints()] == [(2, {}), (4, {"loss": 1})]
    assert waypost.load(tmp_path)["log"] == ["end of epoch"]
    with pytest.raises(KeyError), waypost.Run(tmp_path, state, every_steps=5) as run:
        take_steps(run, state, 2)
        raise KeyError
    assert steps(tmp_path) == [2, 4, 5]
    with pytest.raises(waypost.Error, match="closed"):
        run.advance()


def test_resume_picks_a_step_or_insists_on_a_fresh_start(tmp_path):
    make_run(tmp_path, 3, resume=False)
    with pytest.raises(waypost.Error, match="already holds"):
        waypost.Run(tmp_path, new_state(), resume=False)
    with pytest.raises(waypost.Error, match="no checkpoint of step 9"):
        waypost.Run(tmp_path, new_state(), resume=9)
    state = new_state()
    with waypost.Run(tmp_path, state, resume=1) as run:
        assert (run.step, state["count"]) == (1, 1)


def test_with_no_journal_metrics_are_read_only_at_a_save_and_may_have_any_name(tmp_path):
    class Loss:
        reads = 0

        def item(self):
            Loss.reads += 1
            return 0.5

    state = new_state()
    with waypost.Run(tmp_path, state, every_steps=5, journal=False) as run:
        take_steps(run, state, 5, loss=Loss(), self=1, metrics=2)
        assert Loss.reads == 1
        run.save({"val/loss": 3}, step=4)
        with pytest.raises(waypost.Error, match="metric text"):
            run.save(text="high")
    expected = {"loss": 0.5, "self": 1, "metrics": 2, "val/loss": 3, "step": 4}
    assert [c.metrics for c in run.checkpoints()] == [expected]


def test_a_rebound_local_and_a_missing_metric_each_get_one_warning(tmp_path, caplog):
    with waypost.Run(tmp_path, new_state(), every_steps=1, keep_best="val_los") as run:
        for _ in range(6):
            run.advance(val_loss=1)
    warned = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert sorted(("No tensor" in text, "val_los" in text) for text in warned) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("every", [600, "10m", timedelta(minutes=10), None])
def test_saves_by_time(tmp_path, every):
    state = new_state()
    options = {"every": every, "background": False, "clock": lambda: state["count"] * 200.0}
    with waypost.Run(tmp_path, state, **options) as run:
        take_steps(run, state, 7)
    assert steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"every_steps": 0},
        {"every_steps": 2.5},
        {"every": "soon"},
        {"every": -1},
        {"max_overhead": 5},
        {"keep_last": -1},
        {"keep_last": True},
        {"resume": "latest"},
        {"on_commit": "upload"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named_before_anything_is_created(tmp_path, options):
    with pytest.raises(waypost.UsageError, match=next(iter(options))):
        waypost.Run(tmp_path / "run", new_state(), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("keep_last", "left"), [(None, 10), (5, 5), (10, 10)])
def test_the_last_few_remain_and_each_deletion_is_logged(tmp_path, caplog, keep_last, left):
    caplog.set_level(logging.INFO, "waypost")
    assert len(make_run(tmp_path, 10, keep_last=keep_last)) == left
    assert sum("Deleted" in text and "last 5" in text for text in caplog.messages) == 10 - left


def test_periodic_survivors_depend_on_neither_restarts_nor_file_times(tmp_path):
    for name, sessions in {"once": [20], "restarted": [3, 4, 1, 5, 2, 5]}.items():
        for count in sessions:
            state = new_state()
            options = {
                "keep_last": 2,
                "keep_every": "2h",
                "clock": lambda s=state: s["count"] * 1800,
            }
            with waypost.Run(tmp_path / name, state, every_steps=1, **options) as run:
                take_steps(run, state, count)
            for age, path in enumerate(sorted((tmp_path / name).rglob("*"))):
                os.utime(path, (1e9 - age, 1e9 - age))
    assert steps(tmp_path / "once") == steps(tmp_path / "restarted") == [1, 5, 9, 13, 17, 19, 20]


def test_a_save_after_a_rollback_is_the_newest(tmp_path):
    state = new_state()
    with waypost.Run(tmp_path, state, every_steps=100, keep_last=3) as run:
        take_steps(run, state, 700)
        run.restore(500)
        take_steps(run, state, 50)
    assert [c.step for c in make_run(tmp_path, 0, keep_last=1)] == [500, 600, 700, 550]
    assert waypost.load(tmp_path)["count"] == 550


@pytest.mark.parametrize(
    ("count", "back_to", "left"), [(2, 1, [2, 3, 4, 1]), (0, 1, [1, 2]), (2, None, [1, 2, 3, 4])]
)
def test_closing_saves_a_rollback_only_in_a_run_that_trained(tmp_path, count, back_to, left):
    make_run(tmp_path, 2)
    state = new_state()
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        take_steps(run, state, count)
        run.restore(back_to)
    assert steps(tmp_path) == left
    assert waypost.load(tmp_path)["count"] == left[-1]
    assert run.checkpoints()[-1].commit == 2 + count + (left[-1] == 1)


@pytest.mark.parametrize(
    ("rule", "scores", "left", "best"),
    [
        (waypost.Best("loss", n=2), [1, 2, 3, 4, 5], [1, 2, 5], 1),
        (waypost.Best("loss", mode="max"), [1, 5, 3], [2, 3], 2),
        ("loss", [math.nan, 0.5, None, 0.4, math.nan], [4, 5], 4),
        (None, [3, 2, math.nan, math.nan, math.nan], [2, 5], None),
    ],
)
def test_the_best_and_the_last_finite_are_kept(tmp_path, rule, scores, left, best):
    state = new_state()
    with waypost.Run(tmp_path, state, every_steps=1, keep_last=1, keep_best=rule) as run:
        for score in scores:
            take_steps(run, state, 1, loss=score)
    assert steps(tmp_path) == left
    assert getattr(run.best, "step", None) == best


def test_pins_late_metrics_and_the_users_files_survive(tmp_path):
    first, second, third = make_run(tmp_path, 3)
    waypost.pin(first)
    waypost.annotate(second, score=1)
    (third.path / "plot.png").write_text("mine")
    (tmp_path / "logs").mkdir()
    left = make_run(tmp_path, 3, keep_last=1, keep_best="score")
    assert [c.step for c in left] == [1, 2, 6]
    assert (tmp_path / "logs").is_dir()
    assert [path.read_text() for path in tmp_path.rglob("plot.png")] == ["mine"]
    waypost.unpin(first)
    assert [c.step for c in make_run(tmp_path, 1, keep_last=1)] == [7]
