"""Lightning jobs that are killed and resumed. An epoch has five batches."""

from pathlib import Path

import pytest
from trainer_server import serving

import waypost

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "train_lightning.py"
RELOAD = "reload_dataloaders_every_n_epochs"
DDP = {"devices": 2, "strategy": "ddp"}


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
        pytest.param([5, 7], {RELOAD: 1}, id="reloaded loader"),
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
        pytest.param([3, 4], DDP, id="two ranks"),
        pytest.param([2, 5, 7], {"data": "plain"}, id="plain loader"),
        pytest.param([5, 7], {"data": "plain", "workers": 1}, id="persistent workers"),
        pytest.param([5, 7], {"data": "generator"}, id="loader with a generator"),
        pytest.param([5, 7], {"data": "weighted"}, id="weighted sampler"),
        pytest.param([4, 7], {"data": "plain stream"}, id="plain stream"),
        pytest.param([1, 2, 4, 8], {"data": "cycled streams"}, id="cycled streams"),
        pytest.param([1, 2, 3, 8], {"data": "longest"}, id="a loader that has run out"),
        pytest.param([5, 7], {"data": "stateful"}, id="torchdata"),
        pytest.param(
            [2, 7], {"data": "plain", "model": "Peeking"}, id="hook that reads the loader"
        ),
        pytest.param([1, 3, 4], {"model": "Fetching"}, id="dataloader_iter"),
        pytest.param([5, 7], {"data": "unseeded", RELOAD: 1}, id="reloaded with no seed"),
        pytest.param([2, 4, 6, 10, 12], {"data": "growing", RELOAD: 1}, id="growing data"),
        pytest.param([4, 6, 8, 11], {"data": "growing", RELOAD: 2}, id="reloaded at times"),
        pytest.param([2, 7], {"model": "Tuned", "tune": True}, id="tuner"),
        pytest.param([2, 7], {"model": "Tuned", "extra": "rate finder"}, id="rate finder"),
        pytest.param([5, 7], {"model": "Tuned", "extra": "later rate finder"}, id="later finder"),
        pytest.param([3, 4], {"data": "plain", **DDP}, id="plain loader on two ranks"),
        pytest.param([3, 4], {"model": "Sharded", "data": "plain", "devices": 2}, id="fsdp2"),
        pytest.param([7], {"model": "Split", "devices": 2}, id="tensor parallelism"),
        pytest.param(
            [7], {"data": "plain", "use_distributed_sampler": False, **DDP}, id="own share"
        ),
        pytest.param([2, 5, 7, 9], {"model": "Hooked", "data": "plain"}, id="attributes"),
        pytest.param([2, 6], {"model": "Hooked", RELOAD: 1}, id="attributes of reloaded data"),
        pytest.param([5, 7, 10], {"data": "rotated", "extra": "rotates"}, id="own generators"),
        pytest.param([5, 7], {"data": "counting"}, id="loader with a state_dict"),
        pytest.param([2, 5, 7], {"extra": "teacher"}, id="attributes of a callback"),
        pytest.param([4, 5, 7, 10, 15], {"model": "Tuned", "extra": "swa"}, id="swa"),
        pytest.param([4, 5, 7, 12], {"extra": "pruning"}, id="pruning"),
        pytest.param([4, 5, 7, 10], {"model": "Tuned", "extra": "finetuning"}, id="fine-tuning"),
    ],
)
def test_a_killed_fit_resumes_exactly(jobs, tmp_path, kills, options):
    straight = jobs.straight(tmp_path, **options)
    assert jobs.resumed_after_kills(tmp_path, kills, **options) == straight.work
    assert straight.warnings == []


def test_ranks_that_share_no_folder_resume_exactly(jobs, tmp_path):
    run = {"every_steps": 1, "shared": False}
    straight = jobs.straight(tmp_path, **DDP)
    assert jobs.resumed_after_kills(tmp_path, [4], run=run, **DDP) == straight.work
    assert (tmp_path / "job" / "node-1" / ".waypost.node").exists()


@pytest.mark.parametrize("options", [{}, {RELOAD: 1}])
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
    unsaved = jobs.run(tmp_path / "unsaved", saves=False, max_epochs=1)
    assert jobs.run(tmp_path / "saved", max_epochs=1).work == unsaved.work


@pytest.mark.parametrize(
    ("data", "first", "then"),
    [
        ("indexed", DDP, {}),
        ("plain", DDP, {"batch_size": 4}),
        ("plain", {}, DDP),
        ("plain", {"batch_size": 5}, {"batch_size": 2}),
        ("plain", {"model": "Sharded", "devices": 2}, {"model": "Sharded", "devices": 1}),
        ("plain", {"model": "Sharded", "devices": 1}, {"model": "Sharded", "devices": 2}),
    ],
)
def test_other_ranks_or_batches_take_the_rest_of_the_epoch(jobs, tmp_path, data, first, then):
    options = {"data": data, "batch_size": 2, "max_epochs": 1, "all_ranks": True}
    parts = [jobs.run(tmp_path, **options | first, max_steps=2)]
    stopped = waypost.load(tmp_path / "run")["model"]
    parts.append(jobs.run(tmp_path, **options | then))
    samples = [index for part in parts for batch in part.of("batch") for index in batch[4][0]]
    assert sorted(samples) == list(range(20))
    assert parts[1].of("validation")
    assert parts[1].of("first weights")[0][1] == stopped["net.3.bias"].tolist()


@pytest.mark.parametrize(("batch", "options"), [(7, {"workers": 1}), (10, {})])
def test_sigterm_saves_the_step_in_progress_and_exits(jobs, tmp_path, batch, options):
    stopped = jobs.run(tmp_path, 143, run={}, terminate_in=batch, **options)
    straight = jobs.straight(tmp_path, **options)
    assert steps_saved(tmp_path) == [batch]
    assert stopped.work + jobs.run(tmp_path, **options).work == straight.work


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
    [
        pytest.param({}, id="max_epochs"),
        pytest.param({"max_steps": 7}, id="max_steps"),
        pytest.param({"extra": "early stop", "max_epochs": 9}, id="patience"),
        pytest.param({"extra": "threshold"}, id="threshold"),
        pytest.param({"extra": "average"}, id="weight averaging"),
        pytest.param({"model": "Tuned", "extra": "swa"}, id="swa"),
        pytest.param({"extra": "pruning"}, id="pruning"),
    ],
)
def test_a_finished_fit_trains_no_further_and_has_its_metrics(jobs, tmp_path, options):
    first = jobs.run(tmp_path, **options)
    again = jobs.run(tmp_path, **options)
    assert again.of("batch", "validation", "metrics", "weights") == first.of("metrics", "weights")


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


@pytest.mark.parametrize(
    ("folds", "words"),
    [
        ([0, 0], "nothing is trained"),
        ([0, 1], "another fold, give it its own folder."),
        ([3, 4], "with other data."),
        ([0, 2], "with other optimizer settings."),
    ],
)
def test_a_second_fit_in_one_folder_is_refused_unless_it_is_the_same(jobs, tmp_path, folds, words):
    outcome = jobs.run(tmp_path, 0 if folds == [0, 0] else 1, folds=folds)
    assert words in outcome.output
    assert steps_saved(tmp_path) == [2]


@pytest.mark.parametrize(
    ("first", "then"), [({"fresh": "data"},) * 2, ({}, {"rename": {"model/*": "model/*"}})]
)
def test_start_hooks_do_not_undo_a_resume_with_fresh_or_rename(jobs, tmp_path, first, then):
    options = {"model": "Hooked", "data": "plain"}
    killed = jobs.killed(tmp_path, 7, run={"every_steps": 1} | first, **options)
    resumed = jobs.run(tmp_path, run=then, **options)
    assert killed.work[:-1] + resumed.work == jobs.straight(tmp_path, **options).work


def test_a_training_average_covers_the_batches_before_a_resume(jobs, tmp_path):
    jobs.killed(tmp_path, 12)
    assert jobs.run(tmp_path).of("metrics") == jobs.straight(tmp_path).of("metrics")


def test_a_training_average_covers_all_ranks(jobs, tmp_path):
    jobs.killed(tmp_path, 7, **DDP)
    assert jobs.run(tmp_path, **DDP).of("metrics") == jobs.straight(tmp_path, **DDP).of("metrics")


@pytest.mark.parametrize(
    ("extra", "run", "steps"),
    [
        ("highest", {"keep_best": "distance", "keep_last": 1, "every_steps": 1}, [5, 16]),
        ("top two", {}, [5, 10, 16]),
        ("every four", {}, [4, 8, 12, 16]),
        ("every four", {"every_steps": 7}, [7, 14, 16]),
    ],
)
def test_the_run_follows_what_other_callbacks_were_told(jobs, tmp_path, extra, run, steps):
    jobs.run(tmp_path, extra=extra, run=run, max_epochs=4, max_steps=16)
    assert steps_saved(tmp_path) == steps


@pytest.mark.parametrize("extra", [None, "average"])
def test_ckpt_path_best_is_the_best_checkpoint(jobs, tmp_path, extra):
    best = jobs.run(tmp_path, extra=extra, run={"keep_best": "distance"}, validate_best=True)
    assert best.of("weights") == jobs.straight(tmp_path, extra=extra, max_epochs=2).of("weights")


def test_a_model_checkpoint_stays_the_trainers_checkpoint_callback(jobs, tmp_path):
    [(_, path)] = jobs.run(tmp_path, extra="top two").of("best path")
    assert path.endswith("step=10.ckpt")


def test_a_dataset_that_a_hook_replaces_is_refused_unless_named(jobs, tmp_path):
    options = {"data": "rotated", "extra": "swaps", RELOAD: 1}
    assert "replaced the dataset part" in jobs.run(tmp_path / "a", 1, **options).output
    jobs.run(tmp_path / "b", run={"inexact": "data"}, **options)


def test_an_optimizer_that_a_hook_replaces_is_refused_unless_named(jobs, tmp_path):
    assert "inexact=['optimizers']" in jobs.run(tmp_path, 1, model="Replacing").output
    assert jobs.run(tmp_path, model="Replacing", run={"inexact": ["optimizers"]}).of("weights")


def test_a_loader_with_a_state_dict_goes_on_from_epoch_to_epoch(jobs, tmp_path):
    batches = jobs.straight(tmp_path, data="counting").of("batch")
    assert [batch[4][0][0] for batch in batches] == list(range(1, 16))


def test_a_restart_trains_with_a_new_rate(jobs, tmp_path):
    jobs.killed(tmp_path, 2)
    resumed = jobs.run(tmp_path, lr=0.001)
    assert resumed.of("batch")[0][5] == pytest.approx(0.001 * 0.99**2)
    assert len([line for line in resumed.output.splitlines() if "0.001" in line]) == 1


def test_a_restart_trains_with_a_longer_schedule(jobs, tmp_path):
    jobs.killed(tmp_path, 7, model="OneCycle")
    rates = [batch[5] for batch in jobs.run(tmp_path, model="OneCycle", max_epochs=4).of("batch")]
    longer = jobs.straight(tmp_path, model="OneCycle", max_epochs=4).of("batch")
    assert rates == [batch[5] for batch in longer[7:]]


def test_a_trainer_that_is_not_where_the_data_is_stops_the_fit(jobs, tmp_path):
    output = jobs.run(tmp_path, 1, extra="meddler").output
    assert "it counts 3 batches, but has fetched 2" in output
    assert steps_saved(tmp_path) == [1]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"data": "own class"}, "data"),
        ({"data": "mined"}, "data"),
        ({"val_check_interval": "00:01:00:00", "model": "Tuned"}, "trainer/val_check_interval"),
    ],
)
def test_what_cannot_be_exact_is_refused_unless_named(jobs, tmp_path, options, name):
    refused = jobs.run(tmp_path, 1, **options)
    assert f'inexact="{name}"' in refused.output and not refused.work
    run = {"every_steps": 1, "inexact": name}
    jobs.killed(tmp_path, 7, run=run, **options)
    assert jobs.run(tmp_path, run=run, **options).of("batch")[0][3] == 7


@pytest.mark.parametrize(
    ("package", "missing"),
    [
        ("pytorch_lightning", ""),
        ("pytorch_lightning", "lightning"),
        ("lightning.pytorch", "pytorch_lightning"),
    ],
)
def test_both_names_of_lightning_resume(jobs, tmp_path, monkeypatch, package, missing):
    monkeypatch.setenv("LIGHTNING_PACKAGE", package)
    monkeypatch.setenv("MISSING_PACKAGE", missing)
    options = {"data": "plain", "extra": "accumulation"}
    with serving("lightning_jobs") as others:
        work = others.resumed_after_kills(tmp_path, [6], **options)
    assert work == jobs.straight(tmp_path, **options).work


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
        ({"release": "2.3.3"}, "lightning 2.3.3 is too old"),
        ({"unreachable": "FSDPStrategy"}, "Use ModelParallelStrategy"),
        ({"unreachable": "DeepSpeedStrategy"}, "Use ModelCheckpoint with it"),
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


@pytest.mark.parametrize("options", [{}, {"data": "plain", "accumulate_grad_batches": 2}, DDP])
def test_the_repeated_steps_prove_the_resume(jobs, tmp_path, options):
    resume = jobs.resume_after_a_late_kill(tmp_path, "run", **options)
    assert resume["verdict"] == "exact", resume
