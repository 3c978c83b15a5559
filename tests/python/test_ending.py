"""However a job ends, its saves are not lost, and Waypost is never what ends it."""

import signal

import numpy as np
import pytest

import waypost
from exactness import run_script

TWO_RUNS = """
    import os, signal
    a, b = dict(w=np.zeros(1)), dict(w=np.zeros(1))
    period, place = int(sys.argv[2]), sys.argv[3]
    signal.signal(signal.SIGTERM, lambda *_: print(*(len(r.checkpoints()) for r in (one, two))))
    def maybe_signal(here):
        if (step, here) == (5, place):
            os.kill(os.getpid(), signal.SIGTERM)
    with waypost.Run(sys.argv[1] + "/a", a) as one, waypost.Run(sys.argv[1] + "/b", b) as two:
        for step in range(1, 50):
            a["w"] += 1
            b["w"] += 1
            maybe_signal("before")
            one.advance()
            maybe_signal("between")
            if step % period == 0:
                two.advance()
"""


@pytest.mark.parametrize(
    ("period", "place", "end"), [(1, "before", 5), (1, "between", 5), (3, "before", 6)]
)
def test_a_signal_saves_every_run_at_the_end_of_the_same_step(tmp_path, period, place, end):
    result = run_script(TWO_RUNS, tmp_path, period, place)
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    for name, steps in ("a", end), ("b", end // period):
        assert waypost.checkpoints(tmp_path / name)[-1].step == steps
        assert waypost.load(tmp_path / name)["w"] == end
    assert "0" not in result.stdout.split(), "the earlier handler ran before both had saved"
    assert result.stdout


def test_signals_takes_a_list(tmp_path):
    script = """
    import os, signal
    with waypost.Run(sys.argv[1], dict(w=np.zeros(1)), signals=[signal.SIGHUP]) as run:
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGHUP)
        run.advance()
    """
    assert run_script(script, tmp_path).returncode == 128 + signal.SIGHUP
    assert [each.step for each in waypost.checkpoints(tmp_path)] == [1]


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [0], [200], "SIGTERM", [1.5]])
def test_what_is_no_signal_to_stop_on_is_refused(tmp_path, signals):
    with pytest.raises(waypost.UsageError, match="signal"):
        waypost.Run(tmp_path, dict(w=np.zeros(1)), signals=signals)


def test_a_forked_child_finishes_the_save_of_a_run_that_it_left_open(tmp_path):
    script = """
    import multiprocessing
    def work():
        global run
        run = waypost.Run(sys.argv[1], dict(w=np.ones(1 << 22)), every_steps=1)
        run.advance()
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    """
    assert run_script(script, tmp_path).returncode == 0
    assert [each.step for each in waypost.checkpoints(tmp_path)] == [1]


@pytest.mark.parametrize("name", ["", "a\0b", "caf\udce9"])
def test_a_bad_metric_name_costs_no_save(tmp_path, name):
    refused = pytest.raises(waypost.UsageError, match="went ahead")
    with refused, waypost.Run(tmp_path, dict(w=np.zeros(1))) as run:
        run.advance({name: 1, "loss": 2})
    assert [each.metrics for each in run.checkpoints()] == [{"loss": 2}]


def test_a_clock_that_steps_back_does_not_stop_timed_saves(tmp_path):
    now, state = 1e9, dict(w=np.zeros(1))
    with waypost.Run(tmp_path, state, every=10, background=False, clock=lambda: now) as run:
        for step in range(1, 41):
            now += -3600 if step == 15 else 1
            state["w"] += 1
            run.advance()
    assert [each.step for each in run.checkpoints()] == [10, 25, 35, 40]


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_staging_leaves_training_the_memory_of_its_peak(tmp_path, limit, field):
    script = f"""
    import resource
    state = dict((f"w{{i}}", np.ones(2 << 20)) for i in range(10))
    used = int(open("/proc/self/statm").read().split()[{field}]) * resource.getpagesize()
    resource.setrlimit(resource.{limit}, (used + (420 << 20),) * 2)
    with waypost.Run(sys.argv[1], state, every_steps=2, keep_last=1, threads=1) as run:
        while run.step < 5:
            state["w0"] += np.ones(36 << 20)[0]
            run.advance()
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert waypost.load(tmp_path)["w0"][0] == 6


@pytest.mark.parametrize("background", [True, False])
def test_saving_fits_under_a_tight_limit_on_address_space(tmp_path, background):
    script = f"""
    import resource
    state = dict(w=np.ones(8 << 20))
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (310 << 20),) * 2)
    with waypost.Run(sys.argv[1], state, every_steps=2, background={background}) as run:
        while run.step < 6:
            state["w"] += np.empty(250 << 17).size
            run.advance()
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_signal_saves_a_run_in_a_daemon_thread(tmp_path):
    script = """
    import os, signal, threading
    opened, main_stopped = threading.Event(), threading.Event()
    def train():
        with waypost.Run(sys.argv[1] + "/side", dict(w=np.zeros(1 << 20))) as run:
            opened.set()
            main_stopped.wait()
            run.advance()
    threading.Thread(target=train, daemon=True).start()
    opened.wait()
    try:
        with waypost.Run(sys.argv[1] + "/main", dict(w=np.zeros(1))) as run:
            os.kill(os.getpid(), signal.SIGTERM)
            run.advance()
    finally:
        main_stopped.set()
    """
    assert run_script(script, tmp_path).returncode == 128 + signal.SIGTERM
    assert [each.step for each in waypost.checkpoints(tmp_path / "side")] == [1]
