"""Checkpoints that the first release wrote stay readable, and resume to the same bits."""

import hashlib
import json
import shutil
import struct
import types
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

import golden_states as golden
import waypost
from command_support import command, report
from waypost.torch import DataLoader

V1 = Path(__file__).resolve().parents[1] / "data" / "golden" / "v1"
V1_SHA256 = "8dce5850cdfdd69678bf101e46d1fa0cb08d561f8e318f936f20f5b0af6857f5"


def exactly(value):
    """A form in which values are equal only if their types, layouts and bits are."""
    if isinstance(value, torch.Tensor) and value.is_sparse:
        facts = exactly(value.to_dense()), value.layout
    elif isinstance(value, torch.Tensor):
        data = value.detach().contiguous().view(torch.uint8).tolist()
        facts = value.dtype, value.shape, value.stride(), data
    elif isinstance(value, np.ndarray | np.generic):
        facts = value.dtype, value.shape, value.tobytes()
    elif isinstance(value, dict):
        facts = exactly([*map(list, value.items())]), getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | deque):
        facts = [*map(exactly, value)], getattr(value, "maxlen", None)
    elif isinstance(value, types.SimpleNamespace):
        facts = exactly(vars(value))
    else:
        facts = struct.pack("d", value) if isinstance(value, float) else value
    return type(value), facts


def test_the_files_are_those_that_were_released():
    digest = hashlib.sha256()
    for path in sorted(path for path in V1.rglob("*") if path.is_file()):
        digest.update(path.relative_to(V1).as_posix().encode() + path.read_bytes())
    assert digest.hexdigest() == V1_SHA256


@pytest.mark.parametrize("run", ["kinds", "training", "sharded"])
def test_every_byte_verifies(run):
    command("verify", V1 / run)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_kind_comes_back_with_its_type_and_bits():
    loaded, expected = waypost.load(V1 / "kinds"), golden.every_kind() | {"config": {"width": 3}}
    assert list(loaded) == list(expected)
    for name, value in expected.items():
        assert exactly(loaded[name]) == exactly(value), name
    assert loaded["tied"][0] is loaded["tied"][1]


def test_colliding_paths_keep_their_names():
    names = ["names/0~2", "names/0", "names/a/b~2", "names/a/b", "__metadata__~2"]
    with waypost.open(V1 / "kinds") as reader:
        assert [reader[name].numpy().item() for name in names] == [1, 2, 3, 4, 5]


def test_the_history_has_its_parent_notes_and_rules():
    first, second = report("ls", V1 / "kinds")["checkpoints"]
    assert (first["step"], first["pinned"], first["parent_commit"]) == (1, True, 0)
    assert first["metrics"] == {"loss": 0.5, "accuracy": 0.75}
    assert (second["step"], second["pinned"], second["parent_commit"]) == (2, False, 1)
    assert "last 2" in second["reason"]
    assert waypost.load(V1 / "kinds", step=1)["first"].tolist() == [0, 1]


def test_training_resumes_to_the_bits_of_a_plain_loop(tmp_path):
    plain = golden.training_state(1)
    for indices in json.loads((V1 / "batches.json").read_text()):
        golden.training_step(plain, golden.SAMPLES[indices])

    loader = DataLoader(golden.SAMPLES, golden.BATCH_SIZE, shuffle=True, seed=5)
    state = golden.training_state(99) | {"data": loader}
    with waypost.Run(shutil.copytree(V1 / "training", tmp_path / "run"), state) as run:
        assert run.step == golden.SAVED_STEP
        for _ in range(loader.epoch, golden.EPOCHS):
            for batch in loader:
                golden.training_step(state, batch)
                run.advance()
    for name in ("model", "optimizer", "scheduler"):
        assert exactly(state[name].state_dict()) == exactly(plain[name].state_dict())


@pytest.mark.parametrize("rank", [0, 1])
def test_shards_join_and_each_rank_keeps_its_own(rank):
    expected = {"rows": golden.WHOLE, "columns": -golden.WHOLE, "same": torch.arange(4)}
    expected |= {"own": torch.full((2,), rank), "label": f"rank {rank}"}
    assert exactly(waypost.load(V1 / "sharded", rank=rank)) == exactly(expected)
    assert waypost.checkpoints(V1 / "sharded")[0].world_size == 2
