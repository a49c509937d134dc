"""Following axes through transposes, reshapes and contractions."""

from jax2tf.ir.graph import Node, Value


def non_unit_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if size != 1]


def before_transposes(value: Value) -> tuple[Value, dict[int, int]]:
    """The value before any transposes, and any reshapes that only add or drop axes of size 1.

    The dictionary maps each non-unit axis of `value`, in order, to that source's axis.
    """
    axes = {axis: axis for axis in non_unit_axes(value)}
    while node := value.made_by("transpose", "reshape"):
        source = node.inputs[0]
        if node.op == "transpose":
            back = dict(enumerate(node.params["permutation"]))
        elif [n for n in value.shape if n != 1] == [n for n in source.shape if n != 1]:
            back = dict(zip(non_unit_axes(value), non_unit_axes(source)))
        else:
            break
        value, axes = source, {first: back[axis] for first, axis in axes.items()}
    return value, axes


def dot_axes(dot: Node) -> list[dict[int, int]]:
    """For each axis of a `dot_general`'s result: by operand (0 or 1), the axis that it is there."""
    summed, batch = dot.params["dimension_numbers"]
    return [dict(enumerate(pair)) for pair in zip(*batch)] + [
        {side: axis}
        for side, x in enumerate(dot.inputs)
        for axis in range(x.ndim)
        if axis not in (*summed[side], *batch[side])
    ]
