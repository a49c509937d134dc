"""Sizes and inputs that an entry's specs allow, for when the user gives none."""

import random
import re
from collections.abc import Iterator

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.sizes import constraints_hold

Assignment = dict[str, int]
_ATTEMPTS_PER_RANGE = 200


def sizes_text(sizes: Assignment) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def inner_dims(entry: Entry, primitives: tuple[str, ...] = ("",)) -> list[Dim]:
    """The dynamic dimensions of the results of the primitives whose names start so."""
    found = {
        str(dim): dim
        for equation in compat.equations(entry.jaxpr)
        if equation.primitive.name.startswith(primitives)
        for var in equation.outvars
        for dim in getattr(var.aval, "shape", ())
        if not dims.is_static(dim)
    }
    return list(found.values())


def _assignments(
    entry: Entry, rng: random.Random, *, ones_first: bool = False
) -> Iterator[Assignment]:
    """Sizes that meet the constraints and leave no array empty, small ones first."""
    free = entry.dynamic_dims
    names, constraints = dims.variables(free), compat.constraints_of(free[0])
    inner = inner_dims(entry)
    numbers = [int(n) for text in constraints for n in re.findall(r"\d+", text)]
    hints = {size for n in numbers for size in (n, n + 1, n - 1, 2 * n, 3 * n) if size > 0}
    leading = dims.variables(shape[0] for shape in entry.input_shapes if shape)

    def allowed(sizes: Assignment, smallest_array: int) -> bool:
        return constraints_hold(constraints, sizes) and all(
            dims.evaluate(dim, sizes) >= smallest_array for dim in (*free, *inner)
        )

    for smallest_array in (1, 0):
        for limit in (3, 8, 17, 40, 80, 160, 320, 1100, 5000):
            pool = [*range(limit // 2, limit + 1), *sorted(hints), *range(1, 5)]
            for attempt in range(_ATTEMPTS_PER_RANGE):
                # A large batch only costs time, so it grows last.
                small = leading if attempt < _ATTEMPTS_PER_RANGE // 2 else ()
                sizes = {n: rng.randint(1, 3) if n in small else rng.choice(pool) for n in names}
                if limit == 3:
                    sizes |= {n: rng.randint(5, 12) for n in names if n not in leading}
                if not allowed(sizes, smallest_array):
                    continue
                for name in names if ones_first else ():
                    if allowed(sizes | {name: 1}, smallest_array):
                        sizes[name] = 1
                yield sizes


def small_sizes(entry: Entry) -> Assignment | None:
    """Each dynamic dimension is 1, unless that breaks a constraint or leaves an array empty."""
    if not entry.dynamic_dims:
        return {}
    return next(_assignments(entry, random.Random(0), ones_first=True), None)


def two_sizes(entry: Entry) -> list[Assignment]:
    """Two choices that differ in every dynamic dimension, as far as the constraints allow."""
    if not entry.dynamic_dims:
        return [{}, {}]
    found = _assignments(entry, random.Random(0))
    if (first := next(found, None)) is None:
        return []
    best = first
    for sizes in found:
        best = max(best, sizes, key=lambda other: sum(other[n] != first[n] for n in first))
        if all(best[name] != first[name] for name in first):
            break
    return [first, best]


def random_feeds(entry: Entry, sizes: Assignment, seed: int, gentle: bool = False) -> Feeds:
    """`gentle` values lie in the domain of nearly any model: positive, and indices of 0 or 1."""
    rng, feeds = np.random.default_rng(seed), {}
    for name, (shape, dtype) in entry.own_inputs.types.items():
        size = [dims.evaluate(dim, sizes) for dim in shape]
        values: np.ndarray
        if dtypes.is_inexact(dtype):
            values = rng.uniform(0.1, 0.9, size) if gentle else rng.normal(size=size)
            values = values + 1j * rng.normal(size=size) if dtype.kind == "c" else values
        else:
            limit = (
                2
                if gentle or dtype == dtypes.BOOL or seed == 0
                else 256
                if dtype == np.uint8
                else 8
            )
            values = rng.integers(0, limit, size)
        if wanted := entry.ranges.get(name):
            whole = not dtypes.is_inexact(dtype)
            if wanted.is_finite:
                values = wanted.uniform(rng, tuple(size), whole)
            else:
                values = wanted.around(np.asarray(values).real, rng, whole)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds
