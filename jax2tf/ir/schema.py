"""How an op is declared: roles of operands, types of parameters, and a check of shapes.

The functions that take a node are those checks, and say whether its shapes are consistent.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args, get_origin

import numpy as np
from jax.export import is_symbolic_dim

from jax2tf.dims import Dim, Shape
from jax2tf.ir.graph import Node, Param, Value

# From the shapes of a node's operands, and its parameters by name, to the shape of each result.
InferShape = Callable[..., Sequence[Dim]]


class Role(enum.Enum):
    """What an operand or a result holds, which decides its dtype."""

    # Of the dtype that the op computes in.
    DATA = enum.auto()
    INDEX = enum.auto()
    PREDICATE = enum.auto()
    # Of any dtype.
    OTHER = enum.auto()


class AnyDim:
    """As a parameter's type: an int, or a dynamic dimension."""


@dataclass(frozen=True)
class Schema:
    """The declaration of one op."""

    # None stands for any number, of any dtype.
    operands: Sequence[Role] | None
    results: Sequence[Role] | None
    params: Mapping[str, object] = field(default_factory=dict)
    optional: Mapping[str, object] = field(default_factory=dict)
    # Whether the shapes of operands, results and regions agree.
    fits: Callable[[Node], bool] = lambda node: True
    regions: int = 0
    # Whether the one operand may be repeated.
    variadic: bool = False
    # Whether a runtime has it for some dtypes only, to which others are widened.
    typed: bool = True


def is_of_type(value: Param, kind: Param) -> bool:
    """Whether a parameter has a type: a class, `AnyDim`, a literal, union, sequence or tuple."""
    origin: object = get_origin(kind)
    arguments = get_args(kind)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin in (Sequence, tuple):
        if not isinstance(value, tuple | list):
            return False
        kinds = arguments * len(value) if origin is Sequence else arguments
        return len(kinds) == len(value) and all(map(is_of_type, value, kinds))
    if origin is not None:
        return any(is_of_type(value, each) for each in arguments)
    if kind in (int, AnyDim):
        return isinstance(value, int | np.integer) or (kind is AnyDim and is_symbolic_dim(value))
    return isinstance(value, kind)


def same(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether shapes agree. Only static sizes are compared: a dynamic one has many spellings."""
    return len(a) == len(b) and all(
        x == y or is_symbolic_dim(x) or is_symbolic_dim(y) for x, y in zip(a, b)
    )


def infers(infer: InferShape) -> Callable[[Node], bool]:
    """A shape check that compares the results with what `infer` computes."""

    def fits(node: Node) -> bool:
        shape = infer(*(x.shape for x in node.inputs), **node.params)
        return all(same(shape, y.shape) for y in node.outputs)

    return fits


def broadcasts_to(shape: Shape, result: Shape) -> bool:
    return not shape or (
        len(shape) == len(result) and all(n == 1 or same([n], [m]) for n, m in zip(shape, result))
    )


def broadcasts(node: Node) -> bool:
    shape, operands = node.output.shape, [x.shape for x in node.inputs if x.shape]
    reached = [any(x[axis] != 1 for x in operands) or n == 1 for axis, n in enumerate(shape)]
    return all(broadcasts_to(x, shape) for x in operands) and all(reached)


def keeps_shape(node: Node) -> bool:
    return same(node.inputs[0].shape, node.output.shape)


def keeps_size(node: Node) -> bool:
    return same([math.prod(node.inputs[0].shape)], [math.prod(node.output.shape)])


def keeps_all_but_last_axis(node: Node) -> bool:
    return all(same(node.inputs[0].shape[:-1], y.shape[:-1]) for y in node.outputs)


def per_channel(node: Node) -> bool:
    return keeps_shape(node) and all(same(x.shape, node.output.shape[-1:]) for x in node.inputs[1:])


def matmul(node: Node) -> bool:
    (*stack, rows, inner), (*other, summed, columns) = (
        (*x.shape[:-2], *x.shape[-2:][:: -1 if node.params[flag] else 1])
        for x, flag in zip(node.inputs, ("transpose_a", "transpose_b"))
    )
    fitting = same((*stack, inner), (*other, summed))
    return fitting and same((*stack, rows, columns), node.output.shape)


def attention(node: Node) -> bool:
    q, k, v, bias, mask = (x.shape for x in node.inputs)
    return (
        len(q) == len(k) == len(v) == 4
        and same((q[0], q[3], *k[:3], q[1] % k[1]), (k[0], k[3], *v[:3], 0))
        and all(broadcasts_to(x, (*q[:3], k[2])) for x in (bias, mask))
        and same((*q[:3], v[3]), node.output.shape)
    )


def cached_attention(node: Node) -> bool:
    q, k, _, bias, mask, span = (x.shape for x in node.inputs)
    keys, values = node.params["k_view"], node.params["v_view"]
    return (
        (q[0], q[0], q[3], span) == (keys.heads, values.heads, keys.features, (2,))
        and all(broadcasts_to(x, (*q[:3], k[keys.axis])) for x in (bias, mask))
        and node.output.shape == (*q[:3], values.features)
    )


def recurrent(node: Node) -> bool:
    (x, weights, state_weights, *_, state), (stacked, *final) = node.inputs, node.outputs
    gates = weights.shape[1]
    return (
        same((*weights.shape, *state_weights.shape), (x.shape[2], gates, state.shape[1], gates))
        and same(stacked.shape, (*x.shape[:2], state.shape[1]))
        and all(same(y.shape, stacked.shape[1:]) for y in (state, *final))
    )


def windowed(node: Node) -> bool:
    """A convolution or a pooling: images that keep their batch, with a stride for each axis."""
    rank = len(node.params["strides"]) + 2
    ranks = {x.ndim for x in node.inputs + node.outputs}
    return ranks == {rank} and same(node.inputs[0].shape[:1], node.output.shape[:1])


def writes_rows(node: Node) -> bool:
    table, rows, updates = (x.shape for x in node.inputs)
    return keeps_shape(node) and len(rows) == 1 and same((*rows, *table[1:]), updates)


def concatenation(node: Node) -> bool:
    return _is_cut_into(node.output.shape, [x.shape for x in node.inputs], node.params["dimension"])


def split(node: Node) -> bool:
    return _is_cut_into(node.inputs[0].shape, [y.shape for y in node.outputs], node.params["axis"])


def _is_cut_into(whole: Shape, parts: Sequence[Shape], axis: int) -> bool:
    total = sum(part[axis] for part in parts)
    return all(same((*part[:axis], total, *part[axis + 1 :]), whole) for part in parts)


def _alike(*sides: Sequence[Value]) -> bool:
    return len(set(map(len, sides))) == 1 and all(
        same(x.shape, first.shape) and x.dtype == first.dtype
        for first, *others in zip(*sides)
        for x in others
    )


def branch(node: Node) -> bool:
    takes_nothing = not node.inputs[0].shape and not any(region.inputs for region in node.regions)
    return takes_nothing and _alike(node.outputs, *(region.outputs for region in node.regions))


def while_loop(node: Node) -> bool:
    condition, body = node.regions
    decides = [(x.shape, x.dtype) for x in condition.outputs] == [((), np.dtype(bool))]
    return decides and _alike(
        node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs
    )


def scan(node: Node) -> bool:
    (body,), carried = node.regions, node.params["num_carry"]
    sides = node.inputs, node.outputs, body.inputs, body.outputs
    stacks = zip(
        node.inputs[carried:] + node.outputs[carried:],
        body.inputs[carried:] + body.outputs[carried:],
        strict=True,
    )
    return _alike(*(side[:carried] for side in sides)) and all(
        same(whole.shape, (node.params["length"], *row.shape)) for whole, row in stacks
    )
