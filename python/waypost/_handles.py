"""What is not state, though an object of the state may hold it."""

import sys
from functools import cache

_DATASETS = "torch.utils.data.dataset"

# A class is a handle if it or a base is in one of these modules, or has one of these names.
_HANDLES = (
    "accelerate.accelerator",
    "accelerate.hooks",
    "accelerate.state",
    "accelerate.tracking",
    "accelerate.utils",
    "clearml",
    "comet_ml",
    "datasets",
    "h5py",
    "huggingface_hub",
    "jinja2",
    "lightning.fabric.fabric",
    "lightning.fabric.loggers",
    "lightning.fabric.plugins",
    "lightning.fabric.strategies",
    "lightning.pytorch.strategies",
    "lightning.pytorch.trainer",
    "lightning_fabric.fabric",
    "lightning_fabric.loggers",
    "lightning_fabric.plugins",
    "lightning_fabric.strategies",
    "loguru",
    "matplotlib",
    "mlflow",
    "neptune",
    "omegaconf",
    "pandas",
    "pyarrow",
    "pytorch_lightning.strategies",
    "pytorch_lightning.trainer",
    "rich",
    "tensorboard",
    "tensorboardX",
    "tokenizers",
    "torch._dynamo.eval_frame._TorchDynamoContext",
    "torch._inductor",
    "torch._ops",
    "torch.autograd",
    "torch.cuda.graphs",
    "torch.cuda.streams",
    "torch.distributed._composable_state",
    "torch.distributed.device_mesh",
    "torch.distributed.distributed_c10d",
    "torch.fx.graph",
    "torch.profiler",
    "torch.utils.data.dataloader",
    _DATASETS,
    "torch.utils.hooks",
    "torch.utils.tensorboard",
    "tqdm",
    "transformers.processing_utils",
    "transformers.tokenization_utils_base",
    "transformers.trainer",
    "transformers.trainer_callback.CallbackHandler",
    "transformers.trainer_callback.TrainerControl",
    "transformers.trainer_callback.TrainerState",
    "transformers.training_args",
    "wandb",
    "waypost",
)

# What a framework keeps on its users' objects for its own ends, by the name of their base class.
_BOOKKEEPING = {
    "LightningModule": (
        "_current_fx_name",
        "_device",
        "_metric_attributes",
        "_param_requires_grad_state",
        "_trainer",
    ),
}

# Lightning's attributes. The second is a deep copy that nothing changes, perhaps of a whole model.
HYPERPARAMETERS, INITIAL_HYPERPARAMETERS = "_hparams", "_hparams_initial"


@cache
def is_handle(cls: type) -> bool:
    """Such as a function, a file, a logger, a dataset, a trainer or a process group."""
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return is_standard or is_named_handle(cls) or issubclass(cls, type)


@cache
def is_named_handle(cls: type) -> bool:
    prefixes = tuple(f"{name}." for name in _HANDLES)
    return any(f"{base.__module__}.{base.__name__}.".startswith(prefixes) for base in cls.__mro__)


@cache
def bookkeeping(cls: type) -> frozenset[str]:
    return frozenset(name for base in cls.__mro__ for name in _BOOKKEEPING.get(base.__name__, ()))


@cache
def is_dataset(cls: type) -> bool:
    return is_handle(cls) and any(base.__module__ == _DATASETS for base in cls.__mro__)
