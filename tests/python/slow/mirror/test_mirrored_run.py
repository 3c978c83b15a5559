import contextlib
import logging
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import waypost

from .servers import PATIENCE, Exchange, Gate, eventually, refusal
from .support import (
    INTERRUPTIBLE,
    MIB,
    THREE_PARTS,
    command,
    contents,
    flipped,
    new_state,
    report,
    step,
    steps,
    train,
)

DATA = "data-00001.safetensors"

SCRIPT = """
import sys
import numpy as np
import waypost

state = {"weights": np.zeros(int(sys.argv[2]), np.uint8)}
with waypost.Run("run", state, every_steps=1, mirror=sys.argv[1]) as run:
    while run.step < 1:
        state["weights"] += 1
        run.advance()
"""


def start_script(bucket, size_bytes):
    words = [*INTERRUPTIBLE, sys.executable, "-c", SCRIPT, bucket.url, str(size_bytes)]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True)


def sends_data(request):
    return request.sends_data


def hold(proxy, matches=sends_data):
    gate = Gate()
    proxy.spoil(matches, gate)
    return gate


@contextlib.contextmanager
def outage(proxy):
    proxy.spoil(lambda request: True, Exchange.drop, times=None)
    yield
    proxy.rules.clear()


def same_weights(a, b):
    return a["weights"].tobytes() == b["weights"].tobytes()


def seed_bucket(bucket, until):
    train("seed", until)
    command("push", "seed", bucket.url)


@pytest.fixture(autouse=True)
def one_attempt(monkeypatch, caplog):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    caplog.set_level(logging.INFO, "waypost")


def test_a_new_machine_resumes_exactly_from_the_mirror(bucket, minio, caplog):
    train("first", 3, mirror=bucket.url, keep_last=1)
    assert bucket.steps() == [3]
    assert bucket.contents() == contents("first")
    assert same_weights(train("second", 6, mirror=bucket.url), train("whole", 6))
    assert steps("second") == [3, 4, 5, 6]
    assert bucket.steps()[-1] == 6
    stored = b"".join(bucket.contents().values()) + caplog.text.encode()
    assert minio.secret_key.encode() not in stored


def test_a_folder_that_fell_behind_catches_up_and_one_that_is_current_downloads_nothing(
    bucket, proxy
):
    train("old", 1, mirror=bucket.url)
    train("new", 3, mirror=bucket.url)
    for downloads in (1, 0):
        proxy.requests.clear()
        with waypost.Run("old", new_state(), mirror=bucket.url) as run:
            assert run.step == 3
        assert sum(request.reads_data for request in proxy.requests) == downloads


def test_a_resume_falls_back_past_damage_in_the_mirror(bucket):
    seed_bucket(bucket, 3)
    bucket.flip_last_bit(f"000003-step-3/{DATA}")
    bucket.write(f"000004-step-4/{DATA}", b"no manifest")
    with pytest.warns(Warning, match="000003-step-3.*weights"):
        state = train("run", 3, mirror=bucket.url, keep_last=1)
    assert same_weights(state, train("whole", 3))
    left = report("ls", bucket.url, status=1)["checkpoints"]
    assert [(item["commit"], bool(item["damage"])) for item in left] == [(3, True), (5, False)]
    assert not any(key.startswith("000004") for key in bucket.contents())


def test_a_mirror_with_only_damage_is_an_error_not_a_fresh_start(bucket):
    seed_bucket(bucket, 1)
    bucket.flip_last_bit(f"000001-step-1/{DATA}")
    with pytest.raises(waypost.CorruptError, match=r"s3:.* is damaged"):
        train("run", 1, mirror=bucket.url)


def test_the_mirror_replaces_a_checkpoint_that_is_damaged_here(bucket):
    seed_bucket(bucket, 2)
    path = Path(f"seed/000002-step-2/{DATA}")
    path.write_bytes(damaged := flipped(path.read_bytes()))
    with pytest.warns(Warning, match="damaged"):
        run = waypost.Run("seed", new_state(), mirror=bucket.url)
    run.close()
    assert run.step == 2
    assert Path(f"seed/000002-step-2.damaged-1/{DATA}").read_bytes() == damaged


def test_a_step_that_only_the_mirror_has_can_be_asked_for(bucket):
    seed_bucket(bucket, 3)
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, resume=2, every_steps=1) as run:
        assert run.step == 2
        step(run, state)
        run.restore(1)
        assert same_weights(state, train("whole", 1))


def test_a_fresh_start_is_refused_if_the_mirror_has_checkpoints(bucket):
    seed_bucket(bucket, 1)
    with pytest.raises(waypost.Error, match="the mirror of"):
        train("run", 1, mirror=bucket.url, resume=False)


def test_another_runs_mirror_is_refused(bucket):
    seed_bucket(bucket, 3)
    train("run", 1)
    with pytest.raises(waypost.Error, match="another run"):
        train("run", 5, mirror=bucket.url, keep_last=1)
    assert bucket.contents() == contents("seed")
    assert steps("run") == [1]


def test_a_second_writer_stops_the_uploads_instead_of_being_overwritten(bucket):
    train("run", 1, mirror=bucket.url)
    state = new_state()
    run = waypost.Run("run", state, mirror=bucket.url, every_steps=1, keep_last=1)
    train("rival", 2, mirror=bucket.url)
    for _ in range(3):
        step(run, state)
    with pytest.raises(waypost.Error, match="continued elsewhere"):
        run.close()
    assert bucket.contents() == contents("rival")


def test_a_push_during_training_does_not_pass_for_a_second_writer(bucket, proxy):
    gate = hold(proxy)
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, every_steps=1, keep_last=1) as run:
        step(run, state)
        assert gate.reached.wait(PATIENCE)
        step(run, state)
        command("push", "run", bucket.url, "--newest")
        step(run, state)
        assert steps("run") == [1, 3]
        gate.opened.set()
    assert bucket.steps() == [3]


@pytest.mark.parametrize("same_run", [False, True])
def test_a_rollback_does_not_take_a_second_writers_checkpoint(bucket, same_run):
    if same_run:
        train("run", 1, mirror=bucket.url)
    state = new_state()
    run = waypost.Run("run", state, mirror=bucket.url, every_steps=1)
    train("rival", 4, mirror=bucket.url)
    while run.step < 2:
        step(run, state)
    run.restore()
    assert run.step == 2
    with pytest.raises(waypost.Error, match="no checkpoint of step 3"):
        run.restore(3)
    with pytest.raises(waypost.Error, match=r"elsewhere|another run"):
        run.close()


def test_a_rollback_does_not_take_another_run_that_an_outage_hid(bucket, proxy):
    seed_bucket(bucket, 1)
    train("run", 2, keep_last=1)
    with outage(proxy):
        run = waypost.Run("run", new_state(), mirror=bucket.url)
    with pytest.raises(waypost.Error, match="no checkpoint of step 1"):
        run.restore(1)
    with pytest.raises(waypost.Error, match="another run"):
        run.close()


def test_a_rollback_downloads_what_this_process_uploaded(bucket):
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, every_steps=1) as run:
        step(run, state)
        eventually(lambda: bucket.steps() == [1])
        step(run, state)
        shutil.rmtree("run/000001-step-1")
        run.restore(1)
        assert same_weights(state, train("whole", 1))


def test_an_empty_folder_with_an_unreachable_mirror_is_an_error(bucket, proxy):
    with outage(proxy), pytest.raises(waypost.StorageError, match="holds no checkpoint"):
        train("run", 1, mirror=bucket.url)
    with pytest.raises(waypost.StorageError, match="NoSuchBucket"):
        train("run", 1, mirror="s3://absent/run")


def test_training_outlasts_an_outage(bucket, proxy, caplog):
    train("run", 1)
    state = new_state()
    with outage(proxy):
        run = waypost.Run("run", state, mirror=bucket.url, every_steps=1)
        step(run, state)
        run.restore()
        assert "Could not list" in caplog.text
    run.close()
    assert 2 in bucket.steps()


def test_a_rollback_to_the_newest_checkpoint_needs_no_network(bucket, proxy):
    gate = hold(proxy)
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, every_steps=1) as run:
        step(run, state)
        assert gate.reached.wait(PATIENCE)
        proxy.requests.clear()
        run.restore()
        assert proxy.requests == []
        gate.opened.set()


@pytest.mark.parametrize("fault", [Exchange.drop, refusal(404, "NoSuchBucket")])
def test_a_rollback_works_during_an_outage_and_finds_the_mirror_after_it(bucket, proxy, fault):
    seed_bucket(bucket, 3)
    shutil.rmtree("seed/000001-step-1")
    proxy.spoil(lambda request: True, fault, times=None)
    with waypost.Run("seed", new_state(), mirror=bucket.url) as run:
        run.restore(2)
        proxy.rules.clear()
        run.restore(1)
        assert run.step == 1


def test_close_fails_if_the_newest_checkpoint_did_not_arrive(bucket, proxy):
    seed_bucket(bucket, 2)
    proxy.spoil(sends_data, refusal(403, "AccessDenied"), times=None)
    with pytest.raises(waypost.StorageError, match=r"AccessDenied.*waypost push"):
        train("seed", 4, mirror=bucket.url, keep_last=1)
    assert bucket.steps() == [1, 2]
    assert steps("seed")[-1] == 4


def test_a_last_save_that_fails_does_not_end_the_upload_before_it(bucket, proxy):
    proxy.spoil(sends_data, refusal(503, "SlowDown"))
    state = new_state()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run = waypost.Run("run", state, mirror=bucket.url, every_steps=1)
    step(run, state)
    eventually(proxy.all_faults_struck)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
        state["too large"] = np.zeros(MIB)
        run.advance()
        with pytest.raises(waypost.StorageError, match="step 2"), run:
            raise KeyError
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps("run") == bucket.steps() == [1]


def test_a_slow_mirror_skips_ahead_while_training_goes_on(bucket, proxy, caplog):
    gate = hold(proxy)
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, every_steps=1, keep_last=2) as run:
        step(run, state)
        assert gate.reached.wait(PATIENCE)
        for _ in range(5):
            step(run, state)
        assert steps("run") == [1, 5, 6]
        gate.opened.set()
    assert bucket.steps() == [1, 6]
    assert "skips 000005-step-5" in caplog.text


def test_skipping_ahead_spares_the_best_and_the_pinned(bucket, proxy):
    gate = hold(proxy)
    state = new_state()
    options = {"every_steps": 1, "keep_last": 1, "keep_best": "loss"}
    with waypost.Run("run", state, mirror=bucket.url, **options) as run:
        for loss in (3, 1, 4, 5, 6):
            step(run, state, loss=loss)
            assert gate.reached.wait(PATIENCE)
            if run.step == 3:
                command("pin", "run")
        gate.opened.set()
    assert {2, 3, 5} <= set(bucket.steps())
    assert 4 not in bucket.steps()


def test_the_best_checkpoint_follows_after_its_upload_failed(bucket, proxy, caplog):
    proxy.spoil(sends_data, refusal(503, "SlowDown"))
    state = new_state()
    with waypost.Run("run", state, mirror=bucket.url, every_steps=1, keep_best="loss") as run:
        step(run, state, loss=1)
        eventually(proxy.all_faults_struck)
        step(run, state, loss=2)
    assert bucket.steps() == [1, 2]


def test_retention_in_the_bucket_waits_for_a_newer_whole_commit(bucket, proxy, caplog):
    seed_bucket(bucket, 3)
    command("pin", "seed/000001-step-1")
    gate = hold(proxy, lambda request: request.path.endswith("step-4/manifest.json"))
    state = new_state()
    with waypost.Run("seed", state, mirror=bucket.url, every_steps=1, keep_last=1) as run:
        step(run, state)
        assert gate.reached.wait(PATIENCE)
        assert bucket.steps() == [1, 2, 3]
        gate.opened.set()
        eventually(lambda: bucket.steps() == [1, 4])
        waypost.annotate("seed", accuracy=0.5)
    assert {key.split("/")[0] for key in bucket.contents()} == {"000001-step-1", "000004-step-4"}
    assert report("ls", bucket.url)["checkpoints"][-1]["metrics"] == {"accuracy": 0.5}
    assert f"Deleted {bucket.url}/000002-step-2" in caplog.text
    deleted = [request.path for request in proxy.requests if request.method == "DELETE"]
    assert [Path(path).name for path in deleted] == ["manifest.json", DATA] * 2


def test_a_mirror_that_may_not_delete_only_warns(bucket, proxy, caplog):
    seed_bucket(bucket, 1)
    proxy.spoil(lambda request: request.method == "DELETE", refusal(403, "AccessDenied"), None)
    train("seed", 2, mirror=bucket.url, keep_last=1)
    assert bucket.steps() == [1, 2]
    assert "Could not delete" in caplog.text


def test_a_mirror_that_may_not_delete_still_finishes_a_broken_upload(bucket, proxy):
    train("run", 1)
    bucket.write(f"000001-step-1/{DATA}", b"left by an earlier attempt")
    proxy.spoil(lambda request: request.method == "DELETE", refusal(403, "AccessDenied"), None)
    train("run", 1, mirror=bucket.url)
    assert bucket.contents() == contents("run")


def test_a_restart_finishes_the_upload_that_a_kill_cut_short(bucket, proxy):
    gate = hold(proxy)
    with start_script(bucket, THREE_PARTS) as script:
        reached = gate.reached.wait(PATIENCE)
        script.kill()
    assert reached
    assert (bucket.steps(), len(bucket.uploads())) == ([], 1)
    with start_script(bucket, THREE_PARTS) as script:
        assert script.wait() == 0, script.stderr.read()
    assert bucket.contents() == contents("run")
    assert bucket.uploads() == []


def test_ctrl_c_gets_through_while_opening_hangs(bucket, proxy, monkeypatch):
    monkeypatch.setenv("WAYPOST_S3_TIMEOUT", "1h")
    train("run", 1)
    gate = hold(proxy, lambda request: True)
    with start_script(bucket, 8) as script:
        reached = gate.reached.wait(PATIENCE)
        script.send_signal(signal.SIGINT)
        try:
            said = script.communicate(timeout=PATIENCE)[1]
        finally:
            script.kill()
    assert reached
    assert "KeyboardInterrupt" in said
    assert "Going on" not in said


def test_ctrl_c_gets_through_while_a_download_hangs(bucket, proxy, monkeypatch):
    monkeypatch.setenv("WAYPOST_S3_TIMEOUT", "1h")
    with start_script(bucket, 8) as script:
        assert script.wait() == 0, script.stderr.read()
    shutil.rmtree("run")
    gate = hold(proxy, lambda request: request.reads_data)
    with start_script(bucket, 8) as script:
        reached = gate.reached.wait(PATIENCE)
        script.send_signal(signal.SIGINT)
        try:
            assert "KeyboardInterrupt" in script.communicate(timeout=PATIENCE)[1]
        finally:
            script.kill()
    assert reached
    assert not list(Path("run").glob("0*"))


def test_the_journal_follows_the_run_to_a_new_machine(bucket):
    def job(folder, last):
        state = {"weights": np.zeros(1)}
        with waypost.Run(folder, state, every_steps=30_000, mirror=bucket.url) as run:
            while run.step < last:
                state["weights"] += 1
                run.advance(loss=1 / (run.step + 1))
        return run.id

    assert job("first", 70_000) == job("second", 70_005) == job("first", 70_010)
    assert Path("first/.waypost.journal").stat().st_size > MIB
    command("pull", bucket.url, "pulled")
    expected = [{"step": step, "loss": 1 / step} for step in range(1, 70_011)]
    assert waypost.history("first") == waypost.history("pulled") == expected
