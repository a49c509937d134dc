"""Storing bfloat16 weights in float16 without loss, for runtimes that lack bfloat16.

Nearly every large bfloat16 array has a few numbers below 2^-17, of which float16 would drop bits.
So it is stored times a power of two, and one multiplication beside each use undoes that.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Value
from jax2tf.quantise import rounding
from jax2tf.quantise.weights import Multiplications, Use, Weight

_FLOAT16 = np.finfo(np.float16)
# A layer's input is divided by the scale, and has to stay far from float32's smallest numbers.
LARGEST_SCALE = 2.0**24
# They read a part of their first operand, which is less to multiply than all of it.
_LOOKUPS = frozenset({"take", "take_rows", "slice", "slice_at"})
# On a constant they cost nothing, or come before such a lookup or a layer.
_VIEWS = frozenset({"cast", "reshape", "transpose"})


def exact_scale(array: np.ndarray, most: float) -> float | None:
    """The smallest power of two, from 1 to `most`, times which float16 holds every number."""
    scale, largest = 1.0, max(-float(array.min()), float(array.max()))
    if not math.isfinite(largest):
        return None
    matrix, limit = array.reshape(len(array), -1), float(_FLOAT16.max)
    for rows in rounding.row_chunks(matrix):
        lost = matrix[rows].astype(np.float32)
        while lost.size:
            if scale > most or largest * scale > limit:
                return None
            lost = lost[(lost * scale).astype(np.float16) != lost * scale]
            scale *= 2 if lost.size else 1
    return scale


def scale_weights(graphs: Iterable[Graph], scales: Iterable[tuple[Weight, float]]) -> list[Value]:
    """Scale the weights and undo that at each use, in place; return the scaled constants."""
    regions = [region for graph in graphs for region in graph.regions()]
    results = {y for region in regions for y in region.outputs}
    readers: defaultdict[Value, list[Use]] = defaultdict(list)
    for node in (node for region in regions for node in region.nodes):
        for place, x in enumerate(node.inputs):
            readers[x].append(Use(node, place))
    edits = Multiplications()

    def undo(use: Use, scale: float) -> None:
        node = use.node
        if node.op in _VIEWS and node.output not in results:
            for reader in readers[node.output]:
                undo(reader, scale)
        elif node.op in _LOOKUPS and use.place == 0:
            edits.after(node, 1 / scale)
        else:
            # A layer keeps its weights constant, and its bias and activation fused.
            is_layer = node.op in ops.LINEAR_OPS and use.place == 1
            edits.before(Use(node, 0) if is_layer else use, 1 / scale)

    constants = []
    for weight, scale in scales:
        if scale != 1:
            weight.replace(weight.array * weight.array.dtype.type(scale))
        constants += [use.value for use in weight.uses]
        for use in weight.uses if scale != 1 else ():
            undo(use, scale)
    edits.insert(regions)
    return constants
