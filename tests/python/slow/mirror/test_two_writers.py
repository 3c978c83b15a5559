"""Checksums, and writers that meet under one checkpoint's name."""

import base64
import hashlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost

from .servers import PATIENCE, Exchange, Gate, refusal
from .support import MIB, THREE_PARTS, command, contents, new_state, report, step, train

DATA = "000001-step-1/data-00001.safetensors"


def writes_manifest(request):
    return request.method == "PUT" and request.path.endswith("manifest.json")


def makes_data(request):
    return request.completes or (request.sends_data and "partNumber" not in request.query)


def fork(frozen_bytes=0):
    """Two lines of one run, whose second checkpoints have the same names and sizes."""
    train("ours", 1, frozen_bytes)
    shutil.copytree("ours", "theirs")
    train("ours", 2, frozen_bytes)
    state = new_state(frozen_bytes)
    with waypost.Run("theirs", state, every_steps=1) as run:
        for array in state.values():
            array[-1] += 1
        step(run, state)


def start(pool, proxy, folder, url, until):
    """Pushes up to a request. The result lets it go on, and gives its exit status."""
    gate = Gate()
    proxy.spoil(until, gate)
    push = pool.submit(subprocess.run, ["waypost", "push", folder, url], timeout=PATIENCE)
    assert gate.reached.wait(PATIENCE)

    def finish():
        gate.opened.set()
        return push.result().returncode

    return finish


def test_every_upload_carries_its_checksum_to_a_bucket_with_object_lock(s3, bucket, proxy):
    def check(exchange):
        digest = base64.b64encode(hashlib.md5(exchange.body).digest()).decode()
        good = exchange.headers["Content-MD5"] == digest
        (Exchange.relay if good else refusal(400, "InvalidRequest"))(exchange)

    bucket.name += "-locked"
    s3.create_bucket(Bucket=bucket.name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    s3.put_object_lock_configuration(
        Bucket=bucket.name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    proxy.spoil(lambda request: request.method == "PUT" and not request.copies, check, times=None)
    for until in (1, 2):
        train("run", until, THREE_PARTS, mirror=f"s3://{bucket.name}/{bucket.prefix}", keep_last=1)
    assert bucket.contents() == contents("run")


@pytest.mark.parametrize(
    ("frozen_bytes", "until"),
    [
        (0, makes_data),
        (0, writes_manifest),
        (2 * MIB, lambda request: request.copies),
        (THREE_PARTS, lambda request: request.completes),
    ],
    ids=["put", "manifest", "copy", "parts"],
)
def test_a_writer_that_is_overtaken_harms_nothing(bucket, proxy, frozen_bytes, until):
    fork(frozen_bytes)
    command("push", "ours", bucket.url, "--step", 1)
    with ThreadPoolExecutor() as pool:
        finish = start(pool, proxy, "ours", bucket.url, until)
        command("push", "theirs", bucket.url)
        assert finish() == 3
    assert bucket.contents() == contents("theirs")
    assert bucket.uploads() == []


@pytest.mark.parametrize("until", [makes_data, writes_manifest])
def test_a_manifest_does_not_stay_over_another_writers_data(bucket, proxy, until):
    fork()
    command("push", "ours", bucket.url, "--step", 1)
    with ThreadPoolExecutor() as pool:
        ours = start(pool, proxy, "ours", bucket.url, writes_manifest)
        theirs = start(pool, proxy, "theirs", bucket.url, until)
        assert (ours(), theirs()) == (3, 0)
    assert bucket.contents() == contents("theirs")


def test_data_that_looked_abandoned_is_spared_once_it_is_committed(bucket, proxy):
    fork()
    command("push", "ours", bucket.url, "--step", 1)
    with ThreadPoolExecutor() as pool:
        ours = start(pool, proxy, "ours", bucket.url, writes_manifest)
        theirs = start(pool, proxy, "theirs", bucket.url, lambda request: request.reads_data)
        assert (ours(), theirs()) == (0, 3)
    assert bucket.contents() == contents("ours")


def test_two_writers_of_the_same_checkpoint_both_succeed(bucket, proxy):
    train("run", 1, 2 * MIB)
    with ThreadPoolExecutor() as pool:
        finish = start(pool, proxy, "run", bucket.url, makes_data)
        command("push", "run", bucket.url)
        assert finish() == 0
    assert bucket.contents() == contents("run")


def test_a_server_without_conditions_is_looked_at_first(bucket, proxy):
    def overtake(exchange):
        bucket.write(DATA, b"theirs")
        refusal(501, "NotImplemented")(exchange)

    train("run", 1)
    proxy.spoil(makes_data, overtake)
    assert "Another writer" in command("push", "run", bucket.url, status=3)
    assert bucket.contents() == {DATA: b"theirs"}


@pytest.mark.parametrize("may_delete", [True, False])
def test_what_a_killed_upload_left_is_used_or_replaced(bucket, proxy, may_delete):
    train("run", 1, 2 * MIB)
    data = {name: content for name, content in contents("run").items() if "data" in name}
    for name, content in data.items():
        bucket.write(name, content)
    small = min(data, key=lambda name: len(data[name]))
    bucket.flip_last_bit(small)
    if may_delete:
        bucket.write("000001-step-1/data-00099.safetensors", b"stray")
    else:
        proxy.spoil(lambda request: request.method == "DELETE", refusal(403, "AccessDenied"), None)
    assert report("push", "run", bucket.url)["moved_bytes"] == len(data[small])
    assert bucket.contents() == contents("run")
