"""A user's TensorFlow code as JAX code, for runtimes that run no TensorFlow ops."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from jax2tf import dims
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.backends.tensorflow.emit import tensor_specs
from jax2tf.backends.tensorflow.op_names import CALLS
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.trees import Function, Tree
from jax2tf.interop.tensorflow_ops import OPS, SHAPE_OPS, Array, Attributes
from jax2tf.ir import ops
from jax2tf.ir.extensions import USERS_RULES
from jax2tf.ir.graph import Node
from jax2tf.ir.table import keywords
from jax2tf.ir.target import Target

_LARGEST_SHAPE_TENSOR = 64


def in_jax(node: Node, target: Target) -> Function:
    """A JAX function that does what a `call_tf` node, or the user's rule for a node, does."""
    dynamic = [n for x in node.inputs + node.outputs for n in x.shape if not dims.is_static(n)]
    names = dims.variables(dynamic)
    sizes = [jax.export.symbolic_shape(name, scope=dynamic[0].scope)[0] for name in names]

    def in_tensorflow(*tensors: Tensor) -> list[Tensor]:
        operands = tensors[len(names) :]
        if node.op == ops.CALL_TF:
            return node.params["callee"].run(*operands)
        rule = next(USERS_RULES.matching(node, target))
        if unknown := sorted(set(node.params) - keywords(rule)):
            raise NotImplementedError(f"its parameters {unknown} are unknown to its rule")
        ctx = RuleContext(TENSORFLOW, dict(zip(names, tensors)), lambda *_: [])
        ctx.node = node
        return tf.nest.flatten(rule(ctx, *operands, **node.params))

    specs = tensor_specs({f"x{i}": (x.shape, x.dtype) for i, x in enumerate(node.inputs)})
    specs = [tf.TensorSpec((), tf.int32)] * len(names) + specs
    function = tf.function(in_tensorflow, autograph=False).get_concrete_function(*specs)
    variables = {variable.handle.ref(): variable for variable in function.variables}
    # The file holds the variables' present values.
    captured = [variables.get(x.ref(), x) for x in function.captured_inputs]
    if any(x.dtype == tf.resource for x in captured):
        raise NotImplementedError("its TensorFlow code uses a table; export a SavedModel")

    def translated(*arrays: jax.Array) -> list[jax.Array]:
        known = [np.array(size, object) for size in sizes]
        results = _run(
            function.graph, [*known, *arrays, *(np.asarray(x.numpy()) for x in captured)]
        )
        return [_to_jax(y, value.dtype) for y, value in zip(results, node.outputs, strict=True)]

    return translated


def _to_jax(x: Array, dtype: np.dtype | None = None) -> jax.Array:
    """A JAX array, of an array that may hold dynamic dimensions."""
    if isinstance(x, np.ndarray) and x.dtype == object:
        x = jnp.array([jnp.asarray(size, np.int32) for size in x.flat]).reshape(x.shape)
    return jnp.asarray(x, dtype and jax.dtypes.canonicalize_dtype(dtype))


def _run(graph: tf.Graph, arguments: Sequence[Array]) -> list[Array]:
    """Interpret a TensorFlow graph in JAX.

    Shapes and integer constants stay NumPy arrays, since JAX has to know shapes while tracing.
    """
    values = {x.name: array for x, array in zip(graph.inputs, arguments, strict=True)}
    for op in graph.get_operations():
        if op.type not in ("Placeholder", "NoOp", "Assert"):
            results = _apply(op, [values[x.name] for x in op.inputs])
            listed = results if isinstance(results, list | tuple) else [results]
            values.update(zip((y.name for y in op.outputs), listed))
    return [values[y.name] for y in graph.outputs]


def _apply(op: tf.Operation, operands: list[Array]) -> Tree:
    def inner(key: str, *arguments: Array) -> list[Array]:
        return _run(compat.called_graph(op, key), arguments)

    def traced(key: str, *arguments: Array) -> list[jax.Array]:
        return list(map(_to_jax, inner(key, *arguments)))

    if op.type in CALLS:
        return inner("f", *operands)
    if op.type in ("If", "StatelessIf"):
        yes, no = (
            lambda key=key: traced(key, *operands[1:]) for key in ("then_branch", "else_branch")
        )
        return jax.lax.cond(_to_jax(operands[0]), yes, no)
    if op.type in ("While", "StatelessWhile"):
        state = list(map(_to_jax, operands))
        return jax.lax.while_loop(
            lambda xs: traced("cond", *xs)[0], lambda xs: traced("body", *xs), state
        )
    attrs = Attributes(op)
    is_shape_op = all(isinstance(x, np.ndarray) and x.dtype in (object, np.int32) for x in operands)
    if (
        is_shape_op
        and op.type in SHAPE_OPS
        and not any(x.size > _LARGEST_SHAPE_TENSOR for x in operands)
    ):
        result = SHAPE_OPS[op.type](attrs, *operands)
        return result if isinstance(result, np.ndarray) else np.array(result, object)
    if op.type not in OPS:
        raise NotImplementedError(
            f"its TensorFlow op {op.type} has no translation for this format; write that step in "
            "JAX (jax2tf.decomposition, for a primitive), or export a SavedModel"
        )
    function, static = OPS[op.type]
    places = {place % len(operands) for place in static}
    if any(not isinstance(operands[place], np.ndarray) for place in places):
        raise NotImplementedError(f"a shape or axis of its {op.type} depends on the data")
    arrays = [
        x.tolist() if i in places else x if x.dtype != object else _to_jax(x)
        for i, x in enumerate(operands)
    ]
    return function(attrs, *arrays)
