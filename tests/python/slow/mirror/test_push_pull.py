import shutil
from pathlib import Path

import pytest

import waypost

from .support import (
    MIB,
    THREE_PARTS,
    Bucket,
    command,
    contents,
    flipped,
    new_state,
    report,
    steps,
    train,
)

DATA = "data-00001.safetensors"


def results(found):
    return [(item["step"], item["result"]) for item in found["checkpoints"]]


def flip_last_bit(path):
    Path(path).write_bytes(flipped(Path(path).read_bytes()))


def test_a_pushed_run_has_the_same_bytes_in_the_bucket_and_after_a_pull(bucket, proxy):
    train("run", 2, THREE_PARTS)
    assert "Copied 2 checkpoints" in command("push", "run", bucket.url)
    assert bucket.contents() == contents("run")
    assert {request.query.get("partNumber") for request in proxy.requests} == {None, "1", "2", "3"}
    assert bucket.uploads() == []

    command("pull", bucket.url, "new/copy")
    assert contents("new/copy") == contents("run")
    ranges = [request.headers["range"] for request in proxy.requests if request.reads_data]
    assert f"bytes={16 * MIB}-{32 * MIB - 1}" in ranges


@pytest.mark.parametrize("frozen_bytes", [2 * MIB, THREE_PARTS])
def test_unchanged_files_cross_the_network_once(bucket, proxy, frozen_bytes):
    train("run", 3, frozen_bytes)
    pushed = report("push", "run", bucket.url)
    sent = sum(request.size for request in proxy.requests if request.sends_data)
    assert frozen_bytes < sent == pushed["moved_bytes"] < frozen_bytes + MIB
    assert bucket.contents() == contents("run")
    assert report("pull", bucket.url, "copy")["moved_bytes"] == sent
    assert contents("copy") == contents("run")


def test_the_manifest_is_written_last(bucket, proxy):
    train("run", 1, 2 * MIB)
    command("pin", "run")
    command("push", "run", bucket.url)
    written = [Path(request.path).name for request in proxy.requests if request.method == "PUT"]
    assert written[-3:] == ["notes.json", "manifest.json", ".waypost.journal-000000"]


def test_only_what_is_missing_is_copied(bucket, proxy):
    train("run", 3)
    assert results(report("push", "run", bucket.url, "--step", "2")) == [(2, "copied")]
    assert results(report("push", "run", bucket.url, "--newest")) == [(3, "copied")]
    assert results(report("push", "run/000002-step-2", bucket.url)) == [(2, "present")]
    assert "2 were there already" in command("push", "run", bucket.url)

    assert results(report("pull", f"{bucket.url}/000001-step-1", "copy")) == [(1, "copied")]
    assert results(report("pull", bucket.url, "copy", "--newest")) == [(3, "copied")]
    assert results(report("pull", bucket.url, "copy")) == [
        (1, "present"),
        (2, "copied"),
        (3, "present"),
    ]
    assert sum(request.sends_data for request in proxy.requests) == 3
    assert sum(request.reads_data for request in proxy.requests) == 3


def test_ls_shows_a_mirror_as_it_shows_the_run(s3):
    bucket = Bucket(s3, "")
    train("run", 4, keep_last=3)
    waypost.annotate("run", accuracy=0.5)
    command("push", "run", bucket.url)
    there, here = (report("ls", place)["checkpoints"] for place in (bucket.url, "run"))
    assert [item.pop("path") for item in there] == [
        f"{bucket.url}/{Path(item.pop('path')).name}" for item in here
    ]
    assert there == here
    assert [
        item["step"] for item in report("ls", bucket.url + "/000003-step-3")["checkpoints"]
    ] == [3]


def test_listings_are_read_past_the_first_page(bucket, proxy, minio):
    train("run", 1)
    command("push", "run", bucket.url)
    proxy.spoil(lambda request: "list-type" in request.query, minio.shorten_page)
    assert results(report("pull", bucket.url, "copy")) == [(1, "copied")]
    assert any("continuation-token" in request.query for request in proxy.requests)


def test_later_pins_and_metrics_follow_in_both_directions(bucket):
    train("run", 2)
    command("push", "run", bucket.url)
    command("pull", bucket.url, "copy")
    command("pin", "run/000001-step-1")
    waypost.annotate("run", accuracy=0.5)
    waypost.annotate("copy", recall=0.25)
    command("push", "run", bucket.url)
    command("push", "copy", bucket.url)
    command("pull", bucket.url, "copy")
    first, second = report("ls", "copy")["checkpoints"]
    assert first["pinned"]
    assert second["metrics"] == {"accuracy": 0.5, "recall": 0.25}


def test_damage_is_not_pushed(bucket):
    train("run", 3)
    flip_last_bit(f"run/000002-step-2/{DATA}")
    found = report("push", "run", bucket.url, status=1)
    assert results(found) == [(1, "copied"), (2, "damaged"), (3, "copied")]
    assert "weights" in found["checkpoints"][1]["damage"]
    assert bucket.steps() == [1, 3]


def test_damage_is_not_pulled(bucket):
    train("run", 4)
    command("push", "run", bucket.url)
    bucket.flip_last_bit(f"000004-step-4/{DATA}")
    bucket.delete(f"000003-step-3/{DATA}")
    bucket.flip_last_bit("000002-step-2/manifest.json")
    found = report("pull", bucket.url, "copy", "--newest", status=1)
    assert results(found) == [(4, "damaged"), (3, "damaged"), (2, "damaged"), (1, "copied")]
    assert all(item["damage"].startswith(bucket.url) for item in found["checkpoints"][:3])
    assert [path.name for path in Path("copy").glob("0*")] == ["000001-step-1"]


def test_a_good_copy_on_either_side_mends_the_other(bucket):
    train("run", 2)
    original = contents("run")
    command("push", "run", bucket.url)
    bucket.write(f"000001-step-1/{DATA}", b"short")
    assert results(report("push", "run", bucket.url)) == [(1, "copied"), (2, "present")]
    assert bucket.contents() == original

    flip_last_bit(f"run/000002-step-2/{DATA}")
    assert "000002-step-2.damaged-1" in command("pull", bucket.url, "run")
    assert contents("run") == original | {
        "000002-step-2.damaged-1/manifest.json": original["000002-step-2/manifest.json"],
        f"000002-step-2.damaged-1/{DATA}": flipped(original[f"000002-step-2/{DATA}"]),
    }


def test_an_object_changed_after_its_commit_is_not_copied_forward(bucket):
    train("run", 2, 2 * MIB)
    command("push", "run", bucket.url, "--step", "1")
    bucket.flip_last_bit(max(bucket.names(), key=lambda key: len(bucket.read(key))))
    command("push", "run", bucket.url)
    assert results(report("pull", bucket.url, "copy", "--newest")) == [(2, "copied")]


def test_another_run_is_neither_overwritten_nor_mixed_in(bucket):
    train("first", 5, keep_last=1)
    train("second", 1)
    command("push", "first", bucket.url)
    assert "another run" in command("push", "second", bucket.url, status=3)
    assert "another run" in command("pull", bucket.url, "second", status=3)
    assert bucket.contents() == contents("first")
    assert steps("second") == [1]


def test_a_run_continued_in_two_places_is_noticed(bucket):
    train("run", 1)
    shutil.copytree("run", "fork")
    train("run", 2)
    train("fork", 2)
    command("push", "run", bucket.url)
    assert "two places" in command("push", "fork", bucket.url, status=3)
    assert "two places" in command("pull", bucket.url, "fork", status=3)
    assert bucket.contents() == contents("run")


def test_leftovers_are_swept_but_not_other_objects_or_a_live_upload(bucket, s3):
    train("run", 3, keep_last=2)
    others = ["log.txt", "000001-step-1/mine.txt", f"nested/000001-step-1/{DATA}"]
    for key in [*others, f"000001-step-1/{DATA}", "000002-step-2/data-00009.safetensors"]:
        bucket.write(key, b"old")
    live = [
        bucket.prefix + f"000004-step-4/{DATA}",
        bucket.prefix + "video",
        f"000001-step-1/{DATA}",
    ]
    for key in [*live, bucket.prefix + f"000001-step-1/{DATA}"]:
        s3.create_multipart_upload(Bucket=bucket.name, Key=key)
    command("push", "run", bucket.url)
    assert bucket.contents() == contents("run") | dict.fromkeys(others, b"old")
    assert sorted(bucket.uploads()) == sorted(live)


def test_keys_never_lead_outside_the_run_folder(bucket, proxy):
    train("run", 1)
    command("push", "run", bucket.url)
    names = ["../escaped/manifest.json", "000001-step-1/../../escaped", "/manifest.json"]

    def add_keys(exchange):
        status, body, _ = exchange.ask_server()
        prefix = body.split(b"<Prefix>")[1].split(b"</Prefix>")[0].decode()
        more = "".join(f"<Contents><Key>{prefix}{n}</Key><Size>1</Size></Contents>" for n in names)
        exchange.answer(status, body.replace(b"<Contents>", more.encode() + b"<Contents>", 1))

    proxy.spoil(lambda request: "list-type" in request.query, add_keys)
    command("pull", bucket.url, "inside/copy")
    assert contents("inside/copy") == contents("run")
    assert not list(Path().rglob("escaped"))
    assert not any("escaped" in request.path for request in proxy.requests)


def test_a_pull_does_not_write_into_a_live_run(bucket):
    train("run", 1)
    command("push", "run", bucket.url)
    with waypost.Run("run", new_state()):
        command("push", "run", bucket.url)
        assert "process" in command("pull", bucket.url, "run", status=3)


def test_a_push_to_a_checkpoints_url_is_refused(bucket):
    train("run", 1)
    said = command("push", "run/000001-step-1", f"{bucket.url}/000001-step-1", status=2)
    assert f"Use {bucket.url} " in said
    assert bucket.names() == []


def test_mistakes_are_named_and_leave_nothing_behind(bucket):
    train("run", 1)
    waypost.save("single", new_state())
    assert "s3://bucket/prefix" in command("push", "run", "gs://a/b", status=2)
    assert "NoSuchBucket" in command("push", "run", "s3://absent/run", status=3)
    assert "rnu" in command("push", "rnu", bucket.url, status=3)
    assert "neither a run" in command("push", "single", bucket.url, status=3)
    assert "of step 9" in command("push", "run", bucket.url, "--step", 9, status=3)
    assert "holds no checkpoint" in command("pull", bucket.url, "copy", status=3)
    assert bucket.names() == []
    assert not Path("copy").exists()
