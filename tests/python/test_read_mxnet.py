"""MXNet's .params and .states, on files that MXNet 1.9.1 wrote: see tests/data/mxnet/make.py."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import waypost
from read_checks import (
    assert_past_limit,
    assert_refused,
    described,
    patch,
    replace_once,
    stored,
    write,
)

DATA = Path(__file__).parents[1] / "data" / "mxnet"
EXPECTED = json.loads((DATA / "expected.json").read_text())
ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)
DEVICE_AND_DTYPE = struct.pack("<iii", 1, 0, 0)


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(DATA / "gluon.params", tmp_path))


def params_of(*records):
    return struct.pack("<QQQ", 0x112, 0, len(records)) + b"".join(records) + bytes(8)


@pytest.mark.parametrize("name", EXPECTED)
def test_files_hold_what_mxnet_reads_from_them(name):
    found = stored(DATA / name).items()
    assert {
        key: [dtype, list(shape), data.hex()] for key, (dtype, shape, data) in found
    } == EXPECTED[name]


def test_a_trainers_settings_are_kept():
    states, optimizer = waypost.load(DATA / "adam.states")
    assert (optimizer["lr"], optimizer["num_update"]) == (0.25, 3)
    assert {len(moments) for moments in states.values()} == {2}


def test_a_sparse_array_keeps_its_whole_shape():
    assert waypost.load(DATA / "sparse.params")["rows"]["shape"] == (3, 3)


def test_copies_of_the_weights_in_an_old_optimizer_are_left_out(path):
    record = struct.pack("<Iiiq", 0xF993FAC9, 0, 1, 6) + DEVICE_AND_DTYPE + ARRAY.tobytes()
    array = b"cmxnet.ndarray.ndarray\nNDArray\nN\x85R}Vhandle\nC%c%bsb" % (len(record), record)
    optimizer = b"cmxnet.optimizer\nSGD\n)\x81}Vparam_dict\n}K\x00" + array + b"ssb"
    write(path, b"\x80\x03}K\x00" + array + b"s" + optimizer + b"\x86.")
    assert stored(path) == {"0/0": described(ARRAY.ravel())}


@pytest.mark.parametrize(
    "header", [struct.pack("<III", 2, 2, 3), struct.pack("<Iiqq", 0xF993FAC8, 2, 2, 3)]
)
def test_records_of_early_releases_are_read(path, header):
    write(path, params_of(header + DEVICE_AND_DTYPE + ARRAY.tobytes()))
    assert stored(path) == {"0": described(ARRAY)}


def test_arrays_with_no_value_are_none(path):
    empties = [
        bytes(4),
        struct.pack("<Iii", 0xF993FAC9, -1, 0),
        struct.pack("<Iii", 0xF993FACA, 0, -1),
    ]
    assert waypost.load(write(path, params_of(*empties))) == [None] * 3


@pytest.mark.parametrize("name", ["gluon.params", "sparse.params", "adagrad.states"])
def test_a_file_cut_anywhere_is_called_truncated(path, name):
    data = (DATA / name).read_bytes()
    for size in range(16, len(data), 3):
        assert_refused(write(path, data[:size]), waypost.CorruptError, "truncated")


@pytest.mark.parametrize(
    ("offset", "layout", "value", "words"),
    [
        (28, "<i", 3, "header of an MXNet array"),
        (32, "<i", 65, "header of an MXNet array"),
        (36, "<q", -1, "header of an MXNet array"),
        (60, "<i", 99, "unknown dtype 99"),
        (16, "<Q", 5, "one name for each array"),
    ],
)
def test_a_damaged_record_is_refused(path, offset, layout, value, words):
    assert_refused(patch(path, offset, layout, value), waypost.CorruptError, words)


def test_a_repeated_name_is_refused(path):
    replace_once(path, b"1.beta", b"0.bias")
    assert_refused(path, waypost.CorruptError, "name 0.bias twice")


def test_too_many_arrays_or_too_long_a_name_is_refused(path):
    patch(path, path.read_bytes().index(b"0.weight") - 8, "<Q", 2**40)
    assert_past_limit(path, "limit of 64 KiB", memory_mib=160)
    assert_past_limit(patch(path, 16, "<Q", 2**40), "limit of 1000000 arrays", memory_mib=160)
