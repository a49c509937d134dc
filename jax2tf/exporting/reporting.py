"""Making the `Report` from what the steps of an export found."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jax2tf import dims, dtypes
from jax2tf.backends.common import stored_cases
from jax2tf.backends.common.destination import Destination, size_on_disk
from jax2tf.backends.common.interface import Backend, Samples, Written, samples_of
from jax2tf.backends.common.reader import Port, SignaturePorts
from jax2tf.exporting.report import Report, loading_code
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.result import Verification
from jax2tf.exporting.verify.samples import has_nan
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.state import output_name


def describe(
    to: str, backend: Backend, entries: Sequence[Entry], path: Path, written: Written
) -> Report:
    """Returns the report of an export as it is written, without the results of verification."""
    missing, about = backend.missing_runtime(), backend.settings.about
    return Report(
        path,
        to,
        size_on_disk(path.parent),
        {e.name: _specs(backend, e) | written.processed.get(e.name, {}) for e in entries},
        written.op_counts,
        verified=not missing,
        verification=missing or "",
        jit_compile=written.jit_compile,
        timings=written.timings,
        warnings=written.warnings,
        state=_state_specs(backend, entries[0]),
        limits=written.limits,
        limits_basis=written.limits_basis,
        min_runtime=written.min_runtime,
        description=about.description,
        input_descriptions=dict(about.input_descriptions),
        labels={name: list(labels) for name, labels in about.labels.items()},
    )


def put_in_place(
    report: Report, destination: Destination, shapes: Mapping[str, tuple[int, ...]] | None = None
) -> None:
    """Moves the staged export to its destination, and records where it is and how to load it.

    `shapes` are some that the first signature's inputs may have.
    """
    form, sidecars = destination.form, destination.form.sidecars(report.path)
    (name, specs), *_ = report.signatures.items()
    inputs, outputs = ({n: Port.parse(x[n]) for n in x} for x in specs.values())
    inputs = {n: x._replace(allowed_shape=(shapes or {}).get(n)) for n, x in inputs.items()}
    for code in report.quantization["codes"] if report.quantization else ():
        # An input comes before an output of the same name.
        sides = (x for x in (inputs, outputs) if code["name"] in x and not x[code["name"]].scale)
        if code["signature"] == name and (side := next(sides, None)):
            scaled = side[code["name"]]._replace(scale=code["scale"], zero_point=code["zero_point"])
            side[code["name"]] = scaled
    report.path = path = destination.put(report.path)
    first = {name: SignaturePorts(inputs, outputs)}
    report.code = loading_code(form.read(path), path, sidecars, first, report.state)
    if report.test_cases:
        report.test_cases = str(stored_cases.path_for(path, is_file=destination.is_file))


def smallest_shapes(cases: Cases) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs in the first signature's smallest sample."""
    entry = cases.entries[0]
    samples = samples_of(entry, cases.samples)
    given = [x.feeds if entry.signature.preprocess is None else x.raw or {} for x in samples]
    feeds = min(filter(None, given), key=lambda x: sum(y.size for y in x.values()), default={})
    return {name: x.shape for name, x in feeds.items()}


def _specs(backend: Backend, entry: Entry) -> dict[str, dict[str, str]]:
    sides = backend.ports(entry)._asdict().items()
    return {side: {n: dims.spec_text(*x) for n, x in ports.items()} for side, ports in sides}


def _state_specs(backend: Backend, entry: Entry) -> dict[str, dict[str, str]]:
    inputs = backend.ports(entry, with_state=True).inputs
    return {
        name: {"spec": dims.spec_text(*inputs[name])}
        | ({} if entry.state.held else {"input": name, "output": output_name(name)})
        for name in entry.state.names
    }


def add_errors(report: Report, verification: Verification, tolerance: float) -> None:
    """Records how far a float export is from JAX."""
    report.tolerance, report.verification = tolerance, verification.summary()
    report.max_error, report.max_abs_error = verification.largest_error()


def add_caveats(
    report: Report, backend: Backend, cases: Cases, verification: Verification | None
) -> None:
    """Records what the export changes, and what verification did not reach."""
    found = [x for e in cases.entries for x in _warnings(backend, e, samples_of(e, cases.samples))]
    if verification:
        found += verification.warnings
        report.gaps = verification.gaps()
        if reason := verification.why_not_verified():
            report.verified, report.max_error, report.max_abs_error = False, None, None
            report.verification = reason
    # A quantised export's own warnings come first, since they say what would make it smaller.
    report.warnings = report.warnings + found if report.quantization else found + report.warnings


def _warnings(backend: Backend, entry: Entry, samples: Samples) -> Iterator[str]:
    ports = backend.ports(entry)
    wanted = [("input", n, entry.declared_dtypes[n], x[1]) for n, x in ports.inputs.items()]
    wanted += [("output", n, entry.outputs[n][1], y[1]) for n, y in ports.outputs.items()]
    for side, name, dtype, stored in wanted:
        computed = entry.inputs[name][1] if side == "input" else dtype
        if dtype != stored:
            way_out = "; exact_dtypes=True keeps it"
            reason = way_out if dtype in backend.exact else ", which this format lacks"
            yield f"{side} {name} travels as {stored} and not as {dtype}{reason}"
        elif dtype != computed and dtypes.is_inexact(dtype):
            yield f"input {name} is {dtype}, and is rounded to {computed} as jax_enable_x64 is off"
    for key, name in entry.renamed_outputs.items():
        yield f"the output {key!r} of {entry.name} is named {name}, as a signature needs"
    if all(has_nan(sample.expected) for sample in samples):
        yield f"JAX's answers for {entry.name} hold NaN, which verifies little; give examples"
    if entry.signature.preprocess is not None and all(sample.raw is None for sample in samples):
        yield f"the preprocessing of {entry.name} was not run; give examples of its inputs"
