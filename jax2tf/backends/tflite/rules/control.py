"""Rules for loops, branches and checks."""

from collections.abc import Sequence

from jax2tf.backends.common.subgraph import Tensor
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("if")
def if_(ctx: LiteRtEmitter, predicate: Tensor) -> list[Tensor]:
    (yes, no), captured = ctx.regions("then", "else")
    inputs, outputs = [predicate, *captured], ctx.result_tensors()
    return ctx.add("IF", inputs, outputs, thenSubgraphIndex=yes, elseSubgraphIndex=no)


@rule("while")
def while_(ctx: LiteRtEmitter, *state: Tensor) -> list[Tensor]:
    """WHILE has no other operands than its state, so captured tensors pass through the body."""
    (condition, body), captured = ctx.regions("condition", "body")
    body.outputs += body.inputs[len(state) :]
    results = ctx.result_tensors()
    outputs = results + [Tensor(x.shape, x.dtype) for x in captured]
    inputs = [*state, *captured]
    ctx.add("WHILE", inputs, outputs, condSubgraphIndex=condition, bodySubgraphIndex=body)
    return results


@rule("check")
def check(
    ctx: LiteRtEmitter, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    first_lines = (text.strip().partition("\n")[0] for _, text in messages)
    ctx.fail_if(failed, " | ".join(first_lines))
    return []
