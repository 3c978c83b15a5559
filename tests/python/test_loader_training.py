"""Training through the loader and a Run, compared with a run that was never interrupted."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import loader_job
import waypost
from loader_datasets import record
from loader_job import EPOCHS, STEPS, Augmented, Interrupted, stop_at, train
from loader_torch_datasets import Saved
from waypost.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def seeded(length=14, **options):
    return DataLoader(Augmented(length), 4, shuffle=True, **{"seed": 0} | options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), loader=seeded())


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_training_resumes_from_every_step_and_epoch_end(tmp_path):
    whole = train(tmp_path / "whole")
    assert train(tmp_path / "other seed", seed=1) != whole
    for event in ["start", *range(1, STEPS + 1), *(f"end of {epoch}" for epoch in range(EPOCHS))]:
        with pytest.raises(Interrupted):
            train(tmp_path / str(event), stop_at(event))
        assert train(tmp_path / str(event), seed=1) == whole, f"stopped at {event}"


def test_five_resumes_in_a_row_with_changing_workers(tmp_path, expected):
    for seed, (event, workers) in enumerate([(2, 0), ("start", 1), (4, 3), (7, 1), (10, 0)]):
        loader = seeded(num_workers=workers, persistent_workers=workers == 3)
        with pytest.raises(Interrupted):
            train(tmp_path, stop_at(event), seed=seed, loader=loader)
    assert train(tmp_path, seed=9, loader=seeded(num_workers=2)) == expected


def test_a_weighted_sampler_resumes(tmp_path):
    def weighted():
        return DataLoader(Augmented(), 4, sampler=data.WeightedRandomSampler(range(14), 14), seed=0)

    with pytest.raises(Interrupted):
        train(tmp_path / "broken", stop_at(10), loader=weighted())
    resumed = train(tmp_path / "broken", seed=1, loader=weighted())
    assert resumed == train(tmp_path / "whole", loader=weighted())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_buffer_of_tensors_is_saved_with_the_run(tmp_path, workers):
    def make():
        return {"weights": torch.ones(2), "data": DataLoader(Saved(12), 2, num_workers=workers)}

    first, second = make(), make()
    with waypost.Run(tmp_path, first) as run:
        record(first["data"], 2, 3)
        run.save()
    with waypost.Run(tmp_path, second):
        assert record(second["data"], 2) == record(first["data"], 2)


def test_changed_data_is_refused_and_the_advice_works(tmp_path):
    with pytest.raises(Interrupted):
        train(tmp_path, stop_at(6), loader=seeded())
    with pytest.raises(waypost.MismatchError, match=r'was 14 and is 20.*fresh=\["data"\]'):
        train(tmp_path, loader=seeded(20))
    loader = seeded(20)
    train(tmp_path, loader=loader, fresh=["data"])
    assert loader.batches_taken == 5 * EPOCHS
    assert waypost.checkpoints(tmp_path)[-1].step == 6 + 5 * EPOCHS


@contextlib.contextmanager
def started(*arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def job(directory, pause, sender="the test"):
    return started(loader_job.__file__, directory, str(pause), sender)


def test_a_killed_job_leaves_no_worker_and_resumes_in_a_new_process(tmp_path, expected):
    with job(tmp_path, 11) as killed:
        assert json.loads(killed.stdout.readline())
        killed.kill()
        # The pipe ends only when the workers, which inherited it, are gone too.
        assert select.select([killed.stdout], [], [], 120)[0]
        assert killed.stdout.read() == ""
    assert waypost.checkpoints(tmp_path)[-1].step == 10
    with job(tmp_path, -1) as resumed:
        assert json.loads(resumed.communicate()[0]) == expected


@pytest.mark.parametrize(
    ("number", "sender"),
    [(signal.SIGTERM, "the test"), (signal.SIGUSR1, "the test"), (signal.SIGTERM, "itself")],
)
def test_a_signal_to_the_whole_group_leads_to_one_more_step_and_a_save(
    tmp_path, expected, number, sender
):
    with job(tmp_path, 1, sender) as signalled:
        assert json.loads(signalled.stdout.readline())
        if sender != "itself":
            os.killpg(signalled.pid, number)
        signalled.communicate("\n")
    assert signalled.returncode in (-number, 128 + number)
    assert [checkpoint.step for checkpoint in waypost.checkpoints(tmp_path)] == [2]
    assert train(tmp_path, seed=1, loader=seeded()) == expected


UNDER_A_FORK_SERVER = """
import multiprocessing, os, signal, sys
from loader_datasets import Ids
from waypost.{} import DataLoader

multiprocessing.set_start_method("forkserver")
signal.signal(signal.SIGTERM, lambda *_: None)
batches = iter(DataLoader(Ids(), None, num_workers=1, multiprocessing_context="forkserver"))
print(next(batches), flush=True)
sys.stdin.readline()
print(*set(batches), flush=True)
with multiprocessing.Pool(1) as pool:
    print(len(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, ()))), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("package", ["data", pytest.param("torch", marks=pytest.mark.slow)])
def test_under_a_fork_server_workers_outlast_a_groups_signal_but_not_the_job(package):
    with started("-c", UNDER_A_FORK_SERVER.format(package)) as process:
        worker = process.stdout.readline().strip()
        os.killpg(process.pid, signal.SIGTERM)
        # The output ends only when the worker and its server, which inherited it, are gone too.
        assert process.communicate("\n", 120)[0].split() == [worker, "0"]


def test_a_validation_loader_with_persistent_workers_leaves_the_draws_exact(tmp_path):
    def draws(folder, until):
        torch.manual_seed(0)
        validation = data.DataLoader(range(2), num_workers=1, persistent_workers=True)
        with waypost.Run(folder, state := {"w": torch.ones(1), "drawn": []}) as run:
            while run.step < until:
                list(validation)
                state["drawn"].append(torch.rand(()).item())
                run.advance()
        return state["drawn"]

    draws(tmp_path / "a", 1)
    assert draws(tmp_path / "a", 3) == draws(tmp_path / "b", 3)


@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: data.ConcatDataset([part])])
def test_another_split_of_the_same_length_is_refused(tmp_path, wrap):
    def resume(seed, **options):
        part, _ = data.random_split(range(20), [16, 4], torch.Generator().manual_seed(seed))
        state = {"w": torch.ones(1), "data": DataLoader(wrap(part), 4)}
        with waypost.Run(tmp_path, state, **options) as run:
            run.advance()
        return run.step

    assert [resume(0), resume(0)] == [1, 2]
    with pytest.raises(waypost.MismatchError, match="other rows, as when random_split"):
        resume(1)
    assert [resume(1, fresh="data"), resume(2, inexact="data")] == [3, 4]
