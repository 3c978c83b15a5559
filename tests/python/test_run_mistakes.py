"""A slip in the calling code gets a clear error, and costs no training."""

import shutil
import signal
import threading

import numpy as np
import pytest

import waypost
import waypost.data
from exactness import run_script


def steps_and_metrics(directory):
    return [(each.step, each.metrics) for each in waypost.checkpoints(directory)]


@pytest.mark.parametrize("options", [{}, {"every_steps": 1}])
def test_a_bad_metric_is_refused_after_the_save(tmp_path, options):
    with (
        pytest.raises(waypost.UsageError, match="losses must be a single number"),
        waypost.Run(tmp_path, {"w": np.ones(1)}, **options) as run,
    ):
        run.advance(losses=np.ones(2), rate=0.5)
    assert steps_and_metrics(tmp_path) == [(1, {"rate": 0.5})]


def test_a_bad_metric_does_not_cost_the_save_on_a_signal(tmp_path, caplog):
    with pytest.raises(SystemExit) as stop, waypost.Run(tmp_path, {"w": np.ones(1)}) as run:
        signal.raise_signal(signal.SIGTERM)
        run.advance(phase="train")
    assert stop.value.code == 128 + signal.SIGTERM
    assert steps_and_metrics(tmp_path) == [(1, {})]
    assert "phase must be a single number" in caplog.text


def test_closing_from_the_commit_hook_leaves_the_run_open(tmp_path):
    returned, tried, refusals = threading.Event(), threading.Event(), []

    def hook(checkpoint):
        returned.wait()
        try:
            run.close()
        except waypost.UsageError as error:
            refusals.append(str(error))
        tried.set()

    state = {"w": np.zeros(1)}
    with waypost.Run(tmp_path, state, on_commit=hook) as run:
        run.save()
        returned.set()
        tried.wait()
        state["w"] += 1
        run.advance()
    assert "commit hook cannot call" in refusals[0]
    with waypost.Run(tmp_path, state) as run:
        assert run.step == 1


def test_a_lone_save_cannot_replace_a_checkpoint_of_a_run(tmp_path):
    with waypost.Run(tmp_path, {"w": np.ones(1)}) as run:
        run.advance()
    with pytest.raises(waypost.ExistsError, match="only the run writes"):
        waypost.save(run.checkpoints()[0], {"w": np.zeros(1)})
    assert steps_and_metrics(tmp_path) == [(1, {})]
    waypost.save(tmp_path / "export", {"w": np.zeros(1)})
    assert waypost.load(tmp_path)["w"] == 1


def test_entries_that_only_start_out_as_one_array_get_advice(tmp_path):
    with waypost.Run(tmp_path, {"w": np.ones(2), "best": np.zeros(2)}) as run:
        run.advance()
    weights = np.zeros(2)
    with pytest.raises(waypost.MismatchError, match="make it a copy"):
        waypost.Run(tmp_path, {"w": weights, "best": weights})


def test_a_state_dict_listed_for_its_object_is_refused_unless_named(tmp_path):
    import torch

    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
    objects = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "GradScaler": torch.amp.GradScaler("cpu"),
        "loader": waypost.data.DataLoader([1, 2]),
    }
    for name, each in objects.items():
        state = {name: each.state_dict(), "w": np.ones(1)}
        with pytest.raises(waypost.UsageError, match=f"{name} is an? {name}'s state_dict"):
            waypost.Run(tmp_path / name, state)
        waypost.Run(tmp_path / name, state, inexact=[name]).close()


def test_the_advice_for_an_entry_added_later_restores_it(tmp_path):
    state = {"w": np.ones(1)}
    with waypost.Run(tmp_path, state) as run:
        state["best"] = 0.5
        run.advance()
    with pytest.raises(waypost.MismatchError, match="start it as None"):
        waypost.Run(tmp_path, {"w": np.ones(1)})
    state["best"] = None
    waypost.Run(tmp_path, state).close()
    assert state["best"] == 0.5


def test_closing_saves_again_if_the_last_checkpoint_was_deleted(tmp_path):
    with waypost.Run(tmp_path, {"w": np.ones(1)}, every_steps=1) as run:
        run.advance()
        run.wait()
        shutil.rmtree(run.checkpoints()[0])
    assert [checkpoint.step for checkpoint in run.checkpoints()] == [1]


def test_a_metric_that_is_reset_after_its_save_keeps_its_value(tmp_path):
    state, total = {"w": np.ones(1)}, np.ones(1)
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        run.advance(loss=total)
        total[0] = state["w"][0] = 0
    assert [checkpoint.metrics for checkpoint in run.checkpoints()] == [{"loss": 1}]


def test_save_refuses_a_url_and_swapped_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(waypost.UsageError, match="URL"):
        waypost.save("s3://bucket/tree", np.ones(1))
    with pytest.raises(waypost.UsageError, match="path comes first"):
        waypost.save({"w": np.ones(1)}, "tree")
    assert not list(tmp_path.iterdir())


def test_a_signal_is_not_lost_with_an_exception_that_the_script_catches(tmp_path):
    script = """
    try:
        with waypost.Run(sys.argv[1], {"w": np.ones(1)}):
            os.kill(os.getpid(), signal.SIGTERM)
            1 / 0
    except ZeroDivisionError:
        pass
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 143
    assert "ZeroDivisionError" in result.stderr


def test_a_rollback_shrinks_containers_that_have_grown(tmp_path):
    state = {"w": np.zeros(1), "list": [], "dict": {}}
    with waypost.Run(tmp_path, state) as run:
        run.save()
        state["list"].append(np.ones(1))
        state["dict"]["a"] = np.ones(1)
        run.restore()
    assert (state["list"], state["dict"]) == ([], {})


def test_a_nested_key_that_a_resume_drops_is_named(tmp_path, caplog):
    with waypost.Run(tmp_path, {"w": np.zeros(1), "settings": {"a": 1}}) as run:
        run.save()
    waypost.Run(tmp_path, {"w": np.zeros(1), "settings": {"a": 1, "b": 2}}).close()
    assert caplog.messages == ["settings/b is not in the checkpoint, and is dropped."]


def test_a_mistyped_fresh_entry_is_refused_in_a_new_run_too(tmp_path):
    with pytest.raises(waypost.UsageError, match="fresh names 'dta'"):
        waypost.Run(tmp_path, {"w": np.ones(1), "data": 0}, fresh="dta")
    with waypost.Run(tmp_path, {"w": np.ones(1), "data": 0}) as run:
        run.advance()
    # An entry that only the checkpoint has may be named, also once later ones lack it.
    for _ in range(2):
        with waypost.Run(tmp_path, {"w": np.ones(1)}, fresh="data") as run:
            run.advance()


def test_a_metric_and_its_mode_are_not_taken_for_two_metrics(tmp_path):
    with pytest.raises(waypost.UsageError, match=r"Best\('acc', mode='max'\)"):
        waypost.Run(tmp_path, {"w": np.ones(1)}, keep_best=("acc", "max"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"directory": {"w": np.ones(1)}, "state": "run"}, "first argument of Run must be a path"),
        ({"start_from": 5}, "start_from must be a path"),
        ({"fresh": True}, "fresh takes the name of an entry"),
        ({"resume": "last.pt"}, "pass its path as start_from"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(tmp_path, arguments, words):
    with pytest.raises(waypost.UsageError, match=words):
        waypost.Run(**{"directory": tmp_path, "state": {"w": np.ones(1)}, **arguments})
