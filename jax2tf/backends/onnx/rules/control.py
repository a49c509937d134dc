"""Rules for loops, branches and checks."""

from collections.abc import Sequence

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Attribute, Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.dims import Dim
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


@rule("scan")
def scan(
    ctx: OnnxEmitter, *operands: Tensor, length: Dim, reverse: bool, num_carry: int
) -> list[Tensor]:
    (body,), captured = ctx.regions("body")
    sequences, results = len(operands) - num_carry, ctx.result_tensors()
    backward: dict[str, Attribute] = {
        f"scan_{side}_directions": (1,) * count
        for side, count in (("input", sequences), ("output", len(results) - num_carry))
        if reverse and count
    }
    inputs = [*operands, *captured]
    return ctx.add("Scan", inputs, results, body=body, num_scan_inputs=sequences, **backward)


@rule("scan", when=lambda node, _: len(node.inputs) == node.params["num_carry"])
def counted_loop(
    ctx: OnnxEmitter, *state: Tensor, length: Dim, reverse: bool, num_carry: int
) -> list[Tensor]:
    """Scan needs a sequence, so a scan over none is a Loop with a trip count."""
    inner = _loop_body(ctx, state)
    _, goes_on, *old = inner.subgraph.inputs
    step = inner.finish([goes_on, *inner.run(ctx.node.regions[0], old)])
    inputs = [ctx.scalar(length), constant(True), *state, *ctx.share_captures(inner)]
    results = ctx.add("Loop", inputs, ctx.result_tensors(), body=step)
    for place, y in enumerate(results[num_carry:] if reverse else (), num_carry):
        results[place] = ctx.apply("rev", y, shape=y.shape, dtype=y.dtype, dimensions=(0,))
    return results


@rule("check")
def check(
    ctx: OnnxEmitter, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    first_lines = (text.strip().partition("\n")[0] for _, text in messages)
    ctx.fail_if(failed, " | ".join(first_lines))
    return []
