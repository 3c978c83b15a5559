"""Live objects as a target for the C matcher, and its pairs as a tree that fits those objects."""

from collections.abc import Callable, Iterator
from typing import Any

from . import _native
from ._nodes import INDIRECT, KEEP, Node, Tagged, View, holds_tensor, untag
from ._rows import ROWS

# What these hold depends on what they have seen, so they take whatever was saved under their name.
_OPEN_TAGS = ("torch.optimizer", "torch.lazy", "torch.sparse", "mxnet.deferred", ROWS)
_MAPPING_TAGS = ("OrderedDict", "record", "namedtuple")


def children(node: Node) -> Iterator[tuple[Any, Node]]:
    items = untag(node)
    if type(items) is dict:
        yield from items.items()
    elif type(items) in (list, tuple):
        yield from enumerate(items)


def retag(like: Node, value: Node) -> Node:
    return Tagged(like.tag, value, like.detail) if type(like) is Tagged else value


def _is_open(key: object, node: Node) -> bool:
    return (type(node) is Tagged and node.tag in _OPEN_TAGS) or str(key).endswith("_extra_state")


def _is_slot(key: object, leaf: Node) -> bool:
    return _is_open(key, leaf) or type(untag(leaf)) is not View


def _is_leaf(key: object, node: Node) -> bool:
    if _is_open(key, node) or type(untag(node)) is View:
        return True
    # A mapping's values have names of their own, while a list of numbers is one value.
    if type(node) is dict or (type(node) is Tagged and node.tag in _MAPPING_TAGS):
        return not untag(node)
    return not holds_tensor(node)


def _map_leaves(node: Node, change: Callable[[Any, Node], Node]) -> Node:
    items = {
        key: change(key, child) if _is_leaf(key, child) else _map_leaves(child, change)
        for key, child in children(node)
    }
    if items and all(item is KEEP for item in items.values()):
        return KEEP
    kind = type(untag(node))
    return retag(node, items if kind is dict else kind(items.values()))


def _untied(leaf: Node) -> Node:
    """Immutable arrays that start as one object are replaced one by one, so they are not tied."""
    view = untag(leaf)
    flags = getattr(view.source, "flags", None)
    in_place = type(leaf) is Tagged and leaf.tag in ("torch", "numpy")
    if (in_place and getattr(flags, "writeable", True)) or not _native.is_dtype(view.dtype):
        return view
    return view._replace(source=object(), flags=INDIRECT)


class Outline:
    """``tree`` is an encoded container. Its leaves are numbered in their order."""

    def __init__(self, tree: Node, label: str) -> None:
        self._tree = tree
        self._count = 0
        self._tensors: list[int] = []
        self.reader = _native.wrap_reader(_map_leaves(tree, self._mark), label)

    def _mark(self, key: object, leaf: Node) -> Node:
        self._count += 1
        if _is_slot(key, leaf):
            return Tagged("slot", None, self._count - 1)
        self._tensors.append(self._count - 1)
        return _untied(leaf)

    def fill(self, sources: list[tuple[Node, Node]]) -> Node:
        """The tree with each (target, source) of the matcher put in, and KEEP elsewhere."""
        nodes = [KEEP] * self._count
        for target, source in sources:
            nodes[target.detail if type(target) is Tagged else self._tensors[target.index]] = source
        supply = iter(nodes)

        def put(key: object, leaf: Node) -> Node:
            node = next(supply)
            return node if node is KEEP or _is_slot(key, leaf) else retag(leaf, untag(node))

        return _map_leaves(self._tree, put)

    def close(self) -> None:
        self.reader.close()
