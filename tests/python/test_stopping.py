"""Time limits, requests from outside, and the script on the SLURM page."""

import os
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import numpy as np
import pytest

import waypost
from command_support import command, report
from conftest import ROOT
from rank_support import on_ranks

NOW = 1_800_000_000


def run_until_stopped(folder, stop_after, rank=0):
    """Steps take a minute. Returns the exit status and the step."""
    state, clock = dict(w=np.zeros(1)), [NOW + 999 * rank]
    with (
        pytest.raises(SystemExit) as stop,
        waypost.Run(
            folder, state, stop_after=stop_after, clock=lambda: clock[0], every="9h"
        ) as run,
    ):
        while True:
            state["w"] += 1
            clock[0] += 60
            run.advance()
    assert waypost.checkpoints(folder)[-1].step == run.step
    return stop.value.code, run.step


@pytest.mark.parametrize("limit", ["1h", 3600, datetime.fromtimestamp(NOW + 3600, UTC), "slurm"])
def test_a_job_leaves_before_its_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(NOW + 3600))
    assert run_until_stopped(tmp_path, limit) == (75, 59)


def test_an_evaluation_that_ends_in_a_save_counts_for_the_margin(tmp_path):
    now, state = [0.0], dict(w=np.zeros(1))
    run = waypost.Run(tmp_path, state, keep_last=1, stop_after=2900, clock=lambda: now[0])
    with pytest.raises(SystemExit), run:
        while True:
            now[0] += 10
            state["w"] += 1
            run.advance()
            if run.step % 5 == 0:
                now[0] += 700
                run.save(val=1.0)
    assert 1450 < now[0] < 2900


def test_a_limit_that_has_passed_allows_one_step(tmp_path):
    assert run_until_stopped(tmp_path, datetime.fromtimestamp(NOW - 5)) == (75, 1)


def stop_on_rank(rank, folder):
    return run_until_stopped(folder, "1h", rank)


def test_all_ranks_leave_at_the_same_step(tmp_path):
    assert on_ranks(2, stop_on_rank, tmp_path) == [(75, 58)] * 2


def put_program(folder, name, text):
    (folder / name).write_text(f"#!/bin/bash\n{text}\n")
    (folder / name).chmod(0o755)


def test_an_older_slurm_is_asked_and_no_slurm_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(waypost.UsageError, match="needs a SLURM job"):
        waypost.Run(tmp_path / "run", dict(w=np.zeros(1)), stop_after="slurm")
    end = datetime.fromtimestamp(NOW + 3600).isoformat()
    put_program(tmp_path, "scontrol", f"echo JobId=$3 EndTime={end} Deadline=N/A")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert run_until_stopped(tmp_path / "run", "slurm") == (75, 59)


def test_another_run_in_the_loop_saves_its_own_step(tmp_path):
    a, b = dict(w=np.zeros(1)), dict(w=np.zeros(1))
    with (
        pytest.raises(SystemExit, match="75"),
        waypost.Run(tmp_path / "a", a, stop_after=0.05) as first,
        waypost.Run(tmp_path / "b", b) as second,
    ):
        while True:
            a["w"] += 1
            b["w"] += 1
            first.advance()
            second.advance()
    for name in "ab":
        assert (
            waypost.load(tmp_path / name)["w"][0] == waypost.checkpoints(tmp_path / name)[-1].step
        )


JOB = """
import os, sys, time, numpy as np, waypost
state = dict(w=np.zeros(1))
limit = "slurm" if "SLURM_JOB_ID" in os.environ else None
# A step takes a minute by this clock.
now = 1_800_000_000
with waypost.Run(sys.argv[1], state, stop_after=limit, clock=lambda: now, every="9999h") as run:
    print(flush=True)
    while run.step < int(os.environ.get("STEPS", 10**9)):
        state["w"] += 1
        now += 60
        time.sleep(0.005)
        run.advance(loss=1 / state["w"][0])
"""


@pytest.fixture
def live_job(tmp_path):
    with subprocess.Popen([sys.executable, "-c", JOB, tmp_path], stdout=-1, stderr=-1) as job:
        job.stdout.readline()
        yield job
        job.kill()


def test_save_and_stop_wait_for_the_commit(tmp_path, live_job):
    saved = report("save", tmp_path)
    assert waypost.load(saved["path"])["w"][0] == saved["step"] and live_job.poll() is None
    assert "waypost stop" in command("rollback", tmp_path, "--to", 1, status=3).stderr
    stopped = report("stop", tmp_path)
    assert [each.step for each in waypost.checkpoints(tmp_path)] == [saved["step"], stopped["step"]]
    assert live_job.wait() == 128 + signal.SIGTERM
    assert b"Stopped on request" in live_job.stderr.read()
    assert "has no live job" in command("save", tmp_path, status=3).stderr


def test_a_request_to_a_dead_job_fails_and_stops_no_later_one(tmp_path, live_job):
    live_job.send_signal(signal.SIGSTOP)
    with subprocess.Popen(["waypost", "stop", tmp_path], stderr=-1) as asker:
        while not list(tmp_path.glob(".waypost.ask-*")):
            time.sleep(0.01)
        asker.kill()
    live_job.kill()
    live_job.wait()
    assert "has no live job" in command("stop", tmp_path, status=3).stderr
    assert "did not close the run" in command("ls", tmp_path).stdout
    with waypost.Run(tmp_path, dict(w=np.zeros(1))) as run:
        while list(tmp_path.glob(".waypost.ask-*")):
            time.sleep(0.01)
        run.advance()


def test_the_slurm_script_requeues_until_the_job_has_finished(tmp_path):
    (script,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(JOB)
    put_program(tmp_path, "srun", '"$@"')
    put_program(tmp_path, "scontrol", 'echo "$@" >> queue')
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_END_TIME": str(NOW + 3600),
        "STEPS": "150",
    }
    queue, requeues = tmp_path / "queue", []
    while True:
        queue.write_text("")
        subprocess.run(["bash", "-c", script], cwd=tmp_path, env=environment, check=True)
        if not queue.read_text():
            break
        requeues.append(queue.read_text())
    assert requeues == ["requeue 7\n"] * 2
    assert [row["step"] for row in waypost.history(tmp_path / "runs/a")] == list(range(1, 151))
