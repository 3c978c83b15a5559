"""A slip in the calling code gets a clear error, and costs no training."""

import signal
import threading

import numpy as np
import pytest

import waypost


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


def test_a_state_dict_listed_for_its_optimizer_gets_a_warning(tmp_path, caplog):
    state = {"w": np.ones(1), "adam": {"state": {}, "param_groups": [{"params": [0]}]}}
    waypost.Run(tmp_path, state).close()
    assert "adam is an optimizer's state_dict()" in caplog.text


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
