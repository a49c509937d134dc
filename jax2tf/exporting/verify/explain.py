"""The errors for an export that is wrong or does not run: the likely cause, and the saved input."""

import collections
import itertools
import tempfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jax2tf.backends.common.interface import Backend, Sample, Samples, in_sequence
from jax2tf.errors import ExportError, Jax2TfError, VerificationError
from jax2tf.exporting import time_limits
from jax2tf.exporting.verify import compare, edge_sizes
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.interpreter import Arrays
from jax2tf.exporting.verify.reference import Reference
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, Signature
from jax2tf.frontend.importer import CALLS, called_jaxpr
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Tree

# Below this, an intermediate value may be what is left where terms cancel.
_MIN_SCALE = 1e-3
# Intermediate values are compared in batches of this many bytes, each an export of its own.
_BYTES_PER_BATCH, _MAX_BATCHES = 2**28, 8
_SIGN_AMBIGUOUS = {"eigh", "svd", "eig", "schur"}


class Mismatch(NamedTuple):
    """An output of the last of `calls` that differs from JAX's by more than its tolerance."""

    calls: Samples
    output: str
    error: compare.Difference
    tolerance: float
    runtime: str


def mismatch_error(
    mismatch: Mismatch, backend: Backend, cases: Cases, workspace: Workspace, is_quantised: bool
) -> VerificationError:
    """The error for a mismatch. Finding its cause may take further exports into `workspace`."""
    calls, output, error, tolerance, runtime = mismatch
    sample, entry = calls[-1], calls[-1].entry
    amount = "in shape, in an integer, or in where it has NaN or infinity"
    if np.isfinite(error.relative):
        amount = (
            f"by {error.relative:.2g} (tolerance {tolerance:g}, "
            f"absolute difference {error.absolute:.2g})"
        )
    text = (
        f"On {runtime}, '{output}' of {entry.name} differs from JAX's {amount}, on {sample.label}."
    )
    sizes = entry.sizes_of(sample.feeds)
    if python_branch := edge_sizes.explain_python_branch(entry, sizes):
        return VerificationError(_message(f"{text} {python_branch}", calls, suggest_ranges=False))
    if padded := [n for n, choices in backend.buckets.of(entry).items() if sizes[n] not in choices]:
        cause = (
            f"The likely cause is that padding {' and '.join(padded)} changes the answer: mask "
            "the padding in the model, or take that dimension out of buckets."
        )
        return VerificationError(_message(f"{text} {cause}", calls))

    backend.settings.progress("Looking for the first equation that diverges")
    silent = backend.for_diagnosis()

    def export_and_run(part: Entry, feeds: Feeds) -> Feeds:
        path, _ = workspace.write(silent, [part], ())
        with time_limits.runtimes(silent, path, cases.time_limit) as runtimes:
            return runtimes[runtime].run(part, silent.as_stored(part, feeds))

    cause = _first_divergence(_with_state(calls, cases), output, tolerance, export_and_run)
    advice = "If that is only rounding, raise the tolerance."
    if is_quantised:
        advice = "This is the model before it is quantised, for which the tolerance is fixed."
    return VerificationError(_message(f"{text} {cause} {advice}", calls))


def failure_to_run(error: ExportError, calls: Samples) -> ExportError:
    """The error for a runtime that has failed on the last of `calls`."""
    sample, entry = calls[-1], calls[-1].entry
    text = f"{str(error).rstrip('.')}. That was on {sample.label or entry.name}."
    if python_branch := edge_sizes.explain_python_branch(entry, entry.sizes_of(sample.feeds)):
        return VerificationError(_message(f"{text} {python_branch}", calls, suggest_ranges=False))
    kind = VerificationError if isinstance(error, VerificationError) else ExportError
    return kind(_message(text, calls))


def _message(text: str, calls: Samples, suggest_ranges: bool = True) -> str:
    parts = [text.strip()]
    if suggest_ranges and calls[-1].feeds and not calls[-1].given_by_user:
        parts.append("If real inputs are never like this one, give their `ranges`.")
    if any(call.feeds for call in calls):
        parts.append(_save_inputs(calls))
    return " ".join([*parts, "Nothing was exported."])


def _save_inputs(calls: Samples) -> str:
    """Save the calls' inputs in a new, private folder, and return how to replay them."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="jax2tf-failed-"))
        for number, call in enumerate(calls, 1):
            file = folder / f"{number:0{len(str(len(calls)))}}-{call.entry.name}.npz"
            # `np.savez` cannot take an input named "file", and does not know bfloat16.
            with zipfile.ZipFile(file, "w") as archive:
                for name, x in call.feeds.items():
                    if number > 1 and name in call.entry.state.specs:
                        continue  # An example that gives the state would start a new sequence.
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, x.astype(np.float32) if x.dtype.kind == "V" else x)
    except OSError as error:
        return f"The input could not be saved: {error}."
    if len(calls) == 1:
        return f"The input is saved; replay it with examples=[dict(np.load({str(file)!r}))]."
    return (
        f"The {len(calls)} calls that led there are saved in {folder}; to replay them, give "
        "examples from those files in order, each as dict(np.load(file))."
    )


def _with_state(calls: Samples, cases: Cases) -> Sample:
    """The last call, with the state that JAX has after the others among its feeds."""
    last = collections.deque[Feeds](maxlen=1)

    def run(entry: Entry, feeds: Feeds) -> Feeds:
        last.append(feeds)
        return cases.references[entry].run(feeds).outputs

    collections.deque(in_sequence(calls, run), maxlen=0)
    return calls[-1]._replace(feeds={name: last[0][name] for name in calls[-1].entry.inputs})


def _first_divergence(
    sample: Sample, output: str, tolerance: float, export_and_run: Callable[[Entry, Feeds], Feeds]
) -> str:
    """A sentence that names the first equation whose result differs between the export and JAX."""
    wrong = sample.expected.get(output, np.ones(1))
    min_scale = min(compare.scale(wrong) or _MIN_SCALE, _MIN_SCALE)
    try:
        for part, origins in itertools.islice(_intermediates(sample), _MAX_BATCHES):
            want = Reference(part).run(sample.feeds).outputs
            got = export_and_run(part, sample.feeds)
            for key in want:
                if (
                    compare.difference(np.asarray(got[key]), want[key], min_scale).relative
                    > tolerance
                ):
                    name, source = origins[key]
                    text = f"The first equation that diverges is {name} at {source}."
                    if name in _SIGN_AMBIGUOUS:
                        text += (
                            " Its vectors are defined up to sign and order: fix those in your code."
                        )
                    return text
    except Jax2TfError as error:
        return f"The equations could not be compared one by one: {error}"
    cause = "rounding in a fused kernel"
    if sample.entry.dynamic_dims:
        cause += (
            ", or to Python code that takes another path for a dynamic dimension than for a number"
        )
    return f"No equation diverges when each is run unfused at fixed sizes, which points to {cause}."


def _intermediates(sample: Sample) -> Iterator[tuple[Entry, dict[str, tuple[str, Source]]]]:
    """Yield entries whose outputs are the model's intermediate values, one batch after another.

    Each comes with the primitive and the source of each of its outputs.
    """
    entry = sample.entry
    jaxpr = compat.plain_arrays_only(entry.retrace(sample.feeds.values())[0])
    origins: dict[str, tuple[str, Source]] = {}
    start, end = 0, 0

    def batch(params: Tree, *inputs: jax.Array) -> Tree:
        nonlocal end
        values, held = {}, 0
        steps = enumerate(_evaluate(jaxpr, [*inputs, *entry.parameters.arrays_of(params)]))
        for index, (name, source, results) in itertools.islice(steps, start, None):
            for number, x in enumerate(results):
                values[key := f"step_{index:07}_{number:03}"] = x
                origins[key] = name, source
                held += x.size * x.dtype.itemsize
            if held > _BYTES_PER_BATCH:
                end = index + 1
                break
        return values

    while True:
        yield Entry(entry.name, Signature(batch, sample.feeds), entry.parameters), origins
        if end == start:
            return
        start = end


def _evaluate(
    jaxpr: compat.Jaxpr, args: Arrays, caller: Source | None = None
) -> Generator[tuple[str, Source, Sequence[jax.Array]], None, Arrays]:
    """Evaluate a jaxpr, yielding each primitive's name, source and results; return its outputs."""
    jaxpr = compat.closed(jaxpr)
    values = dict(zip([*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars], [*jaxpr.consts, *args]))

    def read(atoms: Sequence[Var | Literal]) -> Arrays:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        name, source = equation.primitive.name, Source.of(equation, caller)
        if name in CALLS:
            results = yield from _evaluate(called_jaxpr(equation), read(equation.invars), source)
        else:
            results = compat.bind(equation.primitive, read(equation.invars), equation.params)
            yield name, source, [x for x in results if isinstance(x, jax.Array)]
        values.update(zip(equation.outvars, results))
    return read(jaxpr.jaxpr.outvars)
