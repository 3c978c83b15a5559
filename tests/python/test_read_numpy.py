"""Files from numpy.save and numpy.savez."""

import io
import struct

import ml_dtypes
import numpy as np
import pytest

import waypost
from read_checks import (
    all_described,
    assert_past_limit,
    assert_refused,
    described,
    replace_once,
    stored,
    write,
    write_zip,
)

CODES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
VALUES = np.arange(24).reshape(2, 3, 4)


@pytest.fixture
def npy(tmp_path):
    return tmp_path / "array.npy"


@pytest.fixture
def npz(tmp_path):
    return tmp_path / "arrays.npz"


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
def test_every_dtype_is_read_in_any_layout(npy, byte_order, order):
    for code in CODES:
        array = (VALUES * (1 + 2j) if code[0] == "c" else VALUES).astype(byte_order + code, order)
        assert stored(write(npy, npy_bytes(array))) == {"": described(array)}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 3), (1,) * 64])
def test_every_version_and_shape_is_read(npy, version, shape):
    array = np.full(shape, 1.5)
    assert described(waypost.load(write(npy, npy_bytes(array, version)))) == described(array)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_types_that_numpy_cannot_name_are_recognised(npy, dtype):
    array = VALUES.astype(dtype)
    assert stored(write(npy, npy_bytes(array))) == {"": described(array)}


@pytest.mark.parametrize("code", ["U5", "S3", "M8[ns]", "V8"])
def test_strings_and_dates_are_kept_as_bytes(npy, code):
    array = VALUES.astype(code)
    swapped = array.astype(array.dtype.newbyteorder(">"), "F")
    assert stored(write(npy, npy_bytes(swapped))) == {"": (code, array.shape, array.tobytes())}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 1L), }\n",
        '{ "shape":( 2,1, ),u"fortran_order" : True,"descr":"=i2"}',
    ],
)
def test_headers_from_other_writers_read_as_numpy_reads_them(npy, header):
    write(npy, with_header(header, b"\x01\x02\x03\x04"))
    assert stored(npy) == {"": described(np.load(npy))}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_has_numpys_names(npz, save):
    noise = np.random.default_rng(0).random((700, 300))
    arrays = {"layer/w": noise.T, "x.npy": VALUES.astype(">f4"), "权重": np.zeros((0, 2))}
    save(npz, VALUES, **arrays)
    with np.load(npz) as expected:
        assert stored(npz) == all_described(expected)


def test_an_empty_npz_has_no_arrays(npz):
    np.savez(npz)
    assert stored(npz) == {}


@pytest.mark.parametrize(
    ("array", "words"),
    [(np.array([{}]), "object array"), (np.zeros(2, [("a", "f4")]), "record array")],
)
def test_arrays_that_are_not_tensors_are_refused_by_name(npy, npz, array, words):
    assert_refused(write(npy, npy_bytes(array)), waypost.UnsupportedError, words)
    np.savez(npz, w=VALUES, odd=array)
    assert_refused(npz, waypost.UnsupportedError, f"odd.npy is an? {words}")


def test_an_array_of_an_unknown_dtype_is_opaque(npz):
    data = npy_bytes(VALUES)
    write_zip(npz, {"new.npy": data.replace(b"<i8", b"<x8"), "w.npy": data})
    assert stored(npz) == {"new": ("x8", VALUES.shape, VALUES.tobytes()), "w": described(VALUES)}


def test_a_file_cut_anywhere_is_called_truncated(npy, npz):
    data = npy_bytes(VALUES)
    for size in range(8, len(data), 5):
        assert_refused(write(npy, data[:size]), waypost.CorruptError, "truncated")
    assert_refused(write_zip(npz, {"w.npy": data[:-1]}), waypost.CorruptError, "w.npy is truncated")


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        (b"'descr'", b"'other'", waypost.CorruptError, "header is malformed"),
        (b"False", b"Maybe", waypost.CorruptError, "header is malformed"),
        (b"(2, 3", b"(2,-3", waypost.CorruptError, "header is malformed"),
        (b"}", b" ", waypost.CorruptError, "header is malformed"),
        (b"NUMPY\x01", b"NUMPY\x04", waypost.UnsupportedError, "version 4.0"),
    ],
)
def test_a_bad_header_is_refused(npy, old, new, kind, words):
    assert_refused(replace_once(write(npy, npy_bytes(VALUES)), old, new), kind, words)


def test_a_shape_that_overflows_is_refused(npy):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**40)})
    assert_refused(write(npy, with_header(header)), waypost.CorruptError, "impossible shape")


def test_a_damaged_header_in_an_npz_fails_the_checksum(npz):
    np.savez(npz, w=VALUES)
    assert_refused(replace_once(npz, b"<i8", b"<u8"), waypost.CorruptError, "fails its CRC")


def test_a_huge_header_or_element_is_refused(npy):
    write(npy, b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    assert_past_limit(npy, "header past the limit of 1 MiB", memory_mib=160)
    write(npy, npy_bytes(np.zeros(0, "S1048577")))
    assert_past_limit(npy, "limit of 1 MiB for an element", memory_mib=160)
