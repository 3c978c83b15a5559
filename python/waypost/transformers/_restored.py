"""Undoes what a trainer's start does a second time.

A resumed Trainer calls ``on_train_begin`` again, and in mid-epoch ``on_epoch_begin``. They have to
run, since they open logs and set up data. What they change is put back afterwards.
"""

from typing import Any

import torch

from .._driver import Driver, get_generators, set_generators
from ._progress import Progress, any_handles


def _fingerprint(model: Any) -> list[int]:
    """Version counters would miss a write through ``.data``, so this adds up the bytes."""
    values = [each for each in model.state_dict().values() if isinstance(each, torch.Tensor)]
    shards = [getattr(each, "to_local", each.detach)() for each in values]
    plain = [each for each in shards if type(each) is torch.Tensor]
    return [int(each.contiguous().flatten().view(torch.uint8).sum()) for each in plain]


class Restored:
    def __init__(self, trainer: Any, progress: Progress) -> None:
        self.trainer, self.progress = trainer, progress
        self.generators = get_generators()
        self.groups = [dict(group) for group in trainer.optimizer.param_groups]
        self.parameters = [(p, p.requires_grad, p.grad) for p in trainer.model.parameters()]
        watched = any_handles(trainer, "on_train_begin") or any_handles(trainer, "on_epoch_begin")
        self.fingerprint = _fingerprint(trainer.model) if watched else None

    def _weights_changed(self) -> bool:
        if self.fingerprint is None:
            return False
        changed = torch.tensor(self.fingerprint != _fingerprint(self.trainer.model))
        return bool(self.trainer.accelerator.reduce(changed.int().to(self.trainer.args.device)))

    def put_back(self, driver: Driver) -> None:
        if self._weights_changed():
            driver.restore_again("model")
        for parameter, requires_grad, gradient in self.parameters:
            parameter.requires_grad, parameter.grad = requires_grad, gradient
        for group, saved in zip(self.trainer.optimizer.param_groups, self.groups, strict=False):
            group.update(saved)
        driver.search_late()
        self.progress.restore_trainer()
        self.progress.restore_callbacks()
        set_generators(self.generators)
