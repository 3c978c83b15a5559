"""Hugging Face Trainer jobs that are killed and resumed. An epoch has five batches."""

from pathlib import Path

import pytest
from trainer_server import serving

import waypost

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "train_transformers.py"


@pytest.fixture(scope="module")
def jobs():
    with serving("transformers_jobs") as jobs:
        yield jobs


def steps_saved(folder):
    return [checkpoint.step for checkpoint in waypost.checkpoints(folder / "waypost")]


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


def test_a_resume_loads_no_used_sample_and_keeps_the_log(jobs, tmp_path):
    straight = jobs.straight(tmp_path)
    jobs.killed(tmp_path, 8)
    resumed = jobs.run(tmp_path)
    assert resumed.of("loaded") == straight.of("loaded")[8 * 4 :]
    assert resumed.of("log") == straight.of("log")
    assert resumed.warnings == [] and "missing keys" not in resumed.output


def test_each_epoch_has_all_the_samples_in_a_new_order(jobs, tmp_path):
    samples = [index for batch in jobs.straight(tmp_path).of("batch") for index in batch[2]]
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


def test_the_last_checkpoint_holds_the_last_weights_and_not_the_best(jobs, tmp_path):
    best = jobs.run(tmp_path, run={}, save_strategy="epoch", load_best_model_at_end=True)
    last = jobs.straight(tmp_path).of("weights")
    assert jobs.run(tmp_path).work == last != best.of("weights")


def test_a_loader_that_cannot_be_exact_is_reported(jobs, tmp_path):
    jobs.killed(tmp_path, 7, data="own")
    resumed = jobs.run(tmp_path, data="own")
    assert "Return a waypost.torch.DataLoader" in resumed.warnings[0]
    assert [batch[1] for batch in resumed.of("batch")] == list(range(7, 15))


def test_another_batch_size_is_reported(jobs, tmp_path):
    jobs.killed(tmp_path, 7)
    (warning,) = jobs.run(tmp_path, per_device_train_batch_size=2, max_steps=8).warnings
    assert "the batch size has changed" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": {"keep_lats": 1}}, "keep_lats is not an option"),
        ({"ignore_data_skip": True}, "with ignore_data_skip"),
        ({"model": "split"}, "with tensor parallelism"),
        ({"resume_from": "checkpoint-5"}, "resumes by itself"),
    ],
)
def test_what_could_not_be_resumed_is_refused_before_training(jobs, tmp_path, options, message):
    refused = jobs.run(tmp_path, 1, **options)
    assert message in refused.output and not refused.work


def test_the_example_fine_tunes_the_whole_pretrained_model(jobs, tmp_path):
    jobs.run(tmp_path, script=[str(EXAMPLE), "tuned", "--steps", "2"])
    assert steps_saved(tmp_path / "tuned") == [2]
    assert (tmp_path / "tuned" / "adapter_model.safetensors").exists()
