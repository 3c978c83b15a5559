"""waypost check, on small NumPy jobs with planted faults and on the C example."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from command_support import command, on_terminal, report
from conftest import BUILD

JOB = """
import os, random, sys
import numpy as np
import waypost

folder = sys.argv[1]
np.random.seed(0)
state = dict(w=np.zeros(4))
options = {{}}
steps = 8
{setup}
with waypost.Run(folder, state, **options) as run:
    while run.step < steps:
        state["w"] += np.random.normal(size=4)
{step}
        run.advance()
{after}
{end}
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The check's temporary folder, which it must leave empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def job(scratch):
    def job(setup="", step="", after="", end=""):
        step, after = (textwrap.indent(part, 8 * " ") for part in (step, after))
        end = textwrap.indent(end, 4 * " ")
        Path("job.py").write_text(JOB.format(setup=setup, step=step, after=after, end=end))
        return "--", sys.executable, "job.py", "{}"

    return job


def names(found):
    return [difference["name"] for difference in found["differences"]]


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def test_exact_job_passes_although_an_idle_generator_is_unseeded(job):
    found = report("check", *job())
    assert (found["verdict"], found["last_step"], found["kills"]) == ("exact", 8, [3, 4, 5])
    assert found["ignored_generators"] == ["__rng__/python"]


def test_c_example_is_exact(scratch):
    words = "--steps", 40, BUILD / "examples" / "charlm", "{}/inner", 2000, __file__
    text = command("check", *words).stdout
    assert "killed after steps 3, 4 and 21: the same." in text
    assert "Exact: killed 3 times, the job is the same bit for bit up to step 40." in text


def test_unsaved_counter_is_found(job):
    faulty = job(setup="count = 0", step="count += 1\nstate['w'] += count")
    found = report("check", *faulty, status=1)
    assert (found["verdict"], found["kills"], found["step"]) == ("resumes wrongly", [3], 4)
    assert (names(found), found["cause"]) == (["w"], "state that is not listed")
    assert found["differences"][0]["max_absolute"] == pytest.approx(3)


def test_unseeded_generator_is_named(job):
    text = command("check", *job(step="state['w'] += random.random()"), status=1).stdout
    assert "not deterministic" in text
    assert "first differ at step 1." in text
    assert "Likely cause: a generator." in text
    assert "random.seed()" in text


def test_draws_at_each_start_are_blamed_on_the_generator(job):
    faulty = job("state['position'] = 0\nnew = True", "if new: new = np.random.rand() < 0")
    found = report("check", *faulty, status=1)
    assert (found["step"], found["cause"]) == (4, "a generator")
    assert names(found)[0].startswith("__rng__/numpy")


def test_rounding_noise_is_blamed_on_arithmetic(job):
    found = report("check", *job(step="state['w'] += os.getpid() * 1e-14"), status=1)
    assert (found["verdict"], found["cause"]) == ("not deterministic", "arithmetic")


def test_first_step_is_found_late_in_a_long_job_with_little_disk(job):
    faulty = job(
        setup="steps = 10**9\ncount = 0",
        step="count += 1\nstate['w'] += count >= 2345",
        after="assert run.step % 50 or len(os.listdir(folder)) < 8",
    )
    found = report("check", "--steps", 3000, "--kill-at", 40, *faulty, status=1)
    assert (found["kills"], found["step"], names(found)) == ([40], 2345, ["w"])


def test_difference_after_the_last_step_is_found(job):
    faulty = job(setup="count = 0", step="count += 1", end="state['w'] += count")
    found = report("check", "--kill-at", 2, *faulty, status=1)
    assert "last checkpoint" in found["finding"]
    assert names(found) == ["w"]


def test_loop_that_counts_from_zero_is_found(job):
    faulty = job("steps = 99\ncount = 0", after="count += 1\nif count == 8: break")
    found = report("check", "--kill-at", 2, *faulty, status=1)
    assert "goes on past step 8" in found["finding"]


def test_job_that_starts_over_is_not_exact(job):
    found = report("check", *job("import shutil; shutil.rmtree(folder)"), status=1)
    assert "took up training at step 0" in found["finding"]


def test_job_that_cannot_restart_is_not_exact(job):
    found = report("check", *job("options['resume'] = False"), status=1)
    assert "The restarted job failed" in found["finding"]
    assert "Traceback" in found["finding"]


def test_kills_include_an_epochs_end_and_a_save_that_the_job_asks_for(job):
    exact = job(
        setup="steps = 20\nstate.update(data=dict(epoch=0), best=0)",
        step="state['data']['epoch'] = run.step // 7",
        after="if run.step == 15: state['best'] = 1; run.save()",
    )
    assert report("check", *exact)["kills"] == [3, 4, 7, 11, 15]


def test_values_that_may_differ_can_be_skipped(job):
    timed = job("state['pid'] = 0", "state['pid'] = os.getpid()")
    assert names(report("check", *timed, status=1)) == ["pid"]
    command("check", "--skip", "pid", "--kill-at", 2, *timed)
    assert "nothing" in command("check", "--skip", "*", *timed, status=2).stderr


def test_mirror_is_off(job, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "not a URL")
    command("check", "--kill-at", 2, *job("options['mirror'] = 's3://bucket/prefix'"))


def test_run_outside_the_folder_is_left_untouched(job):
    assert "real" in command("check", *job("folder = 'real'"), status=3).stderr
    assert not Path("real").exists()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["true"], 2, "The command has no {}"),
        (["true", "{}"], 3, "never opened a Waypost run"),
        (["no-such-program", "{}"], 3, "Could not run no-such-program: No such file"),
        (
            ["sh", "-c", "printf 'oops\\033'; exit 7", "{}"],
            3,
            "status 7. Its last output:\n\noops\\x1b",
        ),
        (["sh", "-c", "kill -SEGV $$", "{}"], 3, "signal 11"),
        (["--steps", "1", "true", "{}"], 2, "2 or more"),
    ],
)
def test_command_that_cannot_be_checked_is_explained(scratch, words, status, message):
    assert message in command("check", *words, status=status).stderr


def test_job_with_nowhere_to_kill_is_never_exact(job):
    assert "fewer than two steps" in command("check", *job("steps = 1"), status=3).stderr
    assert "--kill-at 8 is not" in command("check", "--kill-at", 8, *job(), status=2).stderr


def test_options_after_the_program_belong_to_it(scratch):
    result = command("check", "--verbose", "printf", "%s,", "--help", "--out={}", status=3)
    assert f"--help,--out={scratch}/waypost-check-" in result.stderr


def test_kept_runs_can_be_compared(job, scratch):
    command("check", "--keep", *job("count = 0", "count += 1\nstate['w'] += count"), status=1)
    kept = next(scratch.iterdir()).rename("kept")
    command("diff", "--only", "w", kept / "unbroken", kept / "resumed", status=1)


def test_progress_shows_on_a_terminal(scratch):
    assert "Run 1, unbroken: waiting for the first step" in on_terminal("check", "true", "{}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_ends_all_of_the_job_and_nothing_else(scratch, number):
    # The check inherits a child that it did not start, and its job leaves the process group.
    job = "setsid sleep 600 & echo $! $$; wait"
    script = f"sleep 600 >&- 2>&- & echo $! >&2; exec waypost check --verbose sh -c '{job}' {{}}"
    with subprocess.Popen(
        ["sh", "-c", script],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as check:
        bystander = int(check.stderr.readline())
        started = check.stderr.readline().decode().split()
        check.send_signal(number)
        assert check.wait() == -number
    assert ") Z " not in Path(f"/proc/{bystander}/stat").read_text()
    os.kill(bystander, signal.SIGKILL)
    assert [is_alive(pid) for pid in started] == [False, False]
