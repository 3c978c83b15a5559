"""Paths with a ~, names with control characters, and files that do not open at once."""

import fcntl
import logging
import os
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import waypost
from command_support import command

ODD = "a\x1b[2J\r\nb\t\x9b\u202eé"
ESCAPED = r"a\x1b[2J\x0d\nb\t\u009b\u202eé"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in "home", "here":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder(home):
    (home / "a=b").write_text("w -> v\n")
    waypost.save("~/best", {"w": np.ones(2)})
    waypost.annotate(Path("~/best"), loss=2)
    waypost.pin("~/best")
    [found] = waypost.checkpoints("~/best")
    assert (found.path, found.metrics, found.pinned) == (home / "best", {"loss": 2}, True)
    waypost.unpin("~/best")
    assert waypost.load_into({"v": np.zeros(2)}, "~/best", rename="~/a=b").loaded == ["v"]
    command("convert", "~/best", "~/copy.npz", "--rules=~/a=b")
    assert list(waypost.load(b"~/copy.npz")) == ["v"]
    assert not os.listdir()
    command("convert", "~/best", "./~")
    command("convert", "~/best", "~no such user")
    assert sorted(os.listdir()) == ["~", "~no such user"]


def test_a_checkpoint_outlives_a_change_of_directory(home):
    with waypost.Run("run", {"w": np.ones(2)}) as run:
        run.save()
    with waypost.open("run") as reader:
        found = [reader.checkpoint, *waypost.checkpoints("run")]
    os.chdir(home)
    assert [waypost.load(checkpoint)["w"].tolist() for checkpoint in found] == [[1, 1]] * 2


def test_errors_escape_names_and_paths():
    with pytest.raises(waypost.NotFoundError) as missing:
        waypost.load(ODD + os.fsdecode(b"\xff"))
    assert str(missing.value) == ESCAPED + r"\xff does not exist."
    with pytest.raises(waypost.UsageError) as unsavable:
        waypost.save("saved", {ODD: threading.Lock()})
    assert ESCAPED in str(unsavable.value)
    waypost.save("saved", {"model": {ODD: np.ones(1)}})
    with pytest.raises(waypost.MismatchError) as mismatch:
        waypost.Run("run", {"model": {"w": np.ones(1)}}, start_from="saved")
    lines = str(mismatch.value).split("\n")
    assert any(line.startswith(f"  model/{ESCAPED} ") for line in lines)
    assert all(line.isprintable() for line in lines)


def test_the_log_and_warnings_escape_paths_and_keep_their_own_lines(caplog):
    caplog.set_level(logging.INFO, "waypost")
    with waypost.Run(ODD, {"w": np.ones(2)}, keep_last=2) as run:
        for _ in range(2):
            run.advance()
            run.save()
    (waypost.checkpoints(ODD)[-1].path / "manifest.json").write_text("")
    with warnings.catch_warnings(record=True, action="always") as caught:
        waypost.Run(ODD, {"w": np.ones(2)}).close()
    damage, outcome = str(caught[0].message).split("\n")
    assert ESCAPED in damage
    assert outcome == "Resuming from step 1 instead."
    assert f"{damage}\n{outcome}" in caplog.messages
    assert "".join(caplog.messages).replace("\n", "").isprintable()


@pytest.mark.parametrize("odd", [ODD, 'a\\n"\n', "$", '$"a"', "\\x41\u2028"], ids=ascii)
def test_the_rules_that_match_prints_read_back(odd):
    for name, prefix in ("odd", odd), ("plain", "encoder"):
        waypost.save(name, {f"{prefix}.weight": np.ones((2, 3)), f"{prefix}.bias": np.ones(2)})
    for source, target in ("odd", "plain"), ("plain", "odd"):
        Path("rules").write_text(command("match", source, target).stdout)
        command("convert", source, "copy", "--force", "--rules", "rules")
        assert list(waypost.load("copy")) == list(waypost.load(target))
        arguments = eval(f"dict({command('match', '--python', source, target).stdout})")
        assert len(waypost.load_into(waypost.load(target), source, **arguments).loaded) == 2


def test_a_rule_file_reads_escapes_and_refuses_bad_ones():
    waypost.save("saved", {"\t\r\n": np.ones(1)})
    Path("rules").write_text(r'$"\t\r\n" -> $"\x61\u002eb"')
    assert waypost.load_into({"a.b": np.ones(1)}, "saved", rename="rules").loaded == ["a.b"]
    for rule in r'$"\q" -> a', r'$"\x0" -> a', r'$"\x00" -> a', '$"a\\':
        Path("rules").write_text(rule)
        with pytest.raises(waypost.UsageError, match=r"line 1: .* a backslash starts"):
            waypost.load_into({"a": np.ones(1)}, "saved", rename="rules")


def test_a_leased_file_is_waited_for():
    np.save("array.npy", np.ones(2))
    with Path("array.npy").open("rb") as holder:
        before = signal.signal(
            signal.SIGIO, lambda *_: fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        )
        try:
            fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            command("verify", "array.npy")
        finally:
            signal.signal(signal.SIGIO, before)


@pytest.mark.parametrize("name", ["manifest.json", "data-00001.safetensors"])
def test_a_pipe_in_the_place_of_a_file_is_damage(name):
    waypost.save("saved", {"w": np.ones(2)})
    Path("saved", name).unlink()
    os.mkfifo(Path("saved", name))
    command("verify", "saved", status=1, timeout=60)
