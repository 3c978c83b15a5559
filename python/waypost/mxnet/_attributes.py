"""How Gluon's blocks and trainers are searched for what training changed."""

from collections.abc import Mapping
from typing import Any

import mxnet as mx

from .._variables import Group
from . import _internals

RATES = ("lr", "lr_scheduler/base_lr")

_PARAMETER_SETTINGS = ("grad_req", "lr_mult", "wd_mult")
# A step sets these, or they are saved with the slots.
_OPTIMIZER_OWN = ("param_dict", "rescale_grad", "lr_scheduler")


def _is_part(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(x, mx.gluon.Block | mx.gluon.Parameter | mx.sym.Symbol) for x in parts)


class _Parameters(Group):
    def group(self, live: Any) -> Mapping[str, Any]:
        named = _internals.named_blocks(live) | _internals.named_parameters(live)
        return {name.replace(".", "/"): one for name, one in named.items()}

    def read_one(self, one: Any) -> dict[str, Any]:
        if isinstance(one, mx.gluon.Parameter):
            return {name: getattr(one, name) for name in _PARAMETER_SETTINGS}
        if type(one).__module__.startswith("mxnet."):
            return {}
        return {k: v for k, v in vars(one).items() if not (k.startswith("_") or _is_part(v))}

    def write_one(self, one: Any, name: str, value: Any) -> None:
        if name == "grad_req":
            one.grad_req = value
        else:
            super().write_one(one, name, value)


class _Trainer(Group):
    def group(self, live: Any) -> Mapping[str, Any]:
        scheduler = live.optimizer.lr_scheduler
        return {"": live.optimizer} | ({"lr_scheduler": scheduler} if scheduler else {})

    def read_one(self, one: Any) -> dict[str, Any]:
        return {
            name: value
            for name, value in getattr(one, "__dict__", {}).items()
            if name not in _OPTIMIZER_OWN and not name.endswith(("_update_count", "_update_counts"))
        }


PARAMETERS, TRAINER = _Parameters(), _Trainer()
