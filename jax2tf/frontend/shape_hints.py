"""Suggesting an input shape that a model accepts, by tracing it on likely ones."""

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

_MAX_ATTEMPTS, _MAX_SIZES = 48, 12
_USUAL_CHANNELS = (3, 1, 4, 2)
_ABOUT_SHAPES = re.compile(r"shape|dim|rank|feature|channel|size", re.IGNORECASE)
# A shape, and a remark on how it differs.
_Guess = tuple[Shape, str]
# Whether the model traces on these abstract inputs.
Traces = Callable[[dict[str, Tree]], bool]


def sizes_in(error: Exception) -> list[int]:
    """The numbers in an error's message if it is about shapes, else []."""
    text, kind = str(error)[:1000], type(error).__name__
    if isinstance(error, AssertionError):  # It may have no message, and no number.
        lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
        text = " ".join([text, *lines[-1:], "1"])
    elif re.search("Tracer|Concretization|Inconclusive", kind) or not _ABOUT_SHAPES.search(text):
        return []
    return [int(number) for number in re.findall(r"(?<![\w.])\d{1,12}\b", text)]


def suggest_shape(inputs: Mapping[str, Tree], sizes: Iterable[int], traces: Traces) -> str | None:
    """A sentence that names an input and a shape for it with which the model traces, or None.

    The guesses are built from `sizes`, the numbers in the model's error.
    """
    # 1 comes last, since it broadcasts and so may fit for no good reason.
    sizes = sorted([n for n in dict.fromkeys(sizes) if n][:_MAX_SIZES], key=lambda n: n == 1)
    if not sizes:
        return None
    named, structure = jax.tree.flatten_with_path(dict(inputs))
    leaves = [leaf for _, leaf in named]
    choices = [
        [(i, *other) for other in _distinct_guesses(x.shape, sizes)] for i, x in enumerate(leaves)
    ]
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*choices)))
    for index, shape, remark in itertools.islice(interleaved, _MAX_ATTEMPTS):
        given = leaves[index]
        changed = [*leaves[:index], jax.ShapeDtypeStruct(shape, given.dtype), *leaves[index + 1 :]]
        if traces(in_order_of(dict(inputs), jax.tree.unflatten(structure, changed))):
            return (
                f"the input '{path_name(named[index][0], '_')}' is declared as "
                f"{dims.spec_text(given.shape, given.dtype)}, which does not fit the model; "
                f"it takes {dims.spec_text(shape, given.dtype)}{remark}"
            )
    return None


def _distinct_guesses(shape: Shape, sizes: list[int]) -> Iterator[_Guess]:
    seen = {str(tuple(shape))}
    for other, remark in _guesses(tuple(shape), sizes):
        if str(other) not in seen:
            seen.add(str(other))
            yield other, remark


def _guesses(shape: Shape, sizes: list[int]) -> Iterator[_Guess]:
    """Yield shapes that the user may have meant, the likeliest first."""

    def resized(axis: int, choices: Iterable[int]) -> Iterator[_Guess]:
        return (((*shape[:axis], n, *shape[axis + 1 :]), "") for n in choices)

    if len(shape) >= 3:
        last, first = ", with the channels last", ", with the channels first"
        yield (shape[0], *shape[2:], shape[1]), last
        yield (shape[0], shape[-1], *shape[1:-1]), first
        channels = [n for n in sizes if n in _USUAL_CHANNELS]
        if _is_channel_count(shape[1]) and not _is_channel_count(shape[-1]) and shape[-1] in sizes:
            yield from (((shape[0], *shape[2:], n), last) for n in channels)
        if _is_channel_count(shape[-1]) and not _is_channel_count(shape[1]) and shape[1] in sizes:
            yield from (((shape[0], n, *shape[1:-1]), first) for n in channels)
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


def _is_channel_count(size: object) -> bool:
    return isinstance(size, int) and size in _USUAL_CHANNELS
