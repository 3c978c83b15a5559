"""The end of a job whose mirror is slow or silent."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import waypost
from rank_support import outcomes

from .servers import Gate
from .support import new_state, step, train

FAILING = """
import sys, numpy as np, waypost
with waypost.Run("run", dict(w=np.zeros(4)), every_steps=1, mirror=sys.argv[1]) as run:
    run.advance()
    raise ValueError("a bug in the step")
"""


def test_a_silent_mirror_says_so_and_gives_way_to_a_signal_and_the_traceback(bucket, proxy):
    proxy.spoil(lambda request: request.method == "PUT", Gate(), None)
    command = [sys.executable, "-c", FAILING, bucket.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert "has not answered" in job.stderr.readline()
        job.send_signal(signal.SIGTERM)
        rest = job.stderr.read()
    assert "did not answer for" in rest
    assert "for 15s" not in rest, "it waited out its limit"
    assert rest.endswith("ValueError: a bug in the step\n")
    assert [each.step for each in waypost.checkpoints("run")] == [1]


def end_and_look(rank, environment, folder, url, failing):
    os.environ.update(environment)
    state = new_state()
    try:
        with waypost.Run(folder, state, every_steps=1, mirror=url) as run:
            step(run, state)
            if failing:
                raise KeyError
    except KeyError:
        pass
    return len(waypost.checkpoints(url))


def test_no_rank_leaves_before_the_last_upload_is_done(bucket):
    for failing in (False, True):
        folder, url = Path(f"run{failing}").absolute(), f"{bucket.url}/{failing}"
        assert outcomes(2, end_and_look, dict(os.environ), folder, url, failing) == [1, 1]


def test_a_rollback_that_only_the_mirror_remembers_is_not_repeated(bucket):
    train("first", 4, mirror=bucket.url)
    train("first", 6, mirror=bucket.url, resume=2)
    with waypost.Run("second", new_state(), mirror=bucket.url, resume=2) as run:
        assert run.step == 6
