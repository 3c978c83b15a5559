"""What the tests of the torch, NumPy, MXNet, pickle and zip readers share."""

import struct
import subprocess
import zipfile

import numpy as np
import pytest

import waypost


def stored(path):
    """Every tensor that Waypost finds, as {name: (dtype, shape, bytes)}."""
    with waypost.open(path) as file:
        return {name: (x.dtype, tuple(x.shape), x.tobytes()) for name, x in file.items()}


def described(array):
    """A torch tensor or a NumPy array in the form that `stored` gives."""
    if isinstance(array, np.ndarray):
        little = (
            array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
        )
        return array.dtype.name, array.shape, little.tobytes()
    plain = array.detach().resolve_conj().resolve_neg()
    packed = (
        plain.new_empty(plain.shape).copy_(plain) if not plain.is_contiguous() else plain.clone()
    )
    dtype = str(array.dtype).removeprefix("torch.")
    return dtype, tuple(array.shape), bytes(packed.untyped_storage().tolist())


def all_described(arrays):
    return {name: described(array) for name, array in arrays.items()}


def assert_refused(path, kind, words):
    with pytest.raises(kind, match=words) as caught:
        stored(path)
    assert path.name in str(caught.value)


def run_capped(*arguments, memory_mib=1024, seconds=20):
    """Runs the command with limits on its address space and on its processor time."""
    script = f'ulimit -v {memory_mib * 1024} -t {seconds} && exec waypost "$@"'
    return subprocess.run(
        ["bash", "-c", script, "-", *map(str, arguments)], capture_output=True, text=True
    )


def assert_past_limit(path, words, memory_mib=1024):
    result = run_capped("show", path, memory_mib=memory_mib)
    assert result.returncode == 3, result.stderr
    assert path.name in result.stderr
    assert words in result.stderr


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write(path, data):
    path.write_bytes(data)
    return path


def replace_once(path, old, new):
    data = path.read_bytes()
    assert old in data
    return write(path, data.replace(old, new, 1))


def patch(path, offset, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, offset, *values)
    return write(path, data)


class Call:
    """Pickles as a call of `function`, to write what no real object would."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
