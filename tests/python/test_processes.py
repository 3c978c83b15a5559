"""Kills, signals, exits and locks, with real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import waypost
from exactness import bits, run_script, start_script, steps

ROOT = Path(__file__).resolve().parents[2]
ENDLESS = """
    state = {"weights": np.zeros(1 << 18)}
    with waypost.Run(sys.argv[1], state, every_steps=1, keep_last=1) as run:
        while True:
            state["weights"] += 1
            run.advance()
            print(run.step, flush=True)
"""
# A limit on file size makes every write fail as on a full disk, also for root.
SMALL_DISK = """
    import resource
    def room(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    state = {"weights": np.zeros(1 << 16)}
"""


def test_a_kill_during_a_save_leaves_one_whole_checkpoint_and_no_litter(tmp_path):
    for lines in (2, 3, 5, 4):
        with start_script(ENDLESS, tmp_path) as job:
            begun = [int(job.stdout.readline()) for _ in range(lines)][-1]
            job.kill()
        state = {"weights": np.zeros(1 << 18)}
        with waypost.Run(tmp_path, state) as run:
            assert run.step >= begun - 1
            assert (state["weights"] == run.step).all()
        folders = [path for path in tmp_path.iterdir() if path.is_dir()]
        assert sorted(folders) == [checkpoint.path for checkpoint in run.checkpoints()]


def test_a_failed_save_harms_nothing_and_saving_works_again_with_room(tmp_path):
    script = """
    with waypost.Run(sys.argv[1], state, keep_last=1, every_steps=1) as run:
        run.advance()
        run.wait()
        room(4096)
        try:
            run.advance()
            run.wait()
        except waypost.StorageError as error:
            print(error.errno, error, [c.step for c in run.checkpoints()])
        room(resource.RLIM_INFINITY)
        run.advance()
    """
    result = run_script(SMALL_DISK + script, tmp_path)
    assert result.stdout.startswith("27 The save of step 2 failed."), result.stderr
    assert result.stdout.endswith("safetensors: File too large. [1]\n")
    assert steps(tmp_path) == [3]


@pytest.mark.parametrize("ending", ["run.save()", "run.save(); del run"])
@pytest.mark.parametrize(("room", "status", "saved"), [(1 << 30, 0, [0]), (4096, 1, [])])
def test_exit_waits_for_the_last_save_and_fails_with_it(tmp_path, ending, room, status, saved):
    script = f"    run = waypost.Run(sys.argv[1], state)\n    room({room})\n    {ending}"
    result = run_script(SMALL_DISK + script, tmp_path)
    assert (result.returncode, steps(tmp_path)) == (status, saved)
    assert ("File too large" in result.stderr) == bool(status)


def test_a_second_writer_is_refused_but_a_restart_beside_orphans_is_not(tmp_path):
    script = """
    run = waypost.Run(sys.argv[1], {"weights": np.zeros(3)})
    if os.fork() == 0:
        print("forked", flush=True)
    os.read(0, 1)
    """
    with start_script(script, tmp_path) as job:
        job.stdout.readline()
        with pytest.raises(waypost.LockedError, match=f"process {job.pid} on"):
            waypost.Run(tmp_path, {"weights": np.zeros(3)})
        job.kill()
        job.wait()
        waypost.Run(tmp_path, {"weights": np.zeros(3)}).close()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_at_the_steps_end_then_runs_the_earlier_handler(tmp_path, number):
    script = """
    number = int(sys.argv[2])
    signal.signal(number, lambda *_: print("handler", len(waypost.checkpoints(sys.argv[1]))))
    state = {"weights": np.zeros(3)}
    with waypost.Run(sys.argv[1], state) as run:
        for step in range(10):
            state["weights"][0] += 1
            if step == 3:
                os.kill(os.getpid(), number)
            state["weights"][1] += 1
            run.advance()
    """
    result = run_script(script, tmp_path, int(number))
    assert (result.returncode, result.stdout) == (128 + number, "handler 1\n"), result.stderr
    assert steps(tmp_path) == [4]
    assert waypost.load(tmp_path)["weights"].tolist() == [4, 4, 0]


def test_signals_get_their_old_meaning_back_when_the_run_closes(tmp_path):
    script = """
    waypost.Run(sys.argv[1], {"weights": np.zeros(3)}).close()
    os.kill(os.getpid(), signal.SIGTERM)
    """
    assert run_script(script, tmp_path).returncode == -signal.SIGTERM


def test_a_signal_to_the_group_is_saved_though_it_ends_torchs_own_workers(tmp_path):
    script = """
    import multiprocessing, torch
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    with waypost.Run(sys.argv[1], {"weights": np.zeros(3)}) as run:
        next(batches)
        workers = multiprocessing.active_children()
        print("ready", flush=True)
        for worker in workers:
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        run.advance()
    """
    with start_script(script, tmp_path, start_new_session=True) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGTERM)
        errors = job.communicate()[1]
    assert (job.returncode, steps(tmp_path)) == (143, [1]), errors


def test_ctrl_c_gets_through_a_wait_and_other_threads_run_meanwhile(tmp_path):
    script = """
    import threading
    hooked, released = threading.Event(), threading.Event()
    def hook(checkpoint):
        hooked.set()
        released.wait()
    def interrupt():
        hooked.wait()
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with waypost.Run(sys.argv[1], {"weights": np.zeros(3)}, on_commit=hook) as run:
        try:
            threading.Thread(target=interrupt).start()
            run.save()
            run.wait()
        except KeyboardInterrupt:
            print("interrupted")
        released.set()
    """
    result = run_script(script, tmp_path)
    assert (result.returncode, result.stdout) == (0, "interrupted\n"), result.stderr


def test_a_forked_child_opens_a_run_of_its_own_and_leaves_its_parents_alone(tmp_path):
    script = """
    state = {"weights": np.ones(1 << 20)}
    with waypost.Run(sys.argv[1] + "/parent", state) as run:
        run.save()
        if os.fork() == 0:
            with waypost.Run(sys.argv[1] + "/child", state) as own:
                own.advance()
            try:
                run.save()
            except waypost.Error as error:
                print("forked" in str(error))
            sys.exit(0)
        print(os.wait()[1])
    """
    result = run_script(script, tmp_path)
    assert result.stdout == "True\n0\n", result.stderr
    assert (steps(tmp_path / "parent"), steps(tmp_path / "child")) == ([0], [1])


def test_the_digits_example_learns_and_survives_a_kill_bit_for_bit(tmp_path):
    def start(name):
        command = [sys.executable, ROOT / "examples" / "digits.py", tmp_path / name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    with start("killed") as job:
        for _ in range(4):
            job.stdout.readline()
        os.killpg(job.pid, signal.SIGKILL)
    assert 0 < steps(tmp_path / "killed")[-1] < 470
    jobs = [start("killed"), start("whole")]
    assert [bool(job.communicate()[0]) and job.returncode for job in jobs] == [0, 0]
    assert bits(waypost.load(tmp_path / "killed")) == bits(waypost.load(tmp_path / "whole"))
    assert waypost.checkpoints(tmp_path / "killed")[-1].metrics["error"] < 0.15
