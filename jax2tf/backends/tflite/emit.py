"""A lowered graph as one signature of a model."""

from jax2tf import dims
from jax2tf.backends.interface import Ports
from jax2tf.backends.tflite.checks import failing_if
from jax2tf.backends.tflite.context import ON_SIZES, Context
from jax2tf.backends.tflite.model import Signature, Tensor
from jax2tf.backends.tflite.rules.elementwise import converted
from jax2tf.frontend.sizes import Axis, Sizes, axes_of
from jax2tf.ir.graph import Graph
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target
from jax2tf.passes.checks import gather_checks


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
        failed = ctx.step("LOGICAL_NOT", condition.holds.tensor, shape=(1,))
        ctx.subgraph.operators += failing_if(failed, condition.broken)
    outputs = ctx.run(gather_checks(graph, numbered=False))
    results = zip(outputs, ports.outputs.values(), strict=True)
    subgraph = ctx.finish([converted(ctx, y, dtype) for y, (_, dtype) in results])
    for y, label in zip(subgraph.outputs, ports.outputs):
        y.name = label
    return Signature(subgraph, [*ports.inputs], [*ports.outputs], first_sizes)
