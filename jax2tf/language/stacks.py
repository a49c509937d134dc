"""Splitting a leaf that stacks the caches of several layers, so that each is updated in place."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax2tf.frontend.importer import import_jaxpr
from jax2tf.language.cache_roles import CacheRoles
from jax2tf.language.step import Step
from jax2tf.passes.cache_blocks import SMALLEST_CACHE
from jax2tf.passes.stacked_caches import stacked_axes


def stack_shapes(step: Step, roles: CacheRoles) -> dict[int, tuple[int, ...]]:
    """For each leaf that is kept, the sizes of the leading axes on which it is split, if any."""
    shapes = [x.shape for x in step.initial]
    found: dict[int, tuple[int, ...]] = dict.fromkeys(roles.kept, ())
    if roles.context < SMALLEST_CACHE:
        return found
    arguments = step.initial, step.parameters.arrays, np.zeros((1, 1), np.int32), np.int32(0)
    jaxpr = jax.make_jaxpr(lambda cache, weights, *rest: step(weights, cache, *rest))(*arguments)
    stacked = stacked_axes(import_jaxpr(jaxpr))
    for i in roles.plain:
        for axis, size in enumerate(shapes[i][: min(roles.rows[i].axis, len(shapes[i]) - 2)]):
            if axis in stacked[i]:
                found[i] = shapes[i][: axis + 1]
            elif size != 1:
                break
    return found


def joined(parts: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """The parts, which are in row-major order, stacked on leading axes of this shape."""
    for size in reversed(shape):
        parts = [jnp.stack(parts[i : i + size]) for i in range(0, len(parts), size)]
    return parts[0]
