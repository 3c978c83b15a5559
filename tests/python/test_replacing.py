"""What a write may replace, who may read the result, and what a reader sees meanwhile."""

import os
import resource
import stat
import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import waypost
from command_support import command

SHARDS = ["--shard-size", "80"]
FORMATS = [["--format", name] for name in ("safetensors", "npz", "waypost")] + [SHARDS]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    waypost.save("source", {"w": np.ones(9)})
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(params=["of a run", "alone"])
def checkpoint(request):
    if request.param == "alone":
        waypost.save("best", {"w": np.zeros(9)})
        return Path("best")
    with waypost.Run("run", {"w": np.zeros(9)}) as run:
        run.save()
    return next(Path("run").glob("*-step-*"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_written_inside_a_checkpoint(checkpoint):
    data = next(checkpoint.glob("data-*"))
    (checkpoint / "mine").mkdir()
    Path("link").symlink_to(checkpoint)
    Path("inner").symlink_to(checkpoint / "mine")
    before = contents(checkpoint)
    inside = [data, "link/notes", "inner/../new", "link/a/b/c", "absent/../link/new", "inner"]
    for path in inside:
        for words in {data: FORMATS[:3], "inner": FORMATS[2:]}.get(path, FORMATS):
            refusal = command("convert", "source", path, "--force", *words, status=3).stderr
            assert "would change the checkpoint" in refusal
        with pytest.raises(waypost.ExistsError, match="Choose a path outside it"):
            waypost.save(path, {"w": np.ones(1)})
    for path in checkpoint, "link", "link/.":
        command("convert", "source", path, "--force", *SHARDS, status=3)
    command("convert", ".", "new.npz", cwd=checkpoint, status=3)
    with pytest.raises(waypost.ExistsError, match="would change the checkpoint"):
        waypost.Run("link/run", {"w": np.ones(1)})
    assert contents(checkpoint) == before
    assert not Path("absent").exists()


def test_replacing_a_link_to_a_data_file_leaves_the_checkpoint_alone(checkpoint):
    data = next(checkpoint.glob("data-*"))
    before = contents(checkpoint)
    Path("hard.safetensors").hardlink_to(data)
    Path("soft.safetensors").symlink_to(data)
    for path in "hard.safetensors", "soft.safetensors":
        command("convert", "source", path, "--force")
        assert waypost.load(path)["w"].all()
    assert contents(checkpoint) == before


@pytest.mark.parametrize("checkpoint", ["of a run"], indirect=True)
def test_only_a_run_writes_under_the_names_of_its_checkpoints(checkpoint):
    checkpoint.rename("archived")
    checkpoint.symlink_to("../archived")
    for path in checkpoint, "run/000009-step-9":
        for words in FORMATS:
            refusal = command("convert", "source", path, "--force", *words, status=3).stderr
            assert "only the run writes those" in refusal
    assert not waypost.load("run")["w"].any()


def test_the_manifest_of_another_tool_is_not_in_the_way():
    Path("manifest.json").write_text("{}")
    command("convert", "source", "copy")
    assert waypost.load("copy")["w"].all()


@pytest.mark.parametrize("killed", [False, True])
def test_the_users_files_move_to_the_checkpoint_that_replaces_theirs(killed):
    mine = [
        ".DS_Store",
        "data-00099.safetensors",
        "notes.json",
        "part-1.unfinished",
        "plots/loss.png",
    ]
    Path("source/plots").mkdir()
    for name in mine:
        Path("source", name).write_text(name)
    if killed:  # as a save leaves it that dies just after the swap
        waypost.save("new", {"w": np.ones(1)})
        Path("source").rename(".source.0.unfinished")
        Path("new").rename("source")
    waypost.save("source", {"w": np.zeros(2)})
    assert waypost.load("source")["w"].tolist() == [0, 0]
    assert [Path("source", name).read_text() for name in mine] == mine
    assert os.listdir() == ["source"]


def test_two_files_of_the_users_with_one_name_both_stay():
    Path(".source.0.unfinished").mkdir()
    Path(".source.0.unfinished/log").write_text("old")
    Path("source/log").write_text("new")
    waypost.save("source", {"w": np.ones(1)})
    assert [Path("source", name).read_text() for name in ("log", "log.files")] == ["new", "old"]


def test_the_notes_of_a_replaced_checkpoint_go_with_it():
    waypost.pin("source")
    waypost.save("source", {"w": np.ones(1)})
    assert not Path("source/notes.json").exists()


@pytest.mark.parametrize("words", [[], ["--shard-size", "1KB"]])
def test_a_folder_comes_back_after_a_kill_between_two_renames(words):
    for left in ".target.0.unfinished.old", ".target.0.unfinished":
        command("convert", "source", "out", "--rename", f"w={left[-3:]}", *words)
        Path("out").rename(left)
    assert "--force" in command("convert", "source", "target", *words, status=3).stderr
    assert list(waypost.load("target")) == ["old"]
    assert sorted(os.listdir()) == ["source", "target"]


def test_a_name_that_could_not_be_read_back_is_not_written():
    waypost.save("long", {"k" * 65535: np.ones(1), "k" * 65536: np.ones(1)})
    assert "too long" in command("convert", "long", "x.safetensors", status=3).stderr
    command("convert", "long", "x.safetensors", "--rename", "k" * 65536 + "=short")
    command("verify", "x.safetensors")


def with_files(path):
    return [path, *(path.iterdir() if path.is_dir() else [])]


def access(path):
    """With None for no access control list."""
    facts, name = path.stat(), "system.posix_acl_access"
    acl = os.getxattr(path, name) if name in os.listxattr(path) else None
    return stat.filemode(facts.st_mode), facts.st_gid, acl


@pytest.mark.parametrize("words", FORMATS, ids=" ".join)
@pytest.mark.parametrize(
    ("of_folder", "of_file"), [(0o700, 0o644), (0o755, 0o600), (0o2770, 0o660)]
)
def test_a_replacement_is_open_to_the_same_people(words, of_folder, of_file):
    target = Path("target")
    command("convert", "source", target, *words)
    for path in with_files(target):
        os.chown(path, -1, 4321 if os.getuid() == 0 else max([os.getgid(), *os.getgroups()]))
        path.chmod(of_folder if path.is_dir() else of_file)
    before = {path: access(path) for path in with_files(target)}
    command("convert", "source", target, "--force", *words)
    assert {path: access(path) for path in with_files(target)} == before


def test_rights_that_a_list_gave_one_user_do_not_go_to_the_group():
    target = Path("target.npz")
    command("convert", "source", target)
    owner, user, group, mask, others = 1, 2, 4, 16, 32
    entries = [
        (owner, 6, -1),
        (user, 4, os.getuid()),
        (group, 0, -1),
        (mask, 4, -1),
        (others, 0, -1),
    ]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(target, "system.posix_acl_access", acl)
    before = access(target)
    command("convert", "source", target, "--force")
    assert access(target) == before


def test_notes_keep_their_mode():
    waypost.pin("source")
    Path("source/notes.json").chmod(0o600)
    waypost.annotate("source", loss=1)
    assert access(Path("source/notes.json"))[0] == "-rw-------"


@contextmanager
def descriptor_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def export(value):
    waypost.save("source", {f"w{i}": np.full(9, value) for i in range(150)})
    command("convert", "source", "shards", "--force", *SHARDS)


def test_a_reader_of_many_shards_never_mixes_two_models():
    export(1.0)
    with descriptor_limit(1024):
        roomy = waypost.open("shards")
    with descriptor_limit(len(os.listdir("/proc/self/fd")) + 20):
        cramped = waypost.open("shards")
    with roomy, cramped:
        export(2.0)
        assert {entry.numpy()[0] for entry in roomy.values()} == {1.0}
        with pytest.raises(waypost.NotFoundError, match=r"replaced .* Open it again"):
            cramped["w99"].numpy()


def test_a_save_takes_no_lock_file_that_is_not_its_own():
    Path(".best.lock").write_text("mine")
    waypost.save("best", {"w": np.ones(1)})
    assert Path(".best.lock").read_text() == "mine"
    with waypost.Run("run", {"w": np.zeros(9)}) as run:
        command("convert", "source", "run/waypost", timeout=20)
        run.save()
    assert Path("run/.waypost.lock").exists()
