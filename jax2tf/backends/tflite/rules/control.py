"""Loops, branches and checks."""

from collections.abc import Sequence

from jax2tf.backends.tflite.checks import fail_if
from jax2tf.backends.tflite.context import Context
from jax2tf.backends.tflite.model import Tensor
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def _share_captures(*regions: Context) -> list[Tensor]:
    """Gives the regions the same further inputs, and returns the tensors to pass for those."""
    outer = list(dict.fromkeys(x for region in regions for x in region.captured))
    for region in regions:
        region.subgraph.inputs += map(region.capture, outer)
    return outer


@rule("if")
def if_(ctx: Context, predicate: Tensor) -> list[Tensor]:
    assert ctx.node is not None
    (yes, first), (no, second) = map(ctx.region, ("then", "else"), ctx.node.regions)
    # Copies may need sizes, so they are made before the inputs are settled.
    branches = {"thenSubgraphIndex": yes.finish(first), "elseSubgraphIndex": no.finish(second)}
    return ctx.add("IF", [predicate, *_share_captures(yes, no)], ctx.result_tensors(), **branches)


@rule("while")
def while_(ctx: Context, *state: Tensor) -> list[Tensor]:
    """LiteRT updates the state in order, so a value that changes places is copied first."""
    assert ctx.node is not None
    (condition, goes_on), (body, results) = map(ctx.region, ("condition", "body"), ctx.node.regions)
    regions = {
        "condSubgraphIndex": condition.finish(goes_on),
        "bodySubgraphIndex": body.finish(results, in_place=True),
    }
    captured = _share_captures(condition, body)
    body.subgraph.outputs += body.subgraph.inputs[len(state) :]
    outputs = ctx.result_tensors() + [Tensor(x.shape, x.dtype) for x in captured]
    return ctx.add("WHILE", [*state, *captured], outputs, **regions)[: len(state)]


@rule("check")
def check(
    ctx: Context, failed: Tensor, code: Tensor, *, messages: Sequence[tuple[int, str]]
) -> list[Tensor]:
    lines = (text.strip().partition("\n")[0] for _, text in messages)
    fail_if(ctx, failed, " | ".join(lines), ctx.awaited)
    return []
