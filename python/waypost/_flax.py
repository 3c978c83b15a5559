"""Flax's msgpack files. The C library recognises them and leaves them to Python."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ._errors import CorruptError, Error, OutOfMemoryError, StorageError, UnsupportedError

MAX_DEPTH = 200

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
_STEP_NAME = re.compile(r"(?:.*step|checkpoint|ckpt|iter)?[-_=]*(\d{1,18})(?:\.[A-Za-z].*)?")


def read(path: str) -> tuple[Any, int]:
    """The tree as ``flax.serialization.msgpack_restore`` gives it, and its step."""
    try:
        import msgpack
    except ImportError:
        raise UnsupportedError(
            f"{path} is a Flax msgpack file, and reading it needs msgpack: `pip install msgpack`."
        ) from None
    file = Path(path)
    try:
        packed = msgpack.unpackb(
            file.read_bytes(), ext_hook=partial(_extension, msgpack, path), strict_map_key=False
        )
        tree = _joined(packed, path, 0)
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"Out of memory while reading {path}.") from None
    except OSError as error:
        raise StorageError(error.errno, f"Could not read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException) as error:
        raise CorruptError(f"{path} is truncated or damaged: {error}") from error
    own = re.fullmatch(r"checkpoint_(\d{1,18})(\.msgpack)?", file.resolve().name)
    return tree, int(own[1]) if own else step_in(tree) or step_in_name(file)


def step_in_name(path: Path) -> int:
    """The path may be a link such as "latest". The number in "run_2" is no step."""
    named = _STEP_NAME.fullmatch(path.name) or _STEP_NAME.fullmatch(path.resolve().name)
    return int(named[1]) if named else 0


def step_in(tree: Any) -> int:
    """A ``TrainState``'s step, at the top or in an entry. 0 if there is none."""
    for branch in [tree, *tree.values()] if isinstance(tree, dict) else []:
        step = branch.get("step") if isinstance(branch, dict) else None
        step = step.get("value") if isinstance(step, dict) else step
        if isinstance(step, int | np.ndarray | np.integer):
            number = np.asarray(step)
            if number.size == 1 and number.dtype.kind in "iu":
                return max(0, int(number.item()))
    return 0


def _dtype(name: str, path: str) -> np.dtype[Any]:
    if re.fullmatch(r"bool|(u?int|b?float|complex)\d+\w*", name):
        return np.dtype(getattr(ml_dtypes, name, name))
    if re.fullmatch(r"(str|bytes)\d+", name):
        raise UnsupportedError(f"{path} holds an array of strings, which Flax cannot load either.")
    raise UnsupportedError(f"{path} holds an array of {name[:40]}, which Waypost does not read.")


def _extension(msgpack: Any, path: str, code: int, data: bytes) -> Any:
    if code == _COMPLEX:
        return complex(*msgpack.unpackb(data))
    if code not in (_ARRAY, _SCALAR):
        raise UnsupportedError(f"{path} is msgpack, but not Flax's: it has the extension {code}.")
    shape, name, buffer = msgpack.unpackb(data)
    array = np.frombuffer(buffer, _dtype(name, path)).reshape(shape)
    return array if code == _ARRAY else array[()]


def _in_order(numbered: Any) -> list[Any]:
    return [numbered[str(index)] for index in range(len(numbered))]


def _joined(value: Any, path: str, depth: int) -> Any:
    """Flax cuts an array of over 1 GiB into chunks."""
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"{path} nests past the limit of {MAX_DEPTH} levels.")
    if isinstance(value, str) and value.startswith("PLACEHOLDER://"):
        raise UnsupportedError(
            f"{path} is part of a checkpoint from an early Orbax, and its arrays lie elsewhere. "
            "Restore the folder with Orbax, and pass the tree to waypost.save."
        )
    if isinstance(value, list):
        return [_joined(item, path, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if _CHUNKED in value:
        return np.concatenate(_in_order(value["chunks"])).reshape(_in_order(value["shape"]))
    return {key: _joined(item, path, depth + 1) for key, item in value.items()}
