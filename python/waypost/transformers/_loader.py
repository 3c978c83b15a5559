"""Turns the loader that a trainer made into one that resumes exactly."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils import data
from transformers import DataCollatorForLanguageModeling
from transformers.trainer_utils import seed_worker

from ..torch import DataLoader, _foreign, _remade


class TrainerLoader(DataLoader[Any]):
    """``original`` is the loader that this one stands for."""

    original: Any
    # Makes the same loader with the Trainer's shuffle in place of Waypost's.
    in_original_order: Callable[[], "TrainerLoader"] | None = None

    def keep_original_order(self) -> None:
        """For a run that began under ``transformers.Trainer``, so that its epoch is completed."""
        if self.in_original_order:
            vars(self).update(vars(self.in_original_order()), in_original_order=None)

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # The first release saved None for a subclass's own loader.
        if state is None or state.get("order") == "sampler":
            self.keep_original_order()
        if state is not None:
            super().load_state_dict(state)


@contextmanager
def global_masking(collator: Any) -> Iterator[None]:
    """A masking collator with a ``seed`` would start its draws again in each new process."""
    seeded = isinstance(collator, DataCollatorForLanguageModeling) and collator.seed is not None
    own = {"seed": collator.seed, "generator": collator.generator} if seeded else {}
    for name in own:
        setattr(collator, name, None)
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(collator, name, value)


def with_new_workers(make: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Persistent workers would mask each evaluation by draws that no checkpoint holds."""
    loader = make(*args, **named)
    inner = getattr(loader, "base_dataloader", loader)
    if isinstance(inner, data.DataLoader) and not isinstance(inner, DataLoader):
        vars(inner)["persistent_workers"] = False
    return loader


def _from_torch(given: Any, trainer: Any, seed: int) -> TrainerLoader:
    args, options = trainer.args, _foreign.exact_options(given, seed)
    if options["group"] is None or options.get("world_size") == 1:
        # The data divides itself, and needs the rank only for its seeds.
        peers = trainer.get_tp_size()
        options |= {"rank": args.process_index // peers, "world_size": args.world_size // peers}
    if getattr(given.worker_init_fn, "func", None) is seed_worker:
        options["worker_init_fn"] = None
    make = partial(_remade.exact_loader, given, TrainerLoader, **options)
    loader = make()
    if type(loader.sampler) is data.RandomSampler:
        sampler = getattr(
            options.get("batch_sampler", given.batch_sampler), "sampler", given.sampler
        )
        loader.in_original_order = partial(make, shuffle=None, sampler=sampler)
    return loader


def exact_loader(given: Any, trainer: Any) -> DataLoader[Any]:
    """A Waypost loader with the dataset, collator and order that the trainer chose."""
    if isinstance(given, DataLoader):
        return given
    seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
    libraries = ("torch.", "accelerate.", "torchdata.")
    if isinstance(given, data.DataLoader) and given.__iter__.__module__.startswith(libraries):
        loader = _from_torch(given, trainer, seed)
    else:
        loader = _remade.stream_of(given, TrainerLoader, seed=seed)
    loader.original = given
    return loader
