"""Control flow and effects."""

import functools
import string
import sys
from collections.abc import Iterable, Sequence
from typing import Protocol

import jax
import numpy as np
import tensorflow as tf
from jax.tree_util import PyTreeDef

from jax2tf import dtypes
from jax2tf.backends.tensorflow.checks import PASSED, assert_passed
from jax2tf.backends.tensorflow.compat import being_compiled
from jax2tf.backends.tensorflow.context import FlatFunction, RuleContext, Tensor
from jax2tf.dims import Shape
from jax2tf.frontend import notices
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def _widen_float8(x: Tensor) -> Tensor:
    """Cast float8 to float16, exactly: TensorFlow cannot pass it into a branch or a loop."""
    return tf.cast(x, tf.float16) if np.dtype(x.dtype.as_numpy_dtype) in dtypes.FLOAT8 else x


def _regions(ctx: RuleContext) -> list[FlatFunction]:
    """The node's regions as functions, which take, capture and return float8 widened."""
    used = (x for region in ctx.node.regions for x in region.operands())
    outer = [x for x in dict.fromkeys(used) if x in ctx.known]
    captured = {x: wide for x in outer if (wide := _widen_float8(ctx.known[x])) is not ctx.known[x]}

    def run(region: Graph, *arguments: Tensor) -> list[Tensor]:
        inputs = [*region.inputs, *captured]
        given = zip(inputs, [*arguments, *captured.values()], strict=True)
        narrow = [tf.cast(x, ctx.dtype(value)) for value, x in given]
        return list(
            map(_widen_float8, ctx.region(Graph(inputs, region.nodes, region.outputs), narrow))
        )

    return [functools.partial(run, region) for region in ctx.node.regions]


def _cast_results(ctx: RuleContext, results: Sequence[Tensor]) -> list[Tensor]:
    return [tf.cast(y, ctx.dtype(value)) for y, value in zip(results, ctx.node.outputs)]


@rule("if")
def if_(ctx: RuleContext, predicate: Tensor) -> list[Tensor]:
    yes, no = _regions(ctx)
    # The predicate comes back too, since TensorFlow wants a result from a branch with effects only.
    spare = [] if ctx.node.outputs else [predicate]
    results = tf.cond(predicate, lambda: yes() + spare, lambda: no() + spare)
    return _cast_results(ctx, tf.nest.flatten(results))


@rule("while")
def while_(ctx: RuleContext, *state: Tensor) -> list[Tensor]:
    (condition, body), count = _regions(ctx), len(state)
    shapes = [tf.TensorShape(ctx.static_shape(value.shape)) for value in ctx.node.outputs]
    spare = [] if state else [tf.constant(0)]
    results = tf.while_loop(
        lambda *values: condition(*values[:count])[0],
        lambda *values: body(*values[:count]) + list(values[count:]),
        [*map(_widen_float8, state), *spare],
        shape_invariants=shapes + [x.shape for x in spare],
    )
    return _cast_results(ctx, tf.nest.flatten(results))


@rule("compiled")
def compiled(ctx: RuleContext, *operands: Tensor) -> list[Tensor]:
    (region,) = ctx.node.regions
    function = tf.function(lambda: ctx.region(region, operands), jit_compile=True, autograph=False)
    return list(function())


@rule("rng_uniform")
def rng_uniform(ctx: RuleContext, low: Tensor, high: Tensor, *, shape: Shape) -> Tensor:
    return tf.random.uniform(ctx.vector(shape), low, high, dtype=low.dtype)


@rule("check")
def check(
    ctx: RuleContext, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    """Assert a check that cannot wait for the graph's end. The next node waits for it."""
    ctx.awaited = assert_passed(tf.where(failed, code, PASSED), [text for _, text in messages])
    return []


@rule("debug_print")
def debug_print(
    ctx: RuleContext,
    *operands: Tensor,
    fmt: str,
    in_tree: PyTreeDef,
    static_args: Iterable[tuple[int, object]],
    has_placeholders: bool,
    ordered: bool,
    partitioned: bool,
    np_printoptions: object,
    logging_record: object,
) -> list[Tensor]:
    if being_compiled():
        notices.warn(f"jax.debug.print at {ctx.node.source} is left out: XLA cannot print")
        return []
    leaves: list[object] = list(operands)
    for position, value in sorted(dict(static_args).items()):
        leaves.insert(position, value)
    args, kwargs = jax.tree.unflatten(in_tree, leaves)
    if not has_placeholders:
        tf.print(fmt, *args, output_stream=sys.stdout)
        return []
    pieces, unnamed, formatter = [], iter(range(len(args))), string.Formatter()
    for text, field, _, _ in formatter.parse(fmt):
        pieces.append(text)
        if field is not None:
            pieces.append(formatter.get_field(field or str(next(unnamed)), args, kwargs)[0])
    tf.print(*pieces, sep="", output_stream=sys.stdout)
    return []


class _TensorFlowCode(Protocol):
    def run(self, *tensors: Tensor) -> list[Tensor]: ...


@rule(ops.CALL_TF)
def call_tf(ctx: RuleContext, *tensors: Tensor, callee: _TensorFlowCode) -> list[Tensor]:
    # A small runtime carries some dtypes in others.
    results = callee.run(*(tf.cast(x, value.dtype) for x, value in zip(tensors, ctx.node.inputs)))
    return [tf.cast(y, ctx.dtype(value)) for y, value in zip(results, ctx.node.outputs)]
