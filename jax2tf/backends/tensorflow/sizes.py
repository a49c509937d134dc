"""Reading the dynamic dimensions off the input tensors, and checking those when the graph runs."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from jax2tf.backends.tensorflow.checks import require
from jax2tf.backends.tensorflow.context import ON_TENSORS, DimValues, Tensor
from jax2tf.dims import Shape
from jax2tf.frontend.sizes import Sizes, axes_of

# From the inputs and the dynamic dimensions, to the outputs.
Run = Callable[[Sequence[Tensor], DimValues], list[Tensor]]


def sizes_of(names: Sequence[str], shapes: Sequence[Shape], tensors: Sequence[Tensor]) -> Sizes:
    """Solve for the dynamic dimensions. Tensors beyond those that have `names` are ignored."""

    def actual_shape(tensor: Tensor, rank: int) -> list[int | Tensor]:
        known = [None] * rank if tensor.shape.rank is None else tensor.shape.as_list()
        shape = tf.shape(tensor) if None in known else known
        return [shape[axis] if size is None else size for axis, size in enumerate(known)]

    inputs = zip(names, shapes, tensors)
    axes = [
        axis
        for name, shape, x in inputs
        for axis in axes_of(name, shape, actual_shape(x, len(shape)))
    ]
    return Sizes(axes, ON_TENSORS)


def run_checked(
    names: Sequence[str], shapes: Sequence[Shape], tensors: Sequence[Tensor], run: Run
) -> list[Tensor]:
    """Call `run(tensors, dynamic dimensions)` so that it computes only on inputs that fit."""
    sizes = sizes_of(names, shapes, tensors)
    checks = [
        require(
            tf.rank(x) == len(shape),
            f"{name} is declared with rank {len(shape)}, but it has",
            tf.rank(x),
        )
        for name, shape, x in zip(names, shapes, tensors)
        if x.shape.rank is None
    ]
    checks += [require(each.holds, each.message, each.size) for each in sizes.check()]
    return run_after(checks, tensors, sizes.values, run)


def run_after(
    checks: Sequence[tf.Operation], tensors: Sequence[Tensor], values: DimValues, run: Run
) -> list[Tensor]:
    """Call `run(tensors, values)` so that its inputs and its results wait for `checks`."""
    if not checks:
        return run(tensors, values)
    with tf.control_dependencies(checks):
        values = {k: n if isinstance(n, int) else tf.identity(n) for k, n in values.items()}
        tensors = [x if x.shape.is_fully_defined() else tf.identity(x) for x in tensors]
    results = run(tensors, values)
    with tf.control_dependencies(checks):
        return [tf.identity(result) for result in results]
