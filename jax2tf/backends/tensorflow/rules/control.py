"""Control flow and effects."""

import string
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import tensorflow as tf
from jax.tree_util import PyTreeDef

from jax2tf.backends.tensorflow.checks import PASSED, assert_passed
from jax2tf.backends.tensorflow.compat import being_compiled
from jax2tf.backends.tensorflow.context import Context, Tensor
from jax2tf.dims import Shape
from jax2tf.frontend import notices
from jax2tf.ir import ops
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("if")
def if_(ctx: Context, predicate: Tensor) -> list[Tensor]:
    yes, no = ctx.node.regions
    # The predicate comes back too, since TensorFlow wants a result from a branch with effects only.
    spare = [] if ctx.node.outputs else [predicate]
    results = tf.cond(predicate, lambda: ctx.region(yes) + spare, lambda: ctx.region(no) + spare)
    return tf.nest.flatten(results)[: len(ctx.node.outputs)]


@rule("while")
def while_(ctx: Context, *state: Tensor) -> list[Tensor]:
    (condition, body), count = ctx.node.regions, len(state)
    shapes = [tf.TensorShape(ctx.static_shape(value.shape)) for value in ctx.node.outputs]
    spare = [] if state else [tf.constant(0)]
    results = tf.while_loop(
        lambda *values: ctx.region(condition, values[:count])[0],
        lambda *values: ctx.region(body, values[:count]) + list(values[count:]),
        [*state, *spare],
        shape_invariants=shapes + [x.shape for x in spare],
    )
    return tf.nest.flatten(results)[:count]


@rule("compiled")
def compiled(ctx: Context, *operands: Tensor) -> list[Tensor]:
    (region,) = ctx.node.regions
    return tf.function(lambda: ctx.region(region, operands), jit_compile=True, autograph=False)()


@rule("rng_uniform")
def rng_uniform(ctx: Context, low: Tensor, high: Tensor, *, shape: Shape) -> Tensor:
    return tf.random.uniform(ctx.vector(shape), low, high, dtype=low.dtype)


@rule("check")
def check(
    ctx: Context, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    """One that cannot wait for the graph's end, where it is made again."""
    ctx.awaited = assert_passed(tf.where(failed, code, PASSED), [text for _, text in messages])
    return []


@rule("debug_print")
def debug_print(
    ctx: Context,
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


@rule(ops.CALL_TF)
def original_ops(ctx: Context, *tensors: Tensor, callee: Any) -> list[Tensor]:
    # A small runtime carries some dtypes in others.
    results = callee.run(*(tf.cast(x, value.dtype) for x, value in zip(tensors, ctx.node.inputs)))
    return [tf.cast(y, ctx.dtype(value)) for y, value in zip(results, ctx.node.outputs)]
