"""MXNet's generator cannot be read. So a run seeds it after each step, and saves that seed."""

import zlib

import mxnet as mx

from .._nodes import Node

# What the latest seed was made from. Empty until the first step of a run.
_state: dict[str, int] = {}

forget_seed = _state.clear


def end_step() -> None:
    """The first seed is drawn, so that all follow from the script's."""
    first, steps = _state.get("first"), _state.get("steps", 0)
    if first is None:
        first = int(mx.nd.random.randint(0, 2**31 - 1, ctx=mx.cpu()).asscalar())
    _state.update(first=first, steps=steps + 1)
    _seed()


def _seed() -> None:
    if _state:
        mx.random.seed(zlib.crc32(_state["steps"].to_bytes(8, "little"), _state["first"]) >> 1)


def capture_globals() -> dict[str, Node]:
    """The script may have drawn since the step ended, and must go on as a resume would."""
    _seed()
    return {"mxnet": dict(_state)} if _state else {}


def restore_globals(states: dict[str, Node]) -> None:
    _state.clear()
    _state.update(states.get("mxnet", {}))
    _seed()
