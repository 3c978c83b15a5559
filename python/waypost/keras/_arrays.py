"""The arrays that ``fit`` is given, as a Waypost loader."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from .._errors import UsageError
from ..data import DataLoader
from ._internals import first_batch

_DEFAULT_BATCH_SIZE = 32


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(part)
    elif tree is not None:
        yield tree


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        parts = [map_leaves(change, part) for part in tree]
        # tf.data would take a list for one tensor.
        keeps_lists = isinstance(tree, list) and keras.backend.backend() != "tensorflow"
        return parts if keeps_lists else tuple(parts)
    return None if tree is None else change(tree)


def are_arrays(tree: Any) -> bool:
    return {hasattr(leaf, "__array__") for leaf in leaves(tree)} == {True}


def _length(arrays: Any) -> int:
    return int(next(leaves(arrays)).shape[0])


class _Rows:
    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays

    def __len__(self) -> int:
        return _length(self._arrays)

    def __getitem__(self, index: Any) -> Any:
        def take(array: Any) -> Any:
            # Keras knows text only as a tensor.
            is_text = array.dtype.hasobject
            return keras.ops.convert_to_tensor(array[index], "string") if is_text else array[index]

        return map_leaves(take, self._arrays)

    __getitems__ = __getitem__


def _hold_out(arrays: Any, fraction: float) -> tuple[Any, Any]:
    """The last rows are for validation, as in Keras."""
    count = _length(arrays)
    cut = math.floor(count * (1 - fraction))
    if not 0 < cut < count:
        raise UsageError(f"validation_split={fraction} cannot divide {count} samples in two.")
    return map_leaves(lambda a: a[:cut], arrays), map_leaves(lambda a: a[cut:], arrays)


def take_loader(arguments: dict[str, Any]) -> DataLoader:
    """Removes from ``fit``'s arguments what is now the loader's business."""
    take = arguments.pop
    arrays = take("x"), take("y", None), take("sample_weight", None)
    if (fraction := take("validation_split", 0)) and arguments.get("validation_data") is None:
        arrays, arguments["validation_data"] = _hold_out(arrays, fraction)
    count, steps, size = _length(arrays), arguments.get("steps_per_epoch"), take("batch_size", None)
    arguments["validation_batch_size"] = arguments.get("validation_batch_size") or size
    x, y, weights = arrays
    rows = first_batch(
        x, y=y, sample_weight=weights, class_weight=take("class_weight", None), batch_size=count
    )
    return DataLoader(
        _Rows(rows),
        batch_size=size or (math.ceil(count / steps) if steps else _DEFAULT_BATCH_SIZE),
        # "batch" mixes the rows within each batch, which leaves the batches what they were.
        shuffle=take("shuffle", True) not in (False, None, "batch"),
        collate_fn=lambda batch: batch,
    )
