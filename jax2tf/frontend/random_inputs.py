"""Choosing sizes for an entry's dynamic dimensions, and random inputs of those sizes."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.sizes import Sizes, axes_of, shape_at

# A size for each dynamic dimension, by name.
DimSizes = dict[str, int]
_ATTEMPTS_PER_RANGE = 200


def sizes_text(sizes: DimSizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def inner_dims(entry: Entry, prefixes: tuple[str, ...] = ("",)) -> list[Dim]:
    """The dynamic dimensions of intermediate values, from primitives with one of these prefixes."""
    found = {
        str(dim): dim
        for equation in compat.equations(entry.jaxpr)
        if equation.primitive.name.startswith(prefixes)
        for var in equation.outvars
        for dim in getattr(var.aval, "shape", ())
        if not dims.is_static(dim)
    }
    return list(found.values())


def _assignments(
    entry: Entry, rng: random.Random, *, ones_first: bool = False, fixed: DimSizes | None = None
) -> Iterator[DimSizes]:
    """Sizes that meet the constraints and leave no array empty, small ones first."""
    names = dims.variables(entry.dynamic_dims)
    all_dims = [*entry.dynamic_dims, *inner_dims(entry)]
    numbers = [int(n) for text in entry.constraints for n in re.findall(r"\d+", text)]
    hints = {size for n in numbers for size in (n, n + 1, n - 1, 2 * n, 3 * n) if size > 0}
    leading = dims.variables(shape[0] for shape in entry.input_shapes if shape)

    def allowed(sizes: DimSizes, smallest_array: int) -> bool:
        return entry.meets_constraints(sizes) and min(shape_at(all_dims, sizes)) >= smallest_array

    for smallest_array in (1, 0):
        for limit in (3, 8, 17, 40, 80, 160, 320, 1100, 5000):
            pool = [*range(limit // 2, limit + 1), *sorted(hints), *range(1, 5)]
            for attempt in range(_ATTEMPTS_PER_RANGE):
                # A large batch only costs time, so it grows last.
                small = leading if attempt < _ATTEMPTS_PER_RANGE // 2 else ()
                sizes = {n: rng.randint(1, 3) if n in small else rng.choice(pool) for n in names}
                if limit == 3:
                    sizes |= {n: rng.randint(5, 12) for n in names if n not in leading}
                sizes |= fixed or {}
                if not allowed(sizes, smallest_array):
                    continue
                for name in names if ones_first else ():
                    if allowed(sizes | {name: 1}, smallest_array):
                        sizes[name] = 1
                yield sizes


def small_sizes(entry: Entry) -> DimSizes | None:
    """The smallest valid sizes: 1 for each dimension that can be 1. None if none are found."""
    if not entry.dynamic_dims:
        return {}
    return next(_assignments(entry, random.Random(0), ones_first=True), None)


def two_sizes(entry: Entry) -> list[DimSizes]:
    """Two valid choices of sizes that differ in as many dimensions as they can; [] if none."""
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


def sizes_fitting(entry: Entry, arrays: Feeds, preferred: Sequence[DimSizes]) -> DimSizes | None:
    """Valid sizes at which some inputs have the shapes of `arrays`; None if none are found.

    The dimensions that those leave open are taken from `preferred`, if possible.
    """
    declared = {name: entry.inputs[name][0] for name in arrays}
    axes = (axis for name, x in arrays.items() for axis in axes_of(name, declared[name], x.shape))
    known = Sizes(axes, partial=True).values
    others = _assignments(entry, random.Random(0), fixed=known)
    for sizes in itertools.chain((each | known for each in preferred), others):
        fits = all(shape_at(declared[name], sizes) == x.shape for name, x in arrays.items())
        if fits and entry.meets_constraints(sizes):
            return sizes
    return None


def random_feeds(entry: Entry, sizes: DimSizes, seed: int, gentle: bool = False) -> Feeds:
    """Random values for the inputs, within their `ranges`: normal floats and small integers.

    `gentle` values lie in the domain of nearly any model: floats in (0, 1), and integers 0 or 1.
    """
    rng, feeds = np.random.default_rng(seed), {}
    for name, (declared, dtype) in entry.own_inputs.types.items():
        shape, is_integer = shape_at(declared, sizes), not dtypes.is_inexact(dtype)
        values: np.ndarray
        if not is_integer:
            values = rng.uniform(0.1, 0.9, shape) if gentle else rng.normal(size=shape)
            values = values + 1j * rng.normal(size=shape) if dtype.kind == "c" else values
        elif gentle or dtype == dtypes.BOOL or seed == 0:
            values = rng.integers(0, 2, shape)
        else:
            values = rng.integers(0, 256 if dtype == np.uint8 else 8, shape)
        if (limits := entry.ranges.get(name)) and limits.is_finite:
            values = limits.uniform(rng, shape, is_integer)
        elif limits:
            values = limits.resample_outside(np.asarray(values).real, rng, is_integer)
        feeds[name] = np.asarray(values).astype(dtype)
    return feeds
