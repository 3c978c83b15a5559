import json
import resource
import subprocess

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

import waypost
from foreign_files import describe, read_all, write_header, write_shards

TENSORS = {"a": np.arange(6, dtype="f4").reshape(2, 3), "b/c": np.array([7], "i8")}


def entry(begin, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [end - begin], "data_offsets": [begin, end]}


def test_every_dtype_comes_back_as_torch_wrote_it(tmp_path):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
    saved = {
        name: torch.arange(1.0, 7).view(2, 3).to(getattr(torch, name)) for name in names.split()
    }
    safetensors.torch.save_file(saved, tmp_path / "any.name")
    assert read_all(tmp_path / "any.name") == {
        name: (name, (2, 3), value.view(torch.uint8).numpy().tobytes())
        for name, value in saved.items()
    }


def test_scalars_empty_tensors_and_odd_names(tmp_path):
    saved = {"": np.array(1.5), "empty": np.zeros((0, 3), "f2"), 'é"\\\n😀': np.ones(1, "u1")}
    save_file(saved, tmp_path / "odd")
    assert read_all(tmp_path / "odd") == describe(saved)


def test_packed_floats_are_given_as_stored(tmp_path):
    packed = torch.tensor([[1, 2, 3]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"w": packed}, tmp_path / "fp4")
    assert read_all(tmp_path / "fp4") == {"w": ("float4_e2m1fn", (1, 6), b"\1\2\3")}


@pytest.mark.parametrize(
    ("metadata", "kind"), [({"format": "pt"}, torch.Tensor), (None, np.ndarray)]
)
def test_load_gives_the_kind_of_array_that_was_saved(tmp_path, metadata, kind):
    save_file(TENSORS, tmp_path / "file", metadata)
    loaded = waypost.load(tmp_path / "file")
    assert {type(value) for value in loaded.values()} == {kind}
    assert describe(loaded) == describe(TENSORS)


def test_a_header_length_that_looks_like_a_pickle(tmp_path):
    header = json.dumps({"a": entry(0, 1)}).encode().ljust(0x0280)
    path = write_header(tmp_path / "file", header, b".")
    assert path.read_bytes()[:2] == b"\x80\x02"
    assert read_all(path) == describe(load_file(path))


@pytest.mark.parametrize(
    ("header", "data_bytes", "words"),
    [
        ({"a": entry(0, 4)}, 3, "is truncated"),
        ({"a": entry(0, 4)}, 5, "1 extra bytes"),
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "b overlaps"),
        ({"a": entry(0, 2), "b": entry(3, 6)}, 6, "b follows a gap"),
        ({"a": entry(0, 4, [3])}, 4, "do not fit its shape"),
        ({"a": entry(0, 0, [2**32, 2**32])}, 0, "do not fit its shape"),
        ({"a": entry(0, 1, [3], "F4")}, 1, "do not fit its shape"),
        ({"a": entry(4, 0, [4])}, 4, "a lacks a valid"),
        ({"a": entry(0, 4, [-4])}, 4, "a lacks a valid"),
        ({"a": entry(0, 4, [4.0])}, 4, "a lacks a valid"),
        ({"a": {"dtype": "U8", "shape": []}}, 1, "a lacks a valid"),
        ({"__metadata__": {"step": 3}}, 0, "not a map of strings"),
        (b'{"a": }', 0, "is damaged"),
        (b'{"\xff": 1}', 0, "is damaged"),
    ],
)
def test_what_the_reference_reader_refuses_is_refused(tmp_path, header, data_bytes, words):
    path = write_header(tmp_path / "file", header, bytes(data_bytes))
    with pytest.raises(safetensors.SafetensorError):
        load_file(path)
    with pytest.raises(waypost.Error, match=words):
        waypost.open(path)


def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(TENSORS, path)
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(waypost.CorruptError, match="is truncated"):
            waypost.open(path)


def test_shards_are_read_from_the_folder_or_the_index(tmp_path):
    index = write_shards(tmp_path, TENSORS)
    assert read_all(tmp_path) == read_all(index) == describe(TENSORS)
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b", ", b",\r\n"))
    assert read_all(tmp_path) == describe(TENSORS)


def test_torch_shards(tmp_path):
    tied = torch.arange(6.0).view(2, 3).t()
    torch.save({"a": tied, "b": tied}, tmp_path / "one.bin")
    torch.save({"c": torch.ones(2)}, tmp_path / "two.bin", _use_new_zipfile_serialization=False)
    weight_map = {"a": "one.bin", "b": "one.bin", "c": "two.bin"}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert read_all(tmp_path) == describe({"a": tied, "b": tied, "c": torch.ones(2)})


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    index = write_shards(tmp_path, TENSORS)
    stale = {"a": TENSORS["a"], "b/c": np.array([0], "i8")}
    save_file(stale, tmp_path / "model-00001-of-00002.safetensors")
    assert read_all(index) == describe(TENSORS)


@pytest.mark.parametrize(("dtype", "name"), [("F24", "F24"), ("float32", "unknown")])
def test_a_tensor_of_an_unknown_dtype_is_opaque(tmp_path, dtype, name):
    header = {"new": entry(0, 6, [2], dtype), "w": entry(6, 8)}
    path = write_header(tmp_path / "model", header, b"abcdefgh")
    assert read_all(path) == {"new": (name, (2,), b"abcdef"), "w": ("uint8", (2,), b"gh")}
    assert waypost.load(path)["w"].tobytes() == b"gh"


def test_more_shards_than_file_descriptors(tmp_path):
    tensors = {f"t{number}": np.array([number]) for number in range(200)}
    write_shards(tmp_path, tensors)
    assert read_all(tmp_path) == describe(tensors)
    verify = subprocess.run(
        ["waypost", "verify", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)),
    )
    assert verify.returncode == 0


def test_every_missing_shard_is_named(tmp_path):
    write_shards(tmp_path, {name: np.ones(1) for name in "abc"})
    (tmp_path / "model-00001-of-00003.safetensors").unlink()
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(waypost.CorruptError, match=r"2 of its 3 shards: model-00001.*model-00003"):
        waypost.open(tmp_path)


def test_a_shard_from_another_save_is_refused(tmp_path):
    write_shards(tmp_path, TENSORS)
    save_file({"other": np.ones(1)}, tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(waypost.CorruptError, match=r"puts b/c in model-00002.*does not hold it"):
        waypost.open(tmp_path)


def test_shards_with_no_index_are_not_taken_for_the_model(tmp_path):
    write_shards(tmp_path, TENSORS).unlink()
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(waypost.CorruptError, match=r"index\.json, is missing"):
        waypost.open(tmp_path)


@pytest.mark.parametrize("name", ["../other", "inner/../../other", "{tmp_path}/other"])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, name):
    save_file(TENSORS, tmp_path / "other")
    (tmp_path / "model" / "inner").mkdir(parents=True)
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": name.format(tmp_path=tmp_path)}}))
    with pytest.raises(waypost.CorruptError, match="outside its folder"):
        waypost.open(index)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {"a": "mod', "is truncated"),
        ('{"weight_map": {}}', "no weight_map"),
        ('{"weight_map": {"a": 3}}', "no file for a"),
    ],
)
def test_a_broken_index_is_refused(tmp_path, text, words):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(waypost.CorruptError, match=words):
        waypost.open(tmp_path)
