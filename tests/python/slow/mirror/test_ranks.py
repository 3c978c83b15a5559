"""A job of several ranks with a mirror."""

import os
import shutil
import time
from pathlib import Path

import pytest

import waypost
from rank_support import on_ranks, outcomes
from rank_training import train, train_without_waypost

from .servers import refusal
from .support import contents, flipped


def job(rank, environment, folder, steps, **options):
    """The ranks are forked from a server, which has the environment of an earlier test."""
    os.environ.clear()
    os.environ.update(environment)
    return train(rank, folder, "fsdp", steps, **options)


def launch(start, size, folder, steps, **options):
    return start(size, job, dict(os.environ), Path(folder).absolute(), steps, **options)


def test_ranks_on_new_machines_resume_exactly_from_the_mirror(bucket, proxy):
    expected = on_ranks(2, train_without_waypost, "fsdp", 7)
    launch(on_ranks, 2, "first", 4, mirror=bucket.url, keep_last=1)
    assert bucket.contents() == contents("first")
    files = [name for name in bucket.names() if name.endswith(".safetensors")]

    proxy.requests.clear()
    resumed = launch(on_ranks, 2, "second", 7, mirror=bucket.url, keep_last=1)
    assert [result["start"] for result in resumed] == [4, 4]
    assert [result["final"] for result in resumed] == [result["final"] for result in expected]
    assert sum(request.reads_data for request in proxy.requests) == len(files) >= 2
    assert bucket.steps() == [7]


def test_the_mirror_mends_another_ranks_part(bucket):
    saved = launch(on_ranks, 2, "run", 2, mirror=bucket.url)
    path = Path("run/000001-step-2/data-00001-00001.safetensors")
    path.write_bytes(flipped(path.read_bytes()))
    resumed = launch(on_ranks, 2, "run", 2, mirror=bucket.url)
    assert [result["resumed"] for result in resumed] == [result["final"] for result in saved]


def test_ranks_wait_for_a_download_that_outlasts_their_timeout(bucket, proxy):
    def crawl(exchange):
        time.sleep(8)  # the ranks' time-out runs on gloo's own clock
        exchange.relay()

    launch(on_ranks, 2, "run", 2, mirror=bucket.url)
    shutil.rmtree("run")
    proxy.spoil(lambda request: request.reads_data, crawl)
    resumed = launch(on_ranks, 2, "run", 2, mirror=bucket.url, timeout=6)
    assert [result["start"] for result in resumed] == [2, 2]


@pytest.mark.parametrize("stage", ["list", "download"])
def test_every_rank_hears_why_the_mirror_could_not_be_read(bucket, proxy, stage):
    launch(on_ranks, 2, "first", 2, mirror=bucket.url)
    proxy.spoil(lambda r: stage == "list" or r.reads_data, refusal(403, "AccessDenied"), None)
    for error in launch(outcomes, 2, "second", 2, mirror=bucket.url):
        assert isinstance(error, waypost.StorageError)
        assert f"Could not {stage}" in str(error)
