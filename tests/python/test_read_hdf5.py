"""HDF5 as h5py writes it. slow/ has the files that Keras writes."""

import json
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import waypost
from foreign_files import describe, read_all

VALUE = np.arange(600.0).reshape(20, 30)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["layer/kernel:0"] = VALUE
    return tmp_path / "model.h5"


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_datasets_are_named_by_their_paths(tmp_path, options):
    with h5py.File(tmp_path / "weights", "w", **options) as file:
        file.create_dataset("a/packed", data=VALUE, compression="gzip")
        file["a/big"] = VALUE.astype(">f4")
        file["step"] = 7
        file["flags"] = [True, False]
        file["hard"] = file["step"]
        file["soft"] = h5py.SoftLink("/step")
        file["a/loop"] = file["a"]
        file.create_group("empty")
    expected = {"a/packed": VALUE, "a/big": VALUE.astype("f4"), "flags": [True, False]}
    expected |= dict.fromkeys(["step", "hard", "soft"], 7)
    assert read_all(tmp_path / "weights") == read_all(tmp_path) == describe(expected)


def test_a_folder_of_the_hub_cache_gives_its_current_snapshot(path):
    cache = path.parent / "models--a--b"
    (cache / "snapshots" / "0abc").mkdir(parents=True)
    (cache / "snapshots" / "0abc" / "tf_model.h5").symlink_to(path)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("0abc")
    assert read_all(cache) == describe({"layer/kernel:0": VALUE})


def test_another_refusal_that_names_h5py_stays_as_it_is(path):
    path.rename(path.with_name("h5py.h5")).with_name("b.h5").symlink_to("h5py.h5")
    with pytest.raises(waypost.UnsupportedError, match="holds several models"):
        waypost.open(path.parent)


def test_text_beside_the_weights_does_not_stop_them(path):
    with h5py.File(path, "a") as file:
        file["words"] = ["a", "bc"]
    assert read_all(path)["layer/kernel:0"][2] == VALUE.tobytes()


def test_the_command_says_how_to_read_it_and_that_works(path, monkeypatch):
    done = subprocess.run(["waypost", "show", path], capture_output=True, text=True)
    assert done.returncode == 3
    assert "h5py" in done.stderr
    assert 'waypost.save("copy", waypost.load(path))' in done.stderr
    monkeypatch.chdir(path.parent)
    waypost.save("copy", waypost.load(path))
    assert read_all("copy") == describe({"layer/kernel:0": VALUE})


def test_without_h5py_the_error_says_to_install_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(waypost.UnsupportedError, match="needs h5py: `pip install h5py`"):
        waypost.open(path)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_a_truncated_file(tmp_path, options):
    with h5py.File(tmp_path / "model.h5", "w", **options) as file:
        file["a"] = VALUE
    (tmp_path / "model.h5").write_bytes((tmp_path / "model.h5").read_bytes()[:-1])
    with pytest.raises(waypost.CorruptError, match="is truncated"):
        waypost.open(tmp_path / "model.h5")


def test_a_damaged_group(path):
    path.write_bytes(path.read_bytes().replace(b"SNOD", b"SNOB"))
    with pytest.raises(waypost.CorruptError, match="is damaged"):
        waypost.open(path)


def test_a_flipped_bit_in_an_archive_fails_its_checksum(path):
    archive = path.with_suffix(".keras")
    with zipfile.ZipFile(archive, "w") as file:
        file.write(path, "model.weights.h5")
    assert read_all(archive) == read_all(path)
    archive.write_bytes(archive.read_bytes().replace(VALUE.tobytes(), (VALUE + 1).tobytes()))
    with pytest.raises(waypost.CorruptError, match="CRC"):
        waypost.open(archive)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_nothing_is_read_from_another_file(path, way):
    with h5py.File(path.with_name("other.h5"), "w") as file:
        if way == "link":
            file["outside"] = h5py.ExternalLink(path, "/layer")
            file["indirect"] = h5py.SoftLink("/outside/kernel:0")
        elif way == "storage":
            file.create_dataset("outside", (8,), "u1", external=[(path, 0, 8)])
        else:
            layout = h5py.VirtualLayout(VALUE.shape, "f8")
            layout[:] = h5py.VirtualSource(path, "layer/kernel:0", VALUE.shape)
            file.create_virtual_dataset("outside", layout)
    with pytest.raises(waypost.UnsupportedError, match="outside leads to another file"):
        waypost.open(path.with_name("other.h5"))


@pytest.mark.parametrize(
    ("shard", "words"), [("../model.h5", "outside its folder"), ("lost.h5", r"lost\.h5 is missing")]
)
def test_a_shard_must_be_beside_its_index(path, shard, words):
    index = path.parent / "inner" / "model.weights.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"/layer": [shard]}}))
    with pytest.raises(waypost.CorruptError, match=words):
        waypost.open(index)


def test_limits_on_expansion_and_nesting(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("huge", (2**31, 2**31), "f4", chunks=(1, 1024))
    with pytest.raises(waypost.UnsupportedError, match="limit of 1100 times"):
        waypost.open(path)
    with h5py.File(path, "w") as file:
        file["a/" * 200 + "b"] = 1
    with pytest.raises(waypost.UnsupportedError, match="limit of 200 levels"):
        waypost.open(path)


def test_the_limit_on_names(path, monkeypatch):
    # h5py would take minutes to write a million.
    monkeypatch.setattr("waypost._hdf5.MAX_LINKS", 1)
    with pytest.raises(waypost.UnsupportedError, match="limit of 1 names"):
        waypost.open(path)


def test_a_dataset_of_a_type_that_numpy_lacks_is_opaque(path):
    wide = h5py.h5t.STD_I64LE.copy()
    wide.set_size(16)
    with h5py.File(path, "a") as file:
        dataset = h5py.h5d.create(file.id, b"wide", wide, h5py.h5s.create_simple((2,)))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.frombuffer(bytes(range(32)), "V16"), wide)
    opaque = {"wide": ("V16", (2,), bytes(range(32)))}
    assert read_all(path) == describe({"layer/kernel:0": VALUE}) | opaque
