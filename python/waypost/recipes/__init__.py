"""What a checkpoint holds beside the state, so that C can export it with no framework.

A *recipe* has one model's files, such as its config, and says where each exported tensor lies in
the saved ones. Its parts are worked out once, and again only when the model has changed its form.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._encode import Walk
from .._nodes import FROZEN, Node, View

if TYPE_CHECKING:
    from ._pretrained import Pretrained

RECIPES_KEY = _native.RECIPES_KEY


class SavedModule(NamedTuple):
    """A torch module, as a save has just seen it."""

    path: str
    modules: list[tuple[Any, str, str]]
    """Itself and all below, each with its keys' prefix as it is and as it is without wrappers."""
    tensors: dict[str, Any]
    """Its state, by the saved names."""


def saved_modules(walk: Walk) -> list[SavedModule]:
    return []


class Extras(NamedTuple):
    """What a trainer knows, and the state does not show."""

    tokenizers: Callable[[], Iterable[object]] = tuple
    """What may be the tokenizer or processor, the likeliest first."""
    arguments: Callable[[], Mapping[str, Any]] = dict
    recipe: Callable[[list[SavedModule]], Node] | None = None
    """One for the trainer's own loader."""
    better_weights: tuple[str, ...] = ()
    """Where a state dict may lie that stands in for the model's, such as an average."""


class Recipes:
    def __init__(self) -> None:
        self.extras = Extras()
        self._pretrained: Pretrained | None = None

    def capture(self, walk: Walk, tree: dict[Node, Node]) -> list[Node]:
        """For after the walk over the entries."""
        modules = walk.shared(saved_modules)
        found = [self.extras.recipe(modules)] if self.extras.recipe else []
        if modules and "transformers.modeling_utils" in sys.modules:
            from ._pretrained import Pretrained

            self._pretrained = self._pretrained or Pretrained()
            found += self._pretrained.recipes(modules, walk.root, tree, self.extras)
        return found


def as_tensor(content: bytes) -> Node:
    """Keeps bytes out of the manifest, and lets a later save link to them."""
    return View(content, "bytes", (len(content),), None, FROZEN) if content else content


def failure(error: Exception) -> str:
    """Training goes on whatever is wrong with a recipe, and the export gives the reason."""
    return f"it could not be described when it was saved ({type(error).__name__}: {error})"
