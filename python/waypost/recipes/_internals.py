"""Every private name of torch, transformers and PEFT that a recipe uses.

Tested with transformers 5.0 and 5.27, and PEFT 0.22.
"""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]


def storage_id(tensor: torch.Tensor) -> int:
    """A tensor with no memory has no address to tell its storage by."""
    return int(tensor.untyped_storage()._cdata)


def is_peft_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def is_transformers_model(module: object) -> bool:
    return isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel)


def has_adapter_layers(model: Any) -> bool:
    layer = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None)
    return layer is not None and any(isinstance(each, layer) for each in model.modules())


def keys_left_out(model: Any, state: dict[str, Any]) -> set[str]:
    """What ``from_pretrained`` ties again, and what it does not look for."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if state.get(name) is state.get(source)}
    return tied.difference(ties.values()) | set(model._keys_to_ignore_on_save or ())


def as_in_files(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    converted: dict[str, Any] = revert_weight_conversion(model, state)
    return converted


def write_code(model: Any, config: Any, folder: str) -> None:
    """For a model whose class is not a part of transformers."""
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
        if config._auto_class is not None:
            custom_object_save(config, folder, config=config)


def class_name(model: Any) -> str:
    """FSDP makes a subclass for each module that it shards."""
    return type(model).__name__.removeprefix("FSDP")


def is_batch_norm(module: object) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
