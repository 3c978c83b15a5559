"""Tells the gradients that a step has used from those that still wait for one."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._errors import MismatchError
from . import _internals, _shards
from ._modules import Names, unwrap

# A step leaves on each gradient its version, and whether an earlier step had the same tensor.
_USED = "_waypost_used"
_ZEROS = "zeros"


def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None and not gradient.is_inference():
                notes, version = vars(gradient), _internals.version(gradient)
                earlier, reused = notes.get(_USED, (version, False))
                notes[_USED] = version, reused or earlier != version


@cache
def watch_steps() -> None:
    register_optimizer_step_post_hook(_note_step)


def pending(gradient: torch.Tensor) -> Any:
    """The gradient if no step has used it. A loop that keeps zeros in place of None needs them
    back, as an optimizer passes over a parameter with no gradient; they take no room."""
    if _USED not in vars(gradient):
        return gradient
    version, reused = vars(gradient)[_USED]
    if gradient.is_sparse:
        return None if version == _internals.version(gradient) else gradient
    if version == _internals.version(gradient):
        return _ZEROS if reused else None
    return gradient if type(gradient) is not torch.Tensor or gradient.any() else _ZEROS


def revive(saved: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    if saved is None:
        return None
    if isinstance(saved, str):
        zeros = torch.zeros_like(parameter.detach())
        vars(zeros)[_USED] = -1, True
        return zeros
    gradient: torch.Tensor = saved.to(parameter.device)
    if gradient.is_sparse or (type(gradient), gradient.stride()) == (
        type(parameter.data),
        parameter.stride(),
    ):
        return gradient
    return _shards.congruent_copy(gradient, parameter.detach())


class Gradients:
    """A model's gradients as an entry of the state, used by a step or not."""

    __module__ = "waypost.torch"

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def _parameters(self) -> dict[str, nn.Parameter]:
        module = unwrap(self.model)
        names = Names(module)
        return {names.plain(name): parameter for name, parameter in module.named_parameters()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self._parameters().items() if p.grad is not None}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        parameters = self._parameters()
        if unknown := sorted(state.keys() - parameters.keys()):
            raise MismatchError(f"The model has no parameters for the gradients {unknown}.")
        for name, parameter in parameters.items():
            parameter.grad = state[name].to(parameter.device) if name in state else None
