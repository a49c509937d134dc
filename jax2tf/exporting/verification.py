"""Comparing an export's answers with JAX's, and finding where they part."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.backends.interface import Sample
from jax2tf.errors import Jax2TfError, VerificationError
from jax2tf.exporting.oracle import Oracle, nearby_answers
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.importer import CALLS, physical, trace_flat
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Tree

# Below this, values count as rounding noise; above the other, as masks such as -1e9.
_SMALLEST_SCALE, LARGEST_ORDINARY = 1e-3, 1e6
_BLOCK = 2**22
_BYTES_PER_PROBE = 2**28
_MOST_PROBES = 8
# How far, as a share of the tolerance, inputs are moved in search of ties; and how many times.
_TIE_WIDTH, _TIE_PAIRS = 1 / 30, 8
_MOVES = frozenset(
    """reshape transpose squeeze broadcast_in_dim slice dynamic_slice dynamic_update_slice gather
    concatenate split stack unstack tile rev pad select_n copy stop_gradient device_put name
    sharding_constraint""".split()  # noqa: SIM905
)
# By an output of a probe, the primitive that gives it.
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


def _scale(want: np.ndarray) -> float:
    """The mean size of the finite elements, without masks unless there is nothing else."""
    sums = np.zeros((2, 2))
    for block in blocks(want) if dtypes.is_inexact(want.dtype) else ():
        size = np.abs(block[np.isfinite(block)]).astype(np.float64)
        sums += [(part.sum(), part.size) for part in (size[size < LARGEST_ORDINARY], size)]
    total, count = sums[0 if sums[0, 0] else 1]
    return max(total / max(count, 1), _SMALLEST_SCALE)


def _gaps(
    got: np.ndarray, want: np.ndarray, scale: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each difference over the size of its element plus the mean size of all, and as it stands.

    Integers, booleans, NaN and infinities are equal or infinitely far apart.
    """
    if not dtypes.is_inexact(want.dtype):
        # Runtimes with no uint32 return its bits as int32.
        equal = (got.astype(want.dtype) if want.dtype == np.uint32 else got) == want
        gap = np.where(equal, 0, np.inf)
        return gap, gap
    scale = scale or _scale(want)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    finite = np.isfinite(want) & np.isfinite(got)
    equal = (got == want) | (np.isnan(got) & np.isnan(want))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.where(finite, np.abs(got - want), np.where(equal, 0, np.inf))
    return gap / (np.where(finite, np.abs(want), 0) + scale), gap


def difference(got: np.ndarray, want: np.ndarray) -> Error:
    if got.shape != want.shape:
        return Error(np.inf, np.inf)
    scale, worst = _scale(want), Error()
    for parts in zip(blocks(got), blocks(want)):
        worst = worst.merged(Error(*(float(x.max(initial=0)) for x in _gaps(*parts, scale))))
    return worst


def with_ties_resolved(
    sample: Sample, got: Feeds, tolerance: float
) -> tuple[Feeds, dict[str, int]]:
    """JAX's answers, with close calls decided as in `got`; and how many there were, by output.

    An argmax, a comparison or a sampled token can go either way on a rounding error. A value is a
    close call only if JAX itself gives it when the inputs and weights move by that much.
    """
    expected = dict(sample.expected)
    if any(got[name].shape != x.shape for name, x in expected.items()):
        return expected, {}
    wrong = {name: _gaps(got[name], x)[0] > tolerance for name, x in expected.items()}
    counts = {name: int(mask.sum()) for name, mask in wrong.items() if mask.any()}
    for answers in nearby_answers(sample.entry, sample.feeds, tolerance * _TIE_WIDTH, _TIE_PAIRS):
        for name in counts:
            # A jump, and not a drift, which would only stretch the tolerance.
            jumped = _gaps(answers[name], sample.expected[name])[0] > tolerance
            close = wrong[name] & jumped & (_gaps(got[name], answers[name])[0] <= tolerance)
            expected[name] = np.where(close, answers[name], expected[name])
            wrong[name] = wrong[name] & ~close
        if not any(mask.any() for mask in wrong.values()):
            return expected, counts
    return sample.expected, {}


def _rounds(equation: JaxprEqn) -> bool:
    """Moving narrow weights about, or widening codes, loses nothing."""
    if equation.primitive.name == "convert_element_type":
        return physical(equation.invars[0].aval)[1].itemsize > 1
    holds_others = any("jaxpr" in name or name == "branches" for name in equation.params)
    return equation.primitive.name not in _MOVES and not holds_others


def default_tolerance(entries: Sequence[Entry]) -> float:
    """By the coarsest float type that the program computes in; sums are not in JAX's order."""
    equations = (equation for entry in entries for equation in compat.equations(entry.jaxpr))
    kinds = {
        kind
        for equation in equations
        for kind in (physical(var.aval)[1] for var in equation.outvars)
        if kind.itemsize >= 4 or _rounds(equation)
    }
    kinds |= {dtypes.FLOAT32} if not kinds & (dtypes.FLOATS | dtypes.COMPLEX) else set()
    if any(dtypes.is_float(kind) and kind.itemsize < 4 for kind in kinds):
        return 0.1 if any(kind.itemsize < 4 and kind.kind == "V" for kind in kinds) else 0.02
    return 1e-3 if kinds & {dtypes.FLOAT32, dtypes.COMPLEX64} else 1e-8


def compare(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> dict[str, Error]:
    if not set(want) <= set(got):
        raise VerificationError(f"the export returns {sorted(got)}, and JAX {sorted(want)}")
    return {name: difference(np.asarray(got[name]), np.asarray(want[name])) for name in want}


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
            inner = next(params[key] for key in CALLS[name] if key in params)
            results = yield from _steps(inner, list(operands), source)
        else:
            results = compat.bind(equation.primitive, list(operands), params)
            yield name, source, [x for x in results if isinstance(x, jax.Array)]
        values.update(zip(equation.outvars, results))
    return list(map(read, jaxpr.jaxpr.outvars))


def _probes(entry: Entry, feeds: Feeds) -> Iterator[tuple[Entry, _Origins]]:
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
                if held > _BYTES_PER_PROBE:
                    start = index + 1
                    return values
            finished = True
            return values

        yield Entry(entry.name, Signature(stretch, feeds), entry.parameters), origins


def first_divergence(sample: Sample, tolerance: float, run: Callable[[Entry, Feeds], Feeds]) -> str:
    """Name the first equation whose result differs. `run` exports an entry and runs it."""
    try:
        for _, (probe, origins) in zip(range(_MOST_PROBES), _probes(sample.entry, sample.feeds)):
            want = Oracle(probe)(sample.feeds)
            for key, error in compare(run(probe, sample.feeds), want).items():
                if error.relative > tolerance:
                    name, source = origins[key]
                    hint = (
                        " Its vectors are defined up to sign and order: fix those in your code."
                        if name in _SIGN_AMBIGUOUS
                        else ""
                    )
                    return f"The first equation that diverges is {name} at {source}.{hint}"
    except Jax2TfError as error:
        return f"The equations could not be compared one by one: {error}"
    in_python = ", or to Python code that takes another path for a free size than for a number"
    return (
        "No equation diverges when each is run unfused at fixed sizes, which points to rounding "
        f"in a fused kernel{in_python * bool(sample.entry.free_dims)}."
    )
