"""Saving, loading and listing, outside a run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from types import TracebackType
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from . import _arrays, _collector, _native
from ._encode import Encoder
from ._ending import flush_journals
from ._errors import NotFoundError, UnsupportedError, UsageError
from ._nodes import Checkpoint, Node, Stored, untag
from ._options import PathLike, count, metric_pairs
from ._printable import printable
from ._restore import Restorer
from ._state import GENERATORS
from ._takeover import without_boxes
from .search import ATTRIBUTES_KEY


def open_reader(path: PathLike, step: int | None = None, rank: int = 0) -> _native.Reader:
    return open_source(path, step, rank).reader


class Source(NamedTuple):
    reader: _native.Reader
    format: str
    step: int = 0
    """Known here only for the formats that Python reads."""


def open_source(
    path: PathLike, step: int | None = None, rank: int = 0, like: Node = None
) -> Source:
    """``like`` is the encoded target, if names are to be matched with it."""
    path = os.path.expanduser(path)
    try:
        reader = _native.open_reader(
            path, -1 if step is None else count("step", step, 0), count("rank", rank, 0)
        )
        return Source(reader, reader.describe()[1])
    except UnsupportedError:
        format_name, file = _native.find_format(path) or ("", "")
        if format_name not in ("hdf5", "orbax", "flax"):
            raise
    tree, found = _read_in_python(format_name, file, step)
    if step not in (None, found):
        raise NotFoundError(f"{path} is not a run, nor a checkpoint of step {step}.")
    if like is not None and format_name != "hdf5":
        tree = without_boxes(tree, like)
    return Source(_native.wrap_reader(Encoder(tree).encode(tree), path), format_name, found)


def _read_in_python(format_name: str, file: str, step: int | None) -> tuple[Any, int]:
    from . import _flax, _hdf5, _orbax

    if format_name == "orbax":
        return _orbax.read(file, step)
    return _flax.read(file) if format_name == "flax" else (_hdf5.read_tree(file), 0)


def _absolute(checkpoint: Checkpoint) -> Checkpoint:
    """So that it outlives a change of the working directory."""
    return replace(checkpoint, path=checkpoint.path.absolute())


def save(
    path: PathLike, tree: object, *, step: int = 0, metrics: Mapping[str, Any] | None = None
) -> None:
    """Writes one checkpoint folder, atomically. It replaces a checkpoint, and nothing else."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise UsageError("The path comes first: waypost.save(path, tree).")
    with _collector.paused():
        encoded = Encoder(tree).encode(tree)
    _native.save(
        os.path.expanduser(path), encoded, count("step", step, 0), metric_pairs(metrics or {})
    )


def load(path: PathLike, *, step: int | None = None, rank: int = 0) -> Any:
    """The tree of a run's newest checkpoint, of one checkpoint or of another tool's file.

    A run or a checkpoint may be at a URL.
    Tensors come back on the CPU, in memory of their own, verified. A model or an optimizer comes
    back as its state. A run's global generators and records of attributes are left out.
    """
    with closing(open_reader(path, step, rank)) as reader, _collector.paused():
        tree = reader.tree()
        about = reader.describe()[2]
        if about and about.commit and isinstance(untag(tree), dict):
            for reserved in GENERATORS, ATTRIBUTES_KEY:
                untag(tree).pop(reserved, None)
        plan = Restorer(reader)
        later = plan.build(tree)
        plan.read()
        return later()


class Entry:
    """A stored tensor. Nothing is read until it is asked for."""

    __module__ = "waypost"

    def __init__(self, reader: _native.Reader, stored: Stored) -> None:
        self._reader = reader
        self._stored = stored
        self.name = stored.name
        self.dtype = stored.dtype
        self.shape = stored.shape
        self.nbytes = stored.nbytes

    def __repr__(self) -> str:
        return printable(f"<waypost.Entry {self.name}: {self.dtype}{list(self.shape)}>")

    def tobytes(self) -> bytes:
        """Its little-endian bytes in C order."""
        return self._reader.read_bytes(self._stored.index, 0, self.nbytes)

    def numpy(self) -> NDArray[Any]:
        """A new array. A type that NumPy lacks, such as ``q4_0``, comes as its bytes."""
        array, view = _arrays.allocate(self._stored)
        self._reader.read([(self._stored.index, view)])
        return array


class Reader(Mapping[str, Entry]):
    """A lazy mapping from tensor names to entries, and a context manager."""

    __module__ = "waypost"

    def __init__(self, source: Source) -> None:
        reader = self._reader = source.reader
        self._entries = {stored.name: stored for stored in reader.entries()}
        self.path, _, about = reader.describe()
        self.format = source.format
        self.checkpoint = about and _absolute(about)

    def __getitem__(self, name: str) -> Entry:
        return Entry(self._reader, self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return printable(f"<waypost.Reader {self.path}: {len(self)} tensors>")

    def verify(self) -> None:
        """Checks every byte, and raises ``CorruptError`` at the first damage."""
        self._reader.verify()

    def close(self) -> None:
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def open(path: PathLike, *, step: int | None = None, rank: int = 0) -> Reader:
    """Opens a run's newest checkpoint, one checkpoint or another tool's file, lazily."""
    return Reader(open_source(path, step, rank))


def checkpoints(directory: PathLike) -> list[Checkpoint]:
    """A run's checkpoints, oldest first. It takes no lock."""
    return list(map(_absolute, _native.checkpoints(os.path.expanduser(directory))))


def annotate(path: PathLike, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
    """Adds metrics to a checkpoint, from any process."""
    _native.change_notes(os.path.expanduser(path), metric_pairs({**(metrics or {}), **named}))


def pin(path: PathLike) -> None:
    """Keeps a checkpoint whatever the rules say."""
    _native.change_notes(os.path.expanduser(path), True)


def unpin(path: PathLike) -> None:
    _native.change_notes(os.path.expanduser(path), False)


def history(directory: PathLike) -> list[dict[str, Any]]:
    """A dict for each step of a run's live line, with its ``"step"`` and its metrics."""
    flush_journals()
    return _native.history(os.path.expanduser(directory))
