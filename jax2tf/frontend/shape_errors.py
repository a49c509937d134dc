"""When a model fails on an input's shape, finding the shape that it would take."""

import itertools
import math
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction

import jax

from jax2tf import dims
from jax2tf.dims import Shape
from jax2tf.frontend.trees import Tree, in_order_of, path_name

_MOST_ATTEMPTS, _MOST_SIZES = 48, 12
_USUAL_CHANNELS = (3, 1, 4, 2)
_ABOUT_SHAPES = re.compile(r"shape|dim|rank|feature|channel|size", re.IGNORECASE)
# A shape, and a remark on how it differs.
_Guess = tuple[Shape, str]


def sizes_in(error: Exception) -> list[int]:
    """The numbers in a complaint about shapes; none for any other error."""
    text, kind = str(error)[:1000], type(error).__name__
    if isinstance(error, AssertionError):  # It may have no message, and no number.
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
        text = " ".join([text, *lines[-1:], "1"])
    elif re.search("Tracer|Concretization|Inconclusive", kind) or not _ABOUT_SHAPES.search(text):
        return []
    return [int(number) for number in re.findall(r"(?<![\w.])\d{1,12}\b", text)]


def blame(
    inputs: Mapping[str, Tree], sizes: Iterable[int], fits: Callable[[dict[str, Tree]], bool]
) -> str | None:
    """Names the input that makes the model fit once it has another shape, and that shape.

    `sizes` are those of the complaint. If no guess fits, it names the inputs that have one of them.
    """
    sizes = list(sizes)
    if cause := fitting_shape(inputs, sizes, fits):
        return cause
    suspects = [
        f"'{path_name(path, '_')}' is declared as {dims.spec_text(x.shape, x.dtype)}"
        for path, x in jax.tree.leaves_with_path(dict(inputs))
        if any(dims.is_static(n) and n > 1 and n in sizes for n in x.shape)
    ]
    return f"the model fails where the input {' and '.join(suspects)}" if suspects else None


def fitting_shape(
    inputs: Mapping[str, Tree], sizes: Iterable[int], fits: Callable[[dict[str, Tree]], bool]
) -> str | None:
    """As `blame`, but only where a shape that fits is found."""
    # 1 comes last, since it broadcasts and so may fit for no good reason.
    sizes = sorted([n for n in dict.fromkeys(sizes) if n][:_MOST_SIZES], key=lambda n: n == 1)
    if not sizes:
        return None
    named, structure = jax.tree.flatten_with_path(dict(inputs))
    leaves = [leaf for _, leaf in named]
    choices = [[(i, *other) for other in _others(x.shape, sizes)] for i, x in enumerate(leaves)]
    by_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*choices)))
    for place, shape, remark in itertools.islice(by_turns, _MOST_ATTEMPTS):
        given = leaves[place]
        changed = [*leaves[:place], jax.ShapeDtypeStruct(shape, given.dtype), *leaves[place + 1 :]]
        if fits(in_order_of(dict(inputs), jax.tree.unflatten(structure, changed))):
            return (
                f"the input '{path_name(named[place][0], '_')}' is declared as "
                f"{dims.spec_text(given.shape, given.dtype)}, which does not fit the model; "
                f"it takes {dims.spec_text(shape, given.dtype)}{remark}"
            )
    return None


def _others(shape: Shape, sizes: list[int]) -> Iterator[_Guess]:
    seen = {str(tuple(shape))}
    for other, remark in _guesses(tuple(shape), sizes):
        if str(other) not in seen:
            seen.add(str(other))
            yield other, remark


def _guesses(shape: Shape, sizes: list[int]) -> Iterator[_Guess]:
    """The likeliest first."""

    def resized(axis: int, choices: Iterable[int]) -> Iterator[_Guess]:
        return (((*shape[:axis], n, *shape[axis + 1 :]), "") for n in choices)

    if len(shape) >= 3:
        last, first = ", with the channels last", ", with the channels first"
        yield (shape[0], *shape[2:], shape[1]), last
        yield (shape[0], shape[-1], *shape[1:-1]), first
        few = [n for n in sizes if n in _USUAL_CHANNELS]
        if _is_few(shape[1]) and not _is_few(shape[-1]) and shape[-1] in sizes:
            yield from (((shape[0], *shape[2:], n), last) for n in few)
        if _is_few(shape[-1]) and not _is_few(shape[1]) and shape[1] in sizes:
            yield from (((shape[0], n, *shape[1:-1]), first) for n in few)
    axes = [*reversed(range(len(shape)))]
    fixed = {axis: int(shape[axis]) for axis in axes if dims.is_static(shape[axis])}
    # The size that the model complains of is an axis's own, or a multiple, as after a flatten.
    for axis in (axis for axis in fixed if fixed[axis] in sizes):
        yield from resized(axis, sizes)
    ratios = [Fraction(m, n) for n in sizes for m in sizes if n != m]
    for axis, size in fixed.items():
        if fixed.get(axis - 1) == size:  # A square image of another size.
            squares = (x for x in (size * size * ratio for ratio in ratios) if x.denominator == 1)
            sides = (math.isqrt(int(x)) for x in squares if math.isqrt(int(x)) ** 2 == x)
            yield from (((*shape[: axis - 1], n, n, *shape[axis + 1 :]), "") for n in sides)
        multiples = [n for n in sizes if size and n % size == 0]
        yield from resized(
            axis, (size * m // n for n in multiples for m in sizes if size * m % n == 0)
        )
    for choices in (sizes, _USUAL_CHANNELS):
        for axis in (axis for axis in axes if axis or axis in fixed):
            yield from resized(axis, choices)
    if shape:
        yield (1, *shape), ", with an axis for the batch"
        yield from (((*shape, n), ", with an axis for the channels") for n in (1, 3))


def _is_few(size: object) -> bool:
    return isinstance(size, int) and size in _USUAL_CHANNELS
