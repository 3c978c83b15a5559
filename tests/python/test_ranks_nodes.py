"""Ranks with a folder for each node, and the options of a thinned mirror."""

import os
import shutil
from datetime import timedelta

import numpy as np
import pytest

import waypost
from command_support import command
from rank_support import on_ranks, outcomes
from rank_training import train, train_without_waypost


def on_nodes(rank, folder, nodes, style, steps, **options):
    return train(rank, folder / nodes[rank], style, steps, shared=False, **options)


def move_about(rank, folder, style, first, then):
    on_nodes(rank, folder, first, style, 2)
    return on_nodes(rank, folder, then, style, 3), train_without_waypost(rank, style, 3)


@pytest.mark.parametrize(
    ("style", "first", "then"), [("ddp", "ab", "ab"), ("hsdp", "aabb", "baab")]
)
def test_ranks_resume_exactly_from_their_nodes_with_no_mirror(tmp_path, style, first, then):
    for resumed, expected in on_ranks(len(first), move_about, tmp_path, style, first, then):
        assert (resumed["start"], resumed["warnings"]) == (2, [])
        assert resumed["final"] == expected["final"]


def test_a_lost_node_is_refused_without_the_mirror_and_made_good_from_it(tmp_path):
    mirror = tmp_path / "mirror"
    (saved, _) = on_ranks(2, on_nodes, tmp_path, "ab", "fsdp", 2, mirror=mirror)
    shutil.rmtree(tmp_path / "a")

    assert "only this node's part" in command("ls", tmp_path / "b").stdout
    assert "with no damage in them" in command("verify", tmp_path / "b", status=3).stdout
    with pytest.raises(waypost.UnsupportedError, match="Read it from the run's mirror"):
        waypost.load(tmp_path / "b")
    assert "model" in waypost.load(mirror)

    for error in outcomes(2, on_nodes, tmp_path, "ab", "fsdp", 4):
        assert isinstance(error, waypost.CorruptError)
        assert "data-00000-00001.safetensors of rank 0" in str(error)
    resumed = on_ranks(3, on_nodes, tmp_path, "abc", "fsdp", 4, mirror=mirror)
    assert (resumed[0]["start"], resumed[0]["resumed"]) == (2, saved["final"])


def stop_by_a_signal(rank, folder):
    def signal_once(run):
        if (rank, run.step) == (1, 3):
            os.kill(os.getpid(), 15)

    options = dict(mirror=folder / "mirror", mirror_every="1h", after_step=signal_once)
    on_nodes(rank, folder, "ab", "ddp", 100, **options)


def test_a_signal_to_one_node_saves_on_all_and_reaches_a_thinned_mirror(tmp_path):
    assert [type(each) for each in outcomes(2, stop_by_a_signal, tmp_path)] == [SystemExit] * 2
    steps = [
        [c.step for c in waypost.checkpoints(tmp_path / name)] for name in ("a", "b", "mirror")
    ]
    assert steps == [[2, 4, 5], [2, 4, 5], [5]]


def open_on_no_interface(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    waypost.Run(folder, {"x": np.zeros(1)})


def test_a_failure_to_connect_names_the_interface_and_blames_no_rank(tmp_path):
    for error in outcomes(2, open_on_no_interface, tmp_path):
        assert isinstance(error, waypost.RankTimeoutError)
        assert "set GLOO_SOCKET_IFNAME" in str(error)
        assert "died" not in str(error)


@pytest.mark.parametrize("every", [100, np.int64(100), "1h", timedelta(hours=1)])
def test_a_thinned_mirror_still_takes_the_last_checkpoint(tmp_path, every):
    options = dict(every_steps=1, mirror=tmp_path / "mirror", mirror_every=every)
    with waypost.Run(tmp_path / "run", {"x": (x := np.zeros(1))}, **options) as run:
        for _ in range(3):
            x += 1
            run.advance()
    assert [each.step for each in waypost.checkpoints(tmp_path / "mirror")] == [3]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[({"mirror_every": every}, "such as 6, or a time") for every in (3600.0, "6", True, "")],
        ({"mirror_every": 0}, "1 or more"),
        ({"mirror_every": "soon"}, "mirror_every"),
        ({"mirror_every": 2, "mirror": None}, "needs a mirror"),
        ({"shared": "no"}, "True or False"),
    ],
)
def test_options_that_could_mean_two_things_are_refused(tmp_path, options, words):
    with pytest.raises(waypost.UsageError, match=words):
        waypost.Run(tmp_path / "run", {}, **{"mirror": tmp_path / "mirror"} | options)
    assert not list(tmp_path.iterdir())
