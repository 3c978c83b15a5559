"""Real jobs on several ranks resume exactly, and move to another number of ranks."""

import logging
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import rank_training
import waypost
from rank_support import on_ranks, outcomes
from rank_training import train, train_without_waypost

pytestmark = pytest.mark.slow
STEPS = 7


def stop_and_go(rank, folder, style, **options):
    """Each leg builds its model anew. They end after one step, at an epoch's end and inside one."""
    legs = [train(rank, folder, style, steps, **options) for steps in (1, 4, 5, STEPS)]
    return train_without_waypost(rank, style, STEPS), legs


@pytest.mark.parametrize(
    ("style", "size", "options"),
    [
        ("ddp", 2, {}),
        ("ddp", 3, {}),
        ("ddp-views", 4, {"overlap": True}),
        ("ddp-unused", 3, {"background": False}),
        pytest.param("ddp-odd", 3, {}, id="hooks, sparse gradients and an unlisted wrapper"),
        ("zero", 3, {}),
        ("fsdp", 3, {"overlap": True}),
        ("hsdp", 4, {}),
        ("fsdp-tp", 4, {}),
    ],
)
def test_a_resumed_job_equals_one_that_never_saved(tmp_path, style, size, options):
    for expected, legs in on_ranks(size, stop_and_go, tmp_path, style, **options):
        assert [leg["start"] for leg in legs] == [0, 1, 4, 5]
        assert [batch for leg in legs for batch in leg["seen"]] == expected["seen"]
        assert legs[-1]["final"] == expected["final"]
        assert legs[-1]["warnings"] == []


def test_ddp_whose_buckets_cannot_be_replayed_is_refused_unless_named(tmp_path):
    for error in outcomes(3, train, tmp_path, "ddp-static", 1):
        assert isinstance(error, waypost.UsageError)
        assert "find_unused_parameters=True" in str(error)
        assert "inexact=['model/gradient_order']" in str(error)
    assert waypost.checkpoints(tmp_path) == []
    for _, legs in on_ranks(3, stop_and_go, tmp_path, "ddp-static", inexact="model/gradient_order"):
        assert [leg["start"] for leg in legs] == [0, 1, 4, 5]


def wrap_late(rank, folder):
    model = torch.nn.Linear(2, 2)
    with waypost.Run(folder, {"model": model}, every_steps=1) as run:
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        wrapper(torch.ones(2)).sum().backward()
        run.advance()


def test_ddp_that_is_made_after_the_run_opened_is_refused_at_the_first_save(tmp_path):
    for error in outcomes(3, wrap_late, tmp_path):
        assert "was made after the run opened" in str(error)
    assert [each.step for each in waypost.checkpoints(tmp_path)] == [1]


def test_an_evaluation_before_the_save_does_not_hide_fsdp_parameter_names(tmp_path):
    saved = on_ranks(2, train, tmp_path, "fsdp", 3, evaluate=True)
    with waypost.open(waypost.checkpoints(tmp_path)[0].path) as stored:
        assert set(stored) == set(saved[0]["final"])


def test_zero_on_another_number_of_ranks_is_refused(tmp_path):
    on_ranks(3, train, tmp_path, "zero", 2)
    for error in outcomes(2, train, tmp_path, "zero", 4):
        assert isinstance(error, waypost.MismatchError)
        assert "split over 3 ranks" in str(error)


@pytest.fixture(scope="module")
def saved_by_four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    saved = on_ranks(4, train, folder, "fsdp", 3)
    return folder, saved, on_ranks(4, train_without_waypost, "fsdp", STEPS)


def global_batches(results):
    steps = zip(*(result["seen"] for result in results), strict=True)
    return [[index for turn in zip(*step, strict=True) for index in turn] for step in steps]


def train_and_listen(rank, *arguments):
    messages = []
    logging.getLogger("waypost").addFilter(lambda record: messages.append(record.getMessage()))
    return train(rank, *arguments) | {"log": "\n".join(messages)}


@pytest.mark.parametrize(("style", "size"), [("plain", 1), ("fsdp", 3), ("ddp", 2), ("hsdp", 6)])
def test_uneven_shards_resume_on_another_number_of_ranks(tmp_path, saved_by_four, style, size):
    folder, saved, uninterrupted = saved_by_four
    shutil.copytree(folder, tmp_path / "run")
    results = on_ranks(size, train_and_listen, tmp_path / "run", style, STEPS)
    for rank, result in enumerate(results):
        assert result["resumed"] == saved[rank % 4]["final"]
    assert global_batches(results) == global_batches(uninterrupted)[3:]
    assert f"saved by 4 ranks and is restored by {size}" in results[0]["log"]


def test_convert_and_load_join_the_shards(tmp_path, saved_by_four):
    folder, saved, _ = saved_by_four
    subprocess.run(["waypost", "verify", folder], check=True)
    subprocess.run(["waypost", "convert", folder, tmp_path / "whole.safetensors"], check=True)
    joined = load_file(tmp_path / "whole.safetensors")
    assert {name: joined[name].tobytes() for name in saved[0]["final"]} == saved[0]["final"]
    model = rank_training.Net(norm=True)
    waypost.load_into(model, folder, subtree="model")
    assert model.up.weight.detach().numpy().tobytes() == saved[0]["final"]["model/up.weight"]


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def large_table(rank, folder, saving):
    whole = torch.arange(12 << 20, dtype=torch.int32).view(-1, 1024)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    mine = whole.chunk(mesh.size())[rank]
    state = {"table": DTensor.from_local(mine.clone() * saving, mesh, [Shard(0)])}
    before = bytes_read()
    with waypost.Run(folder, state) as run:
        share = (bytes_read() - before) / whole.nbytes
        if saving:
            run.advance()
    assert torch.equal(state["table"].to_local(), mine)
    return share


def test_a_rank_reads_only_the_slices_that_it_needs(tmp_path):
    on_ranks(4, large_table, tmp_path, saving=True)
    for size in (3, 6):
        for share in on_ranks(size, large_table, tmp_path, saving=False):
            assert share == pytest.approx(1 / size, abs=0.05)


def change_placements(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(5 * 7.0).view(5, 7)
    layouts = [
        [Shard(0), Shard(1)],
        [Shard(1), Shard(1)],
        [Replicate(), Shard(0)],
        [Replicate(), Replicate()],
        [Shard(0), Shard(0)],
    ]
    for step, layout in enumerate(layouts):
        state = {"table": distribute_tensor(torch.zeros(5, 7), mesh, layout)}
        with waypost.Run(folder, state) as run:
            assert torch.equal(state["table"].full_tensor(), whole * step)
            state["table"] = distribute_tensor(whole * (step + 1), mesh, layout)
            run.advance()
    with pytest.raises(waypost.UsageError, match="Redistribute"):
        waypost.Run(folder / "sums", {"sum": DTensor.from_local(whole, mesh, [Partial()] * 2)})


def test_a_tensor_moves_between_any_placements(tmp_path):
    on_ranks(4, change_placements, tmp_path)


def same_name_on_two_meshes(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    whole = torch.arange(5.0) + 10 * (rank // 2)
    for scale in (1, 0):
        state = {
            name: distribute_tensor(whole * scale, mesh, [placement])
            for name, placement in [("sharded", Shard(0)), ("replicated", Replicate())]
        }
        with waypost.Run(folder, state) as run:
            run.advance()
        assert all(torch.equal(tensor.full_tensor(), whole) for tensor in state.values())


def test_meshes_that_use_one_name_each_get_their_own_tensor_back(tmp_path):
    on_ranks(4, same_name_on_two_meshes, tmp_path)
    assert waypost.load(tmp_path)["sharded"].tolist() == [0, 1, 2, 3, 4]


def test_torchrun_restarts_a_job_that_lost_a_rank_and_it_ends_the_same(tmp_path):
    launch = "-m torch.distributed.run --nproc-per-node=3 --max-restarts=1 --local-addr=127.0.0.1"
    meet = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    job = subprocess.run(
        [sys.executable, *launch.split(), *meet.split(), rank_training.__file__, tmp_path, "9"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    for rank, expected in enumerate(on_ranks(3, train_without_waypost, "ddp", 9)):
        result = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert result["start"] in (2, 4)
        assert result["final"] == expected["final"]
