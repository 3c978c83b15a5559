"""The recipes of the Hugging Face models in a run's state."""

import copy
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._nodes import Node, untag
from ..torch._internals import key_prefix
from ..torch._modules import Names
from ..torch._shards import is_distributed
from . import Extras, SavedModule, _internals, as_tensor, failure
from ._files import Files, as_json, attributes_of, tokenizer_form, tokenizers_among, written_by
from ._layout import RefusedError, Weights, as_lines, sources_of, trace


class _Found(NamedTuple):
    model: Any
    within: SavedModule
    prefix: str
    live_prefix: str

    @property
    def entry(self) -> str:
        return f"{self.within.path}/{self.prefix[:-1]}".removesuffix("/")


def _locate(found: _Found) -> _Found:
    """A wrapper, such as Fabric's, may give a state whose keys do not follow its children."""
    tensors = found.within.tensors
    if any(name.startswith(found.prefix) for name in tensors):
        return found
    own = {id(value): name for name, value in found.model.named_parameters()}
    for name, value in tensors.items():
        if id(value) in own and name.endswith(own[id(value)]):
            prefix = name.removesuffix(own[id(value)])
            return found._replace(prefix=prefix, live_prefix=prefix)
    return found


def _outermost(modules: list[SavedModule]) -> Iterator[_Found]:
    seen = set()
    for saved in modules:
        around = None
        for module, live, plain in saved.modules:
            if around is not None and live.startswith(around):
                continue
            if _internals.is_transformers_model(module) or _internals.is_peft_model(module):
                around = live
                if id(module) not in seen:
                    seen.add(id(module))
                    yield _locate(_Found(module, saved, key_prefix(plain), key_prefix(live)))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_distributed(tensor)


def _write_configs(model: Any, folder: str) -> None:
    """``save_pretrained`` would change the live config, and refuses settings that load well."""
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [_internals.class_name(model)]
    vars(config).pop("transformers_weights", None)
    _internals.write_code(model, config, folder)
    config.to_json_file(Path(folder, "config.json"))
    if model.can_generate():
        settings = json.loads(model.generation_config.to_json_string())
        settings.pop("compile_config", None)
        Path(folder, "generation_config.json").write_text(json.dumps(settings))


def _describe_whole(model: Any, state: dict[str, Any]) -> tuple[Files, dict[str, Weights]]:
    if getattr(model, "hf_quantizer", None) or getattr(model.config, "quantization_config", None):
        raise RefusedError("its weights are quantised")
    left_out = _internals.keys_left_out(model, state)
    kept = {name: value for name, value in state.items() if name not in left_out}
    for name, value in kept.items():
        if not isinstance(value, torch.Tensor):
            raise RefusedError(f"{name} is not a tensor")
    weights = trace(kept, partial(_internals.as_in_files, model))
    return written_by(partial(_write_configs, model)), {"model.safetensors": weights}


def _describe(model: Any, state: dict[str, Any]) -> dict[str, Node]:
    # Below a holder that makes its own keys, they still have the names of the inner wrappers.
    saved_names = dict(zip(map(Names(model).plain, state), state, strict=True))
    state = {name: state[saved_name] for name, saved_name in saved_names.items()}
    has_adapters = _internals.is_peft_model(model) or _internals.has_adapter_layers(model)
    saved, remarks = set(map(id, state.values())), []
    for name, value in model.named_parameters():
        if (
            id(value) not in saved
            and name not in state
            and (value.requires_grad or not has_adapters)
        ):
            raise RefusedError(f"{name} is not in the state_dict that was saved")
    if has_adapters:
        from ._adapters import describe

        files, weights = describe(model, state)
        if not all(json.loads(each)["base_model_name_or_path"] for each in files.values()):
            remarks.append(
                "The adapter's base model has no name or path, and is not in the folder."
            )
    else:
        files, weights = _describe_whole(model, state)
    for each in weights.values():
        for name in (name for _, layout in each.values() for name in sources_of(layout)):
            if not _is_plain(state[name]):
                raise RefusedError(f"{name} is quantised, or otherwise not a plain tensor")
    return {
        "remark": " ".join(remarks),
        "files": {name: as_tensor(content) for name, content in files.items()},
        "weights": {name: as_tensor(as_lines(each, saved_names)) for name, each in weights.items()},
    }


def _form(model: Any, state: dict[str, Any]) -> object:
    """A recipe holds for as long as this stays the same."""
    configs: list[Any] = [getattr(model, name, None) for name in ("config", "generation_config")]
    settings = [each.to_dict() for each in configs if hasattr(each, "to_dict")]
    tensors = [
        (name, value.shape, value.dtype, value.requires_grad)
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    ]
    distinct = len(set(map(id, state.values())))  # as a weight may be untied
    return repr([settings, getattr(model, "peft_config", None)]), tensors, distinct


def _weights_beside(found: _Found, state: dict[str, Any]) -> str:
    """Names one that the module around the model has."""
    own = set(map(id, state.values()))
    others = [
        name
        for name, value in found.within.tensors.items()
        if isinstance(value, torch.nn.Parameter) and id(value) not in own
    ]
    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
    return f"{others[0]}{more}" if others else ""


def _prefix(found: _Found, state: dict[str, Any], tree: Node, better: tuple[str, ...]) -> str:
    for key in better:
        tree = untag(tree.get(key, {}))
    if better and all(found.live_prefix + name in tree for name in state):
        return "/".join([*better, found.live_prefix])
    return f"{found.within.path}/{found.prefix}"


def _find_tokenizers(found: _Found, entries: Mapping[Any, Any], extras: Extras) -> list[Any]:
    """A trainer's own, a listed one, or else one that the model's holder or the data has."""
    for given in extras.tokenizers():
        if own := tokenizers_among([given]):
            return own
    holders = [found.within.modules[0][0], *entries.values()]
    loaders = [each for each in holders if isinstance(each, torch.utils.data.DataLoader)]
    data = [getattr(each, part, None) for each in loaders for part in ("collate_fn", "dataset")]
    near = tokenizers_among(entries.values()) or tokenizers_among(attributes_of(holders + data))
    origin = getattr(found.model, "name_or_path", None)
    matching = [each for each in near if origin and getattr(each, "name_or_path", "") == origin]
    return matching[:1] or near


class Pretrained:
    def __init__(self) -> None:
        self._made: dict[str, tuple[object, dict[str, Node]]] = {}

    def _cached(self, key: str, form: object, make: Callable[[], Node]) -> dict[str, Node]:
        if key not in self._made or self._made[key][0] != form:
            try:
                with warnings.catch_warnings(action="ignore"):
                    made = make()
            except RefusedError as error:
                made = {"refusal": str(error)}
            except Exception as error:
                made = {"refusal": failure(error)}
            self._made[key] = form, made
        return self._made[key][1]

    def _tokenizer(self, found: _Found, entries: Any, extras: Extras) -> dict[str, Node]:
        tokenizers = _find_tokenizers(found, entries, extras)
        if len(tokenizers) != 1:
            amount = "several tokenizers, so it stored none" if tokenizers else "no tokenizer"
            return {"remark": f"The run knew of {amount}. Save one to the folder if it needs one."}

        def make() -> Node:
            files = written_by(tokenizers[0].save_pretrained)
            return {"files": {name: as_tensor(content) for name, content in files.items()}}

        made = self._cached(f"tokenizer {id(tokenizers[0])}", tokenizer_form(tokenizers[0]), make)
        if "refusal" in made:
            return {"remark": f"The folder lacks the tokenizer, as {made['refusal']}."}
        return made

    def _arguments(self, extras: Extras) -> dict[str, Node]:
        arguments = extras.arguments()
        if not arguments:
            return {}

        def make() -> Node:
            plain = json.loads(json.dumps(arguments, default=lambda value: type(value).__name__))
            return {"files": {"training_args.json": as_tensor(as_json(plain))}}

        return self._cached("arguments", repr(arguments), make)

    def _recipe(self, found: _Found, entries: Any, tree: Node, extras: Extras) -> dict[str, Node]:
        state = {
            name.removeprefix(found.prefix): value
            for name, value in found.within.tensors.items()
            if name.startswith(found.prefix)
        }
        form = _form(found.model, state)
        own = self._cached(f"model {found.entry}", form, partial(_describe, found.model, state))
        parts = [self._arguments(extras), self._tokenizer(found, entries, extras), own]
        return {
            "prefix": _prefix(found, state, tree, extras.better_weights),
            "beside": _weights_beside(found, state),
            **own,
            "remark": " ".join(part["remark"] for part in parts if part.get("remark")),
            "files": {name: node for part in parts for name, node in part.get("files", {}).items()},
        }

    def recipes(
        self, modules: list[SavedModule], entries: Any, tree: Node, extras: Extras
    ) -> Iterator[Node]:
        for found in _outermost(modules):
            try:
                recipe = self._recipe(found, entries, tree, extras)
            except Exception as error:
                recipe = {"refusal": failure(error)}
            about = {"for": "from_pretrained", "class": _internals.class_name(found.model)}
            yield about | {"entry": found.entry} | recipe
