"""Control flow and effects."""

import string
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf.dims import Shape
from jax2tf.ir.graph import Value
from jax2tf.registry import rule
from jax2tf.rules.checks import being_compiled
from jax2tf.rules.context import Context, Tensor


@rule("if")
def if_(ctx: Context, predicate: Tensor) -> list[Tensor]:
    yes, no = ctx.node.regions
    # The predicate comes back too, since TensorFlow wants a result from a branch with effects only.
    spare = [] if ctx.node.outputs else [predicate]
    results = tf.cond(predicate, lambda: ctx.region(yes) + spare, lambda: ctx.region(no) + spare)
    return tf.nest.flatten(results)[: len(ctx.node.outputs)]


def _origin(value: Value) -> Value:
    """Looks through ops with one live operand, any of which a converter might find needless."""
    while value.node and len(live := [x for x in value.node.inputs if x.const is None]) == 1:
        value = live[0]
    return value


def _copy(x: Tensor) -> Tensor:
    return tf.gather(tf.stack([x, x]), [1])[0]


@rule("while")
def while_(ctx: Context, *state: Tensor) -> list[Tensor]:
    (condition, body), count = ctx.node.regions, len(state)

    def step(values: Sequence[Tensor]) -> list[Tensor]:
        results = ctx.region(body, values)
        if "While:overwriting" in ctx.target.ops:
            # LiteRT updates the state in order, so a value passed on to a later place is lost.
            for place, value in enumerate(body.outputs):
                if _origin(value) in body.inputs[:place]:
                    results[place] = _copy(results[place])
        return results

    shapes = [tf.TensorShape(ctx.static_shape(value.shape)) for value in ctx.node.outputs]
    spare = [] if state else [tf.constant(0)]
    results = tf.while_loop(
        lambda *values: ctx.region(condition, values[:count])[0],
        lambda *values: step(values[:count]) + list(values[count:]),
        [*state, *spare],
        shape_invariants=shapes + [x.shape for x in spare],
    )
    return tf.nest.flatten(results)[:count]


@rule("compiled")
def compiled(ctx: Context, *operands: Tensor) -> list[Tensor]:
    (region,) = ctx.node.regions
    return tf.function(lambda: ctx.region(region, operands), jit_compile=True, autograph=False)()


@rule("rng_uniform", needs="RandomUniform")
def rng_uniform(ctx: Context, low: Tensor, high: Tensor, *, shape: Shape) -> Tensor:
    return tf.random.uniform(ctx.vector(shape), low, high, dtype=low.dtype)


@rule("debug_print")
def debug_print(
    ctx: Context,
    *operands: Tensor,
    fmt: str,
    in_tree: Any,
    static_args: Any,
    has_placeholders: bool,
    ordered: bool,
    partitioned: bool,
    np_printoptions: Any,
    logging_record: Any,
) -> list[Tensor]:
    if "PrintV2" not in ctx.target.ops or being_compiled():
        warnings.warn(
            f"jax.debug.print at {ctx.node.source} is left out: "
            "only TensorFlow itself can print, and only outside jit_compile",
            stacklevel=1,
        )
        return []
    leaves: list[Any] = list(operands)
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
