"""The primitive by which a decomposition asks for an op of the op set, such as `conv2d`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jax2tf.dims import Dim
from jax2tf.frontend.trees import Tree

kernel_p = Primitive("jax2tf_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(
    lambda *_, name, results, params: [jax.core.ShapedArray(*result) for result in results]
)


def kernel_with_results(
    name: str,
    /,
    *operands: ArrayLike,
    results: Sequence[tuple[Sequence[Dim], DTypeLike]],
    **params: object,
) -> list[jax.Array]:
    """Trace one node called `name`; `results` holds the shape and dtype of each result."""
    types = tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    arrays = map(jnp.asarray, operands)
    return list(kernel_p.bind(*arrays, name=name, results=types, params=tuple(params.items())))


def kernel(
    name: str,
    /,
    *operands: Tree,
    shape: Sequence[Dim],
    dtype: DTypeLike | None = None,
    **params: object,
) -> jax.Array:
    """Trace one node with one result, by default of its first operand's dtype."""
    dtype = operands[0].dtype if dtype is None else dtype
    return kernel_with_results(name, *operands, results=[(shape, dtype)], **params)[0]
