"""The files of a model's PEFT adapters, as ``PeftModel.save_pretrained`` writes them."""

import copy
import json
from functools import partial
from typing import Any

from peft import get_peft_model_state_dict

from ..torch._modules import Names, unwrap
from . import _internals
from ._files import Files, as_json, written_by
from ._layout import RefusedError, Weights, sources_of, trace

# Where a PeftModel has its base, and so how the names in an adapter's file begin.
_BASE = "base_model.model."


def _was_resized(base: Any, origin: str | None) -> bool:
    """PEFT would ask the Hub, which a save must not wait for."""
    if not (origin and _internals.is_transformers_model(base)):
        return False
    try:
        first = type(base.config).from_pretrained(origin, local_files_only=True)
    except OSError:
        return True  # not known, and the embeddings do no harm
    sizes = [getattr(each.get_text_config(), "vocab_size", 0) for each in (first, base.config)]
    return bool(sizes[0] != sizes[1])


def _weights(model: Any, base: Any, name: str, state: dict[str, Any]) -> Weights:
    config = model.peft_config[name]
    origin, was_inference = config.base_model_name_or_path, config.inference_mode
    if config.is_prompt_learning and len(list(model.prompt_encoder[name].parameters())) > 1:
        raise RefusedError("its prompts are computed by an encoder")
    embeddings: Any = _was_resized(base, origin) or "auto"
    names = Names(model)

    def convert(empty: dict[str, Any]) -> Any:
        live = {names.live(key): value for key, value in empty.items()}
        found = get_peft_model_state_dict(model, live, name, save_embedding_layers=embeddings)
        if config.is_prompt_learning:
            found["prompt_embeddings"] = empty[f"prompt_encoder.{name}.embedding.weight"]
        return {names.plain(key): value for key, value in found.items()}

    # So PEFT neither looks for the base model nor runs the prompt encoder.
    config.base_model_name_or_path, config.inference_mode = None, True
    try:
        return trace(state, convert)
    finally:
        config.base_model_name_or_path, config.inference_mode = origin, was_inference


def _config(model: Any, base: Any, name: str) -> bytes:
    config = copy.copy(model.peft_config[name])
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    )
    settings = json.loads(written_by(config.save_pretrained)["adapter_config.json"])
    if config.task_type is None:
        cls = next(each for each in type(base).__mro__ if not each.__name__.startswith("FSDP"))
        settings["auto_mapping"] = {
            "base_model_class": cls.__name__,
            "parent_library": cls.__module__,
        }
    # A set has another order in each process.
    sets = {key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)}
    return as_json(settings | sets)


def _trained_beside(model: Any, state: dict[str, Any], adapters: list[Weights]) -> Weights:
    """What training changes in the base model. PEFT loads it, though it would not save it."""
    taken = {
        id(state[source])
        for weights in adapters
        for _, layout in weights.values()
        for source in sources_of(layout)
    }
    statistics = {
        id(buffer)
        for module in model.modules()
        if _internals.is_batch_norm(module)
        for buffer in module.buffers()
    }
    return {
        name: (list(value.shape), name)
        for name, value in state.items()
        if (getattr(value, "requires_grad", False) or id(value) in statistics)
        and id(value) not in taken
        and not {"original_module", *model.peft_config} & set(name.split("."))
    }


def describe(model: Any, state: dict[str, Any]) -> tuple[Files, dict[str, Weights]]:
    """``model`` is a PeftModel, or one of transformers' own that was given adapters."""
    is_wrapped = _internals.is_peft_model(model)
    base = unwrap(model.get_base_model() if is_wrapped else model)
    weights_of = partial(_weights, model, base, state=state)
    adapters = {name: weights_of(name) for name in model.peft_config}
    beside = _trained_beside(model, state, list(adapters.values()))
    files, weights = {}, {}
    for name, own in adapters.items():
        folder = "" if name == "default" or len(adapters) == 1 else f"{name}/"
        files[f"{folder}adapter_config.json"] = _config(model, base, name)
        weights[f"{folder}adapter_model.safetensors"] = {
            ("" if is_wrapped else _BASE) + key: value for key, value in (beside | own).items()
        }
    return files, weights
