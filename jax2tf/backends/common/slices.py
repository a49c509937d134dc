"""The operands of Slice and StridedSlice, which several runtimes define alike.

An axis that is sliced to its dynamic end is written without that size, which then need not be
computed at run time.
"""

from collections.abc import Sequence

from jax2tf import dims
from jax2tf.dims import Dim
from jax2tf.ir.graph import Node


def slice_sizes(node: Node) -> list[Dim]:
    """The size of each axis of a `slice` node's result, or -1 for "up to the end"."""
    return [
        -1 if is_open and not dims.is_static(size) else size
        for is_open, size in zip(_open_ended(node), node.output.shape)
    ]


def limits_and_end_mask(node: Node) -> tuple[list[Dim], int]:
    """The limits of a strided `slice` node, and a bit for each axis whose limit is ignored."""
    open_ended = _open_ended(node)
    limits = [0 if is_open else n for is_open, n in zip(open_ended, node.params["limit_indices"])]
    return limits, sum(is_open << axis for axis, is_open in enumerate(open_ended))


def _open_ended(node: Node) -> Sequence[bool]:
    limits, shape = node.params["limit_indices"], node.inputs[0].shape
    return [limit == size and not dims.is_static(size) for limit, size in zip(limits, shape)]
