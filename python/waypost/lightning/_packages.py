"""Lightning comes as two packages with the same code, and neither knows the other's classes."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from .._versions import is_too_old, require

_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _installed() -> dict[str, ModuleType]:
    require(*(library for library in _NAMES if sys.modules.get(library)))
    found, failures = {}, []
    for library, name in _NAMES.items():
        try:
            found[library] = import_module(name)
        except ImportError as error:
            failures.append(error)
    if not found:
        raise failures[0]
    # An old one that only lies beside a newer one is refused if the trainer comes from it.
    if all(map(is_too_old, found)):
        require(*found)
    return found


_PACKAGES = _installed().values()


def classes(module: str, name: str) -> tuple[Any, ...]:
    """That class of each package, for ``isinstance``."""
    return tuple(getattr(getattr(package, module), name) for package in _PACKAGES)


def callbacks(trainer: Any, name: str) -> list[Any]:
    """The trainer's callbacks of one of Lightning's classes."""
    return [each for each in trainer.callbacks if isinstance(each, classes("callbacks", name))]


def package_of(trainer: Any) -> ModuleType:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))


def is_lightnings(code: Any) -> bool:
    """Whether a class or a method is Lightning's own."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in _NAMES


def flatten(trainer: Any, loaders: Any) -> list[Any]:
    """The loaders in any nesting that Lightning accepts."""
    return list(package_of(trainer).utilities.CombinedLoader(loaders).flattened)
