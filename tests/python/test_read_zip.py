"""The zip container, through the npz files that it holds."""

import io
import os
import zipfile

import numpy as np
import pytest

import waypost
from read_checks import (
    all_described,
    assert_past_limit,
    assert_refused,
    described,
    members_of,
    patch,
    replace_once,
    run_capped,
    stored,
    write,
    write_zip,
)

ARRAYS = {"first": np.arange(50.0), "second": np.arange(3)}


@pytest.fixture
def path(tmp_path):
    np.savez(tmp_path / "arrays.npz", **ARRAYS)
    return tmp_path / "arrays.npz"


def offset_of(path, signature):
    return path.read_bytes().index(signature)


class SparseFile(io.FileIO):
    """Leaves a hole for each large block of zeros, so that gigabytes take no room."""

    def write(self, data):
        if data is ZEROS:
            self.seek(len(data), os.SEEK_CUR)
            return len(data)
        return super().write(data)


ZEROS = bytes(1 << 26)


def test_comments_other_members_and_appended_versions_are_handled(path):
    members = members_of(path)
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.comment = b"A comment may hold PK\x05\x06 and be longer than an end record."
        archive.writestr("README.txt", "no array")
        archive.writestr("__MACOSX/._first.npy", "no array")
        archive.writestr("first.npy", members["second.npy"])
    assert stored(path) == dict.fromkeys(ARRAYS, described(ARRAYS["second"]))


@pytest.mark.slow
def test_more_members_than_a_plain_zip_can_count_are_read(path):
    data = members_of(path)["second.npy"]
    with waypost.open(write_zip(path, {f"{i}.npy": data for i in range(66_000)})) as file:
        assert len(file) == 66_000
        assert file["65999"].tobytes() == ARRAYS["second"].tobytes()


@pytest.mark.slow
def test_a_member_over_4_gib_and_one_after_it_are_read(path):
    members = members_of(path)
    with SparseFile(path, "w") as raw, zipfile.ZipFile(raw, "w") as archive:
        with archive.open("huge.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (65, len(ZEROS))}
            np.lib.format.write_array_header_1_0(member, header)
            for _ in range(65):
                member.write(ZEROS)
        archive.writestr("first.npy", members["first.npy"])
    with waypost.open(path) as file:
        assert tuple(file["huge"].shape) == header["shape"]
        assert file["first"].tobytes() == ARRAYS["first"].tobytes()
    result = run_capped("verify", path, memory_mib=160, seconds=120)
    path.unlink()
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_no_flipped_byte_changes_what_is_read(path, compression):
    data = write_zip(path, members_of(path), compression).read_bytes()
    refusals = 0
    for at in range(len(data)):
        write(path, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            assert stored(path) == all_described(ARRAYS), at
        except (waypost.CorruptError, waypost.UnsupportedError):
            refusals += 1
    assert refusals > len(data) // 2


@pytest.mark.parametrize(
    ("signature", "offset", "layout", "values", "words"),
    [
        (b"PK\1\2", 2, "<H", [0], "entry of its zip directory is malformed"),
        (b"PK\1\2", 20, "<II", [2**31, 2**31], "sizes of its member first.npy"),
        (b"PK\1\2", 20, "<II", [700, 700], "sizes of its member second.npy"),
        (b"PK\1\2", 42, "<I", [1], "not where the zip directory says"),
        (b"PK\5\6", 10, "<H", [1], "more entries than it counts"),
        (b"PK\5\6", 16, "<I", [2**31], "directory does not fit"),
    ],
)
def test_a_damaged_directory_is_refused(path, signature, offset, layout, values, words):
    patch(path, offset_of(path, signature) + offset, layout, *values)
    assert_refused(path, waypost.CorruptError, words)


def test_a_locator_with_no_zip64_record_is_refused(path):
    replace_once(path, b"PK\5\6", b"PK\6\7" + bytes(16) + b"PK\5\6")
    assert_refused(path, waypost.CorruptError, "zip64 end record is missing")


@pytest.mark.parametrize(("size", "words"), [(2**31, "sizes of its member"), (9999, "not inflate")])
def test_a_member_that_claims_more_than_it_inflates_to_is_refused(path, size, words):
    write_zip(path, members_of(path), zipfile.ZIP_DEFLATED)
    patch(path, offset_of(path, b"PK\1\2") + 24, "<I", size)
    assert_refused(path, waypost.CorruptError, words)


def test_other_methods_encryption_and_split_archives_are_explained(path):
    members = members_of(path)
    write_zip(path, members, zipfile.ZIP_BZIP2)
    assert_refused(path, waypost.UnsupportedError, "method other than deflate")
    patch(write_zip(path, members), offset_of(path, b"PK\1\2") + 8, "<H", 1)
    assert_refused(path, waypost.UnsupportedError, "encrypted")
    patch(write_zip(path, members), offset_of(path, b"PK\5\6") + 4, "<H", 1)
    assert_refused(path, waypost.UnsupportedError, "split zip")


def test_a_huge_directory_is_refused(path):
    end = patch(path, offset_of(path, b"PK\5\6") + 12, "<I", 2**28 + 1).read_bytes()[-22:]
    with path.open("r+b") as file:
        file.seek(2**29)
        file.write(end)
    assert_past_limit(path, "limit of 256 MiB", memory_mib=160)
