"""Every private name of torch that Waypost uses. Tested with 2.4 and 2.13."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import dataloader

from .._versions import release

# Where torch keeps them. They became public in 2.5 and 2.6.
_RELEASE = release(torch.__version__)
DTENSOR_MODULE = "torch.distributed." + ("tensor" if _RELEASE >= (2, 5) else "_tensor")
FSDP_MODULE = "torch.distributed." + ("fsdp" if _RELEASE >= (2, 6) else "_composable.fsdp")

# Attributes of a module.
BUFFERS = "_buffers"
TABLES = ("_parameters", BUFFERS, "_modules")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
# What torch.compile and libraries note on a parameter begins with these.
PARAMETER_NOTES = ("_dynamo", "_is_")
# A scheduler warns if its optimizer lacks this.
HAS_STEPPED = "_opt_called"
OPTIMIZER_NOTES = (HAS_STEPPED, "_warned_capturable_if_run_uncaptured")
SCHEDULER_NOTES = ("_get_lr_called_within_step", "_is_initial")

# Loading code that takes just what ``state_dict`` gives, and leaves the values alone: that of
# activation checkpointing, FSDP2, PEFT and Fabric.
_PASSES_ON = re.compile(
    r"torch\.distributed\..*:ActivationWrapper\._pre_load_state_dict_hook"
    r"|torch\.distributed\..*:FSDPParamGroup\..*\.(to_sharded_hook|_raise_not_implemented_if_2d)"
    r"|peft\.tuners\.lora\.layer:MultiheadAttention\._load_from_state_dict"
    r"|lightning.fabric\.wrappers:_FabricModule\.load_state_dict"
)
# Loading code that acts only on the names of an older release.
_RENAMES = re.compile(
    r"torch\.nn\.utils\.parametrizations:weight_norm\..*\._weight_norm_compat_hook"
    r"|torch\.nn\.utils\.spectral_norm:SpectralNormLoadStateDictPreHook"
    r"|transformers\.models\..*:(Mamba|Mamba2|Esm)Model\.load_hook"
    r"|transformers\.models\..*:TimmWrapperPreTrainedModel\.load_state_dict"
)
# Those wrappers leave their child's name out of the keys.
_KEYLESS_CHILD = re.compile(r"(?<![^.])_(checkpoint_wrapped|forward|original)_module\.")


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place, unless that goes through ``.data``."""
    return -1 if tensor.is_inference() else tensor._version


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sparse_parts(tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The public methods refuse a tensor that is not coalesced."""
    return [("indices", tensor._indices()), ("values", tensor._values())]


@contextmanager
def without_gradient_hooks(tensor: torch.Tensor) -> Iterator[None]:
    """Autograd holds the same dicts, so they are emptied in place."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    held = [(table, dict(table)) for table in tables if table]
    for table, _ in held:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in held:
            table.update(hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def count_hooks(module: nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks) + len(module._backward_hooks)


def compiled_name_in(cls: type) -> str | None:
    """The attribute in which the wrapper of ``torch.compile`` keeps its module."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if compiler and issubclass(cls, compiler.OptimizedModule) else None


def _loading_code(module: nn.Module) -> set[str]:
    """The full names of all that sees the state before it is copied in, less nn.Module's own."""
    cls = type(module)
    found = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    if not cls._load_from_state_dict.__module__.startswith("torch.nn.modules."):
        found.append(cls._load_from_state_dict)
    if cls.load_state_dict is not nn.Module.load_state_dict:
        found.append(cls.load_state_dict)
    named = (each if hasattr(each, "__qualname__") else type(each) for each in found)
    return {f"{each.__module__}:{each.__qualname__}" for each in named}


def loads_by_hand(module: nn.Module, has_own_names: Callable[[], bool]) -> bool:
    """Whether code of the module's own may change the state before it is copied in."""
    code = [name for name in _loading_code(module) if not _PASSES_ON.fullmatch(name)]
    return bool(code) and not (all(map(_RENAMES.fullmatch, code)) and has_own_names())


def key_prefix(path: str) -> str:
    """How the keys of the module at this path begin."""
    return _KEYLESS_CHILD.sub("", path)


def ran_constructor(optimizer: Optimizer) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def wrap_step(optimizer: Optimizer) -> None:
    """Makes ``step`` call its hooks, as the constructor does."""
    optimizer._patch_step_function()


def overlaps_with_ddp(zero_optimizer: Any) -> bool:
    return bool(zero_optimizer._overlap_with_ddp)


def note_rates(scheduler: Any) -> None:
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def reduced_parameters(ddp: Any) -> tuple[list[Any], list[bool]]:
    """In the reducer's order, and whether each has sparse gradients."""
    parameters, sparse = ddp._build_params_for_reducer()
    return parameters, sparse


def communication_hook_states(ddp: Any) -> list[Any]:
    return [state for _, state in ddp._comm_hooks]


def timeout_of(group: Any) -> timedelta | None:
    for device in ("cpu", "cuda"):
        try:
            timeout: timedelta = group._get_backend(torch.device(device)).options._timeout
            return timeout
        except (RuntimeError, AttributeError):
            continue
    return None


def store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def store_under(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


@cache
def draw_in_every_pass() -> None:
    """A torch loader draws a seed from the global generator for each pass, but with persistent
    workers only for its first. A resumed run would make that draw twice, and so shift dropout."""
    iterator: Any = dataloader._MultiProcessingDataLoaderIter
    reset = iterator._reset

    def draw_and_reset(batches: Any, loader: Any, first_iter: bool = False) -> None:
        if not first_iter and loader.generator is None:
            torch.empty((), dtype=torch.int64).random_()
        reset(batches, loader, first_iter)

    iterator._reset = draw_and_reset
