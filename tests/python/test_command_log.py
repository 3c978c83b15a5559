"""waypost log, and what ls says of a run as a whole."""

import csv
import io
import math

import numpy as np
import pytest

import waypost
from command_support import command, report


def job(folder, last, metrics, *, ends=True, **options):
    state = dict(w=np.zeros(1 << 10))
    run = waypost.Run(folder, state, **{"every_steps": 10} | options)
    while run.step < last:
        state["w"] += 1
        run.advance(metrics(run.step + 1))
    run.close() if ends else run.abandon()


def spiky(step):
    return {"loss": 50 if step == 333 else 1 / step}


def test_the_log_shows_each_step_once_with_the_verdicts_and_saves(tmp_path):
    job(tmp_path, 25, spiky, ends=False)
    job(tmp_path, 40, spiky)
    found = report("log", tmp_path)
    assert [(each["step"], each["metrics"]) for each in found["steps"]] == [
        (step, spiky(step)) for step in range(1, 41)
    ]
    kinds = [each["event"] for each in found["events"]]
    assert kinds == ["start", "save", "save", "end", "resume", "save", "save", "end"]
    resume, save = found["events"][4:6]
    assert (resume["step"], resume["verdict"], resume["compared_steps"]) == (20, "exact", 5)
    assert save["commit"] == 3 and save["pause_ns"] > 0 and save["duration_ns"] > 0
    assert "from step 20: exact over 5 repeated steps." in command("log", tmp_path).stdout


def test_a_spike_of_one_step_shows_in_the_plot(tmp_path):
    job(tmp_path, 1000, spiky, every_steps=1000)
    title, top, *_ = command("log", tmp_path, "--plot", "loss").stdout.splitlines()
    label, bars = top.split("│")
    assert (title, label.strip(), len(bars)) == ("loss", "50", 1 + round(65 * 332 / 999))
    assert "It has loss." in command("log", tmp_path, "--plot", "los", status=2).stderr


@pytest.mark.parametrize("value", [math.nan, math.inf, 0, 1e308])
def test_any_value_can_be_drawn(tmp_path, value):
    job(tmp_path, 3, lambda step: {"x": value * (-1) ** step})
    assert ("!" in command("log", tmp_path).stdout) == (not math.isfinite(value))


def test_the_csv_has_exact_numbers_and_names_that_stay_text(tmp_path):
    names = ["=1+1", "-loss", "1/2", 'a,"b"', "größe", "line\nbreak", "step"]
    job(tmp_path, 3, lambda step: dict.fromkeys(names, step / 7) if step != 2 else {})
    head, *rows = csv.reader(io.StringIO(command("log", tmp_path, "--csv").stdout))
    assert head == ["step", "'=1+1", "'-loss", "'1/2", 'a,"b"', "größe", "line\\nbreak"]
    assert rows[1] == ["2"] + [""] * 6
    assert [float(cell) for cell in rows[2]] == [3] + [3 / 7] * 6


def test_a_run_with_no_journal_and_a_folder_with_no_run_say_so(tmp_path):
    job(tmp_path / "run", 1, spiky, journal=False)
    assert "has no journal" in command("log", tmp_path / "run").stdout
    assert "not a run" in command("log", tmp_path, status=3).stderr


def test_ls_finds_a_trainer_s_run_and_shows_the_metric_that_decides(tmp_path):
    names = [*"abcdefg", "eval_loss"]
    job(tmp_path / "waypost", 1, lambda _: dict.fromkeys(names, 1), keep_best="eval_loss")
    head = command("ls", tmp_path).stdout.splitlines()[0].split()
    assert sorted(head[5:11]) == [*"abcde", "eval_loss"]
    assert len(waypost.history(tmp_path)) == 1


def test_ls_counts_shared_files_once_and_sees_a_live_job(tmp_path):
    state = dict(base=np.ones(1 << 18), w=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        assert "A job is live" in command("ls", tmp_path).stdout
        for _ in range(4):
            state["w"] += 1
            run.advance()
        assert report("ls", tmp_path)["live"] is True
    files = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("*/data-*")}
    found = report("ls", tmp_path)
    assert (found["live"], found["disk_bytes"]) == (False, sum(files.values()))
