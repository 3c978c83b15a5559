import struct

import gguf
import numpy as np
import pytest

import waypost
from foreign_files import describe, gguf_start, gguf_string, gguf_tensor, read_all, write_gguf

TENSORS = {
    name: np.arange(-3, 21).reshape(2, 3, 4).astype(name)
    for name in ("float16", "float32", "float64", "int8", "int16", "int32", "int64")
}
VALUES = {
    "uint8": 200,
    "int8": -100,
    "uint16": 60000,
    "int16": -30000,
    "uint32": 2**32 - 1,
    "int32": -(2**31),
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 0.25,
    "float64": 0.1,
    "bool": True,
    "string": "é",
    "array": [["a", "b"], ["c"]],
}


def add_values(writer):
    writer.add_custom_alignment(256)
    for kind, value in VALUES.items():
        getattr(writer, f"add_{kind}")(f"test.{kind}", value)
    writer.add_array("half_a_character", [b"\xc3"])


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_tensors_and_metadata_in_both_byte_orders(tmp_path, order):
    path = write_gguf(tmp_path / "model", TENSORS, add_values, endianess=order)
    assert read_all(path) == describe(TENSORS)
    assert waypost.load(path)["metadata"] == {
        "general.architecture": "test",
        "general.alignment": 256,
        **{f"test.{kind}": value for kind, value in VALUES.items()},
        "half_a_character": [b"\xc3"],
    }


def test_quantised_blocks_come_back_as_stored(tmp_path):
    expected = {}

    def add_blocks(writer):
        for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
            # The package still has the size that Q8_1 had before ggml made its scales halves.
            if elements > 1 and kind.name != "Q8_1":
                blocks = np.random.default_rng(kind).integers(256, size=(3, 2 * size), dtype="u1")
                writer.add_tensor(kind.name, blocks, raw_dtype=kind)
                expected[kind.name] = (kind.name.lower(), (3, 2 * elements), blocks.tobytes())

    assert read_all(write_gguf(tmp_path / "model", {}, add_blocks)) == expected
    assert "Q4_K" in expected


def test_metadata_gives_way_to_tensors_of_that_name(tmp_path):
    tensors = {"metadata": np.ones(1), "metadata_/general.architecture": np.zeros(1)}
    path = write_gguf(tmp_path / "model", tensors)
    assert read_all(path) == describe(tensors)
    assert waypost.load(path)["metadata__"] == {"general.architecture": "test"}


def test_a_split_model_is_whole_from_its_folder_stem_or_any_part(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS, split_max_tensors=4, small_first_shard=True)
    assert read_all(tmp_path) == read_all(tmp_path / "model") == describe(TENSORS)
    assert [read_all(part) for part in tmp_path.iterdir()] == [describe(TENSORS)] * 3


def test_a_part_alone_does_not_pass_for_the_model(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS, split_max_tensors=3)
    first, second, third = sorted(tmp_path.iterdir())
    second.unlink()
    renamed = third.rename(tmp_path / "renamed.gguf")
    with pytest.raises(waypost.CorruptError, match=f"{second.name}, {third.name} are missing"):
        waypost.open(first)
    with pytest.raises(waypost.CorruptError, match="one of the 3 parts"):
        waypost.open(renamed)


def test_a_tensor_of_an_unknown_type_is_opaque(tmp_path):
    records = [(b"last", [9], 4, 96), (b"new", [7], 900, 0), (b"w", [32], 24, 64)]
    header = gguf_start(3, 0) + b"".join(gguf_tensor(*record) for record in records)
    data = bytes(range(101))
    (tmp_path / "model").write_bytes(header + bytes(-len(header) % 32) + data)
    assert read_all(tmp_path / "model") == {
        "last": ("ggml_type_4", (9,), data[96:]),
        "new": ("ggml_type_900", (7,), data[:64]),
        "w": ("int8", (32,), data[64:96]),
    }


def test_a_missing_or_misplaced_part_is_named(tmp_path):
    write_gguf(tmp_path / "model.gguf", TENSORS, split_max_tensors=3)
    first, second, _ = sorted(tmp_path.iterdir())
    second.unlink()
    with pytest.raises(waypost.CorruptError, match=f"{second.name} is missing"):
        waypost.open(tmp_path)
    second.write_bytes(gguf_start(0, 1) + gguf_string(b"split.no") + struct.pack("<IH", 2, 0))
    with pytest.raises(waypost.CorruptError, match=f"{second.name} is not the part"):
        waypost.open(tmp_path)
    second.write_bytes(gguf_start(0, 0))
    with pytest.raises(waypost.CorruptError, match="hold 4 tensors"):
        waypost.open(tmp_path)
    first.write_bytes(b"")
    with pytest.raises(waypost.CorruptError, match=f"{first.name} is empty"):
        waypost.open(tmp_path)


def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path):
    path = write_gguf(tmp_path / "model", {"a": np.ones(64, "f4")}, add_values)
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(waypost.CorruptError, match="is truncated"):
            waypost.open(path)


def item(key, kind, value):
    return gguf_string(key) + struct.pack("<II", kind, value)


ONE = gguf_start(1, 0)
TWO = gguf_start(2, 0) + gguf_tensor(b"a", [8], 0, 0)
MALFORMED = {
    "GGUF version 1": b"GGUF\1\0\0\0",
    "GGUF version 4": b"GGUF\4\0\0\0",
    "is truncated": ONE + gguf_tensor(b"a", [32], 900, 4096),
    "impossible shape": ONE + gguf_tensor(b"a", [31], 2, 0),
    "impossible shape or": ONE + gguf_tensor(b"a", [2**40, 2**40], 0, 0),
    "shape or offset": ONE + gguf_tensor(b"a", [1], 0, 2**64 - 1),
    "name of a tensor is not text": ONE + gguf_tensor(b"\xff", [1], 0, 0),
    "second tensor named a": TWO + gguf_tensor(b"a", [8], 0, 32),
    "tensors overlap": TWO + gguf_tensor(b"b", [8], 0, 0),
    "unknown type": gguf_start(0, 1) + item(b"key", 13, 0),
    "key occurs twice": gguf_start(0, 2) + 2 * item(b"key", 4, 0),
    "not a power of two": gguf_start(0, 1) + item(b"general.alignment", 4, 0),
    "runs past the end": gguf_start(2**60, 0),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_file_is_refused(tmp_path, words):
    (tmp_path / "model").write_bytes(MALFORMED[words] + bytes(128))
    with pytest.raises(waypost.Error, match=words):
        waypost.open(tmp_path / "model")
