"""Emitting a legal graph as TensorFlow ops, one rule for each node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from jax2tf.backends.tensorflow.checks import PASSED, assert_checks
from jax2tf.backends.tensorflow.context import DimValues, RuleContext, Tensor, TensorFlowTarget
from jax2tf.dims import Shape, is_static
from jax2tf.frontend.source import scope_of
from jax2tf.ir.builder import Builder, TensorType
from jax2tf.ir.extensions import USERS_RULES
from jax2tf.ir.graph import Graph, Value
from jax2tf.ir.target import Target
from jax2tf.passes.checks import gather_checks, has_checks

# In bytes. Larger constants count as weights, and are kept out of the graph's own definition.
LARGEST_INLINE_CONSTANT = 1024
# Turns a weight into a tensor: a constant, a variable or a placeholder.
Store = Callable[[np.ndarray], Tensor]


def captured(array: np.ndarray) -> Tensor:
    """A tensor that functions refer to, so that tracing and optimising them does not copy it."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return tf.constant(array)
    with tf.init_scope():
        tensor = tf.constant(array)
    return tf.convert_to_tensor(tensor)


def emit(
    graph: Graph,
    arguments: Sequence[Tensor],
    target: TensorFlowTarget,
    sizes: DimValues,
    store: Store = captured,
) -> list[Tensor]:
    """Emit a graph and the assertions of its checks, and return its outputs."""
    checked = checks_as_output(graph)
    return assert_checks(
        emit_without_assertions(checked.graph, arguments, target, sizes, store), checked.messages
    )


class GraphAndMessages(NamedTuple):
    """A graph without checks. With `messages`, its last output is the index of one, or PASSED."""

    graph: Graph
    messages: tuple[str, ...] = ()


def checks_as_output(graph: Graph) -> GraphAndMessages:
    """Replace a graph's checks by a last output, the failure, which the caller has to assert."""
    if not has_checks(graph):
        return GraphAndMessages(graph)
    *nodes, check = gather_checks(graph).nodes
    b = Builder()
    failure = b.op("select", *check.inputs, b.constant(PASSED, np.int32))
    reporting = Graph(graph.inputs, nodes + b.nodes, [*graph.outputs, failure])
    return GraphAndMessages(reporting, tuple(text for _, text in check.params["messages"]))


def emit_without_assertions(
    graph: Graph,
    arguments: Sequence[Tensor],
    target: TensorFlowTarget,
    sizes: DimValues,
    store: Store,
) -> list[Tensor]:
    """Emit a graph whose checks are an output already, and return its outputs."""
    ctx = RuleContext(target, sizes, _emit_nodes)
    for value, array in weights(graph, target):
        ctx.known[value] = store(array)
    return _emit_nodes(ctx, graph, arguments)


def weights(graph: Graph, target: Target) -> Iterator[tuple[Value, np.ndarray]]:
    """The graph's large constants, each with its array in the target's dtype."""
    for value in dict.fromkeys(graph.operands()):
        if value.const is not None and value.const.nbytes > LARGEST_INLINE_CONSTANT:
            yield value, _stored_array(value, target)


def _stored_array(value: Value, target: Target) -> np.ndarray:
    assert value.const is not None
    return value.const.astype(target.physical(value.dtype), copy=False)


def _emit_nodes(ctx: RuleContext, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
    def read(value: Value) -> Tensor:
        if value not in ctx.known:
            ctx.known[value] = tf.constant(_stored_array(value, ctx.target))
        return ctx.known[value]

    def bind(values: Sequence[Value], tensors: Sequence[Tensor]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            if tensor.dtype != ctx.dtype(value):
                raise TypeError(
                    f"the rule for {ctx.node.op} gave {tensor.dtype}, not {value.dtype}"
                )
            # JAX knows shapes that TensorFlow's own inference loses.
            tensor.set_shape(ctx.static_shape(value.shape))
            ctx.known[value] = tensor

    bind(graph.inputs, arguments)
    outer = f"{tf.get_current_name_scope()}/".lstrip("/")
    for node in graph.nodes:
        users = next(USERS_RULES.matching(node, ctx.target), None)
        rule = users or next(ctx.target.rules.matching(node, ctx.target))
        ctx.node, awaited, ctx.awaited = node, ctx.awaited, []
        # With the slash at its end a scope is entered again, and gets no new number.
        with (
            tf.name_scope(f"{outer}{scope}/")
            if (scope := scope_of(node.source))
            else nullcontext(),
            tf.control_dependencies(awaited) if awaited else nullcontext(),
        ):
            results = rule(ctx, *map(read, node.inputs), **node.params)
        bind(node.outputs, results if isinstance(results, list | tuple) else [results])
    return list(map(read, graph.outputs))


def tensor_spec(shape: Shape, dtype: np.dtype, name: str | None = None) -> tf.TensorSpec:
    return tf.TensorSpec([n if is_static(n) else None for n in shape], dtype, name)


def tensor_specs(inputs: Mapping[str, TensorType]) -> list[tf.TensorSpec]:
    return [tensor_spec(*result, name) for name, result in inputs.items()]
