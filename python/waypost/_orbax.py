"""Orbax's folders, through tensorstore. The C library recognises them and leaves them to Python.

A manager's root has a folder for each step, and a step one for each item. An item's ``_METADATA``
lists the leaves of a tree. Each is a zarr array, in a folder or in the item's OCDBT database.
Every spec is built here, on the file driver, so nothing in a file can name another store.
"""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ._errors import (
    CorruptError,
    Error,
    NotFoundError,
    OutOfMemoryError,
    StorageError,
    UnsupportedError,
)
from ._flax import MAX_DEPTH, step_in, step_in_name

MAX_ITEM_DEPTH = 4

_STEP_FILE, _TREE_FILE = "_CHECKPOINT_METADATA", "_METADATA"
_UNFINISHED = ".orbax-checkpoint-tmp"
_SEQUENCE = 1
_EMPTY: dict[str, type] = {
    "None": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": tuple,
}
_STEP_NAME = re.compile(r"(?:(.*)_)?(\d{1,18})")


def read(path: str, step: int | None) -> tuple[Any, int]:
    """The tree of a root's newest or given step, of one step or of one item, and its step."""
    try:
        import tensorstore
    except ImportError:
        raise UnsupportedError(
            f"{path} is an Orbax checkpoint, and reading it needs tensorstore: "
            "`pip install tensorstore`."
        ) from None
    folder = Path(path).absolute()
    try:
        is_root = not _is_saved(folder)
        if is_root:
            step, folder = _choose(folder, step)
        if not _is_finished(folder):
            raise CorruptError(f"{folder} is an Orbax checkpoint whose save did not finish.")
        tree = _Items(tensorstore).read(folder, 0)
        named = step if is_root else _named_step(folder.resolve())
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"Out of memory while reading {path}.") from None
    except OSError as error:
        raise StorageError(error.errno, f"Could not read {path}: {error}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptError(f"{folder} is damaged: its metadata is malformed ({error}).") from error
    return tree, (step_in(tree) or step_in_name(folder)) if named is None else named


def _json(file: Path) -> Any:
    if not file.is_file():
        raise CorruptError(f"{file} is missing. Copy the whole folder.")
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise CorruptError(
            f"{file}, of an Orbax checkpoint, is truncated or damaged: {error}"
        ) from error


def _is_saved(folder: Path) -> bool:
    return (folder / _STEP_FILE).is_file() or (folder / _TREE_FILE).is_file()


def _is_finished(folder: Path) -> bool:
    if _UNFINISHED in folder.name or _UNFINISHED in folder.parent.name:
        return False
    file = folder / _STEP_FILE
    return not file.is_file() or _json(file).get("commit_timestamp_nsecs", 0) is not None


def _choose(root: Path, step: int | None) -> tuple[int, Path]:
    named = [(_STEP_NAME.fullmatch(folder.name), folder) for folder in root.iterdir()]
    found = {name: folder for name, folder in named if name and _is_saved(folder)}
    if len({name[1] for name in found}) > 1:
        names = ", ".join(sorted(folder.name for folder in found.values())[:12])
        raise UnsupportedError(f"{root} holds several Orbax checkpoints. Give one: {names}.")
    steps = {int(name[2]): folder for name, folder in found.items()}
    for each in sorted(steps, reverse=True):
        if each == step or (step is None and _is_finished(steps[each])):
            return each, steps[each]
    wanted = "finished Orbax checkpoint" if step is None else f"step {step}, only {sorted(steps)}"
    raise NotFoundError(f"{root} holds no {wanted}.")


def _named_step(folder: Path) -> int | None:
    """A ``Checkpointer`` saves under any name, and "run_2" is no step. A manager saves items."""
    is_item = not (folder / _STEP_FILE).is_file() and (folder.parent / _STEP_FILE).is_file()
    folder = folder.parent if is_item else folder
    name = _STEP_NAME.fullmatch(folder.name)
    has_items = not (folder / _TREE_FILE).is_file()
    if name and (has_items or name[1] in (None, "step", "checkpoint", "ckpt")):
        return int(name[2])
    return None


class _Sequence(dict[int, Any]):
    """A list in the making."""


def _finish(node: Any) -> Any:
    if type(node) is _Sequence:
        return [_finish(node[index]) for index in range(len(node))]
    return {key: _finish(item) for key, item in node.items()} if type(node) is dict else node


class _Items:
    def __init__(self, tensorstore: Any) -> None:
        self.tensorstore = tensorstore
        self.context = tensorstore.Context()
        self.room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def read(self, folder: Path, depth: int) -> Any:
        if (folder / _TREE_FILE).is_file():
            tree = self._tree(folder)
            # That is how Orbax saves a lone array.
            return tree["checkpoint"] if depth and list(tree) == ["checkpoint"] else tree
        children = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        items = {
            each.name: self.read(each, depth + 1)
            for each in children
            if each.is_dir() and depth < MAX_ITEM_DEPTH
        }
        if not items:
            return self._values(folder, children)
        listed = _json(folder / _STEP_FILE) if (folder / _STEP_FILE).is_file() else {}
        if isinstance(names := listed.get("item_handlers"), dict) and names.keys() - items.keys():
            lost = ", ".join(sorted(names.keys() - items.keys()))
            raise CorruptError(f"{folder} lacks the item {lost}. Copy the whole folder.")
        if items.keys() - {"metrics"} == {"default"}:
            return items["default"]
        return items.get("jax_random_key", items)

    def _values(self, folder: Path, files: list[Path]) -> Any:
        """An item of JSON. A data iterator has such a file for each process."""
        names = [each.name for each in files]
        for name in {"metadata", "metrics"}.intersection(names):
            return _json(folder / name)
        if "manifest.ocdbt" in names or "_sharding" in names:
            raise CorruptError(f"{folder / _TREE_FILE} is missing. Copy the whole folder.")
        if values := {each.stem: _json(each) for each in files if each.suffix == ".json"}:
            return values
        raise UnsupportedError(
            f"{folder} is an Orbax item that is neither a tree of arrays nor JSON. "
            "Give the folder of the item that you need."
        )

    def _tree(self, folder: Path) -> Any:
        about = _json(folder / _TREE_FILE)
        top: dict[Any, Any] = {}
        strings = _json(file) if (file := folder / "_strings.json").is_file() else {}
        for leaf in about["tree_metadata"].values():
            keys, value = leaf["key_metadata"], leaf["value_metadata"]
            if len(keys) > MAX_DEPTH:
                raise UnsupportedError(f"{folder} nests past the limit of {MAX_DEPTH} levels.")
            branch, last = top, None
            for key in keys:
                in_sequence = key["key_type"] == _SEQUENCE
                branch = branch.setdefault(last, _Sequence() if in_sequence else {})
                last = int(key["key"]) if in_sequence else key["key"]
            name, kind = ".".join(str(key["key"]) for key in keys), value["value_type"]
            if kind in _EMPTY:
                branch[last] = _EMPTY[kind]()
            elif value.get("skip_deserialize"):
                raise UnsupportedError(
                    f"{folder} is from an early Orbax, which kept {name} outside its arrays. "
                    "Restore it with Orbax, and pass the tree to waypost.save."
                )
            elif kind == "string":
                branch[last] = strings[name]
            else:
                array = self._array(folder, name, about)
                branch[last] = array.item() if kind == "scalar" else array
        return _finish(top.get(None, {}))

    def _array(self, folder: Path, name: str, about: dict[str, Any]) -> Any:
        if name.startswith("/") or ".." in name.split("/"):
            raise CorruptError(
                f"{folder} names the array {name}, which is outside its folder and was not read."
            )
        store: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
        if about.get("use_ocdbt", (folder / "manifest.ocdbt").is_file()):
            store = {"driver": "ocdbt", "base": store}
        spec = {
            "driver": "zarr3" if about.get("use_zarr3") else "zarr",
            "kvstore": store,
            "path": name,
            # Where Orbax wrote every chunk, a lost one must not read as zeros.
            "fill_missing_data_reads": not about.get("store_array_data_equal_to_fill_value"),
        }
        try:
            stored = self.tensorstore.open(spec, read=True, context=self.context).result()
            item_bytes = stored.dtype.numpy_dtype.itemsize
            self.room -= math.prod(stored.shape) * item_bytes
            if math.prod(stored.chunk_layout.write_chunk.shape or ()) * item_bytes > self.room:
                raise OutOfMemoryError(
                    f"{folder} does not fit this machine's memory, into which it is read whole."
                )
            return np.asarray(stored.read().result())
        except ValueError as error:
            cause = re.split(r" \[[a-z]", str(error))[0]
            raise CorruptError(f"{folder}: {name} is missing or damaged. {cause}") from error
