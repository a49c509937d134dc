"""Comparing an export's answers with JAX's, and finding where they part."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample, Samples
from jax2tf.errors import Jax2TfError, VerificationError
from jax2tf.exporting.oracle import Oracle
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.importer import CALLS, called_jaxpr, trace_flat
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Tree

# Above this, values count as masks such as -1e9.
LARGEST_ORDINARY = 1e6
# Below this, an intermediate value may be what is left where terms cancel.
_SMALLEST_STEP = 1e-3
_BLOCK = 2**22
_BYTES_PER_STRETCH = 2**28
_MOST_STRETCHES = 8
_LARGEST_UNGUARDED = 2.0**100
# By an output of a part, the primitive that gives it.
_Origins = dict[str, tuple[str, Source]]
_SIGN_AMBIGUOUS = {"eigh", "svd", "eig", "schur"}


class Error(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0

    def merged(self, other: "Error") -> "Error":
        return Error(*map(max, self, other))


def blocks(x: np.ndarray) -> list[np.ndarray]:
    """Comparing in float64 takes ten times an array's memory, so it goes piece by piece."""
    return np.array_split(np.ravel(x), 1 + x.size // _BLOCK)


def scale(want: np.ndarray) -> float:
    """The mean size of the finite elements, without masks unless there is nothing else."""
    sums = np.zeros((2, 2))
    for block in blocks(want) if dtypes.is_inexact(want.dtype) else ():
        size = np.abs(block[np.isfinite(block)]).astype(np.float64)
        sums += [(part.sum(), part.size) for part in (size[size < LARGEST_ORDINARY], size)]
    total, count = sums[0 if sums[0, 0] else 1]
    return max(float(total / max(count, 1)), _underflow(want.dtype))


def input_scale(sample: Sample) -> float:
    return max(map(scale, sample.feeds.values()), default=0.0)


def _underflow(dtype: np.dtype) -> float:
    """Below this, digits are lost to the type's range, and runtimes flush to 0 as they like."""
    if not dtypes.is_inexact(dtype):
        return 0.0
    tiny = float(ml_dtypes.finfo(dtype).tiny)
    return tiny * 2**20 if tiny < 1e-30 else tiny


def gaps(
    got: np.ndarray, want: np.ndarray, unit: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each difference over the size of its element plus the mean size of all, and as it stands.

    Integers, booleans, NaN and infinities are equal or infinitely far apart.
    """
    if not dtypes.is_inexact(want.dtype):
        # Runtimes with no uint32 return its bits as int32.
        equal = (got.astype(want.dtype) if want.dtype == np.uint32 else got) == want
        gap = np.where(equal, 0, np.inf)
        return gap, gap
    unit = unit or scale(want)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    finite = np.isfinite(want) & np.isfinite(got)
    equal = (got == want) | (np.isnan(got) & np.isnan(want))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.where(finite, np.abs(got - want), np.where(equal, 0, np.inf))
    return gap / (np.where(finite, np.abs(want), 0) + unit), gap


def difference(got: np.ndarray, want: np.ndarray, least_scale: float = 0.0) -> Error:
    if got.shape != want.shape:
        return Error(np.inf, np.inf)
    unit, worst = max(scale(want), least_scale), Error()
    for parts in zip(blocks(got), blocks(want)):
        worst = worst.merged(Error(*(float(x.max(initial=0)) for x in gaps(*parts, unit))))
    return worst


def with_nan_accepted(calls: Samples, got: Feeds) -> Feeds:
    """The guard on fast kernels may answer an input that is not finite, or nearly so, with NaN."""
    floats = (x for call in calls for x in call.feeds.values() if dtypes.is_inexact(x.dtype))
    if all(float(np.abs(x).max(initial=0)) < _LARGEST_UNGUARDED for x in floats):
        return got
    got = dict(got)
    for name, want in calls[-1].expected.items():
        if dtypes.is_inexact(want.dtype) and name in got and got[name].shape == want.shape:
            got[name] = np.where(np.isnan(got[name]), want.astype(got[name].dtype), got[name])
    return got


def compare(
    got: Feeds, want: Feeds, least_scales: Mapping[str, float] = MappingProxyType({})
) -> dict[str, Error]:
    if not set(want) <= set(got):
        raise VerificationError(f"the export returns {sorted(got)}, and JAX {sorted(want)}")
    return {
        name: difference(np.asarray(got[name]), np.asarray(want[name]), least_scales.get(name, 0.0))
        for name in want
    }


def mismatch(sample: Sample, output: str, error: Error, limit: float, where: str) -> str:
    amount = (
        f"by {error.relative:.2g} (tolerance {limit:g}, absolute difference {error.absolute:.2g})"
        if np.isfinite(error.relative)
        else "in shape, in an integer, or in where it has NaN or infinity"
    )
    what = f"'{output}' of {sample.entry.name}"
    return f"{where}, {what} differs from JAX's {amount}, on {sample.label}."


def _steps(
    jaxpr: compat.Jaxpr, args: Sequence[ArrayLike], caller: Source | None = None
) -> Generator[tuple[str, Source, list[jax.Array]], None, Sequence[ArrayLike]]:
    """Evaluate a jaxpr, yielding each primitive's name, source and results; return its outputs."""
    jaxpr = compat.closed(jaxpr)
    values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args]))

    def read(atom: Var | Literal) -> ArrayLike:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        source = Source.of(equation, caller)
        operands = map(read, equation.invars)
        if name in CALLS:
            inner = called_jaxpr(equation)
            results = yield from _steps(inner, list(operands), source)
        else:
            results = compat.bind(equation.primitive, list(operands), params)
            yield name, source, [x for x in results if isinstance(x, jax.Array)]
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.jaxpr.outvars))


def _stretches(entry: Entry, feeds: Feeds) -> Iterator[tuple[Entry, _Origins]]:
    """The model again, returning one stretch of its intermediate values after another."""
    jaxpr, _ = trace_flat(entry.call, [[*feeds.values()], entry.parameters.arrays])
    jaxpr = compat.plain_arrays_only(jaxpr)
    start, finished = 0, False
    while not finished:
        origins: _Origins = {}

        def stretch(
            params: Tree, *inputs: jax.Array, first: int = start, origins: _Origins = origins
        ) -> Tree:
            nonlocal start, finished
            arrays, values, held = entry.parameters.arrays_of(params), {}, 0
            for index, (name, source, results) in enumerate(_steps(jaxpr, [*inputs, *arrays])):
                for number, x in enumerate(results if index >= first else ()):
                    values[key := f"step_{index:07}_{number:03}"] = x
                    origins[key] = name, source
                    held += x.size * x.dtype.itemsize
                if held > _BYTES_PER_STRETCH:
                    start = index + 1
                    return values
            finished = True
            return values

        yield Entry(entry.name, Signature(stretch, feeds), entry.parameters), origins


def first_divergence(
    sample: Sample, output: str, tolerance: float, run: Callable[[Entry, Feeds], Feeds]
) -> str:
    """Name the first equation whose result differs. `run` exports an entry and runs it."""
    wrong = sample.expected.get(output, np.ones(1))
    least = min(scale(wrong) or _SMALLEST_STEP, _SMALLEST_STEP)
    try:
        for _, (part, origins) in zip(
            range(_MOST_STRETCHES), _stretches(sample.entry, sample.feeds)
        ):
            want, got = Oracle(part)(sample.feeds), run(part, sample.feeds)
            for key in want:
                if difference(np.asarray(got[key]), want[key], least).relative > tolerance:
                    name, source = origins[key]
                    hint = (
                        " Its vectors are defined up to sign and order: fix those in your code."
                        if name in _SIGN_AMBIGUOUS
                        else ""
                    )
                    return f"The first equation that diverges is {name} at {source}.{hint}"
    except Jax2TfError as error:
        return f"The equations could not be compared one by one: {error}"
    in_python = (
        ", or to Python code that takes another path for a dynamic dimension than for a number"
    )
    return (
        "No equation diverges when each is run unfused at fixed sizes, which points to rounding "
        f"in a fused kernel{in_python * bool(sample.entry.dynamic_dims)}."
    )
