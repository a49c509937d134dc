"""A way for decompositions to ask for a runtime's kernel, such as `conv2d`, by name."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jax2tf.dims import Dim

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
    return kernel_p.bind(
        *map(jnp.asarray, operands),
        name=name,
        results=tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results),
        params=tuple(params.items()),
    )


def kernel(
    name: str, /, *operands: Any, shape: Sequence[Dim], dtype: Any = None, **params: object
) -> jax.Array:
    """Trace one node with one result, by default of its first operand's dtype."""
    dtype = operands[0].dtype if dtype is None else dtype
    return kernel_with_results(name, *operands, results=[(shape, dtype)], **params)[0]
