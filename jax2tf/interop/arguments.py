"""From what callers pass to a converted function, to JAX's types and TensorFlow's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

import jax
import numpy as np
import tensorflow as tf
from jax.core import ShapedArray
from jax.export import SymbolicScope

from jax2tf.backends.tensorflow.context import Tensor
from jax2tf.dims import Shape
from jax2tf.errors import InputError, InputTypeError
from jax2tf.frontend.importer import physical, physical_array
from jax2tf.frontend.specs import check_shape_text
from jax2tf.frontend.trees import Tree, plain_containers


class PolyShape(tuple[int | str | EllipsisType, ...]):
    """A shape with dynamic dimensions, spelled as a tuple: `PolyShape("b", 28, ...)`."""

    def __new__(cls, *dim_specs: int | str | EllipsisType) -> "PolyShape":
        for spec in dim_specs:
            if not (isinstance(spec, int | str) or spec is ...):
                raise InputError(f"a PolyShape holds ints, strings and ..., not {spec!r}")
        return super().__new__(cls, dim_specs)

    def __getnewargs__(self) -> tuple[object, ...]:
        return tuple(self)

    def __str__(self) -> str:
        return "(" + ", ".join("..." if spec is ... else str(spec) for spec in self) + ")"


@dataclass(frozen=True)
class ArgumentSpec:
    """What is known of an argument. None stands for an unknown size or rank."""

    shape: Shape | None
    dtype: np.dtype
    weak_type: bool = False


def spec_of(value: Tree) -> ArgumentSpec:
    """The shape and JAX dtype of a tensor, variable, spec, array or scalar."""
    if isinstance(value, jax.core.Tracer):
        raise InputTypeError(
            "a converted function was called inside a JAX transformation; "
            "call the JAX function there, or wrap the converted one in jax2tf.call_tf"
        )
    if isinstance(value, jax.ShapeDtypeStruct):
        return ArgumentSpec(value.shape, value.dtype, value.weak_type)
    if not isinstance(value, tf.Tensor | tf.TensorSpec) and hasattr(value, "__tf_tensor__"):
        shape, dtype = tf.TensorShape(value.shape), tf.as_dtype(value.dtype)  # A variable.
    else:
        shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    try:
        is_dense = not isinstance(value, tf.RaggedTensor | tf.SparseTensor)
        if is_dense and isinstance(dtype, tf.DType) and isinstance(shape, tf.TensorShape):
            canonical = jax.typeof(np.zeros((), dtype.as_numpy_dtype)).dtype
            return ArgumentSpec(None if shape.rank is None else tuple(shape), canonical)
        aval = jax.typeof(value)
    except (TypeError, ValueError, OverflowError, KeyError):
        kind = type(value).__name__ + (f" of {dtype.name}" if dtype is not None else "")
        raise InputTypeError(
            f"a converted function takes numeric tensors, variables, arrays and scalars, "
            f"not {kind}; bind other arguments beforehand, with functools.partial"
        ) from None
    return ArgumentSpec(aval.shape, aval.dtype, aval.weak_type)


def as_tensor(value: Tree, aval: ShapedArray) -> Tensor:
    """An argument as a tensor of the dtype that JAX traced it with."""
    dtype = physical(aval)[1]
    if tf.is_tensor(value) or hasattr(value, "__tf_tensor__"):
        return tf.cast(tf.convert_to_tensor(value), dtype)
    return tf.constant(np.asarray(physical_array(value, aval)).astype(dtype, copy=False))


def with_dynamic_dims(specs: Tree, shapes: Tree, constraints: Sequence[str], label: str) -> Tree:
    """JAX's specs for a tree of arguments, given a prefix tree of shapes as text."""

    def is_shape(node: object) -> bool:
        return node is None or isinstance(node, str | PolyShape)

    shapes = plain_containers(shapes)
    if isinstance(shapes, list) and isinstance(specs, tuple):
        shapes = tuple(shapes)
    texts: list[object] = []
    try:
        jax.tree.map(
            lambda text, part: texts.extend([text] * len(jax.tree.leaves(part))),
            shapes,
            specs,
            is_leaf=is_shape,
        )
    except ValueError as error:
        raise InputError(
            "polymorphic_shapes needs one entry for each positional argument, nested as that "
            f"argument is or less deeply: {str(error).splitlines()[0]}"
        ) from None
    constraints = [constraints] if isinstance(constraints, str) else list(constraints)
    for text in constraints:
        check_shape_text(text)
    try:
        scope = jax.export.SymbolicScope(constraints)
    except ValueError as error:
        raise InputError(f"cannot read polymorphic_constraints: {error}") from None
    paths, tree = jax.tree_util.tree_flatten_with_path(specs)
    leaves = [
        _symbolic_spec(spec, text, scope, label + jax.tree_util.keystr(path))
        for (path, spec), text in zip(paths, texts)
    ]
    return jax.tree.unflatten(tree, leaves)


def _symbolic_spec(
    spec: ArgumentSpec, text: object, scope: SymbolicScope, name: str
) -> jax.ShapeDtypeStruct:
    shape = spec.shape
    if text is not None:
        if not isinstance(text, str | PolyShape):
            raise InputError(f"the polymorphic shape of {name} is a string or None, not {text!r}")
        check_shape_text(str(text))
        try:
            shape = tuple(jax.export.symbolic_shape(str(text), scope=scope, like=shape))
        except (ValueError, IndexError) as error:
            raise InputError(
                f"the polymorphic shape '{text}' does not fit {name}, of shape {shape}: {error}"
            ) from None
    if shape is None or any(dim is None for dim in shape):
        raise InputError(
            f"{name} has the shape {spec.shape}, which is not fully known; name its dynamic "
            "dimensions in polymorphic_shapes, as in 'b, ...'"
        )
    if spec.shape is not None and len(shape) != len(spec.shape):
        raise InputError(
            f"the polymorphic shape '{text}' does not fit {name}, of shape {spec.shape}"
        )
    return jax.ShapeDtypeStruct(shape, spec.dtype, weak_type=spec.weak_type)
