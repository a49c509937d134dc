"""Sizes at which a model may behave otherwise: 1, and those that its Python code asks about."""

import bisect
from collections.abc import Callable, Iterator, Sequence

from jax2tf import dims
from jax2tf.frontend.compat_dims import Comparison
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.random_inputs import Assignment, inner_dims

_SMALL, _LARGEST = 64, 2**31


def _gap(comparison: Comparison, sizes: Assignment) -> int:
    return dims.evaluate(comparison.left, sizes) - dims.evaluate(comparison.right, sizes)


def _holds(comparison: Comparison, sizes: Assignment) -> bool:
    names = dims.variables([comparison.left, comparison.right])
    return set(names) <= set(sizes) and _gap(comparison, sizes) == 0


def holding(entry: Entry, sizes: Assignment) -> list[Comparison]:
    """The comparisons that were false in the trace, and are true at these sizes."""
    return [comparison for comparison in entry.comparisons if _holds(comparison, sizes)]


def _is_legal(entry: Entry, sizes: Assignment) -> bool:
    is_allowed = entry.meets_constraints(sizes)
    return is_allowed and all(dims.evaluate(dim, sizes) >= 1 for dim in entry.dynamic_dims)


def _solutions(comparison: Comparison, base: Assignment) -> Iterator[Assignment]:
    """Candidates. They differ from `base` in few dimensions, so that the others still matter."""
    names = [n for n in dims.variables([comparison.left, comparison.right]) if n in base]
    for start in (base, base | dict.fromkeys(names, 1), dict.fromkeys(base, 1)):
        for name in names:
            yield from (start | {name: size} for size in range(2, _SMALL))
            yield start | {name: 1}
            for sign in (1, -1):

                def gap(
                    size: int, at: Assignment = start, name: str = name, sign: int = sign
                ) -> int:
                    return sign * _gap(comparison, at | {name: size})

                yield start | {name: 1 + bisect.bisect_left(range(1, _LARGEST), 0, key=gap)}


def compared_sizes(
    entry: Entry, tried: Sequence[Assignment], is_small: Callable[[Assignment], bool]
) -> list[Assignment]:
    """Further sizes, small if possible, so that each of the trace's comparisons is true at some."""
    found: list[Assignment] = []
    for comparison in entry.comparisons:
        if any(_holds(comparison, sizes) for sizes in found):
            continue
        # Where another dimension is 1, both paths may happen to agree.
        names = dims.variables([comparison.left, comparison.right])
        base = max(tried, key=lambda sizes: sum(n > 1 for n in sizes.values()))
        others = [name for name in base if name not in names and base[name] > 1]
        if any(_holds(comparison, x) and all(x[n] > 1 for n in others) for x in tried):
            continue
        legal = [
            x for x in _solutions(comparison, base) if _holds(comparison, x) and _is_legal(entry, x)
        ]
        found += [next(filter(is_small, legal), legal[0])] if legal else []
    return found


def with_ones(entry: Entry, tried: Sequence[Assignment]) -> Assignment | None:
    """Sizes at which the dimensions that were never 1 are so, as far as windows still fit."""
    sizes, inner = dict(tried[0]), inner_dims(entry)
    windowed = inner_dims(entry, ("conv_general_dilated", "reduce_window", "select_and"))
    pending = [name for name in sizes if all(other[name] != 1 for other in tried)]
    # Together too, since a constraint may tie them.
    for names in (pending, *([name] for name in pending)):
        smaller = sizes | dict.fromkeys(names, 1)
        least = [*((dim, 0) for dim in inner), *((dim, 1) for dim in windowed)]
        if _is_legal(entry, smaller) and all(dims.evaluate(d, smaller) >= n for d, n in least):
            sizes = smaller
    return None if sizes == tried[0] else sizes


def leaves_an_array_empty(entry: Entry, sizes: Assignment) -> bool:
    return any(dims.evaluate(dim, sizes) < 1 for dim in inner_dims(entry))
