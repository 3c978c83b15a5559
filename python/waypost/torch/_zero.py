"""``ZeroRedundancyOptimizer``, whose own ``state_dict`` needs all state gathered on one rank.

Each rank saves its local optimizer instead, so it resumes only on the same number of ranks.
"""

import sys
from typing import Any

from .._encode import Encoder
from .._kinds import Kind, Later
from .._nodes import OWN, Node
from .._restore import Restorer, Turn
from . import _internals, _optimizers


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    """A scheduler changes these, and they reach the local optimizer only at its next step."""
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _encode(optimizer: Any, walk: Encoder) -> Node:
    if _internals.overlaps_with_ddp(optimizer):
        walk.refuse("it has overlap_with_ddp=True", "Turn that off, or use FSDP2.")
    before, walk.placement = walk.placement, OWN
    node = walk.items(
        [
            ("ranks", optimizer.world_size),
            ("param_groups", _settings(optimizer)),
            ("local", optimizer.optim),
        ]
    )
    walk.placement = before
    return node


def _restore(optimizer: Any, saved: Node, plan: Restorer) -> Later:
    packed = plan.mapping(saved) or {}
    if packed.keys() != {"ranks", "param_groups", "local"} or _internals.overlaps_with_ddp(
        optimizer
    ):
        plan.problem("is not such a ZeroRedundancyOptimizer in the checkpoint")
    elif packed["ranks"] != optimizer.world_size:
        plan.problem(
            f"was split over {packed['ranks']} ranks, and a ZeroRedundancyOptimizer cannot be "
            f"split anew over {optimizer.world_size}"
        )
    else:
        _optimizers.restore(optimizer.optim, packed["local"], plan)
        later = plan.like(_settings(optimizer), packed["param_groups"])

        def load() -> None:
            for group, settings in zip(optimizer.param_groups, later(), strict=True):
                group.update(settings)
            vars(optimizer)[_internals.HAS_STEPPED] = True

        plan.then(Turn.OPTIMIZERS, load)
    return lambda: optimizer


def kind_of(cls: type) -> Kind | None:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_zero = module is not None and issubclass(cls, module.ZeroRedundancyOptimizer)
    return Kind(_encode, _restore) if is_zero else None
