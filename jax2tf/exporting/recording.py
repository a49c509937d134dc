"""Choosing the test cases that are stored with an export, and the limit on each one's error."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

import numpy as np

from jax2tf import dtypes
from jax2tf.backends import FORMATS
from jax2tf.backends.common import remote, stored_cases
from jax2tf.backends.common.interface import Backend, Sample, Samples, samples_of
from jax2tf.backends.common.reader import Reader
from jax2tf.backends.common.stored_cases import Call, Expected, StoredCases
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.errors import InputError, listing
from jax2tf.exporting.quantised.datasets import is_placeholder
from jax2tf.exporting.report import Report
from jax2tf.exporting.verify import compare, stored
from jax2tf.frontend.entry import Entry, ResetEntry, Signature
from jax2tf.frontend.state import RESET_SIGNATURE, output_name

# For each signature, by default. It takes more calls to fill a state.
_CALLS, _CALLS_WITH_STATE = 4, 16
# A budget holds for all examples together, so one alone may exceed it. Its limit is then this
# multiple of its error at the export, unless that would let nearly any answer pass.
_MARGIN, _LOOSEST = 1.5, 0.5
_MOST_SAMPLES_FOR_A_SPREAD = 64


def check_wanted(count: object, signatures: Mapping[str, Signature]) -> None:
    if not isinstance(count, Integral) or int(count) < 0:
        raise InputError(f"test_cases is on, off or a number of calls, not {count!r:.80}")
    if count and (bare := [n for n, x in signatures.items() if x.preprocess and not x.examples]):
        raise InputError(
            f"no inputs can be made up for the preprocessing of {listing(bare)}, so test_cases "
            "needs real ones; give examples"
        )


def choose_calls(
    count: int,
    backend: Backend,
    samples: Samples,
    stable: Samples,
    report: Report,
    tolerances: Mapping[Entry, Mapping[str, float]],
) -> list[Call]:
    """Up to `count` calls of each signature, from the samples on which JAX is `stable`."""
    state, facts = samples[0].entry.state, report.quantization
    if count is True:
        count = _CALLS_WITH_STATE if state.names else _CALLS
    served = {
        id(x): pair
        for x in (samples if state.names else stable)
        if not isinstance(x.entry, ResetEntry) and (pair := backend.as_served(x))
    }
    typical = {}
    for entry in dict.fromkeys(x.entry for x in samples):
        own = [x for x in samples_of(entry, samples) if id(x) in served]
        real = [x for x in own if x.given_by_user]
        # A quantised model is made for inputs like its examples.
        is_real = facts and real and not is_placeholder([x.feeds for x in real])
        typical[entry] = real if is_real else own
    logits = {
        (x["signature"], x["name"]) for x in (facts["outputs"] if facts else ()) if x["logits"]
    }

    def expected(entry: Entry, name: str, y: np.ndarray) -> Expected:
        if facts and (budget := facts["budget"]):
            alike = [served[id(x)][1][name] for x in typical[entry][:_MOST_SAMPLES_FOR_A_SPREAD]]
            return by_budget(y, alike, budget, is_logits=(entry.name, name) in logits)
        own = tolerances[entry].get(name) if entry.signature.postprocess is None else None
        limit = (
            report.tolerance if facts else max(tolerances[entry].values()) if own is None else own
        )
        return Expected(y, "element", float(limit or 0), compare.scale(y))

    calls, counted = [], set(map(id, stable))
    for x in _in_sequences(samples, served, count) if state.names else _varied(typical, count):
        inputs, outputs = served[id(x)]
        carried = {} if x.fresh or state.held else {n: output_name(n) for n in state.names}
        inputs = {name: inputs[name] for name in inputs if name not in carried}
        if x.fresh and state.held:
            calls.append(Call(RESET_SIGNATURE, {}, {}, {}))
        elif x.fresh:
            inputs |= state.initial
        names = [
            n for n in outputs if id(x) in counted and not (facts and n in x.entry.state_outputs)
        ]
        answers = {name: expected(x.entry, name, outputs[name]) for name in names}
        calls.append(Call(x.entry.name, inputs, carried, answers))
    return calls


def _varied(typical: Mapping[Entry, list[Sample]], count: int) -> Iterator[Sample]:
    """Of each signature's samples, those of a new shape go first."""
    for own in typical.values():
        firsts = {tuple(x.shape for x in sample.feeds.values()): sample for sample in own[::-1]}
        is_first = set(map(id, firsts.values()))
        yield from sorted(own, key=lambda sample: id(sample) not in is_first)[:count]


def _in_sequences(samples: Samples, usable: Mapping[int, object], count: int) -> Iterator[Sample]:
    """The start of each sequence of calls, while some signature has had fewer than `count`."""
    entries = {x.entry for x in samples if id(x) in usable}
    total, here, is_open = collections.Counter[Entry](), collections.Counter[Entry](), False
    for sample in samples:
        if sample.fresh:
            here.clear()
            is_open = True
        is_open &= id(sample) in usable and here[sample.entry] < count
        if is_open := is_open and any(total[entry] < count for entry in entries):
            total[sample.entry] += 1
            here[sample.entry] += 1
            yield sample


def by_budget(
    y: np.ndarray, alike: Sequence[np.ndarray], budget: float, *, is_logits: bool
) -> Expected:
    """An answer whose error counts against the spread of the answers `alike`."""
    if not dtypes.is_inexact(y.dtype):
        return Expected(y, "rms", budget, 0.0)
    masked = (np.ma.masked_invalid(x.astype(np.float64)) for x in alike)
    parts = (
        np.ma.masked_outside(x, -compare.LARGEST_ORDINARY, compare.LARGEST_ORDINARY) for x in masked
    )
    values = np.concatenate(
        [np.ma.compressed(x - x.mean(-1, keepdims=True) if is_logits else x) for x in parts]
    )
    size = compare.scale(values if values.size else y)
    spread = float(values.std()) if values.size >= 8 else 0.0
    return Expected(
        y, "logits" if is_logits else "rms", budget, spread if spread > 1e-6 * size else size
    )


def store(
    calls: Sequence[Call], reader: Reader, backend: Backend, report: Report, limit: TimeLimit
) -> None:
    """Replays the calls on the staged export, as `verify` will, and writes them there."""
    backend.settings.progress("Storing the test cases")
    path = report.path
    if not backend.missing_runtime():
        signatures = stored.as_called(reader.contents().signatures, calls)
        errors = collections.defaultdict[tuple[int, str], float](float)
        for _, place, output, error in stored.measure(reader, signatures, calls, limit):
            errors[place, output] = max(errors[place, output], error)
        for (place, output), error in errors.items():
            y = calls[place].expected.pop(output)
            # An element beyond its tolerance is one that verification has excused, as at a tie.
            needed, loosest = (error, 0) if y.measure == "element" else (_MARGIN * error, _LOOSEST)
            if needed <= max(y.limit, loosest):
                calls[place].expected[output] = y._replace(limit=max(y.limit, needed))
    compared = {call.signature for call in calls if call.expected}
    answering = (name for name, sides in report.signatures.items() if sides["outputs"])
    if lacking := [x for x in answering if x not in {*compared, RESET_SIGNATURE}]:
        report.warnings.append(
            f"no test case could be stored for {listing(lacking)}; give examples of real inputs"
        )
    if not compared:
        return
    backend.write_self_test(path, calls)
    names = remote.entries(path) if path.is_dir() else ["", *FORMATS[report.to].sidecars(path)]
    cases = StoredCases(calls, stored_cases.digests(path, names), limit)
    stored_cases.write(cases, file := stored_cases.path_for(path, is_file=path.is_file()))
    report.test_cases = str(file)
