"""MXNet's private names. Tested with 1.9.1, its last release."""

import re
from typing import Any

import mxnet as mx


def named_parameters(owner: Any) -> dict[str, Any]:
    """Under the names that ``save_parameters`` uses, which do not count the blocks made so far."""
    is_block = isinstance(owner, mx.gluon.Block)
    named = owner._collect_params_with_prefix() if is_block else {}
    known = set(named.values())
    rest = (owner.collect_params() if is_block else owner).items()
    return {**named, **{k.removeprefix(owner.prefix): v for k, v in rest if v not in known}}


def named_blocks(owner: Any, path: str = "") -> dict[str, Any]:
    """Itself, under an empty name, and the blocks within it."""
    named = {path: owner} if isinstance(owner, mx.gluon.Block) else {}
    for name, child in getattr(owner, "_children", {}).items():
        named |= named_blocks(child, f"{path}.{name}".lstrip("."))
    return named


def is_sparse(parameter: Any) -> bool:
    return bool(parameter._stype != "default")


def has_data(parameter: Any) -> bool:
    return parameter._data is not None


def initialize(parameter: Any, array: Any) -> None:
    """Gives a parameter its value, and its shape if that was deferred."""
    parameter._load_init(array, None)


def trained_by(trainer: Any) -> dict[int, Any]:
    """The parameters by their indices, in an order that is the same in every process.

    The indices follow the names' spelling, by which dense10 comes before dense9.
    """

    def padded_name(item: tuple[int, Any]) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(9), item[1].name)

    return dict(sorted(enumerate(trainer._params), key=padded_name))


def is_distributed(trainer: Any) -> bool:
    store = trainer._kvstore_params["kvstore"]
    return "dist" in str(getattr(store, "type", store))


def updaters(trainer: Any) -> list[Any]:
    """What holds the slots: one for each device, or else the key-value store's."""
    return [trainer._kvstore._updater] if trainer._update_on_kvstore else list(trainer._updaters)


def restart(trainer: Any) -> None:
    """Makes the key-value store anew, as it holds a copy of the weights."""
    trainer._reset_kvstore()
    if all(map(has_data, trainer._params)):
        frozen = [each for each in trainer._params if each.grad_req == "null"]
        statistics = [(copy, copy.copy()) for each in frozen for copy in each.list_data()[1:]]
        trainer._init_kvstore()
        trainer._init_params()  # which gives every device the first one's
        for copy, value in statistics:
            value.copyto(copy)


def update_counts(optimizer: Any) -> dict[int, dict[int, int]]:
    """By device, then by the parameter's index."""
    counts: dict[int, dict[int, int]] = optimizer._all_index_update_counts
    return counts
