"""A resumed job compares the steps that it repeats with its journal."""

import gc
import random
import subprocess
import sys
import threading
import time
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from rank_support import on_ranks
from waypost.torch import DataLoader, _journal


class Died(Exception):
    pass


def train(folder, *, dies_at=None, leaves_out=(), rate=0.05, batch_size=4, then=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader = DataLoader(torch.randn(40, 3), batch_size, shuffle=True, seed=0)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, data=loader)
    state = {name: value for name, value in state.items() if name not in leaves_out}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with waypost.Run(folder, state, every_steps=7, **options) as run:
                if then and run.restored:
                    then()
                for x in loader.cycle():
                    if run.step in (dies_at, 25):
                        raise Died
                    loss = (model(x) - x.sum(1, True)).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    scheduler.step()
                    run.advance(loss=loss, step_time=time.time(), **{"tok/s": time.time()})
        except Died:
            pass
    return run, [str(each.message) for each in caught if each.category is waypost.WaypostWarning]


def losses(folder):
    return [(row["step"], row["loss"]) for row in waypost.history(folder)]


def test_a_right_resume_is_exact_and_its_history_is_the_unbroken_one(tmp_path):
    straight, _ = train(tmp_path / "straight")
    first, _ = train(tmp_path / "run", dies_at=12)
    run, said = train(tmp_path / "run")
    assert straight.proof is None
    assert run.proof == waypost.Proof("exact", 5, None, None) and said == []
    assert run.id == first.id != straight.id
    assert losses(tmp_path / "run") == losses(tmp_path / "straight")
    assert [step for step, _ in losses(tmp_path / "run")] == list(range(1, 26))


@pytest.mark.parametrize(
    ("left_out", "step", "words"),
    [
        ("scheduler", 8, "List the scheduler"),
        ("data", 8, "position in the data"),
        ("optimizer scheduler", 9, "such as an optimizer"),
    ],
)
def test_what_is_not_listed_diverges_with_one_warning(tmp_path, left_out, step, words):
    train(tmp_path, dies_at=12, leaves_out=left_out.split())
    for _ in range(2):  # a second wrong resume is not compared with the first
        run, said = train(tmp_path, dies_at=13, leaves_out=left_out.split())
        assert (run.proof.verdict, run.proof.step) == ("diverged", step)
        assert len(said) == 1 and words in said[0] and f"At step {step}," in said[0]


def test_only_a_generator_that_training_uses_is_blamed(tmp_path):
    train(tmp_path, dies_at=12)
    run, _ = train(tmp_path, dies_at=12, then=random.random)
    assert run.proof.verdict == "exact"
    run, _ = train(tmp_path, then=lambda: torch.rand(1))
    assert run.proof.step == 8 and "torch's global generator" in run.proof.cause


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rate": 0.01}, "has changed"),
        ({"batch_size": 2}, "batch size"),
        ({"fresh": "data"}, "data anew"),
        ({"journal": False}, "no journal"),
    ],
)
def test_a_change_on_purpose_is_unproven(tmp_path, change, words):
    train(tmp_path, dies_at=12)
    run, said = train(tmp_path, **change)
    assert run.proof.verdict == "unproven" and words in run.proof.cause and said == []


def test_with_no_repeated_step_or_no_journal_a_resume_is_unproven(tmp_path):
    train(tmp_path / "a", dies_at=14)
    train(tmp_path / "b", dies_at=12, journal=False)
    assert waypost.history(tmp_path / "b") == []
    for name in "ab":
        assert train(tmp_path / name)[0].proof.verdict == "unproven"


def count(folder, last, metrics, **options):
    with waypost.Run(folder, dict(w=np.zeros(1)), every_steps=5, keep_last=1, **options) as run:
        while run.step < last:
            run._state.entries["w"] += 1
            run.advance(metrics(run.step + 1))
        run.abandon()
    return run


def test_rounding_noise_is_close_and_a_named_metric_need_not_repeat(tmp_path):
    def noisy(step):
        return {"loss": (1 + random.SystemRandom().random() * 1e-7) / step, "load": time.time() % 1}

    count(tmp_path, 9, noisy)
    with warnings.catch_warnings(action="error"):
        assert count(tmp_path, 9, noisy, inexact="load").proof.verdict == "close"


@pytest.mark.parametrize("metrics", [lambda n: {}, lambda n: dict(it=n, tokens_seen=64 * n)])
def test_steps_with_no_metric_of_the_weights_prove_nothing(tmp_path, metrics):
    count(tmp_path, 9, metrics)
    assert count(tmp_path, 9, metrics).proof.verdict == "unproven"


def test_two_resumes_that_are_wrong_alike_do_not_prove_each_other(tmp_path):
    for dies_at in (14, 18, 23):
        run, _ = train(tmp_path, dies_at=dies_at, leaves_out=["scheduler"])
    assert (run.proof.verdict, run.proof.steps) == ("unproven", 4)
    assert "earlier resume" in run.proof.cause
    assert train(tmp_path, leaves_out=["scheduler"])[0].proof.verdict == "diverged"


def test_a_generator_that_only_validation_draws_from_is_not_blamed(tmp_path):
    def job():
        torch.manual_seed(0)
        state, held_out = dict(w=np.ones(1)), torch.utils.data.DataLoader([0])
        run = waypost.Run(tmp_path, state, every_steps=10, keep_last=1)
        list(held_out)
        while run.step < 18:
            state["w"] *= 0.9
            run.advance(loss=state["w"][0], t=time.time(), steptime=time.monotonic())
            if run.step % 4 == 0:
                list(held_out)
        run.abandon()
        return run.proof

    job()
    assert job() == waypost.Proof("exact", 8, None, None)


def resume_on_rank(rank, folder):
    def job(slope):
        with warnings.catch_warnings(record=True, action="always") as caught:
            proof = count(folder, 9, lambda step: {"loss": slope * step + rank}).proof
        return proof and (proof.verdict, proof.steps, len(caught))

    return [job(slope) for slope in (0.5, 0.5, 0.25)]


def test_all_ranks_learn_the_verdict_and_one_warns(tmp_path):
    assert on_ranks(2, resume_on_rank, tmp_path) == [
        [None, ("exact", 4, 0), ("diverged", 1, warned)] for warned in (1, 0)
    ]


def test_the_warning_points_at_the_script(tmp_path):
    count(tmp_path, 9, lambda step: {"loss": 1})
    with pytest.warns(waypost.WaypostWarning) as caught:
        count(tmp_path, 9, lambda step: {"loss": 2})
    assert [each.filename for each in caught] == [__file__]


def test_a_device_s_scalars_are_read_late_and_never_by_the_step(tmp_path):
    readers, ready = set(), threading.Event()

    class OnDevice:
        def __init__(self, value):
            self.value = value

        def item(self):
            readers.add(threading.current_thread())
            ready.wait()
            return self.value

    with waypost.Run(tmp_path, dict(w=np.zeros(1))) as run:
        for step in range(1, 4):
            run.advance(loss=OnDevice(step / 2), rate=0.1)
        assert threading.current_thread() not in readers
        ready.set()
    assert waypost.history(tmp_path) == [dict(step=n, rate=0.1, loss=n / 2) for n in (1, 2, 3)]


def test_late_scalars_are_compared_too(tmp_path):
    class Wrapped(torch.Tensor):
        pass

    def metrics(wrong_from):
        return lambda n: {"loss": torch.tensor(n / 8 + (n >= wrong_from)).as_subclass(Wrapped)}

    count(tmp_path, 9, metrics(99))
    assert count(tmp_path, 9, metrics(99)).proof.verdict == "exact"
    with pytest.warns(waypost.WaypostWarning, match="At step 8"):
        assert count(tmp_path, 9, metrics(8)).proof.step == 8


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
            ],
        ),
    ],
)
def test_a_sum_that_is_sent_to_the_host_keeps_the_value_of_its_step(device):
    cells, total = _journal.Cells(), torch.zeros((), device=device)
    readings = [cells.send(total.add_(0.5)) for _ in range(2500)]
    assert [read() for read in readings] == [n / 2 for n in range(1, 2501)]


def test_history_has_any_kind_of_number_and_those_of_a_save(tmp_path):
    with waypost.Run(tmp_path, dict(w=np.zeros(1))) as run:
        run.advance(a=np.float32(0.5), b=True, c=None, step=7, d=torch.ones(1), e=float("inf"))
        run.save(val=np.array(3))
        assert waypost.history(tmp_path) == [dict(step=1, a=0.5, b=1, d=1, e=float("inf"), val=3)]


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.RandomState,
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        torch.Generator().manual_seed,
    ],
)
def test_a_listed_generator_that_draws_once_more_shows(tmp_path, make):
    def job(extra):
        rng = make(0)
        draw = partial(torch.rand, 1, generator=rng) if type(rng) is torch.Generator else rng.random
        run = waypost.Run(tmp_path, dict(w=np.zeros(1), noise=rng), every_steps=5, keep_last=1)
        while run.step < 8:
            for _ in range(1 + extra):
                draw()
            run.advance(loss=1.0)
        run.abandon()
        return run.proof

    job(0)
    assert job(0).verdict == "exact"
    with pytest.warns(waypost.WaypostWarning, match="At step 6, noise/rng"):
        job(1)


def test_a_closed_run_lets_go_of_its_state(tmp_path):
    model = nn.Linear(1, 1)
    with waypost.Run(tmp_path, dict(model=model)) as run:
        run.advance(loss=1.0)
    alive = weakref.ref(model)
    del model, run
    gc.collect()
    assert alive() is None


KILLED = """
import os, signal, sys, time, numpy as np, waypost
state = dict(w=np.zeros(1))
with waypost.Run(sys.argv[1], state, every_steps=200, background=False) as run:
    while run.step < 400:
        state["w"] += 1
        run.advance(loss=1 / state["w"][0])
        if run.step == 350 and not run.restored:
            print(flush=True)
            time.sleep(600)
print(run.proof.verdict, run.proof.steps)
"""


def test_a_step_reaches_the_disk_with_no_other_and_each_stage_prints_its_line(tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as job:
        job.stdout.readline()
        deadline = time.monotonic() + 60
        while len(waypost.history(tmp_path)) < 350 and time.monotonic() < deadline:
            time.sleep(0.02)
        job.kill()
        (line,) = job.stderr.read().splitlines()
    assert "keeps every checkpoint" in line and "a day" in line
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.stdout == "exact 150\n"
    assert again.stderr == f"Resumed from step 200 ({tmp_path}/000001-step-200).\n"
    finished = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert len(finished) == 2 and "nothing is trained" in finished[1]
