"""Reading straight from a URL: what comes back, and what it costs in bytes and requests."""

import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, init_device_mesh, zeros

import waypost
from rank_support import on_ranks

from .servers import PATIENCE, Gate
from .support import INTERRUPTIBLE, MIB, command, new_state, report, step, train
from .test_ranks import launch

FIRST, SECOND = "000001-step-1", "000002-step-2"
MODELS = {"large": (3, 1024), "small": (150, 96), "tiny": (8, 128)}


class Meter:
    """Counts the bytes of all replies."""

    def __init__(self, proxy):
        self.sizes = []
        proxy.spoil(lambda request: True, self, times=None)

    def __call__(self, exchange):
        status, body, headers = exchange.ask_server()
        self.sizes.append(len(body))
        exchange.answer(status, body, headers)


def new_model(layers, width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))


def train_with_adamw(bucket, layers, width):
    model = new_model(layers, width)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with waypost.Run("run", state, every_steps=1, mirror=bucket.url) as run:
        model(torch.ones(width)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        run.advance()
    return model.state_dict()


def by_load_into(url, model):
    waypost.load_into(model, url, subtree="model")
    return model.state_dict()


def by_cast(url, model):
    waypost.load_into(
        model.double(), url, subtree="model", rename={"*": waypost.Rule(cast="float64")}
    )
    return model.state_dict()


def by_start_from(url, model):
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with waypost.Run("tuned", state, start_from=url, fresh=["optimizer"]) as run:
        assert run.step == 1
    return model.state_dict()


def by_converting(url, model):
    command("convert", url, "model.safetensors", "--subtree", "model")
    return load_file("model.safetensors")


def by_converting_to_a_checkpoint(url, model):
    command("convert", url, "converted", "--subtree", "model")
    waypost.load_into(model, "converted")
    return model.state_dict()


def upload(bucket, folder, name):
    for file in Path(folder).iterdir():
        bucket.write(f"{name}/{file.name}", file.read_bytes())


def largest_file(bucket, folder):
    return max(
        (key for key in bucket.names() if folder in key), key=lambda key: len(bucket.read(key))
    )


@pytest.mark.parametrize("size", MODELS)
def test_the_model_alone_costs_little_more_than_its_bytes_and_few_requests(bucket, proxy, size):
    saved = train_with_adamw(bucket, *MODELS[size])
    model_bytes = sum(tensor.nbytes for tensor in saved.values())
    meter = Meter(proxy)

    def check_cost(way):
        assert model_bytes < sum(meter.sizes) <= 1.1 * model_bytes, way
        assert len(meter.sizes) <= 12, way
        meter.sizes.clear()

    for way in by_load_into, by_cast, by_start_from, by_converting, by_converting_to_a_checkpoint:
        loaded = way(bucket.url, new_model(*MODELS[size]))
        check_cost(way.__name__)
        assert all(torch.equal(loaded[name].float(), saved[name]) for name in saved)
    assert report("diff", bucket.url, "run", "--only", "model")["identical"]
    check_cost("diff")
    shown = report("show", bucket.url, "--stats", "--only", "model")
    check_cost("show")
    assert shown["tensors"] == report("show", "run", "--stats", "--only", "model")["tensors"]


def test_opening_fetches_no_tensor_and_an_entry_only_its_own(bucket, proxy):
    state = train("run", 1, 3 * MIB, mirror=bucket.url)
    proxy.requests.clear()
    command("show", bucket.url)
    with waypost.open(bucket.url) as reader:
        assert reader.path == f"{bucket.url}/{FIRST}"
        assert not any(request.reads_data for request in proxy.requests)
        meter = Meter(proxy)
        np.testing.assert_equal(reader["weights"].numpy(), state["weights"])
    assert meter.sizes == [state["weights"].nbytes]


def test_a_large_tensor_comes_on_several_connections_at_once(bucket, proxy):
    state = train("run", 1, 4 * MIB, mirror=bucket.url)
    together = threading.Barrier(4, timeout=PATIENCE)

    def wait_for_the_others(exchange):
        together.wait()
        exchange.relay()

    proxy.spoil(lambda request: request.reads_data, wait_for_the_others, times=4)
    np.testing.assert_equal(waypost.load(bucket.url), state)
    assert not together.broken


def test_a_step_a_name_or_a_listed_checkpoint_selects_what_is_read(bucket):
    state = new_state()
    weights = []
    with waypost.Run("run", state, every_steps=1) as run:
        for loss in 3, 1, 2:
            step(run, state, loss=loss)
            weights.append(state["weights"].copy())
    command("push", "run", bucket.url)
    bucket.write("000004-step-4/data-00000.safetensors", b"still on its way")
    best = min(waypost.checkpoints(bucket.url), key=lambda each: each.metrics["loss"])
    assert (str(best.path), best.path.name) == (f"{bucket.url}/{SECOND}", SECOND)
    with waypost.open(best) as reader:
        assert reader.checkpoint == best
    for source, options, index in [
        (bucket.url + "/", {}, 2),
        (bucket.url, {"step": 1}, 0),
        (f"{bucket.url}/{FIRST}/", {}, 0),
        (f"{bucket.url}/{FIRST}/manifest.json", {}, 0),
        (pickle.loads(pickle.dumps(best)), {}, 1),
        (best.path.parent / FIRST, {}, 0),
        (f"file://{Path.cwd()}/run", {}, 2),
    ]:
        np.testing.assert_equal(waypost.load(source, **options)["weights"], weights[index])
    with pytest.raises(waypost.NotFoundError, match=r"of step 4\. Its latest steps are 3, 2, 1\."):
        waypost.load(bucket.url, step=4)
    with pytest.raises(waypost.NotFoundError, match="nor a checkpoint of step 1"):
        waypost.load(best, step=1)
    with pytest.raises(waypost.NotFoundError, match="was not finished"):
        waypost.load(f"{bucket.url}/000004-step-4")
    assert waypost.history(bucket.url) == waypost.history("run") != []
    assert command("log", bucket.url, "--csv") == command("log", "run", "--csv")
    assert "1 loaded" in command("match", bucket.url, best.path)


def test_ranks_start_from_one_step_of_a_run_that_commits_as_they_look(bucket, proxy):
    launch(on_ranks, 2, "first", 4)
    command("push", "first", bucket.url)

    def hide_the_newest(exchange):
        status, body, headers = exchange.ask_server()
        exchange.answer(
            status, re.sub(rb"step-4(/|%2F)manifest", rb"step-4\1unseen", body), headers
        )

    proxy.spoil(lambda request: "list-type" in request.query, hide_the_newest)
    started = launch(on_ranks, 2, "second", 0, start_from=bucket.url)
    assert proxy.all_faults_struck()
    expected = launch(on_ranks, 2, "first", 0, resume=started[0]["start"])
    for name in "start", "resumed":
        assert [each[name] for each in started] == [each[name] for each in expected]


def start_with_a_slice(rank, environment, folder, url):
    os.environ.clear()
    os.environ.update(environment)
    table = zeros(2048, 1024, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    waypost.Run(folder, {"table": table}, start_from=url).close()
    return table.to_local()


def test_each_rank_fetches_only_its_slice(bucket, proxy):
    table = torch.randn(2048, 1024)
    waypost.save("saved", {"table": table})
    upload(bucket, "saved", "saved")
    meter = Meter(proxy)
    slices = on_ranks(
        2, start_with_a_slice, dict(os.environ), Path("tuned").absolute(), f"{bucket.url}/saved"
    )
    assert torch.equal(torch.cat(slices), table)
    assert sum(meter.sizes) < 1.01 * table.nbytes


FORKING = """
import multiprocessing, sys, waypost
def compare(_):
    same = reader["frozen"].tobytes() == first
    reader.verify()
    return same
with waypost.open(sys.argv[1]) as reader:
    first = reader["frozen"].tobytes()
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert all(pool.map(compare, range(12)))
    assert compare(None)
"""


def test_forked_workers_share_an_open_reader(bucket):
    train("run", 1, 3 * MIB, mirror=bucket.url)
    subprocess.run([sys.executable, "-c", FORKING, bucket.url], check=True, timeout=PATIENCE)


def test_any_fsspec_url_is_read_too(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    state = train("run", 1, 2 * MIB, mirror=url)
    for source in url, *waypost.checkpoints(url):
        np.testing.assert_equal(waypost.load(source), state)
    started = new_state(2 * MIB)
    waypost.Run("tuned", started, start_from=url).close()
    np.testing.assert_equal(started, state)
    assert waypost.history(url) == waypost.history("run")
    waypost.save("saved", state)
    files = fsspec.filesystem("memory")
    files.put("saved", f"{url}/any name", recursive=True)
    with waypost.open(f"{url}/any name") as reader:
        reader.verify()
        files.rm(url, recursive=True)
        with pytest.raises(waypost.NotFoundError, match="was deleted while"):
            reader.verify()
    with pytest.raises(waypost.NotFoundError, match="There is no run or checkpoint"):
        waypost.load(url)


def test_a_saved_folder_that_another_tool_uploaded_is_read_under_any_name(bucket):
    state = new_state(MIB)
    waypost.save("saved", state, step=7)
    upload(bucket, "saved", "models/my best")
    url = f"{bucket.url}/models/my best"
    np.testing.assert_equal(waypost.load(url), state)
    assert [(each.step, str(each.path)) for each in waypost.checkpoints(url)] == [(7, url)]
    assert report("verify", url)["ok"]


def test_damage_is_named_and_spoils_only_what_needs_it(bucket):
    state = train("run", 2, 3 * MIB)
    command("push", "run", bucket.url)
    frozen = largest_file(bucket, SECOND)
    content = bucket.read(frozen)
    bucket.flip_last_bit(frozen)
    with pytest.raises(waypost.CorruptError, match=f"{SECOND}: frozen is damaged"):
        waypost.load(bucket.url)
    assert "frozen is damaged" in command("convert", bucket.url, "all.npz", status=1)
    assert not Path("all.npz").exists()
    with waypost.open(bucket.url) as reader:
        np.testing.assert_equal(reader["weights"].numpy(), state["weights"])
    for spoiled, cause in [
        (content[:20] + b"?" + content[21:], "header"),
        (content[:-1], "truncated"),
    ]:
        bucket.write(frozen, spoiled)
        first, second = report("verify", bucket.url, status=1)["results"]
        assert (first["status"], second["status"]) == ("ok", "damaged")
        assert cause in second["message"]
    bucket.delete(frozen)
    with pytest.raises(waypost.CorruptError, match="safetensors is missing"):
        waypost.open(bucket.url)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ("deleted", waypost.NotFoundError, "was deleted while it was being read"),
        ("replaced", waypost.NotFoundError, "was replaced or deleted while"),
        ("lost a file", waypost.CorruptError, "safetensors is missing"),
    ],
)
def test_what_becomes_of_an_open_checkpoint_is_told_apart(bucket, change, error, cause):
    train("run", 1, 2 * MIB, mirror=bucket.url)
    with waypost.open(bucket.url) as reader:
        for key in [largest_file(bucket, FIRST)] if change == "lost a file" else bucket.names():
            bucket.delete(key)
        if change == "replaced":
            waypost.save("other", {"weights": np.ones(300), "frozen": np.ones(2 * MIB, np.uint8)})
            upload(bucket, "other", FIRST)
        with pytest.raises(error, match=cause):
            reader["frozen"].numpy()


def test_the_newest_being_deleted_as_it_opens_leads_to_its_successor(bucket, proxy):
    state = train("run", 2)
    upload(bucket, f"run/{FIRST}", FIRST)

    def move_on(exchange):
        for key in bucket.names():
            bucket.delete(key)
        upload(bucket, f"run/{SECOND}", SECOND)
        exchange.relay()

    proxy.spoil(lambda request: request.path.endswith("manifest.json"), move_on)
    np.testing.assert_equal(waypost.load(bucket.url), state)


def test_a_url_with_nothing_to_read_names_the_cause(bucket):
    train("run", 1, mirror=bucket.url)
    bucket.write("foreign/model.safetensors", b"another tool's")
    bucket.write("foreign/manifest.json", b"{}")
    for source, error, cause in [
        (bucket.url + "x", waypost.NotFoundError, "There is no run or checkpoint at"),
        (f"{bucket.url}/{SECOND}", waypost.NotFoundError, f"holds no checkpoint {SECOND}"),
        (f"s3://{bucket.name}x/run", waypost.NotFoundError, "NoSuchBucket"),
        ("s3://", waypost.UsageError, "names no bucket"),
        (f"{bucket.url}/foreign", waypost.NotFoundError, "another tool's model, download"),
        (f"{bucket.url}/foreign/model.safetensors", waypost.UnsupportedError, "Download the file"),
        (Path(bucket.url), waypost.NotFoundError, "Path drops a slash"),
    ]:
        with pytest.raises(error, match=cause):
            waypost.load(source)
        with pytest.raises(error, match=cause):
            waypost.Run("tuned", new_state(), start_from=source)
    assert "There is no run or checkpoint at" in command("verify", bucket.url + "x", status=3)


def test_a_url_is_no_destination_and_leaves_no_folder(bucket):
    state = train("run", 1, mirror=bucket.url)
    before = bucket.contents()
    for url in bucket.url, Path(bucket.url):
        for write in waypost.save, waypost.Run:
            with pytest.raises(waypost.UsageError, match="is a URL"):
                write(url, state)
        assert "is a URL" in command("convert", "run", f"{url}/model.npz", status=2)
        assert "is a URL" in command("pull", bucket.url, url, status=2)
    with pytest.raises(waypost.UsageError, match="is a URL"):
        waypost.pin(bucket.url)
    assert "is a URL" in command("prune", bucket.url, "--keep-last", 1, status=2)
    assert os.listdir() == ["run"]
    assert bucket.contents() == before


@pytest.mark.parametrize("waits_for", ["manifest.json", ".safetensors"])
def test_ctrl_c_ends_a_load_that_waits_for_the_server(bucket, proxy, waits_for):
    train("run", 1, mirror=bucket.url)
    gate = Gate()
    proxy.spoil(lambda request: request.path.endswith(waits_for), gate)
    script = "import sys, waypost; waypost.load(sys.argv[1])"
    words = [*INTERRUPTIBLE, sys.executable, "-c", script, bucket.url]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as job:
        assert gate.reached.wait(PATIENCE)
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=PATIENCE)[1]
