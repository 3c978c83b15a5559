"""What an export needs for the file that ``load_from_checkpoint`` opens."""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from .._nodes import Node
from .._secrets import credentials_in, without_secrets
from ..recipes import Extras, SavedModule, as_tensor, failure
from ..torch._modules import Names, unwrap
from ._internals import hyperparameters_name

# A value over the first size is pickled only once. One over the second is data, and no setting.
_SMALL_BYTES, _MOST_BYTES = 64 << 10, 32 << 20
_NUMBER_BYTES = 9


class _LimitedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MOST_BYTES:
            raise pickle.PicklingError("It is too large.")
        return super().write(data)


class _Pickler(pickle.Pickler):
    """Leaves out the credentials in any object, and refuses what holds weights or data."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module | torch.utils.data.Dataset):
            raise pickle.PicklingError("It is no setting.")
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if type(value).__module__.startswith("omegaconf."):
            plain = sys.modules["omegaconf"].OmegaConf.to_container(value)
            return type(value), (without_secrets(plain),)
        if isinstance(value, type) or not hasattr(value, "__dict__") or _is_function(value):
            return NotImplemented
        parts = value.__reduce_ex__(2)
        if isinstance(parts, str):
            return NotImplemented
        make, arguments, state, items, pairs, setter = [*parts, None, None, None, None][:6]
        pairs = pairs and iter(without_secrets(dict(pairs)).items())
        return make, without_secrets(arguments), without_secrets(state), items, pairs, setter


def _reduce_tensor(value: torch.Tensor) -> Any:
    """Unlike a tensor's own pickle, this loads with ``weights_only``."""
    if value.numel() > _MOST_BYTES // _NUMBER_BYTES:
        raise pickle.PicklingError("It is too large.")
    value = value.detach().cpu().contiguous()
    make = getattr(torch, value.type().removeprefix("torch."), None)
    if make is None:
        return NotImplemented
    if value.ndim == 1:
        return make, (value.tolist(),)
    return make, (), (value.reshape(-1), 0, tuple(value.shape), value.stride())


def _is_function(value: object) -> bool:
    return type(value) is type(_is_function)


def _pickled(value: object) -> bytes | None:
    """Without the opcodes that begin and end a pickle."""
    file = _LimitedFile()
    try:
        _Pickler(file, protocol=2).dump(value)
    except Exception:
        return None
    return file.getvalue()[2:-1]


class _Recipe:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._known: dict[Any, tuple[object, bytes | None]] = {}

    def _setting(self, name: Any, value: object) -> bytes | None:
        known = self._known.get(name)
        if not known or known[0] is not value or (known[1] and len(known[1]) < _SMALL_BYTES):
            known = self._known[name] = value, _pickled(without_secrets(value, name))
        return known[1]

    def _hyperparameters(self, module: Any) -> dict[str, Node]:
        given = module.hparams
        if not given:
            return {"pickled": {}}
        pickled: dict[str, Any] = {"hparams_name": _pickled(hyperparameters_name(module))}
        if isinstance(given, dict) or not isinstance(given, Mapping):
            settings = {name: self._setting(name, value) for name, value in dict(given).items()}
            lacking = [
                str(name)
                for name, value in dict(given).items()
                if settings[name] is None or (value is not None and settings[name] == pickle.NONE)
            ]
            lacking += [
                path
                for name, value in dict(given).items()
                if str(name) not in lacking
                for path, _ in credentials_in(value, str(name))
            ]
            pickled["hyper_parameters"] = {
                name: value if len(value) < _SMALL_BYTES else as_tensor(value)
                for name, value in settings.items()
                if value is not None
            }
        else:  # OmegaConf's, whose values may refer to each other
            lacking = []
            pickled |= {"hyper_parameters": _pickled(given), "hparams_type": _pickled(type(given))}
        remark = (
            f"The hyperparameters lack {', '.join(lacking)}. Pass that to load_from_checkpoint."
        )
        return {"pickled": pickled, "remark": remark if lacking else ""}

    def __call__(self, saved: list[SavedModule]) -> Node:
        trainer = self.trainer
        module = unwrap(trainer.lightning_module)
        about = {"for": "lightning", "entry": "model", "class": type(module).__name__}
        try:
            names = Names(module)
            keys = [*saved[0].tensors, *(f"{plain}"[:-1] for _, _, plain in names.modules)]
            plugins = trainer.precision_plugin, trainer.datamodule
            return about | {
                "rest": "trainer/checkpoint",
                "omit": ["loops", "callbacks", *(type(each).__qualname__ for each in plugins)],
                "names": {key: live for key in keys if (live := names.live(key)) != key},
                **self._hyperparameters(module),
            }
        except Exception as error:
            return about | {"refusal": failure(error)}


def _near_the_module(trainer: Any) -> Iterator[object]:
    for holder in (trainer.lightning_module, trainer.datamodule):
        for name in ("processor", "tokenizer"):
            yield getattr(holder, "__dict__", {}).get(name)


def extras_of(trainer: Any) -> Extras:
    return Extras(
        tokenizers=partial(_near_the_module, trainer),
        recipe=_Recipe(trainer),
        better_weights=("trainer", "checkpoint", "state_dict"),
    )
