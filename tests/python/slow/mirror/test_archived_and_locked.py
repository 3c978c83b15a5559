"""Checkpoints that a bucket will not hand out, or will not delete."""

import shutil

import pytest

import waypost

from .servers import refusal
from .support import command, report, steps, train

RULES = {"keep_last": 2, "keep_every_steps": 3}


def archive(proxy, step, ending):
    def reads(request):
        source = request.headers.get("x-amz-copy-source", request.method == "GET" and request.path)
        return source and f"-step-{step}/" in source and source.endswith(ending)

    proxy.spoil(reads, refusal(403, "InvalidObjectState"), times=None)


def train_in_turns(first, last, url):
    for until in range(first, last + 1):
        train("run", until, mirror=url, **RULES)


# Lifecycle rules pass over small objects, unless they are told otherwise.
@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_an_archived_checkpoint_stops_nothing_else(bucket, proxy, ending):
    train_in_turns(1, 3, bucket.url)
    archive(proxy, 2, ending)
    archive(proxy, 3, ending)
    train_in_turns(3, 7, bucket.url)
    unknown = [] if ending else [2]  # it may be pinned, or the best
    assert bucket.steps() == steps(bucket.url) == [*unknown, 3, 6, 7]
    assert ("archived" in command("ls", bucket.url)) == (not ending)
    assert {one["result"] for one in report("push", "run", bucket.url)["checkpoints"]} == {
        "present"
    }

    said = command("pull", bucket.url, "copy", status=3)
    assert "000003-step-3 is archived" in said
    assert steps("copy") == [6, 7]
    shutil.rmtree("run")
    resumed = train("run", 8, mirror=bucket.url, **RULES)
    assert resumed["weights"].tobytes() == train("whole", 8)["weights"].tobytes()


@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_an_archived_newest_checkpoint_is_not_passed_over(bucket, proxy, ending):
    train_in_turns(1, 2, bucket.url)
    archive(proxy, 2, ending)
    with pytest.raises(waypost.StorageError, match=r"step-2.*archived: restore it"):
        train("elsewhere", 3, mirror=bucket.url)
    assert "archived" in command("pull", bucket.url, "copy", "--newest", status=3)
    assert not any(name.endswith("step-2/notes.json") for name in bucket.names())


@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_a_locked_checkpoint_stays_and_the_others_go(bucket, proxy, caplog, ending):
    def deletes_first(request):
        return request.method == "DELETE" and "-step-1/" in request.path and ending in request.path

    proxy.spoil(deletes_first, refusal(403, "AccessDenied"), times=None)
    train_in_turns(1, 5, bucket.url)
    assert bucket.steps() == [*([] if ending else [1]), 3, 4, 5]
    assert "AccessDenied" in caplog.text
    proxy.rules.clear()
    train_in_turns(6, 6, bucket.url)
    assert {name.split("/")[0][-1] for name in bucket.names()} == set("356")


def test_a_pin_reaches_a_bucket_that_demands_a_condition_on_each_write(bucket, proxy):
    def may_overwrite(request):
        return (
            request.method == "PUT"
            and "-step-" in request.path
            and not request.query
            and "if-none-match" not in request.headers
        )

    proxy.spoil(may_overwrite, refusal(403, "AccessDenied"), times=None)
    train_in_turns(1, 1, bucket.url)
    waypost.pin("run/000001-step-1")
    train_in_turns(2, 5, bucket.url)
    assert bucket.steps() == [1, 3, 4, 5]
