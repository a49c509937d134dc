"""Finding the matmuls with which `jax.image.resize` interpolates along one axis of an image.

As dense layers they would each need a transpose before and after. A target that lists `resample`
multiplies along that axis in place.
"""

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.passes.fold import evaluate_expression

FUSE_RESIZE = Rewrites()
_MOST_STEPS = 100
# In elements.
_LARGEST_FOLDED = 2**17


def _interpolates(matrix: Value, summed: int) -> bool:
    """Whether a matrix is computed from positions alone, or holds weights that add up to 1."""
    if matrix.const is not None:
        return bool(np.allclose(matrix.const.sum(summed), 1))
    pending = [matrix]
    for value in pending:
        if not value.node or value.node.regions or len(pending) > _MOST_STEPS:
            return False
        pending += [x for x in value.node.inputs if x.const is None and x not in pending]
    return any(value.made_by("iota") for value in pending)


def _folded(b: Builder, matrix: Value) -> Value:
    """The matrix as a constant, unless that would add much to the file."""
    is_small = dims.static_size(matrix.shape) <= _LARGEST_FOLDED
    results = evaluate_expression(matrix.node, {}) if matrix.node and is_small else None
    return b.constant(results[0]) if results else matrix


@FUSE_RESIZE.on("dot_general")
def fuse_resample(b: Builder, node: Node) -> Value | None:
    """dot(image, interpolation matrix) -> transpose(resample(image, matrix))."""
    summed, (batch, _) = node.params["dimension_numbers"]
    if batch or len(summed[0]) != 1 or any(x.dtype != dtypes.FLOAT32 for x in node.inputs):
        return None
    for side in (0, 1):
        image, matrix = node.inputs[side], node.inputs[1 - side]
        (axis,), (row,) = summed[side], summed[1 - side]
        is_image = image.ndim == 4 and node.output.dtype == image.dtype
        if not is_image or matrix.ndim != 2 or not _interpolates(matrix, row):
            continue
        matrix = b.transpose(_folded(b, matrix), (row, 1 - row))
        others = [each for each in range(image.ndim) if each != axis]
        shape = (*image.shape[:axis], matrix.shape[1], *image.shape[axis + 1 :])
        resampled = b.op("resample", image, matrix, shape=shape, axis=axis)
        return b.transpose(resampled, [axis, *others] if side else [*others, axis])
    return None
