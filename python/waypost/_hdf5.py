"""Keras weights, through h5py. The C library recognises these files and leaves them to Python."""

import json
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from waypost._errors import CorruptError, Error, OutOfMemoryError, StorageError, UnsupportedError

Arrays = dict[str, NDArray[Any]]

# docs/formats.md states these. Deflate reaches about 1,030 to 1.
MAX_LINKS = 1_000_000
MAX_DEPTH = 200
MAX_EXPANSION = 1100
SMALL_BYTES = 64 << 20

# HDF5 reports damage through any of these.
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)


def read_tree(path: str) -> Arrays:
    """Every dataset of an ``.h5``, ``.keras`` or ``.weights.json`` file, by its HDF5 path."""
    try:
        import h5py
    except ImportError:
        raise UnsupportedError(
            f"{path} holds Keras weights in HDF5, and reading those needs h5py: `pip install h5py`."
        ) from None
    file = Path(path)
    try:
        if file.name.endswith(".weights.json"):
            return _read_shards(h5py, file)
        if not h5py.is_hdf5(file) and zipfile.is_zipfile(file):
            return _read_archive(h5py, file)
        return _read_file(h5py, file, file)
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"Out of memory while reading {path}.") from None
    except _DAMAGE + _ZIP_DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise StorageError(error.errno, f"Could not read {path}: {error.strerror}.") from error
        raise CorruptError(f"{path} is damaged: {error}") from error


def _read_shards(h5py: Any, index: Path) -> Arrays:
    weight_map = json.loads(index.read_bytes())["weight_map"]
    if not isinstance(weight_map, dict):
        raise CorruptError(f"{index} is damaged: its weight_map is not an object.")
    lists = [names if isinstance(names, list) else [names] for names in weight_map.values()]
    arrays: Arrays = {}
    for name in dict.fromkeys(name for names in lists for name in names):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CorruptError(
                f"{index} names the shard {name}, which is outside its folder and was not read."
            )
        shard = index.parent / name
        if not shard.is_file():
            raise CorruptError(f"{shard} is missing. Copy or download it beside {index.name}.")
        arrays |= _read_file(h5py, shard, shard)
    return arrays


def _read_archive(h5py: Any, file: Path) -> Arrays:
    # Copying the member out checks its CRC, which seeking about in it would not.
    with zipfile.ZipFile(file) as archive, tempfile.SpooledTemporaryFile(SMALL_BYTES) as copy:
        member = archive.getinfo("model.weights.h5")
        _check_expansion(file, member.file_size)
        with archive.open(member) as stream:
            shutil.copyfileobj(stream, copy)
        return _read_file(h5py, copy, file)


def _check_expansion(file: Path, size_bytes: int) -> None:
    if size_bytes > SMALL_BYTES + MAX_EXPANSION * file.stat().st_size:
        raise UnsupportedError(f"{file} expands past the limit of {MAX_EXPANSION} times its size.")


def _list_links(h5py: Any, root: Any, file: Path) -> list[bytes]:
    """Follows no link, so that nothing is opened before all are known to stay in the file."""
    names: list[bytes] = []

    # Any result but None ends the visit.
    def visit(name: bytes, link: Any) -> Error | None:
        names.append(name)
        if link.type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            return _leads_outside(file, name.decode(errors="replace"))
        if len(names) > MAX_LINKS:
            return UnsupportedError(f"{file} is over the limit of {MAX_LINKS} names.")
        if name.count(b"/") >= MAX_DEPTH:
            return UnsupportedError(f"{file} nests groups past the limit of {MAX_DEPTH} levels.")
        return None

    refusal = root.id.links.visit(visit, info=True)
    if refusal is not None:
        raise refusal
    return names


def _leads_outside(file: Path, name: str) -> Error:
    return UnsupportedError(f"{file}: {name} leads to another file, which Waypost never follows.")


def _read_file(h5py: Any, source: Path | IO[bytes], file: Path) -> Arrays:
    arrays: Arrays = {}
    total_bytes = 0
    with h5py.File(source, "r") as root:
        for name in map(bytes.decode, _list_links(h5py, root, file)):
            dataset = root[name]
            if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                continue
            if dataset.external or dataset.is_virtual:
                raise _leads_outside(file, name)
            total_bytes += dataset.id.get_type().get_size() * int(
                np.prod(dataset.shape, dtype=object)
            )
            _check_expansion(file, total_bytes)
            arrays[name] = _read_dataset(h5py, dataset)
    return arrays


def _read_dataset(h5py: Any, dataset: Any) -> NDArray[Any]:
    try:
        _ = dataset.dtype
    except (TypeError, ValueError):  # NumPy has no such type, so it is opaque
        stored = dataset.id.get_type()
        opaque = np.empty(dataset.shape, f"V{stored.get_size()}")
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, opaque, stored)
        return opaque
    array: NDArray[Any] = np.asarray(dataset[...])
    if h5py.check_string_dtype(dataset.dtype):
        return array.astype(np.bytes_)
    # HDF5 has no bfloat16: Keras stores two opaque bytes, and in newer layouts the type's name.
    if array.dtype == np.dtype("V2") and dataset.attrs.get("dtype", "bfloat16") == "bfloat16":
        array = array.view(ml_dtypes.bfloat16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
