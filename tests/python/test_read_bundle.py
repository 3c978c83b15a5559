"""TensorFlow checkpoints that TensorFlow would not write. slow/ has the ones that it does."""

import struct

import numpy as np
import pytest

import waypost
from foreign_files import (
    bundle_entry,
    describe,
    message,
    read_all,
    table_block,
    varint,
    write_bundle,
    write_small_bundle,
)

FLOAT32, UINT8, STRING, COMPLEX64 = 1, 4, 7, 8
HEADER = (b"", message((1, 1)))


def holding(value):
    return describe({"v": np.float32(value)})


def test_big_endian_numbers_are_swapped(tmp_path):
    value = np.array([1 + 2j, 3 - 4j], "c8")
    data = value.astype(">c8").tobytes()
    entries = [(b"", message((1, 1), (2, 1))), (b"v", bundle_entry(COMPLEX64, [2], data))]
    write_bundle(tmp_path / "model", table_block(entries), data)
    assert read_all(tmp_path) == describe({"v": value})


def test_a_snappy_block_with_back_references(tmp_path):
    name = b"ab" * 20
    block = table_block([HEADER, (name, bundle_entry(UINT8, [], b"\7"))])
    start, _, end = block.partition(name)
    literals = [bytes([len(part) - 1 << 2]) + part for part in (start + b"ab", end)]
    copy = struct.pack("<BH", 37 << 2 | 2, 2)
    write_bundle(tmp_path / "model", varint(len(block)) + copy.join(literals), b"\7", compression=1)
    assert read_all(tmp_path) == describe({name.decode(): np.uint8(7)})


@pytest.mark.parametrize(
    "named",
    [
        '"old"',
        "'./old'",
        '"/gone/run/old"',
        '"gs://bucket/run/old"',
        r'"C:\\runs\\old"',
        r'"\157ld"',
        '"../elsewhere/old"',
    ],
)
def test_the_state_file_picks_a_checkpoint_in_its_own_folder(tmp_path, named):
    for folder, prefix, value in (("run", "old", 1), ("run", "new", 2), ("elsewhere", "old", 3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        write_small_bundle(tmp_path / folder / prefix, value)
    state = tmp_path / "run" / "checkpoint"
    state.write_text(f'model_checkpoint_path: {named}\r\nall_model_checkpoint_paths: "new"\r\n')
    assert read_all(state.parent) == read_all(state) == holding(1)


def test_the_state_file_never_leads_outside_its_folder(tmp_path):
    (tmp_path / "run").mkdir()
    write_small_bundle(tmp_path / "outside")
    write_small_bundle(tmp_path / "run" / "other")
    (tmp_path / "run" / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path}/outside"')
    with pytest.raises(FileNotFoundError, match=r"outside\.index is not in.*there: other\.index"):
        waypost.open(tmp_path / "run")


def test_a_cut_state_file_is_refused(tmp_path):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "mod')
    with pytest.raises(waypost.CorruptError, match="not a quoted path"):
        waypost.open(tmp_path)


@pytest.mark.parametrize("lost", ["model.index", "model.data-00000-of-00001"])
def test_a_missing_file_is_named(tmp_path, lost):
    write_small_bundle(tmp_path / "model")
    (tmp_path / lost).unlink()
    for path in (tmp_path, tmp_path / "model", *tmp_path.iterdir()):
        with pytest.raises(waypost.CorruptError, match=f"{lost} is missing"):
            waypost.open(path)


@pytest.mark.parametrize("victim", ["model.index", "model.data-00000-of-00001"])
def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path, victim):
    write_small_bundle(tmp_path / "model")
    whole = (tmp_path / victim).read_bytes()
    for size in range(1, len(whole)):
        (tmp_path / victim).write_bytes(whole[:size])
        with pytest.raises(waypost.CorruptError, match=f"{victim} is truncated"):
            waypost.open(tmp_path)


def sliced(*slices, stored=None):
    """Four bytes named v, cut into (start, length)."""
    pieces = [
        (
            b"\0v\0\1\1\1" + bytes([0x80 + start, 0x80 + size]),
            bundle_entry(UINT8, [size], bytes(size)),
        )
        for start, size in (slices if stored is None else stored)
    ]
    extents = [(7, message((1, message((1, start), (2, size))))) for start, size in slices]
    return [HEADER, *pieces, (b"v", bundle_entry(UINT8, [4], b"", *extents))]


def one(entry):
    return [HEADER, (b"v", entry)]


BYTE = bundle_entry(UINT8, [], b"\0")
ALL = bundle_entry(UINT8, [8], bytes(8))
MALFORMED = {
    "header is missing": [(b"v", BYTE)],
    "header is malformed": [(b"", b"\x0f")],
    "later version": [(b"", message((1, 1), (3, message((2, 2)))))],
    "out of order": [HEADER, (b"v", BYTE), (b"v", BYTE)],
    "block is malformed": [HEADER, (b"v", BYTE, 5)],
    "name of a tensor is not text": [HEADER, (b"\xff", BYTE)],
    "malformed description": one(BYTE[:-1]),
    "v has a malformed": one(bundle_entry(UINT8, [2**40, 2**40], b"")),
    "impossible size": one(bundle_entry(FLOAT32, [2], bytes(4))),
    "size or place": one(bundle_entry(UINT8, [], b"\0", (3, 1))),
    "overlaps another": [HEADER, (b"a", ALL), (b"b", ALL)],
    "v is damaged": one(bundle_entry(STRING, [2**50], bytes(8))),
    "leave a gap": sliced((0, 3)),
    "slices that overlap": sliced((0, 2), (1, 2)),
    "lies outside it": sliced((0, 2), (2, 3)),
    "lacks one of its slices": sliced((0, 2), (2, 2), stored=[(0, 2), (3, 1)]),
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_index_is_refused(tmp_path, words):
    write_bundle(tmp_path / "model", table_block(MALFORMED[words]), bytes(8))
    with pytest.raises(waypost.Error, match=words):
        waypost.open(tmp_path)


@pytest.mark.parametrize(("kind", "words"), [(1, "Snappy block"), (2, "unknown compression")])
def test_a_block_that_cannot_be_unpacked_is_refused(tmp_path, kind, words):
    write_bundle(tmp_path / "model", b"\x09\xfe\xfe", compression=kind)
    with pytest.raises(waypost.Error, match=words):
        waypost.open(tmp_path)
