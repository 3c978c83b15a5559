"""Mirrors in a folder and behind fsspec."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import waypost
from contract import check_contract

JOB = """
import sys
import numpy as np
import waypost

state = {"weights": np.zeros(1 << 20), "random": np.random.default_rng(0)}
with waypost.Run("run", state, every_steps=1, keep_last=2, mirror=sys.argv[1]) as run:
    print(run.step, flush=True)
    while run.step < int(sys.argv[2]):
        state["weights"][run.step] = state["random"].random()
        run.advance()
np.save("weights.npy", state["weights"])
"""

FORGETFUL_JOB = """
import fsspec.asyn
import numpy as np
import waypost
from fsspec.implementations.local import LocalFileSystem

class Remote(LocalFileSystem):
    async_impl = True

    def ls(self, *arguments, **options):  # looks up its host as aiohttp does
        loop = fsspec.asyn.get_loop()
        fsspec.asyn.sync(loop, loop.getaddrinfo, "127.0.0.1", 80)
        return super().ls(*arguments, **options)

fsspec.register_implementation("local", Remote, clobber=True)
fsspec.config.conf["local"] = {"auto_mkdir": True}
run = waypost.Run("run", {"a": np.ones(1)}, every_steps=1, mirror="local://far")
run.advance()
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Faulty(LocalFileSystem):
    """A folder, whose calls a test can spoil."""

    cachable = False
    protocol = "faulty"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("faulty://"))


fsspec.register_implementation("faulty", Faulty)


def train(mirror, steps, **options):
    state = {"weights": np.zeros(4), "frozen": np.ones(1 << 18)}
    with waypost.Run("run", state, every_steps=1, mirror=mirror, **options) as run:
        while run.step < steps:
            state["weights"] += 1
            run.advance(loss=1 / (run.step + 1))
    return state["weights"][0], run.restored and run.restored.step


@pytest.mark.parametrize("url", ["memory://runs/a b", "local://{}/runs/é"])
def test_fsspec_keeps_the_contract_of_a_store(url, tmp_path):
    check_contract(url.format(tmp_path))


@pytest.mark.parametrize(
    "mirror",
    [
        "nfs/a",
        Path("nfs/a"),
        "~/a/",
        "file://{}/a",
        "local://{}/a",
        "memory://{}/a",
        "filecache::file://{}/a",
        "dir::local://{}/a",
    ],
    ids=repr,
)
def test_a_new_machine_resumes_from_the_mirror(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    mirror = mirror.format(tmp_path) if isinstance(mirror, str) else mirror
    train(mirror, 3, keep_last=1)
    shutil.rmtree("run")
    assert train(mirror, 5, keep_last=1) == (5, 3)
    assert [each.step for each in waypost.checkpoints(mirror)] == [5]
    assert [row["step"] for row in waypost.history("run")] == [1, 2, 3, 4, 5]
    assert not os.path.exists("~")


def test_a_mirrors_folder_opens_as_a_run_and_holds_no_litter():
    for steps in (1, 2, 3):
        train("nfs", steps, keep_last=2)
    assert waypost.load("nfs")["weights"][0] == 3
    subprocess.run(["waypost", "verify", "nfs"], check=True, capture_output=True)
    names = sorted(path.name for path in Path("nfs").iterdir() if path.is_dir())
    assert names == ["000002-step-2", "000003-step-3"]
    assert sorted(os.listdir(f"nfs/{names[1]}")) == sorted(os.listdir(f"run/{names[1]}"))


def test_a_run_that_lived_on_the_network_becomes_the_mirror():
    train(None, 2)
    os.rename("run", "nfs")
    assert train("nfs", 4, keep_last=1) == (4, 2)
    assert [each.step for each in waypost.checkpoints("nfs")] == [4]
    for folder in ("run", "nfs"):
        assert [row["step"] for row in waypost.history(folder)] == [1, 2, 3, 4]


def test_a_run_moves_into_its_mirror_and_out_again_with_its_history():
    train("nfs", 2)
    shutil.rmtree("run")
    os.rename("nfs", "run")
    train(None, 3)
    os.rename("run", "nfs")
    train("nfs", 4)
    assert [row["step"] for row in waypost.history("nfs")] == [1, 2, 3, 4]


@pytest.mark.parametrize("mirror", ["nfs", "local://{}/nfs"])
def test_the_best_checkpoint_is_found_on_a_new_machine(mirror, tmp_path):
    def best_after(*losses):
        state = {"weights": np.zeros(1)}
        options = {"keep_last": 1, "keep_best": "loss", "mirror": mirror.format(tmp_path)}
        with waypost.Run("run", state, every_steps=1, **options) as run:
            for loss in losses:
                state["weights"] += 1
                run.advance(loss=loss)
        step = waypost.load(run.best)["weights"][0]
        shutil.rmtree("run")
        return step

    assert best_after(1, 5) == best_after(4) == best_after(1, 3) == 1
    assert best_after(0.5, 2) == 6


@pytest.mark.parametrize("mirror", ["nfs", "local://{}/nfs"])
def test_a_job_that_is_killed_in_mid_upload_and_loses_its_disk_ends_the_same(mirror, tmp_path):
    words = [sys.executable, "-c", JOB, mirror.format(tmp_path)]
    with subprocess.Popen([*words, "1000000"], stdout=subprocess.DEVNULL) as job:
        while len(list(Path("nfs").glob("*-step-*"))) < 3 and job.poll() is None:
            time.sleep(0.001)
        job.kill()
    shutil.rmtree("run")
    goal = max(each.step for each in waypost.checkpoints("nfs") if not each.damage) + 2
    resumed = subprocess.run([*words, str(goal)], check=True, capture_output=True)
    assert int(resumed.stdout) == goal - 2
    assert np.array_equal(np.load("weights.npy")[:goal], np.random.default_rng(0).random(goal))
    assert all((path.parent / "manifest.json").exists() for path in Path("nfs").glob("*/data-*"))


def test_a_mirror_that_cannot_be_listed_does_not_pass_for_a_new_run(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError("no ticket")

    train(f"faulty://{tmp_path}/far", 2)
    shutil.rmtree("run")
    monkeypatch.setattr(Faulty, "ls", refuse)
    with pytest.raises(waypost.StorageError, match=r"no ticket.*whether this run is new"):
        train(f"faulty://{tmp_path}/far", 2)


def test_ctrl_c_ends_the_wait_for_a_store_that_hangs(tmp_path, monkeypatch):
    over = threading.Event()

    def hang(*arguments, **options):
        os.kill(os.getpid(), signal.SIGINT)
        over.wait()
        return []

    monkeypatch.setattr(Faulty, "ls", hang)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(f"faulty://{tmp_path}/far", 1)
    finally:
        over.set()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("mirror", "words"),
    [
        ("abfs://container/run", "pip install adlfs"),
        ("nowhere://bucket/run", "Protocol not known: nowhere"),
        ("sftp://me:secret@localhost/run", "holds a password"),
        (Path("gs://bucket/run"), "give a URL as text"),
        ("./run/", "the run's own folder"),
        ("local://run", "the run's own folder"),
        ("simplecache::/nfs", "ends in no URL"),
        ("https://me.blob.core.windows.net/runs/a?sig=secret", "abfs://container/prefix"),
        ("link", "the run's own folder"),
        ("file", "is a file, not a folder"),
    ],
)
def test_a_mirror_that_cannot_work_is_refused_with_the_cause(mirror, words):
    os.symlink("run", "link")
    Path("file").touch()
    with pytest.raises(waypost.Error, match=words) as caught:
        train(mirror, 1)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["sftp://me:secret@localhost/a", "az://runs/a?sp=r&sig=secret"])
def test_no_message_shows_the_secret_in_a_url(url, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(f"403, url='{url}'")

    monkeypatch.setattr(Faulty, "ls", refuse)
    for call in (
        lambda: waypost.save(url, {}),
        lambda: waypost.Run(url, {}),
        lambda: waypost.pin(url),
        lambda: waypost.load(f"faulty://{tmp_path}"),
    ):
        with pytest.raises(waypost.Error, match=url[:7]) as caught:
            call()
        assert "secret" not in str(caught.value)


def test_a_run_that_is_never_closed_uploads_through_an_event_loop():
    job = subprocess.run([sys.executable, "-c", FORGETFUL_JOB], capture_output=True, text=True)
    assert (job.returncode, job.stderr) == (0, "")
    assert waypost.load("far")["a"] == 1


def branch(name, weight):
    shutil.copytree("run", name)
    state = {"weights": np.zeros(4), "frozen": np.ones(1 << 18)}
    with waypost.Run(name, state) as run:
        state["weights"][:] = weight
        run.advance()


def once(monkeypatch, method, ending, action):
    """Acts ahead of the first call whose path has that ending, and holds the others meanwhile."""
    real, lock, pending = getattr(Faulty, method), threading.Lock(), [action]

    def call(self, path, *arguments, **options):
        with lock:
            if pending and str(path).endswith(ending):
                pending.pop()()
        return real(self, path, *arguments, **options)

    monkeypatch.setattr(Faulty, method, call)


def test_a_late_writer_leaves_a_committed_checkpoint_alone(tmp_path, monkeypatch):
    train("far", 1)
    branch("rival", 7)
    push = ["waypost", "push", "rival", "far"]
    once(monkeypatch, "makedirs", "step-2", lambda: subprocess.run(push, capture_output=True))
    with pytest.raises(waypost.ExistsError):
        train(f"faulty://{tmp_path}/far", 2, keep_last=1)
    assert waypost.load("far", step=2)["weights"][0] == 7


def test_a_writer_whose_files_were_replaced_commits_nothing(tmp_path, monkeypatch):
    def replace():
        for file in Path("rival").glob("*-step-2/data-*"):
            shutil.copyfile(file, "draft")
            os.rename("draft", Path("far", *file.parts[1:]))

    train("far", 1)
    branch("rival", 7)
    once(monkeypatch, "pipe_file", "step-2/manifest.json", replace)
    with suppress(waypost.StorageError):  # unless it is tried again, and then succeeds
        train(f"faulty://{tmp_path}/far", 2, keep_last=1)
    assert waypost.load(f"faulty://{tmp_path}/far")["weights"][0] in (1, 2)


@pytest.mark.parametrize("mirror", ["far", "local://{}/far"])
def test_the_files_of_a_killed_upload_are_replaced(mirror, tmp_path):
    train("far", 1)
    branch("rival", 7)
    ignore = shutil.ignore_patterns("manifest.json")
    shutil.copytree("rival/000002-step-2", "far/000002-step-2", ignore=ignore)
    train(mirror.format(tmp_path), 2)
    assert waypost.load("far")["weights"][0] == 2


def test_a_missing_fsspec_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(waypost.UnsupportedError, match="pip install fsspec"):
        train("gs://bucket/run", 1)


def test_the_command_pushes_to_a_folder_and_says_what_it_cannot_reach():
    train(None, 2)
    subprocess.run(["waypost", "push", "run", "nfs"], check=True, capture_output=True)
    subprocess.run(["waypost", "pull", "nfs", "back"], check=True, capture_output=True)
    assert [each.step for each in waypost.checkpoints("back")] == [1, 2]
    refused = subprocess.run(["waypost", "ls", "gs://bucket/run"], capture_output=True, text=True)
    assert refused.returncode and "through fsspec" in refused.stderr
