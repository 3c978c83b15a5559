"""Evaluating beside training."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import waypost
from command_support import command


def open_run(folder, **options):
    state = dict(model=np.zeros(4))
    return waypost.Run(folder, state, every_steps=1, background=False, **options), state


def advance(run, state, until):
    while run.step < until:
        state["model"][:] = run.step + 1
        run.advance()


def train(folder, until, **options):
    run, state = open_run(folder, **options)
    with run:
        advance(run, state, until)


def steps(folder):
    return [each.step for each in waypost.checkpoints(folder)]


def rest(follower):
    return [each.step for each in follower]


def test_the_one_in_hand_and_the_newest_unseen_are_spared_until_they_are_seen(tmp_path):
    folder = tmp_path / "not" / "yet"
    follower = waypost.follow(folder, timeout=0, backlog=2)
    run, state = open_run(folder, keep_last=1)
    with run:
        advance(run, state, 2)
        held = next(follower)
        advance(run, state, 9)
        assert steps(folder) == [1, 7, 8, 9]
        assert waypost.load(held)["model"][0] == 1
        assert "spared for a follower" in command("ls", folder).stdout
        assert rest(follower) == [7, 8, 9]
    assert steps(folder) == [9]


def test_scores_that_come_after_the_close_decide_what_stays_here_and_in_the_mirror(tmp_path):
    folder, mirror = tmp_path / "run", tmp_path / "mirror"
    follower = waypost.follow(folder, timeout=0)
    for until in range(1, 6):
        train(folder, until, keep_best="error", mirror=mirror)
    for each in follower:
        waypost.annotate(each, error=abs(each.step - 2))
    assert steps(folder) == [2, 5]
    assert not list(folder.glob(".waypost.follow*"))
    train(folder, 6, keep_best="error", mirror=mirror)
    assert steps(mirror) == [2, 6]


def test_each_follower_gets_every_checkpoint_and_prune_spares_them(tmp_path):
    slow, fast = (waypost.follow(tmp_path, timeout=0) for _ in range(2))
    train(tmp_path, 4, keep_last=1)
    assert rest(fast) == [1, 2, 3, 4]
    command("prune", tmp_path, "--keep-last", 1)
    assert rest(slow) == [1, 2, 3, 4]
    assert rest(waypost.follow(tmp_path, timeout=0.01)) == [4]


def test_a_rollback_and_a_second_save_of_a_step_are_followed(tmp_path):
    follower = waypost.follow(tmp_path, timeout=0)
    run, state = open_run(tmp_path, keep_last=9)
    with run:
        advance(run, state, 1)
        held = next(follower)
        state["model"][:] = -1
        run.save()
        assert waypost.load(held)["model"][0] == 1
        advance(run, state, 4)
        run.restore(2)
        advance(run, state, 3)
        state["model"][:] = -3
        run.save()
    assert [waypost.load(each)["model"][0] for each in follower] == [-1, 2, -3]


def test_a_run_that_is_begun_again_is_followed_from_its_start(tmp_path):
    train(tmp_path / "run", 3)
    follower = waypost.follow(tmp_path / "run", timeout=0)
    assert [next(follower).step for _ in range(3)] == [1, 2, 3]
    shutil.rmtree(tmp_path / "run")
    train(tmp_path / "run", 2)
    assert rest(follower) == [1, 2]


def test_leaving_the_loop_lets_go_and_a_run_with_no_follower_is_left_alone(tmp_path):
    train(tmp_path, 1, keep_last=1)
    for _ in waypost.follow(tmp_path):
        train(tmp_path, 3, keep_last=1)
        waypost.pin(tmp_path / "000002-step-2")
        break
    assert steps(tmp_path) == [2, 3]
    waypost.unpin(tmp_path / "000002-step-2")
    assert rest(waypost.follow(tmp_path, timeout=0)) == [2, 3]
    assert steps(tmp_path) == [2, 3]


FORKING_FOLLOWER = """
import os, sys, waypost
for checkpoint in waypost.follow(sys.argv[1]):
    if not os.fork():
        sys.exit()
    os.wait()
    if worker := os.fork():
        print(checkpoint.step, worker, flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def test_a_killed_follower_holds_nothing_though_its_worker_lives_on(tmp_path):
    words = [sys.executable, "-c", FORKING_FOLLOWER, tmp_path]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        train(tmp_path, 1, keep_last=1)
        step, worker = map(int, child.stdout.readline().split())
        train(tmp_path, 3, keep_last=1)
        assert (step, steps(tmp_path)) == (1, [1, 2, 3])
        child.send_signal(signal.SIGKILL)
        child.wait()
        os.kill(worker, 0)
        train(tmp_path, 4, keep_last=1)
        assert steps(tmp_path) == [4]


def test_a_trainers_folder_and_a_url_can_be_followed(tmp_path):
    follower = waypost.follow(tmp_path / "output", timeout=0)
    train(tmp_path / "output" / "waypost", 2)
    assert rest(follower) == [1, 2]
    url = f"memory://followed/{tmp_path.name}"
    train(tmp_path / "run", 1, mirror=url)
    follower = waypost.follow(url, timeout=0)
    assert waypost.load(next(follower))["model"][0] == 1
    train(tmp_path / "run", 2, mirror=url)
    assert rest(follower) == [2]


def test_what_cannot_be_followed_is_refused_at_the_call(tmp_path):
    train(tmp_path, 1)
    for words, path, options in [
        ("one checkpoint", tmp_path / "000001-step-1", {}),
        ("backlog", tmp_path, dict(backlog=-1)),
        ("timeout", tmp_path, dict(timeout=-1)),
    ]:
        with pytest.raises(waypost.UsageError, match=words):
            waypost.follow(path, **options)
    assert rest(waypost.follow(tmp_path / "typo", timeout=0)) == []
    assert not (tmp_path / "typo").exists()
