"""What a path means, and what is said when it holds no weights."""

import gzip
import io
import os
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save, save_file

import waypost
from foreign_files import describe, read_all, write_gguf, write_shards, write_small_bundle

TENSORS = {"a": np.arange(3.0), "b": np.ones((1, 2), "i4")}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def tar_archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model/weights.pt"))
    return file.getvalue()


def zip_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("bert/model.ckpt.index", "")
    return file.getvalue()


def test_content_decides_and_not_the_extension(tmp_path):
    save_file(TENSORS, tmp_path / "a.pt")
    write_gguf(tmp_path / "b.safetensors", TENSORS)
    np.savez(tmp_path / "c.npz", **TENSORS)
    (tmp_path / "c.npz").rename(tmp_path / "c.index")
    assert [read_all(path) for path in tmp_path.iterdir()] == [describe(TENSORS)] * 3


NOT_WEIGHTS = {
    "is empty": b"",
    "Git LFS pointer.*git lfs pull": POINTER,
    "git-annex pointer": b"/annex/objects/SHA256E-s9--4d7a.bin\n",
    "is an HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE HTML>\n<title>Sign in</title>",
    "HTML page, not": b"<html><head><title>404</title></head></html>",
    'starts with "Entry not found"': b"Entry not found\n",
    'starts with "{"error"': b'{"error":"Invalid username or password."}',
    "nothing but zeros": bytes(5000),
    "damaged at its start": bytes(range(7, 200)),
    "length is impossible": save(TENSORS)[:7] + b"\x40" + save(TENSORS)[8:],
}


@pytest.mark.parametrize("words", NOT_WEIGHTS)
def test_what_stands_in_for_weights_is_named(tmp_path, words):
    (tmp_path / "model.safetensors").write_bytes(NOT_WEIGHTS[words])
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(waypost.CorruptError, match=words):
            waypost.open(path)


@pytest.mark.parametrize(
    "victim",
    [
        "shards/model-00002-of-00002.safetensors",
        "shards/model.safetensors.index.json",
        "bundle/model.index",
        "bundle/model.data-00000-of-00001",
    ],
)
def test_an_empty_file_is_named_wherever_it_is(tmp_path, victim):
    (tmp_path / "shards").mkdir()
    (tmp_path / "bundle").mkdir()
    write_shards(tmp_path / "shards", TENSORS)
    write_small_bundle(tmp_path / "bundle" / "model")
    (tmp_path / victim).write_bytes(b"")
    with pytest.raises(waypost.CorruptError, match=f"{victim} is empty"):
        waypost.open((tmp_path / victim).parent)


def test_a_pointer_longer_than_the_data_it_stands_for_is_named(tmp_path):
    write_small_bundle(tmp_path / "model")
    (tmp_path / "model.data-00000-of-00001").write_bytes(POINTER)
    with pytest.raises(waypost.CorruptError, match="Git LFS pointer"):
        read_all(tmp_path)


OTHER_FILES = {
    "gzip. Unpack": gzip.compress(save(TENSORS)),
    "tar archive. Unpack": tar_archive(),
    "zip archive.*bert/model.ckpt.index": zip_archive(),
    "is JSON.*give its folder": b'{"n_layer": 12}',
    "is text": b"import torch\n",
    "is not in a format that Waypost reads": b"\x89PNG\r\n\x1a\n" + bytes(range(100)),
}


@pytest.mark.parametrize("words", OTHER_FILES)
def test_other_files_are_refused_and_not_called_damaged(tmp_path, words):
    (tmp_path / "file").write_bytes(OTHER_FILES[words])
    with pytest.raises(waypost.UnsupportedError, match=words):
        waypost.open(tmp_path / "file")


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(waypost.UnsupportedError, match="is a pipe"):
        waypost.open(tmp_path / "pipe")
    save_file(TENSORS, tmp_path / "weights")
    assert read_all(tmp_path) == describe(TENSORS)


def test_a_misspelt_path_gets_a_suggestion(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*/model\.safetensors"):
        waypost.open(tmp_path / "model.safetensor")


def test_a_folder_with_one_model_among_other_files(tmp_path):
    save_file(TENSORS, tmp_path / "weights")
    (tmp_path / "._weights.safetensors").write_bytes(b"\0\5\x16\7")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "logs.pt").mkdir()
    assert read_all(f"{tmp_path}/") == describe(TENSORS)


def test_a_hugging_face_folder_gives_its_model_and_not_the_optimizer(tmp_path):
    write_shards(tmp_path, TENSORS)
    for name in ("optimizer.pt", "pytorch_model.bin", "consolidated.safetensors"):
        save_file({"other": np.ones(1)}, tmp_path / name)
    assert read_all(tmp_path) == describe(TENSORS)


def test_a_hub_cache_with_its_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "607a30d7"
    for folder in (snapshot, tmp_path / "blobs", tmp_path / "refs"):
        folder.mkdir(parents=True)
    (tmp_path / "refs" / "main").write_text(snapshot.name)
    write_shards(snapshot, TENSORS)
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert read_all(snapshot) == read_all(tmp_path) == describe(TENSORS)
    shutil.rmtree(tmp_path / "blobs")
    with pytest.raises(FileNotFoundError, match="link that leads nowhere"):
        waypost.open(snapshot)
    (tmp_path / "refs" / "main").write_text("../..")
    with pytest.raises(waypost.CorruptError, match="does not name a snapshot"):
        waypost.open(tmp_path)


def test_several_models_are_listed_and_none_is_guessed(tmp_path):
    save_file(TENSORS, tmp_path / "best")
    write_small_bundle(tmp_path / "ckpt-1")
    write_small_bundle(tmp_path / "ckpt-10")
    with pytest.raises(waypost.Error, match=r"several.*: best, ckpt-1\.index, ckpt-10\.index\.$"):
        waypost.open(tmp_path)


def test_a_wrong_folder_gets_a_list_of_what_it_holds(tmp_path):
    for number in range(30):
        (tmp_path / f"{number:02}.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(FileNotFoundError, match=r"no checkpoint.*00\.jpg, .*11\.jpg, and more\.$"):
        waypost.open(tmp_path)


def test_a_folder_of_runs_gets_a_hint(tmp_path):
    for name in ("digits", "words"):
        with waypost.Run(tmp_path / name, {"w": np.ones(1)}) as run:
            run.advance()
    (tmp_path / "plots").mkdir()
    with pytest.raises(FileNotFoundError, match=r"Give one of them: digits, words\.$"):
        waypost.open(tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data-00001.safetensors", r"manifest\.json"),
        ("__0_0.distcp", "did not finish"),
        ("_CHECKPOINT_METADATA", "Orbax"),
    ],
)
def test_a_piece_of_another_layout_is_not_taken_for_the_model(tmp_path, name, words):
    save_file(TENSORS, tmp_path / name)
    with pytest.raises(waypost.Error, match=words):
        waypost.open(tmp_path)


def test_the_command_tells_damage_from_what_it_cannot_read(tmp_path):
    (tmp_path / "model.pt").write_bytes(POINTER)
    (tmp_path / "notes").write_text("Trained on Monday.")
    for name, status, words in (("model.pt", 1, "Git LFS"), ("notes", 3, "is text")):
        done = subprocess.run(
            ["waypost", "verify", tmp_path / name], capture_output=True, text=True
        )
        assert done.returncode == status
        assert words in done.stdout + done.stderr
