"""Rules for loops, branches and checks."""

from collections.abc import Sequence

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Tensor
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("if")
def if_(ctx: OnnxEmitter, predicate: Tensor) -> list[Tensor]:
    (yes, no), captured = ctx.regions("then", "else")
    return ctx.add(
        "If", [predicate, *captured], ctx.result_tensors(), then_branch=yes, else_branch=no
    )


def _loop_body(ctx: OnnxEmitter, state: Sequence[Tensor]) -> OnnxEmitter:
    """An emitter for a Loop's body, whose inputs are the iteration, the condition and the state."""
    inner = ctx.nested("body")
    inner.subgraph.inputs = [Tensor((), dtypes.INT64), Tensor((), dtypes.BOOL)]
    inner.subgraph.inputs += [Tensor(x.shape, x.dtype) for x in state]
    return inner


@rule("while")
def while_(ctx: OnnxEmitter, *state: Tensor) -> list[Tensor]:
    """Loop has no subgraph for the condition: that is computed before it, and after each step."""
    condition, body = ctx.node.regions
    inner = _loop_body(ctx, state)
    results = inner.run(body, inner.subgraph.inputs[2:])
    step = inner.finish([*inner.run(condition, results), *results])
    inputs = [None, *ctx.run(condition, state), *state, *ctx.share_captures(inner)]
    return ctx.add("Loop", inputs, ctx.result_tensors(), body=step)


@rule("check")
def check(
    ctx: OnnxEmitter, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    first_lines = (text.strip().partition("\n")[0] for _, text in messages)
    ctx.fail_if(failed, " | ".join(first_lines))
    return []
