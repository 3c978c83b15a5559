"""A long sequence of like rows, such as a replay buffer, stored by column.

Its small NumPy arrays are stacked into one tensor for each shape. The layout depends on the values
alone, so that equal states give equal checkpoints. Which cells hold one and the same array may
differ after a resume, and so is told only in the tag's detail, which no comparison reads.
"""

import hashlib
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, compress, count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _arrays
from ._encode import Encoder
from ._handles import is_named_handle
from ._kinds import Later, class_name
from ._nodes import PLAIN, Node, Tagged

if TYPE_CHECKING:
    from ._restore import Restorer

ROWS = "rows"

_FEWEST_ROWS = 1024
_LARGEST_ARRAY_BYTES = 4096
"""The copy that stacking makes of such an array takes less memory than an entry of its own."""
_MOST_FORMS = 16
_MOST_LEVELS = 4
_NUMBERS = {bool: "bool", int: "int64", float: "float64"}

Pool: TypeAlias = list[NDArray[Any]]


class _UnlikeError(Exception):
    """The rows hold something that no column can."""


class Table:
    """``arrays`` are the distinct arrays of the rows, in the order of their numbers."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._cells: list[tuple[list[Node], Sequence[Any]]] = []
        self.column = self._column(rows, 0)
        cells = list(chain.from_iterable(values for _, values in self._cells))
        distinct = list(dict(zip(map(id, cells), cells, strict=True)).values())
        self.stacks = _split(distinct, attrgetter("dtype", "shape"))[1]
        if not all(map(_can_stack, self.stacks)):
            raise _UnlikeError
        self.arrays: Pool = list(chain.from_iterable(self.stacks))
        numbers = dict(zip(map(id, self.arrays), count()))
        self.objects = [
            np.fromiter(map(numbers.get, map(id, values)), "<u4", len(values))
            for _, values in self._cells
        ]
        """For each column of arrays, their numbers."""

    def _column(self, values: Sequence[Any], level: int) -> Node:
        choices, parts = _split(values, type)
        cls = type(values[0])
        if len(parts) > 1 and any(_is_row(part[0]) for part in parts):
            forms = {type(part[0]): _row_form(part[0]) for part in parts}
            choices, parts = _split(values, lambda value: forms[type(value)])
        if len(parts) == 1 and cls is tuple:
            choices, parts = _split(values, len)
        if len(parts) > 1:
            return ["mixed", choices, [self._column(part, level) for part in parts]]
        if cls is np.ndarray:
            self._cells.append((node := ["arrays", None], values))
            return node
        if cls in _NUMBERS and (cls is not int or max(map(abs, values)) < 1 << 63):
            return ["numbers", _NUMBERS[cls], np.array(values, _NUMBERS[cls]).tobytes()]
        if cls in PLAIN or (cls is tuple and not values[0]):
            return ["values", list(values)]
        if issubclass(cls, np.generic) and _arrays.is_decoded(dtype := values[0].dtype):
            return ["scalars", _arrays.dtype_name(dtype), np.array(values, dtype).tobytes()]
        if level == _MOST_LEVELS or not _is_row(values[0]):
            raise _UnlikeError
        columns = [self._column(each, level + 1) for each in zip(*values, strict=True)]
        if cls is tuple:
            return ["tuples", columns]
        return ["namedtuples", class_name(cls), list(cls._fields), columns]

    def encode(self, walk: Encoder, about: dict[str, Node]) -> Tagged:
        views, parts, total = [], [], 0
        for each in self.stacks:
            stack, places = _without_repeats(np.concatenate(each).reshape(-1, *each[0].shape))
            views.append(Tagged("numpy", _arrays.view_of(stack, 0, walk.placement)))
            parts.append(places + total)
            total += len(stack)
        slices = np.concatenate(parts).astype("<u4")
        for (node, _), objects in zip(self._cells, self.objects, strict=True):
            node[1] = slices[objects].tobytes()
        if total < len(self.arrays):
            about["objects"] = pack(np.concatenate(self.objects))
        return Tagged(ROWS, {"column": self.column, "arrays": views}, about)


def pack(numbers: ArrayLike) -> bytes:
    """For numbers that mostly count up along the first axis, whose differences take no room."""
    return zlib.compress(np.diff(numbers, axis=0, prepend=0).astype("<i4").tobytes(), 1)


def unpack(data: bytes, *item_shape: int) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(data), "<i4").reshape(-1, *item_shape).cumsum(axis=0)


def _without_repeats(stack: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The first of all slices with the same bits, and for each slice where that one now is."""
    words = np.ascontiguousarray(stack).reshape(len(stack), -1)
    words = words.view("u1" if stack[0].nbytes % 4 else "u4")
    keys = np.frombuffer(hashlib.shake_128().digest(8 * words.shape[1]), "u8")
    hashes, places = np.einsum("ij,j->i", words, keys), np.arange(len(stack))
    if np.diff(np.sort(hashes)).all():
        return stack, places
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    firsts = firsts[groups]
    later = np.flatnonzero(firsts != places)
    collided = later[(words[later] != words[firsts[later]]).any(axis=1)]
    firsts[collided] = collided
    is_first = firsts == places
    return stack[is_first], (is_first.cumsum() - 1)[firsts]


def _split(values: Sequence[Any], form_of: Callable[[Any], object]) -> tuple[bytes, list[Any]]:
    """The values of each form, and for each value the number of its form."""
    forms = list(map(form_of, values))
    if forms.count(forms[0]) == len(forms):
        return b"", [values]
    numbers = dict(zip(dict.fromkeys(forms), count()))
    if len(numbers) > _MOST_FORMS:
        raise _UnlikeError
    choices = bytes(map(numbers.__getitem__, forms))
    return choices, [list(compress(values, map(n.__eq__, choices))) for n in numbers.values()]


def _is_row(value: object) -> bool:
    cls: type = type(value)
    is_named = isinstance(value, tuple) and bool(getattr(cls, "_fields", None))
    return cls is tuple or (is_named and not (hasattr(value, "__dict__") or is_named_handle(cls)))


def _row_form(value: Any) -> object:
    """After a resume, the older rows may have a class that only stands in for the program's."""
    cls = type(value)
    return (class_name(cls), cls._fields) if cls is not tuple and _is_row(value) else cls


def _can_stack(arrays: Pool) -> bool:
    first = arrays[0]
    is_small = first.ndim > 0 and 0 < first.nbytes <= _LARGEST_ARRAY_BYTES
    if not (is_small and _arrays.is_decoded(first.dtype)):
        return False
    # One that lies in another order comes back in that order, which a stack would lose.
    for strides in set(map(attrgetter("strides"), arrays)) if first.ndim > 1 else ():
        steps = [abs(step) for step, size in zip(strides, first.shape, strict=True) if size > 1]
        if steps != sorted(steps, reverse=True):
            return False
    return True


def arrays_in(rows: Iterable[Any], level: int = 0) -> Iterator[NDArray[Any]]:
    for row in rows:
        if type(row) is np.ndarray:
            yield row
        elif isinstance(row, tuple) and level < _MOST_LEVELS:
            yield from arrays_in(row, level + 1)


def table_of(rows: object) -> Table | None:
    """A list of bare arrays is more likely a model than a buffer, and keeps a name for each."""
    if not isinstance(rows, list | deque) or len(rows) < _FEWEST_ROWS:
        return None
    if not (list(arrays_in([rows[0]])) and (isinstance(rows, deque) or _is_row(rows[0]))):
        return None
    try:
        return Table(list(rows))
    except _UnlikeError:
        return None


def encode(rows: Any, walk: Encoder) -> Tagged | None:
    if not (table := table_of(rows)):
        return None
    about = {"count": len(rows)} | ({"maxlen": rows.maxlen} if isinstance(rows, deque) else {})
    node = table.encode(walk, about)
    walk.note_stacked(table.arrays, node)
    return node


def is_table(saved: Node) -> bool:
    return type(saved) is Tagged and saved.tag == ROWS


def plan_rows(live: object, saved: Tagged, plan: "Restorer") -> Later:
    """Gives the rows as a list. Each array has memory of its own, and goes when its row goes."""
    stacks = [_arrays.read_once(each.value, plan) for each in saved.value["arrays"]]
    slices, objects = _cell_numbers(saved)

    @cache
    def unstack() -> Pool:
        found: Iterable[Any] = chain.from_iterable(stack() for stack in stacks)
        if objects is not slices:
            firsts = np.unique(np.concatenate(objects), return_index=True)[1]
            found = map(list(found).__getitem__, np.concatenate(slices)[firsts].tolist())
        return list(map(np.ndarray.copy, found))

    placed = plan.place_stacked(live, saved, unstack)
    return lambda: list(_values(saved.value["column"], placed(), iter(objects), plan))


def fill_own(pool: Pool, own: Iterable[tuple[int, NDArray[Any]]]) -> Pool:
    """Puts live arrays in the place of those with these numbers, and fills them."""
    for number, live in own:
        made = pool[number]
        if live.flags.writeable and (live.dtype, live.shape) == (made.dtype, made.shape):
            live[...] = made
            pool[number] = live
    return pool


def like_arrays(live: object, saved: Tagged) -> Pool:
    """The arrays of a live sequence, if it has the saved rows' arrays in the same places."""
    if not (table := table_of(live)):
        return []
    objects = _cell_numbers(saved)[1]
    is_like = len(objects) == len(table.objects) and all(
        map(np.array_equal, objects, table.objects)
    )
    return table.arrays if is_like else []


def _cell_numbers(saved: Tagged) -> tuple[Pool, Pool]:
    """For each column of arrays, the numbers of their slices, and those of the arrays."""
    slices = [np.frombuffer(each, "<u4") for each in _array_columns(saved.value["column"])]
    if "objects" not in saved.detail:
        return slices, slices
    return slices, np.split(
        unpack(saved.detail["objects"]), np.cumsum([*map(len, slices[:-1])], dtype=int)
    )


def _array_columns(column: Node) -> list[Node]:
    if column[0] in ("mixed", "tuples", "namedtuples"):
        return [each for inner in column[-1] for each in _array_columns(inner)]
    return [column[1]] if column[0] == "arrays" else []


def _values(
    column: Node, pool: Pool, objects: Iterator[NDArray[Any]], plan: "Restorer"
) -> Iterable[Any]:
    form, last = column[0], column[-1]
    if form == "arrays":
        return map(pool.__getitem__, next(objects).tolist())
    if form in ("numbers", "scalars"):
        numbers = np.frombuffer(last, _arrays.dtype_from_name(column[1]))
        return list(numbers.tolist() if form == "numbers" else numbers)
    if form == "values":
        return list(last)
    columns = [iter(_values(each, pool, objects, plan)) for each in last]
    if form == "mixed":
        return map(next, map(columns.__getitem__, column[1]))
    rows = zip(*columns, strict=True)
    if form == "tuples":
        return rows
    return map(partial(tuple.__new__, plan.namedtuple_class(column[1], tuple(column[2]))), rows)


def build(saved: Tagged, plan: "Restorer") -> Later:
    later = plan_rows(None, saved, plan)
    return (lambda: deque(later(), saved.detail["maxlen"])) if "maxlen" in saved.detail else later
