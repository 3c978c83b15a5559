"""Takes credentials out of settings, as checkpoints and exports get passed around."""

import re
from argparse import Namespace
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

_NAME = re.compile(
    r"(^|_)(secrets?|passw(or)?d|passphrase|credentials?|auth|authorization|apikey|"
    r"(api|access|account|private|secret|wandb|openai)_key(_id)?|"
    r"(access|api|auth|bearer|github|hf|hub|huggingface|refresh|session)_token)$|^token$"
)
# Most names that end so are a tokenizer's, such as pad_token. Then the value decides.
_VAGUE_NAME = re.compile(r"(^|_)(token|key)$")
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9+]{20})[\w+/=.\-]+")
_KNOWN_FORM = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w\-]*[A-Za-z0-9]{20}[\w\-]*|gh[opsu]_\w{30,}|"
    r"github_pat_\w{30,}|A[KS]IA[A-Z0-9]{16})"
)
_IN_URL = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+@|(?<=[?&])[\w\-]*(sig|signature|token|key|credential)=[^&\s]+",
    re.IGNORECASE,
)
_MOST_SETTINGS, _MOST_LEVELS = 1000, 8


def _is_secret(name: object, value: object) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\-. ]", "_", str(name)).lower()
    if isinstance(value, str) and re.fullmatch(r"<.*>|\[.*\]|", value):  # a tokenizer's, or empty
        return False
    if _NAME.search(name):
        return isinstance(value, str | bytes | tuple | list | dict)
    return bool(
        isinstance(value, str) and _VAGUE_NAME.search(name) and _RANDOM_TEXT.fullmatch(value)
    )


def is_credential(value: object, name: object) -> bool:
    return type(value) is str and without_secrets(value, name) != value


def credentials_in(settings: object, path: str, level: int = 0) -> Iterator[tuple[str, str]]:
    """Those in a dict and in the dicts below it, each with its path. A long dict is data."""
    if isinstance(settings, dict) and len(settings) <= _MOST_SETTINGS and level < _MOST_LEVELS:
        for name, value in dict.items(settings):
            if type(name) is str and is_credential(value, name):
                yield f"{path}.{name}", value
            elif type(name) is str:
                yield from credentials_in(value, f"{path}.{name}", level + 1)


def without_hub_tokens(text: bytes) -> bytes:
    """A tokenizer that was given ``use_auth_token`` has added it to its vocabulary."""
    return re.sub(rb"hf_[A-Za-z0-9]{30,}", b"<removed token>", text)


def without_secrets(value: Any, name: object = "") -> Any:
    """A copy with None for each credential. It looks into plain containers only."""
    if _is_secret(name, value):
        return None
    if isinstance(value, str):
        clean = _IN_URL.sub("", _KNOWN_FORM.sub("", value))
        return value if clean == value else clean or None
    if type(value) is dict:
        return {key: without_secrets(item, key) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(without_secrets, value))
    if type(value) in (Namespace, SimpleNamespace):
        return type(value)(**without_secrets(vars(value)))
    return value
