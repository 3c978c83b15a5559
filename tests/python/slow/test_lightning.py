"""Lightning jobs that are killed and resumed. An epoch has five batches."""

from pathlib import Path

import pytest
from trainer_server import serving

import waypost

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "train_lightning.py"


@pytest.fixture(scope="module")
def jobs():
    with serving("lightning_jobs") as jobs:
        yield jobs


def steps_saved(folder):
    return [checkpoint.step for checkpoint in waypost.checkpoints(folder / "run")]


@pytest.mark.parametrize(
    ("kills", "options"),
    [
        pytest.param([7], {}, id="mid-epoch"),
        pytest.param([10], {}, id="last batch"),
        pytest.param([1, 4, 5, 6, 14], {}, id="five kills"),
        pytest.param([2, 3, 5], {"accumulate_grad_batches": 2}, id="accumulation"),
        pytest.param([5, 6, 9], {"extra": "accumulation"}, id="scheduled accumulation"),
        pytest.param([2, 4, 5], {"val_check_interval": 2}, id="validation in mid-epoch"),
        pytest.param([5, 7], {"max_epochs": -1, "max_steps": 13}, id="max_steps"),
        pytest.param([3, 4], {"limit_train_batches": 3}, id="limited batches"),
        pytest.param([2, 4, 5, 6], {"data": "stream"}, id="batch fetched ahead"),
        pytest.param([2, 5, 8], {"data": "two"}, id="two loaders"),
        pytest.param([5, 7], {"reload_dataloaders_every_n_epochs": 1}, id="reloaded loader"),
        pytest.param([5, 7], {"workers": 1}, id="workers"),
        pytest.param([2, 8], {"model": "Augmenting", "val_check_interval": 2}, id="transfer hook"),
        pytest.param([2, 5, 7], {"model": "OneCycle"}, id="estimated steps"),
        pytest.param(
            [2, 5, 7],
            {"model": "OneCycle", "data": "stream", "max_steps": 13},
            id="estimated steps of a stream",
        ),
        pytest.param([5, 7], {"model": "Manual"}, id="manual optimization"),
        pytest.param([5, 7], {"extra": "average"}, id="weight averaging"),
        pytest.param([16], {"extra": "early stop", "max_epochs": 9}, id="early stopping"),
        pytest.param([3, 4], {"devices": 2, "strategy": "ddp"}, id="two ranks"),
    ],
)
def test_a_killed_fit_resumes_exactly(jobs, tmp_path, kills, options):
    straight = jobs.straight(tmp_path, **options)
    assert jobs.resumed_after_kills(tmp_path, kills, **options) == straight.work
    assert straight.warnings == []


@pytest.mark.parametrize("options", [{}, {"reload_dataloaders_every_n_epochs": 1}])
def test_each_epoch_has_all_the_samples_in_a_new_order(jobs, tmp_path, options):
    batches = jobs.straight(tmp_path, **options).of("batch")
    epochs = [[i for b in batches if b[1] == epoch for i in b[4][0]] for epoch in range(3)]
    assert [sorted(samples) for samples in epochs] == [list(range(20))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_a_sanity_check_takes_nothing_from_validation_or_the_generators(jobs, tmp_path):
    checked = jobs.straight(tmp_path, data="stream")
    assert len(checked.of("validation")) == 9
    assert jobs.run(tmp_path, data="stream", num_sanity_val_steps=0).work == checked.work


def test_saving_does_not_change_training(jobs, tmp_path):
    unsaved = jobs.run(tmp_path / "unsaved", data="plain", saves=False)
    assert jobs.run(tmp_path / "saved", data="plain").work == unsaved.work


def test_a_plain_loader_is_exact_only_between_epochs_and_says_so(jobs, tmp_path):
    straight = jobs.straight(tmp_path, data="plain")
    assert "some samples repeat" in straight.warnings[0]
    assert jobs.resumed_after_kills(tmp_path, [5], data="plain") == straight.work


@pytest.mark.parametrize(("batch", "options"), [(7, {"workers": 1}), (10, {})])
def test_sigterm_saves_the_step_in_progress_and_exits(jobs, tmp_path, batch, options):
    stopped = jobs.run(tmp_path, 143, run={}, terminate_in=batch, **options)
    assert steps_saved(tmp_path) == [batch]
    assert stopped.work + jobs.run(tmp_path).work == jobs.straight(tmp_path).work


def test_the_best_validation_is_saved_and_kept_with_its_metrics(jobs, tmp_path):
    run = {"every_steps": 4, "keep_last": 1, "keep_best": "distance"}
    jobs.killed(tmp_path, 12, run=run)
    best, newest = waypost.checkpoints(tmp_path / "run")
    assert (best.step, best.metrics["distance"]) == (10, 0)
    assert {"val_loss", "loss_epoch"} <= best.metrics.keys()
    assert "loss_step" in newest.metrics and "val_loss" not in newest.metrics
    jobs.run(tmp_path, run=run)
    assert steps_saved(tmp_path) == [10, 15]


@pytest.mark.parametrize(
    "options",
    [{}, {"extra": "early stop", "max_epochs": 9}, {"extra": "threshold"}, {"extra": "average"}],
)
def test_a_finished_fit_trains_no_further(jobs, tmp_path, options):
    first = jobs.run(tmp_path, **options)
    assert jobs.run(tmp_path, **options).work == first.of("weights")


@pytest.mark.parametrize(
    ("shorter", "options"),
    [
        ({"max_epochs": 2}, {}),
        ({"max_steps": 7}, {}),
        ({"stop_in": 8}, {"accumulate_grad_batches": 2, "limit_val_batches": 0, "monitor": "loss"}),
    ],
)
def test_a_fit_that_ended_goes_on_as_a_longer_one_would(jobs, tmp_path, shorter, options):
    parts = [jobs.run(tmp_path, **shorter, **options), jobs.run(tmp_path, **options)]
    straight = jobs.straight(tmp_path, **options)
    assert parts[0].of("batch") + parts[1].of("batch", "weights") == straight.of("batch", "weights")


def test_a_scheduler_that_follows_a_training_average_is_reported(jobs, tmp_path):
    jobs.killed(tmp_path, 7, monitor="loss_epoch")
    (warning,) = jobs.run(tmp_path, monitor="loss_epoch").warnings
    assert "loss_epoch steers training" in warning


def test_a_file_of_lightnings_starts_a_run_but_does_not_mix_with_a_resume(jobs, tmp_path):
    jobs.run(tmp_path, saves=False, data="plain", max_epochs=1)
    options = {"ckpt_path": str(tmp_path / "lightning.ckpt")}
    straight = jobs.straight(tmp_path, **options)
    assert [batch[3] for batch in straight.of("batch")] == list(range(5, 15))
    killed, resumed = jobs.killed(tmp_path, 2, **options), jobs.run(tmp_path, **options)
    assert killed.work[:-1] + resumed.work == straight.work
    assert killed.warnings == [] and "lightning.ckpt is not used" in resumed.warnings[0]


def test_a_fast_dev_run_leaves_no_checkpoint(jobs, tmp_path):
    assert jobs.run(tmp_path, fast_dev_run=True).of("batch")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": {"keep_lats": 1}}, "keep_lats is not an option"),
        ({"extra": "finetuning"}, "BackboneFinetuning adds parameter groups"),
        ({"extra": "swa"}, "Use Lightning's WeightAveraging"),
        ({"extra": "pruning"}, "ModelPruning renames parameters"),
    ],
)
def test_what_could_not_be_resumed_is_refused_before_training(jobs, tmp_path, options, message):
    refused = jobs.run(tmp_path, 1, **options)
    assert message in refused.output and not refused.work


def test_the_example_trains_and_resumes(jobs, tmp_path):
    def last_line(folder, epochs):
        output = jobs.run(tmp_path, script=[str(EXAMPLE), folder, "--epochs", epochs]).output
        return output.splitlines()[-1]

    short = last_line("resumed", "1")
    assert last_line("resumed", "2") == last_line("straight", "2") != short
