"""``verify`` and ``diff`` cover every checkpoint file in another tool's folder."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator

import waypost
from command_support import command, report

TRAINER_FILES = [
    "model.safetensors",
    "config.json",
    "optimizer.pt",
    "rng_state.pth",
    "scheduler.pt",
    "trainer_state.json",
    "training_args.bin",
]
ACCELERATE_FILES = ["model.safetensors", "optimizer.bin", "random_states_0.pkl", "scheduler.bin"]


def new_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    for name in ("trainer", "again"):
        arguments = transformers.TrainingArguments(
            root / name, max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
        )
        transformers.Trainer(new_model(), arguments, train_dataset=rows).train()
    model, accelerator = new_model(), Accelerator(cpu=True)
    optimizer = torch.optim.Adam(model.parameters())
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.save_state(root / "accelerate")
    model.save_pretrained(root / "shards", max_shard_size=400)
    model.save_pretrained(root / "whole")
    return root


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved / "trainer/checkpoint-1", tmp_path / "copy")


def verdicts(folder, status=0):
    results = report("verify", folder, status=status)["results"]
    return {os.path.relpath(each["path"], folder): each["status"] for each in results}


def differences(a, b, *options):
    return [each["name"] for each in report("diff", a, b, *options, status=1)["differences"]]


@pytest.mark.parametrize(
    ("source", "names"), [("trainer/checkpoint-1", TRAINER_FILES), ("accelerate", ACCELERATE_FILES)]
)
def test_damage_to_any_file_fails_verify(saved, tmp_path, source, names):
    folder = shutil.copytree(saved / source, tmp_path / "copy")
    intact = verdicts(folder)
    assert intact.keys() >= set(names)
    for name in names:
        data = (folder / name).read_bytes()
        for harmed in (data[: len(data) // 2], b"", bytes(len(data))):
            (folder / name).write_bytes(harmed)
            assert verdicts(folder, 1) == intact | {name: "damaged"}
        (folder / name).write_bytes(data)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_folders_within_are_covered(copy):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=copy / "optimizer_0")
    waypost.save(copy / "ours", {"w": np.ones(2)})
    (copy / "loop").symlink_to(copy)
    assert verdicts(copy).keys() >= {"optimizer_0/.metadata", "ours"}
    (copy / "optimizer_0/.metadata").unlink()
    assert "damaged" in verdicts(copy, 1).values()


def test_what_is_not_checked_is_named(copy):
    (copy / "README.md").write_text("Trained on Monday.")
    assert report("verify", copy)["not_checked"] == ["README.md"]
    assert "README.md" in command("verify", copy).stdout
    (copy / "extra.pkl").write_bytes(b"\x1f\x8b" + bytes(30))
    assert verdicts(copy, 3)["extra.pkl"] == "unreadable"


@pytest.mark.parametrize("name", ["checkpoint.tar", "optimizer"])
def test_a_cut_off_file_fails_under_any_name(copy, name):
    shutil.copy(copy / "optimizer.pt", copy / name)
    (copy / "done").touch()
    assert verdicts(copy)[name] == "ok"
    os.truncate(copy / name, 900)
    assert [each for each, status in verdicts(copy, 1).items() if status != "ok"] == [name]


def test_json_lines_are_no_damage_unless_cut_off(copy):
    lines = '{"loss": 1}\n{"loss": NaN}\n'
    (copy / "log.json").write_text(lines)
    assert verdicts(copy)["log.json"] == "ok"
    (copy / "log.json").write_text(lines[:-3])
    assert verdicts(copy, 1)["log.json"] == "damaged"


def test_json_is_read_as_python_writes_it(copy):
    values = [float("nan"), -float("inf"), 10**30, {"\0": '\ud800\U0001f600"\\'}]
    (copy / "odd.json").write_text(json.dumps(values))
    assert verdicts(copy)["odd.json"] == "ok"


def test_shards_count_as_their_model(saved, tmp_path):
    assert [name for name in verdicts(saved / "shards") if "safetensors" in name] == [
        "model.safetensors.index.json"
    ]
    command("diff", saved / "shards", saved / "whole")
    folder = shutil.copytree(saved / "shards", tmp_path / "copy")
    (folder / "model.safetensors.index.json").unlink()
    assert verdicts(folder, 1)["."] == "damaged"


def test_equal_runs_in_two_places_are_identical(saved):
    command("diff", saved / "trainer/checkpoint-1", saved / "again/checkpoint-1")
    command("diff", saved / "trainer", saved / "again")


def test_other_state_fails_diff(saved, copy):
    original = saved / "trainer/checkpoint-1"
    optimizer = torch.load(copy / "optimizer.pt")
    optimizer["state"][0]["exp_avg"] += 1
    torch.save(optimizer, copy / "optimizer.pt")
    progress = json.loads((copy / "trainer_state.json").read_text())
    (copy / "trainer_state.json").write_text(json.dumps(progress | {"global_step": 2}))
    (copy / "scheduler.pt").unlink()
    moment = "optimizer.pt/state/0/exp_avg"
    assert differences(original, copy) == [moment, "scheduler.pt", "trainer_state.json/global_step"]
    assert differences(original, copy, "--only", "optimizer.pt") == [moment]
    assert "optimizer.pt" in report("diff", original, copy / "model.safetensors")["not_compared"]
    os.truncate(copy / "optimizer.pt", 100)
    assert "truncated" in command("diff", original, copy, status=1).stderr
