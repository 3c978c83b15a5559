"""``waypost.torch.Gradients``."""

import torch
from torch import nn

from .._errors import MismatchError
from ._modules import Names, unwrap


class Gradients:
    """A model's gradients as an entry of the state, for saves in the middle of accumulation."""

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
