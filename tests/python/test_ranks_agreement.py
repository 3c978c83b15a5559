"""Ranks commit, save, fail and fall back together."""

import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

import waypost
from rank_support import on_ranks, outcomes

pytestmark = pytest.mark.slow


def steps_of(folder):
    return [checkpoint.step for checkpoint in waypost.checkpoints(folder)]


def new_state(rank, size=4):
    return {"weights": torch.zeros(size), "own": waypost.PerRank(torch.full((4,), float(rank)))}


def take_step(state, group=None):
    change = torch.ones(1)
    dist.all_reduce(change, group=group)
    state["weights"] += change
    state["own"].value += 100


def count_to(rank, folder, steps, before_advance=None, **options):
    state = new_state(rank)
    with waypost.Run(folder, state, **{"every_steps": 1} | options) as run:
        resumed = run.step, state["own"].value[0].item()
        while run.step < steps:
            take_step(state)
            if before_advance:
                before_advance(rank, run)
            run.advance()
    return resumed


class Trapped(torch.Tensor):
    """Is copied by a call into Python, once the ranks have agreed to save and before this one's
    part is written."""

    trap = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and cls.trap:
            cls.trap()
        return super().__torch_function__(function, types, args, kwargs)


def trapped_state(rank):
    return new_state(rank) | {"trap": waypost.PerRank(torch.zeros(2).as_subclass(Trapped))}


def finish_late(rank, folder):
    def wait_for_the_other_parts():
        while not list(folder.glob("*/part-00001*")):
            os.sched_yield()
        committed_early.extend(steps_of(folder) or ["nothing"])

    committed_early = []
    with waypost.Run(folder, trapped_state(rank), every_steps=1) as run:
        Trapped.trap = wait_for_the_other_parts if rank == 2 else None
        run.advance()
        Trapped.trap = None
        run.wait()
        return committed_early, steps_of(folder)


def test_the_commit_waits_for_the_last_rank(tmp_path):
    assert on_ranks(3, finish_late, tmp_path) == [([], [1]), ([], [1]), (["nothing"], [1])]


def die_in_the_second_save(rank, folder, victim, **options):
    state = trapped_state(rank)
    with waypost.Run(folder, state, timeout=45, **options) as run:
        run.save()
        run.wait()
        take_step(state)
        run.advance()
        Trapped.trap = (lambda: os.kill(os.getpid(), signal.SIGKILL)) if rank == victim else None
        run.save()
        run.wait()


@pytest.mark.parametrize(("victim", "background"), [(2, True), (1, False), (0, True)])
def test_a_rank_that_dies_before_its_part_is_named(tmp_path, victim, background):
    errors = outcomes(3, die_in_the_second_save, tmp_path, victim, background=background)
    assert errors.pop(victim) == -signal.SIGKILL
    for error in errors:
        assert isinstance(error, waypost.RankTimeoutError)
        assert f"rank {victim}" in str(error)
        assert "within 45s" not in str(error)
    assert steps_of(tmp_path) == [0]


def draw_after_a_save(rank, folder, seed):
    random.seed(seed + rank)
    np.random.seed(seed + rank)
    torch.manual_seed(seed + rank)
    norm = torch.nn.BatchNorm1d(3)
    norm(torch.randn(5, 3))
    state = {"norm": norm, "rng": np.random.default_rng(seed + rank), "seen": [seed] * (rank + 1)}
    with waypost.Run(folder, state) as run:
        if not run.restored:
            run.save()
    draws = random.random(), np.random.rand(), torch.rand(1).item(), state["rng"].random()
    return *draws, tuple(norm.running_mean.tolist()), tuple(state["seen"])


def test_each_rank_gets_its_own_generators_buffers_and_values_back(tmp_path):
    first = on_ranks(3, draw_after_a_save, tmp_path, seed=10)
    assert all(len(set(column)) == 3 for column in zip(*first, strict=True))
    assert on_ranks(3, draw_after_a_save, tmp_path, seed=20) == first


def save_ddp(rank, folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
    state = {"model": torch.nn.parallel.DistributedDataParallel(model)}
    with waypost.Run(folder, state) as run:
        run.save()
    return sorted(f"model/{name}" for name in model.state_dict())


def test_replicated_tensors_are_written_once_and_by_all_ranks(tmp_path):
    names = on_ranks(4, save_ddp, tmp_path)[0]
    files = [safe_open(path, "np").keys() for path in tmp_path.glob("*/*.safetensors")]
    assert sorted(name for file in files for name in file) == names
    assert [len(file) for file in files] == [4] * 4


def save_by_skewed_clocks(rank, folder):
    now = [1000.0 * rank]

    def tick(rank, run):
        now[0] += 1 + 3 * rank

    options = dict(every_steps=None, every=5, clock=lambda: now[0], background=False)
    return count_to(rank, folder, 14, tick, **options)


def test_ranks_with_skewed_clocks_save_at_the_same_steps(tmp_path):
    on_ranks(3, save_by_skewed_clocks, tmp_path)
    assert steps_of(tmp_path) == [6, 12, 14]


def signal_rank_one(rank, run):
    if (rank, run.step) == (1, 3):
        signal.raise_signal(signal.SIGTERM)


def test_a_signal_to_one_rank_saves_once_and_stops_all(tmp_path):
    for stop in outcomes(3, count_to, tmp_path, 50, signal_rank_one, every_steps=100):
        assert isinstance(stop, SystemExit)
        assert stop.code == 128 + signal.SIGTERM
    assert steps_of(tmp_path) == [5]
    assert on_ranks(3, count_to, tmp_path, 0) == [(5, 500 + rank) for rank in range(3)]


def footprint():
    with open("/proc/self/statm") as sizes:
        resident = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd"))


def save_back_to_back(rank, folder):
    state, marks = new_state(rank, 1 << 16), []
    with waypost.Run(folder, state, every_steps=1, keep_last=2) as run:
        for step in range(1, 201):
            take_step(state)
            run.advance()
            if step in (40, 200):
                run.wait()
                marks.append(footprint())
    return marks


def test_saves_back_to_back_neither_hang_nor_grow(tmp_path):
    for (early, early_files), (late, late_files) in on_ranks(2, save_back_to_back, tmp_path):
        assert late - early < 4 << 20
        assert late_files == early_files
    assert steps_of(tmp_path) == [199, 200]


def test_damage_to_one_ranks_part_sends_all_back_to_the_same_step(tmp_path):
    on_ranks(3, count_to, tmp_path, 3)
    (part,) = waypost.checkpoints(tmp_path)[-1].path.glob("data-00002-*")
    part.write_bytes(part.read_bytes()[:-1] + b"\xff")
    assert on_ranks(3, count_to, tmp_path, 0) == [(2, 200 + rank) for rank in range(3)]


def open_local_folder(rank, folder):
    waypost.Run(folder / f"machine-{rank}", new_state(rank), timeout=4)


def test_a_folder_that_ranks_do_not_share_is_explained(tmp_path):
    for error in outcomes(2, open_local_folder, tmp_path):
        assert isinstance(error, waypost.StorageError)
        assert "is not shared: rank 1" in str(error)


def save_alone(rank, folder):
    with waypost.Run(folder, new_state(rank), timeout=4) as run:
        if rank == 0:
            run.save()
        dist.barrier()


def test_a_lone_save_times_out_with_advice(tmp_path):
    error = outcomes(2, save_alone, tmp_path)[0]
    assert isinstance(error, waypost.RankTimeoutError)
    assert "no answer from rank 1" in str(error)
    assert "Every rank must" in str(error)
    assert steps_of(tmp_path) == []


def open_alone(rank, folder):
    if rank == 0:
        with pytest.raises(waypost.RankTimeoutError, match="group=False"):
            waypost.Run(folder, new_state(rank), timeout=1)
        with waypost.Run(folder, new_state(rank), group=False) as run:
            run.advance()


def test_a_run_of_one_rank_needs_group_false(tmp_path):
    on_ranks(2, open_alone, tmp_path)
    assert [checkpoint.world_size for checkpoint in waypost.checkpoints(tmp_path)] == [1]


def train_in_pairs(rank, folder):
    pair, _ = dist.new_subgroups(2)
    state = new_state(rank)
    # One pair opens more runs than the other, which must not upset later groups.
    for _ in range(1 + rank // 2):
        state["own"].value.fill_(rank)
        with waypost.Run(folder / str(rank // 2), state, group=pair) as run:
            take_step(state, pair)
            run.advance()
    dist.barrier(dist.new_group())
    count_to(rank, folder / "all", 1)
    return run.step, state["own"].value[0].item()


def restart_on_the_same_store(rank, folder, late):
    """The fake backend stands in for NCCL, which leaves no addresses of its own in the store."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    store = dist.FileStore(str(folder / "store"), -1)
    for attempt in range(2):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=store, rank=rank, world_size=2)
        # One rank comes late, so that the other finds only what the last attempt left.
        time.sleep(attempt and rank == late)
        with waypost.Run(folder / "run", new_state(rank), timeout=10) as run:
            run.advance()
    return {"step": run.step}


@pytest.mark.parametrize("late", [0, 1])
def test_ranks_meet_again_in_a_store_that_outlived_a_restart(tmp_path, late):
    assert on_ranks(2, restart_on_the_same_store, tmp_path, late) == [{"step": 2}] * 2


def test_subgroups_keep_runs_of_their_own(tmp_path):
    assert on_ranks(4, train_in_pairs, tmp_path) == [(1, 100), (1, 101), (2, 202), (2, 203)]


def raise_on_rank_one(rank, folder):
    """That rank lives on, so only the run's own connections can tell the others."""
    try:
        with waypost.Run(folder, new_state(rank), every_steps=1) as run:
            run.advance()
            if rank == 1:
                raise KeyError("a bug")
            run.advance()
    except (KeyError, waypost.RankTimeoutError) as error:
        dist.barrier()
        return str(error)


def test_an_exception_on_one_rank_does_not_leave_the_others_waiting(tmp_path):
    for message in on_ranks(3, raise_on_rank_one, tmp_path)[::2]:
        assert "no answer from rank 1," in message
        assert "Timed out" not in message
    assert steps_of(tmp_path) == [1]


def hold_something_unsavable(rank, folder):
    state = new_state(rank)
    with waypost.Run(folder, state) as run:
        state["log"] = object() if rank == 1 else None
        with pytest.raises(waypost.UsageError, match="log cannot be saved"):
            run.save()
        state["log"] = None
        run.save()


def test_a_refusal_on_one_rank_is_raised_on_all_and_the_run_goes_on(tmp_path):
    on_ranks(2, hold_something_unsavable, tmp_path)
    assert steps_of(tmp_path) == [0]
