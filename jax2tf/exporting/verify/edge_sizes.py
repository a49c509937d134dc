"""Sizes at which a model may behave differently: 1, and those that its Python code compares with.

While JAX traces, `t == 64` is false for a dynamic `t`, so the graph holds only one path of the
Python code. The entry has recorded such comparisons, and here sizes are found that make them true.
"""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence

import jax

from jax2tf import dims
from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.compat_dims import Comparison
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.random_inputs import DimSizes, inner_dims, sizes_text
from jax2tf.frontend.sizes import shape_at

# Sizes below the first are all tried, and those up to the second are found by bisection.
_SMALL, _LARGEST = 64, 2**31


def true_comparisons(entry: Entry, sizes: DimSizes) -> list[Comparison]:
    """The comparisons that were false in the trace, and are true at these sizes."""
    return [comparison for comparison in entry.comparisons if _is_true(comparison, sizes)]


def compared_sizes(
    entry: Entry, tried: Sequence[DimSizes], is_small: Callable[[DimSizes], bool]
) -> list[DimSizes]:
    """Sizes to add to those `tried`, small if possible, so that each comparison is true at some."""
    found: list[DimSizes] = []
    base = max(tried, key=lambda sizes: sum(n > 1 for n in sizes.values()))
    for comparison in entry.comparisons:
        # Where another dimension is 1, both paths may happen to agree.
        others = [name for name in base if name not in _names(comparison) and base[name] > 1]
        telling = [sizes for sizes in tried if all(sizes[name] > 1 for name in others)]
        if any(_is_true(comparison, sizes) for sizes in found + telling):
            continue
        solutions = (x for x in _candidates(comparison, base) if _is_true(comparison, x))
        if valid := [sizes for sizes in solutions if _is_valid(entry, sizes)]:
            found.append(next(filter(is_small, valid), valid[0]))
    return found


def sizes_of_one(entry: Entry, tried: Sequence[DimSizes]) -> DimSizes | None:
    """Sizes with 1 for each dimension not yet tried at 1, as far as windows fit, or None."""
    windowed = inner_dims(entry, ("conv_general_dilated", "reduce_window", "select_and"))
    minimums = [*((dim, 0) for dim in inner_dims(entry)), *((dim, 1) for dim in windowed)]
    sizes = tried[0]
    pending = [name for name in sizes if all(other[name] != 1 for other in tried)]
    # All together first, since a constraint may tie them.
    for names in (pending, *([name] for name in pending)):
        smaller = sizes | dict.fromkeys(names, 1)
        if _is_valid(entry, smaller) and all(dims.evaluate(d, smaller) >= n for d, n in minimums):
            sizes = smaller
    return None if sizes == tried[0] else sizes


def leaves_an_array_empty(entry: Entry, sizes: DimSizes) -> bool:
    return any(size < 1 for size in shape_at(inner_dims(entry), sizes))


def explain_python_branch(entry: Entry, sizes: DimSizes) -> str | None:
    """If Python takes another path at these sizes than in the trace, say so and what to do."""
    if not (found := true_comparisons(entry, sizes)):
        return None
    compared = " and ".join(f"{x.left} with {x.right} at {x.source}" for x in found[:3])
    name = _names(found[0])[0]
    return (
        f"The model's Python code compares {compared}. A dynamic dimension counts as unequal, so "
        "the graph holds only that path, and Python takes another one at this size. Branch with "
        f"jnp.where or lax.cond on jnp.asarray({name}), give {name} a fixed size in each "
        "signature, or add a constraint that rules this size out, such as "
        f"'{name} >= {sizes[name] + 1}'."
    )


def check_by_tracing(entry: Entry, sizes: DimSizes) -> str:
    """For sizes that cannot be run, raise if the primitives differ from those at the next size.

    Otherwise return a warning, since the two paths may still differ in a constant.
    """
    comparison = true_comparisons(entry, sizes)[0]
    name = _names(comparison)[0]
    usual = _primitives(entry, sizes | {name: sizes[name] + 1})
    if usual is not None and _primitives(entry, sizes) != usual:
        raise InputError(
            f"{entry.name} could not be verified with {sizes_text(sizes)}, and does other "
            f"operations there. {explain_python_branch(entry, sizes)} If both paths give one "
            "answer, give examples of that size."
        )
    return (
        f"the Python code at {comparison.source} compares {comparison.left} with "
        f"{comparison.right}, and the export was not run where they are equal; give examples with "
        f"{sizes_text(sizes)}"
    )


def _primitives(entry: Entry, sizes: DimSizes) -> list[str] | None:
    """The names of the primitives that the entry traces to at these sizes; None if it raises."""
    inputs = [jax.ShapeDtypeStruct(shape_at(s, sizes), dtype) for s, dtype in entry.inputs.values()]
    try:
        jaxpr, _ = entry.retrace(inputs)
    except Exception:  # A model may object to a size in any way.
        return None
    return [equation.primitive.name for equation in compat.equations(jaxpr)]


def _names(comparison: Comparison) -> list[str]:
    return dims.variables([comparison.left, comparison.right])


def _left_minus_right(comparison: Comparison, sizes: DimSizes) -> int:
    left, right = shape_at([comparison.left, comparison.right], sizes)
    return left - right


def _is_true(comparison: Comparison, sizes: DimSizes) -> bool:
    return set(_names(comparison)) <= set(sizes) and _left_minus_right(comparison, sizes) == 0


def _is_valid(entry: Entry, sizes: DimSizes) -> bool:
    return entry.meets_constraints(sizes) and min(shape_at(entry.dynamic_dims, sizes)) >= 1


def _candidates(comparison: Comparison, base: DimSizes) -> Iterator[DimSizes]:
    """Yield sizes that may make it true. They stay near `base`, so that other dimensions matter."""

    def signed_gap(start: DimSizes, name: str, sign: int, size: int) -> int:
        return sign * _left_minus_right(comparison, start | {name: size})

    names = [name for name in _names(comparison) if name in base]
    for start in (base, base | dict.fromkeys(names, 1), dict.fromkeys(base, 1)):
        for name in names:
            yield from (start | {name: size} for size in (*range(2, _SMALL), 1))
            for sign in (1, -1):
                gap = functools.partial(signed_gap, start, name, sign)
                yield start | {name: 1 + bisect.bisect_left(range(1, _LARGEST), 0, key=gap)}
