"""Finds the state that a graph keeps in its kernels, where nothing can read it."""

from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

RANDOM = "a random op"

_KINDS = {
    "IteratorGetNext": "a tf.data iterator",
    "QueueDequeue": "a queue",
    "MutableHashTable": "a mutable lookup table",
    "MutableDenseHashTable": "a mutable lookup table",
    "VarHandleOp": "a variable that is in no collection",
    "VariableV2": "a variable that is in no collection",
}


def _kind(node: Any) -> str | None:
    # Every stateful random op has this seed. So has cuDNN's RNN, which needs it only for dropout.
    if "seed2" in node.attr and ("dropout" not in node.attr or node.attr["dropout"].f):
        return RANDOM
    return next((kind for prefix, kind in _KINDS.items() if node.op.startswith(prefix)), None)


def _ancestors(operations: list[Any]) -> set[str]:
    names = set()
    while operations:
        operation = operations.pop()
        if operation.name not in names:
            names.add(operation.name)
            operations += [tensor.op for tensor in operation.inputs] + operation.control_inputs
    return names


def hidden_state(graph: Any, variables: Collection[Any] = ()) -> dict[str, str]:
    """What each such op is, by name. These variables and their initializers do not count."""
    known = _ancestors([variable.initializer for variable in variables])
    definition = graph.as_graph_def()
    nodes = {node.name: node for node in definition.node if node.name not in known}
    for function in definition.library.function:
        nodes |= {f"{function.signature.name}/{node.name}": node for node in function.node_def}
    return {name: kind for name, node in nodes.items() if (kind := _kind(node))}


def random_op_in(name: str, definition_of: Callable[[str], Any]) -> str | None:
    """The first stateful one in a traced function, or in those that it calls."""
    names = [name]
    for each in names:
        for node in definition_of(each).node_def:
            if _kind(node) is RANDOM:
                return str(node.name)
            called = {
                f.name for value in node.attr.values() for f in (value.func, *value.list.func)
            }
            names += called - {"", *names}
    return None


def random_ops(function: Callable[[], object]) -> list[str]:
    """The stateful ones that a function would run. It is traced, and not run."""
    graph = tf.function(function).get_concrete_function().graph
    return [name for name, kind in hidden_state(graph).items() if kind is RANDOM]
