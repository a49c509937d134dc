"""A lowered graph as one signature of a model."""

from jax2tf import dims
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.tflite.checks import fail_if, replaced_if
from jax2tf.backends.tflite.context import ON_SIZES, Context
from jax2tf.backends.tflite.model import Signature, Tensor
from jax2tf.backends.tflite.rules.elementwise import converted
from jax2tf.frontend.sizes import Axis, Sizes, axes_of
from jax2tf.frontend.state import output_name
from jax2tf.ir.graph import Graph
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target
from jax2tf.passes.checks import gather_checks, has_checks, void


def emit(
    name: str, graph: Graph, ports: Ports, first_sizes: dict[str, int], target: Target, rules: Table
) -> Signature:
    """The graph's inputs and outputs stand in the order of the ports."""
    ctx = Context(name, target, rules)
    axes: list[Axis] = []
    for (label, (shape, dtype)), value in zip(ports.inputs.items(), graph.inputs, strict=True):
        x = Tensor(shape, dtype, value=value, name=f"{name}_{label}:0")
        ctx.subgraph.inputs.append(x)
        ctx.known[value] = converted(ctx, x, target.physical(value.dtype))
        real = [n if dims.is_static(n) else ctx.measure(x, axis) for axis, n in enumerate(shape)]
        axes += axes_of(label, shape, real)
    sizes = Sizes(axes, ON_SIZES)
    ctx.sizes.update(sizes.values)
    for condition in sizes.needed([shape for shape, _ in ports.outputs.values()]):
        fail_if(ctx, ctx.step("LOGICAL_NOT", condition.holds.tensor, shape=(1,)), condition.broken)
    subgraph = ctx.finish(_checked_outputs(ctx, graph, ports))
    for y, label in zip(subgraph.outputs, ports.outputs):
        y.name = label
    return Signature(subgraph, [*ports.inputs], [*ports.outputs], first_sizes)


def _checked_outputs(ctx: Context, graph: Graph, ports: Ports) -> list[Tensor]:
    """They are voided before a check fails: LiteRT.js only logs that, and returns them."""
    stored = [dtype for _, dtype in ports.outputs.values()]
    if not has_checks(graph):
        return [converted(ctx, y, dtype) for y, dtype in zip(ctx.run(graph), stored, strict=True)]
    *nodes, check = gather_checks(graph, numbered=False).nodes
    *results, failed = ctx.run(Graph(graph.inputs, nodes, [*graph.outputs, check.inputs[0]]))
    state, outputs = set(map(output_name, ports.inputs)), []
    ctx.node = check
    for label, value, y, dtype in zip(ports.outputs, graph.outputs, results, stored, strict=True):
        y = y if label in state else replaced_if(ctx, failed, y, void(value.dtype))
        outputs.append(converted(ctx, y, dtype))
        ctx.awaited += [] if label in state else outputs[-1:]
    ctx.run(Graph([], [check], []))
    return outputs
