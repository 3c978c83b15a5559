"""The small files of a Hugging Face folder: configs, and a tokenizer's or a processor's."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._handles import is_handle
from .._secrets import without_hub_tokens, without_secrets

Files = dict[str, bytes]

# The most complete kind comes first: a processor holds the others.
_KINDS = (
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
)
# Keyed by tokens or labels, which may be any word.
_VOCABULARIES = ("added_tokens_decoder", "id2label", "label2id", "vocab", "chat_template")


def as_json(settings: dict[str, Any]) -> bytes:
    clean = {k: v if k in _VOCABULARIES else without_secrets(v, k) for k, v in settings.items()}
    return (json.dumps(clean, indent=2) + "\n").encode()


def written_by(write: Callable[[str], object]) -> Files:
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        write(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    for name, content in files.items():
        if name.endswith(".json"):
            files[name] = without_hub_tokens(content)
        if name.endswith("config.json"):
            files[name] = as_json(json.loads(files[name]))
    return files


def tokenizers_among(values: Iterable[object]) -> list[Any]:
    """The distinct ones of the most complete kind."""
    distinct = {id(value): value for value in values}.values()
    for module, name in _KINDS:
        kind = getattr(sys.modules.get(module), name, ())
        if found := [value for value in distinct if issubclass(type(value), kind)]:
            return found
    return []


def listed_tokenizers(entries: Mapping[Any, Any]) -> list[str]:
    """The entries that hold no state, and are listed only for an export."""
    return [
        name
        for name, value in entries.items()
        if type(name) is str and tokenizers_among([value]) and is_handle(value.__class__)
    ]


def attributes_of(holders: Iterable[object]) -> Iterator[object]:
    for holder in holders:
        yield from getattr(holder, "__dict__", {}).values()


def tokenizer_form(tokenizer: Any) -> object:
    """Changes with what scripts change in a tokenizer, and costs nothing like saving one."""
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    names = ("chat_template", "special_tokens_map", "padding_side", "model_max_length")
    settings = [getattr(each, name, None) for each in (tokenizer, inner) for name in names]
    return id(tokenizer), len(getattr(inner, "added_tokens_decoder", ())), repr(settings)
