"""Hugging Face Trainer jobs that are killed and resumed. An epoch has five batches."""

import re
import shutil
from pathlib import Path

import pytest
from trainer_server import serving

import waypost

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "train_transformers.py"

SHARDINGS = {
    "fsdp": {
        "fsdp": True,
        "fsdp_config": {"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]},
    },
    "DistributedConfig": {"model": "fsdp_size"},
}


@pytest.fixture(scope="module")
def jobs():
    with serving("transformers_jobs") as jobs:
        yield jobs


def steps_saved(folder):
    return [checkpoint.step for checkpoint in waypost.checkpoints(folder / "waypost")]


def samples_in(outcome):
    return [index for batch in outcome.of("batch") for index in batch[2]]


@pytest.mark.parametrize(
    ("kills", "options"),
    [
        pytest.param([7], {}, id="mid-epoch"),
        pytest.param([10], {}, id="last batch"),
        pytest.param([2, 3], {"gradient_accumulation_steps": 2}, id="accumulation"),
        pytest.param([4], {"eval_strategy": "steps", "eval_steps": 2}, id="evaluation by steps"),
        pytest.param([5, 7], {"model": "lora"}, id="lora"),
        pytest.param([7], {"model": "plain", "dataloader_num_workers": 1}, id="plain module"),
        pytest.param([7], {"train_sampling_strategy": "group_by_length"}, id="sampler"),
        pytest.param([16], {"patience": 2, "num_train_epochs": 9}, id="early stopping"),
        pytest.param(
            [10, 12],
            {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
            | {"num_train_epochs": 4},
            id="plateau",
        ),
        pytest.param(
            [3, 5],
            {"data": "stream", "max_steps": 8, "gradient_accumulation_steps": 2},
            id="unknown length",
        ),
        pytest.param([7], {"trainer": "OwnLoader"}, id="own loader"),
        pytest.param([7], {"data": "masked"}, id="a collator with a seed"),
        pytest.param([7], {"trainer": "OwnBatches"}, id="own batches"),
        pytest.param([4, 6], {"callbacks": ["ShortEpochs"]}, id="epochs cut short"),
        pytest.param(
            [5, 7], {"callbacks": ["SetsUp"], "eval_on_start": True}, id="work at the start"
        ),
        pytest.param([5, 7], {"callbacks": ["Averages"]}, id="a callback with state"),
        pytest.param([7], {"callbacks": ["DrawsFromAGlobal"]}, id="a generator in a global"),
        pytest.param(
            [7],
            {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
            id="persistent workers",
        ),
        pytest.param([7], {"callbacks": ["Saved"]}, id="on_save draws"),
        pytest.param([3, 4], {"model": "plain", "ddp_backend": "gloo"}, id="two ranks"),
        pytest.param(
            [1],
            {"ranks": 3, "ddp_backend": "gloo", "ddp_find_unused_parameters": False}
            | {"max_steps": 3, "eval_strategy": "no"},
            id="three ranks with regrouped buckets",
        ),
    ],
)
def test_a_killed_trainer_resumes_exactly(jobs, tmp_path, kills, options):
    straight = jobs.straight(tmp_path, **options)
    assert jobs.resumed_after_kills(tmp_path, kills, **options) == straight.work
    assert straight.warnings == []


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_sharded_model_resumes_exactly_and_on_other_ranks(jobs, tmp_path, sharding):
    options = {"ddp_backend": "gloo", "max_steps": 4, "eval_steps": 2, "eval_strategy": "steps"}
    options |= {"callbacks": ["Weights"], "data": "fixed", **SHARDINGS[sharding]}
    two = options | {"ranks": 2, "per_device_train_batch_size": 3}
    straight = jobs.straight(tmp_path, **two)
    assert straight.of("types") == [["types", ["DTensor"]]]
    killed = jobs.killed(tmp_path / "two", 2, **two)
    shutil.copytree(tmp_path / "two", tmp_path / "three")
    assert killed.work[:-1] + jobs.run(tmp_path / "two", **two).work == straight.work

    three = jobs.run(tmp_path / "three", **options, ranks=3, per_device_train_batch_size=2)
    assert three.of("types") == straight.of("types")
    assert three.of("weights at")[0] == straight.of("weights at")[1]
    assert sorted(three.of("batch")[0][2]) == sorted(straight.of("batch")[2][2])


@pytest.mark.parametrize("data", ["indexed", "stream"])
def test_tensor_parallel_ranks_take_the_same_batches_and_resume(jobs, tmp_path, data):
    options = {"model": "tp_size", "data": data, "ddp_backend": "gloo", "max_steps": 4}
    options["accelerator_config"] = {"dispatch_batches": False}
    straight = jobs.straight(tmp_path, **options)
    assert "DTensor" in straight.of("types")[0][1]
    assert all(samples[:4] == samples[4:] for _, _, samples, *_ in straight.of("batch"))
    assert jobs.resumed_after_kills(tmp_path, [2], **options) == straight.work


def test_a_run_that_a_callback_stopped_in_mid_epoch_goes_on_exactly(jobs, tmp_path):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"run": {}, "save_strategy": "epoch", "load_best_model_at_end": True, **sizes}
    paused = jobs.run(tmp_path, callbacks=["Pauses"], **options)
    assert paused.of("best")[0][1].endswith("step-7")
    ended, straight = jobs.run(tmp_path, **options), jobs.straight(tmp_path, **sizes)
    assert paused.of("batch") + ended.of("batch") == straight.of("batch")
    assert ended.of("log") == straight.of("log")


def test_a_resume_loads_no_used_sample_and_keeps_the_log(jobs, tmp_path):
    straight = jobs.straight(tmp_path)
    jobs.killed(tmp_path, 8)
    resumed = jobs.run(tmp_path)
    assert resumed.of("loaded") == straight.of("loaded")[8 * 4 :]
    assert resumed.of("log") == straight.of("log")
    assert resumed.warnings == [] and "missing keys" not in resumed.output


@pytest.mark.parametrize("data", ["indexed", "stream"])
def test_the_logged_loss_and_epoch_are_those_of_the_unbroken_run(jobs, tmp_path, data):
    options = {"data": data, "logging_steps": 4, "max_steps": 9}
    jobs.killed(tmp_path, 7, **options)
    assert jobs.run(tmp_path, **options).of("log") == jobs.straight(tmp_path, **options).of("log")


def test_each_epoch_has_all_the_samples_in_a_new_order(jobs, tmp_path):
    samples = samples_in(jobs.straight(tmp_path))
    epochs = [samples[:20], samples[20:40], samples[40:]]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("dispatch", [None, False])
def test_ranks_share_an_iterable_dataset_and_resume_in_it(jobs, tmp_path, dispatch):
    options = {"model": "plain", "data": "stream", "max_steps": 5, "ddp_backend": "gloo"}
    options["accelerator_config"] = {"dispatch_batches": dispatch}
    straight = jobs.straight(tmp_path, **options)
    first_pass = [index for batch in straight.of("batch")[:3] for index in batch[2]]
    assert sorted(first_pass) == list(range(20))
    assert jobs.resumed_after_kills(tmp_path, [2], **options) == straight.work


def test_sigterm_saves_the_step_in_progress_and_exits(jobs, tmp_path):
    stopped = jobs.run(tmp_path, 143, run={}, terminate_in=10)
    assert steps_saved(tmp_path) == [10]
    assert stopped.work + jobs.run(tmp_path).work == jobs.straight(tmp_path).work


def test_the_best_evaluation_is_saved_and_kept_with_its_metrics(jobs, tmp_path):
    jobs.killed(tmp_path, 12, run={"every_steps": 4, "keep_last": 1, "keep_best": "eval_distance"})
    best, newest = waypost.checkpoints(tmp_path / "waypost")
    assert (best.step, best.metrics["eval_distance"], newest.step) == (10, 0, 12)
    assert "loss" in newest.metrics and "eval_loss" not in newest.metrics


def test_lora_stores_the_base_weights_once_even_over_a_restart(jobs, tmp_path):
    jobs.killed(tmp_path, 6, model="lora", run={"every_steps": 3})
    jobs.run(tmp_path, model="lora", run={"every_steps": 3})
    assert steps_saved(tmp_path) == [3, 6, 9, 12, 15]
    with waypost.open(tmp_path / "waypost") as newest:
        base = newest["model/base_model.model.transformer.wte.weight"].nbytes
    files = [path.stat() for path in tmp_path.glob("waypost/*/*")]
    on_disk = sum({file.st_ino: file.st_size for file in files}.values())
    as_copies = sum(file.st_size for file in files)
    assert base < on_disk < as_copies / 5 * 1.25


@pytest.mark.parametrize("options", [{"max_steps": 7}, {"patience": 1, "num_train_epochs": 9}])
def test_a_finished_run_trains_no_further(jobs, tmp_path, options):
    first = jobs.run(tmp_path, run={}, **options)
    again = jobs.run(tmp_path, **options)
    assert again.work == first.of("weights")
    assert "nothing is trained" in again.output and "nothing is trained" not in first.output


@pytest.mark.parametrize(("folds", "status"), [([0, 0], 0), ([0, 1], 1)])
def test_a_second_job_in_one_folder_is_refused_unless_it_is_the_same(jobs, tmp_path, folds, status):
    output = jobs.run(tmp_path, status, folds=folds).output
    assert ("with other data." if status else "nothing is trained") in output


def test_ranks_that_share_no_folder_resume_and_load_the_best_model(jobs, tmp_path):
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "ddp_backend": "gloo"}
    options |= {"per_device_train_batch_size": 2, "callbacks": ["Weights"]}
    options["run"] = {"shared": False, "background": False}
    killed = jobs.killed(tmp_path, 12, **options)
    best = {step: weights for _, step, weights in killed.of("weights at")}[10]
    assert jobs.run(tmp_path, **options).of("weights") == [["weights", best]]


def test_the_best_model_is_loaded_at_the_end_and_the_last_is_kept(jobs, tmp_path):
    options = {"save_strategy": "epoch", "save_total_limit": 1, "load_best_model_at_end": True}
    options |= {"run": {}, "callbacks": ["Weights"]}
    best = {
        step: weights for _, step, weights in jobs.killed(tmp_path, 12, **options).of("weights at")
    }[10]
    for _ in ("resumed", "finished"):
        ended = jobs.run(tmp_path, **options)
        assert ended.of("weights") == [["weights", best]]
        assert ended.of("best")[0][1].endswith("step-10")
    assert steps_saved(tmp_path) == [10, 15] and not list(tmp_path.glob("checkpoint-*"))
    assert jobs.run(tmp_path).work == jobs.straight(tmp_path).of("weights")


@pytest.mark.parametrize(
    ("options", "saved", "kept"),
    [
        ({"save_strategy": "steps", "save_steps": 4}, [4, 8, 12, 15], [4, 8, 12, 15]),
        (
            {"save_strategy": "steps", "save_steps": 0.4, "save_total_limit": 2},
            [6, 12, 15],
            [12, 15],
        ),
        (
            {"save_strategy": "steps", "save_steps": 6, "run": {"every_steps": 7}},
            [6, 7, 12, 14, 15],
            None,
        ),
        ({"save_strategy": "epoch", "data": "stream", "max_steps": 12}, [5, 10, 12], None),
        ({"save_strategy": "best", "metric_for_best_model": "distance"}, [5, 10, 15], None),
        (
            {"save_strategy": "steps", "save_steps": 4, "callbacks": ["Saved", "StopsAtASave"]},
            [4],
            None,
        ),
    ],
)
def test_the_trainers_own_arguments_decide_what_is_saved(jobs, tmp_path, options, saved, kept):
    defaults = {"run": {}, "callbacks": ["Saved"], "metric_for_best_model": None}
    outcome = jobs.run(tmp_path, **defaults | options)
    assert outcome.of("saved") == [["saved", step, step] for step in saved]
    assert steps_saved(tmp_path) == (kept or saved) and not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("name", ["eval_distance", "distance"])
def test_keep_best_follows_greater_is_better(jobs, tmp_path, name):
    run = {"keep_last": 1, "keep_best": name}
    jobs.run(tmp_path, run=run, greater_is_better=True, max_steps=12)
    assert steps_saved(tmp_path) == [5, 12]


@pytest.mark.parametrize(
    ("step", "options"),
    [
        pytest.param(7, {}, id="mid-epoch"),
        pytest.param(3, {"gradient_accumulation_steps": 2}, id="end of an epoch"),
        pytest.param(4, {"ddp_backend": "gloo", "per_device_train_batch_size": 2}, id="two ranks"),
    ],
)
def test_a_run_is_taken_over_from_the_trainers_own_checkpoint(jobs, tmp_path, step, options):
    options = {"model": "no dropout", "data": "fixed", **options}
    stock = jobs.run(tmp_path, trainer="Stock", save_strategy="steps", save_steps=step, **options)
    for later in tmp_path.glob("checkpoint-*"):
        if later.name != f"checkpoint-{step}":
            (later / "trainer_state.json").unlink()  # as a kill in mid-save leaves it
    killed = jobs.killed(tmp_path, step + 1, resume_from=True, **options)
    ended = jobs.run(tmp_path, resume_from=True, **options)
    batches = killed.of("batch")[:-1] + ended.of("batch")
    wanted = [batch for batch in stock.of("batch") if batch[1] >= step]
    assert [(*batch[:2], set(batch[2]), batch[3]) for batch in batches] == [
        (*batch[:2], set(batch[2]), batch[3]) for batch in wanted
    ]
    # Ranks divide each global batch in another way than accelerate does.
    assert ended.of("weights") == stock.of("weights") or "ddp_backend" in options


def test_the_best_model_may_be_from_before_a_takeover(jobs, tmp_path):
    options = {"save_strategy": "epoch", "load_best_model_at_end": True, "model": "lora"}
    stock = jobs.run(tmp_path, trainer="Stock", **options)
    ours = jobs.run(tmp_path, resume_from="checkpoint-15", num_train_epochs=4, **options)
    assert [batch[1] for batch in ours.of("batch")] == list(range(15, 20))
    assert ours.of("weights") == stock.of("weights")


def test_a_checkpoint_without_an_optimizer_is_taken_over_only_if_accepted(jobs, tmp_path):
    jobs.run(tmp_path, trainer="Stock", save_strategy="epoch", save_only_model=True, max_steps=5)
    assert '"inexact": "optimizer"' in jobs.run(tmp_path, 1, resume_from=True).output
    taken = jobs.run(tmp_path, resume_from=True, run={"inexact": "optimizer"}, max_steps=6)
    assert [batch[1] for batch in taken.of("batch")] == [5]


def test_resume_from_checkpoint_may_name_a_checkpoint_of_the_run(jobs, tmp_path):
    jobs.killed(tmp_path, 9, run={"every_steps": 4})
    first = str(waypost.checkpoints(tmp_path / "waypost")[0].path)
    again = jobs.run(tmp_path, resume_from=first)
    assert again.of("batch") == jobs.straight(tmp_path).of("batch")[4:]


@pytest.mark.parametrize(("size", "accumulation"), [(3, 1), (9, 1), (4, 3)])
def test_another_batch_size_completes_the_same_epochs(jobs, tmp_path, size, accumulation):
    jobs.killed(tmp_path, 7)
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    refused = jobs.run(tmp_path, 1, **options)
    steps = int(re.search(r"set max_steps=(\d+)", refused.output)[1])
    resumed = jobs.run(tmp_path, max_steps=steps, **options)
    assert samples_in(resumed) == samples_in(jobs.straight(tmp_path))[7 * 4 :]


def test_ignore_data_skip_starts_the_epoch_again_if_accepted(jobs, tmp_path):
    options = {"ignore_data_skip": True, "run": {"every_steps": 1, "inexact": "data"}}
    jobs.killed(tmp_path, 7, **options)
    resumed = jobs.run(tmp_path, max_steps=12, **options)
    assert samples_in(resumed) == samples_in(jobs.straight(tmp_path))[20:40]


@pytest.mark.parametrize("options", [{"trainer": "LosesABatch"}, {"callbacks": ["SkipsAStep"]}])
def test_a_trainer_that_loses_its_place_is_stopped_before_it_saves(jobs, tmp_path, options):
    assert "The trainer and Waypost disagree" in jobs.run(tmp_path, 1, **options).output
    assert steps_saved(tmp_path)[-1] <= 2


def test_a_trainer_that_resumes_in_another_place_is_stopped(jobs, tmp_path):
    jobs.killed(tmp_path, 7)
    stopped = jobs.run(tmp_path, 1, trainer="StartsTheEpochAgain")
    assert "it is at epoch 1.2, but its data is at 1.6" in stopped.output
    assert steps_saved(tmp_path) == [7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": {"keep_lats": 1}}, "keep_lats is not an option"),
        ({"ignore_data_skip": True}, "with ignore_data_skip"),
        ({"model": "split"}, "with tensor parallelism"),
        ({"model": "deepspeed"}, "with DeepSpeed"),
        ({"resume_from": "checkpoint-5"}, "checkpoint-5"),
    ],
)
def test_what_could_not_be_resumed_is_refused_before_training(jobs, tmp_path, options, message):
    refused = jobs.run(tmp_path, 1, **options)
    assert message in refused.output and not refused.work


def test_the_example_fine_tunes_the_whole_pretrained_model(jobs, tmp_path):
    jobs.run(tmp_path, script=[str(EXAMPLE), "tuned", "--steps", "2"])
    assert steps_saved(tmp_path / "tuned") == [2]
    assert (tmp_path / "tuned" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "options", [{"eval_strategy": "steps", "eval_steps": 3}, {"gradient_accumulation_steps": 2}]
)
def test_the_repeated_steps_prove_the_resume(jobs, tmp_path, options):
    resume = jobs.resume_after_a_late_kill(tmp_path, "waypost", **options)
    assert resume["verdict"] == "exact", resume
