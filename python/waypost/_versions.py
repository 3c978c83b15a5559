"""The oldest release of each library that Waypost works with, and the refusal of older ones."""

import re
import sys
from importlib import import_module

from ._errors import UnsupportedError

# By the name that is imported. pyproject.toml declares the same, and the slow tests run on them.
FLOORS = {
    "jax": "0.10",
    "jaxlib": "0.10",
    "keras": "3.0",
    "lightning": "2.4",
    "ml_dtypes": "0.5",
    "mxnet": "1.9.1",
    "numpy": "1.23.5",
    "pytorch_lightning": "2.4",
    "tensorflow": "2.18.1",
    "torch": "2.4",
    "transformers": "5.0",
}


def release(version: str) -> tuple[int, ...]:
    """``2.4.0a0+git1`` is (2, 4, 0): a nightly or a vendor's build counts as its release."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def is_too_old(name: str) -> bool:
    """False for a library that has no floor, or that is not imported."""
    version = getattr(sys.modules.get(name), "__version__", None)
    return name in FLOORS and version is not None and release(version) < release(FLOORS[name])


def require(*names: str) -> None:
    """Imports these libraries. Call it before importing anything from within them."""
    for name in names:
        module = import_module(name)
        if is_too_old(name):
            raise UnsupportedError(
                f"{name} {module.__version__} is too old: Waypost needs {name} {FLOORS[name]} or "
                f"later. Upgrade it with: pip install '{name}>={FLOORS[name]}'"
            )


def require_for(cls: type) -> None:
    """Refuses a class that comes from, or builds on, a library that is too old."""
    require(*filter(is_too_old, (base.__module__.partition(".")[0] for base in cls.__mro__)))
