"""Making the `Report` from what the steps of an export found."""

from collections.abc import Sequence
from pathlib import Path

from jax2tf import dims
from jax2tf.backends.common.destination import size_on_disk
from jax2tf.backends.common.interface import Backend, Written, samples_of
from jax2tf.exporting import sample_warnings
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Script
from jax2tf.exporting.verifier import Verifier
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.state import output_name


def describe(
    to: str, backend: Backend, entries: Sequence[Entry], path: Path, written: Written
) -> Report:
    """Returns the report of an export as it is written, without the results of verification."""
    missing = backend.missing_runtime()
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
    )


def _specs(backend: Backend, entry: Entry) -> dict[str, dict[str, str]]:
    sides = backend.ports(entry)._asdict().items()
    return {side: {n: dims.spec_text(*x) for n, x in ports.items()} for side, ports in sides}


def _state_specs(backend: Backend, entry: Entry) -> dict[str, dict[str, str]]:
    inputs = backend.ports(entry, with_state=True).inputs
    return {
        name: {"spec": dims.spec_text(*inputs[name])}
        | ({} if entry.state.held else {"input": name, "output": output_name(name)})
        for name in entry.state.initial
    }


def add_errors(report: Report, verifier: Verifier, tolerance: float) -> None:
    """Records how far a float export is from JAX."""
    report.tolerance, report.verification = tolerance, verifier.summary()
    report.max_error, report.max_abs_error = verifier.worst()


def add_caveats(
    report: Report,
    backend: Backend,
    entries: Sequence[Entry],
    script: Script,
    verifier: Verifier | None,
) -> None:
    """Records what the export changes, and what verification did not reach."""
    samples = script.samples
    found = [x for e in entries for x in sample_warnings.about(backend, e, samples_of(e, samples))]
    if verifier:
        found += script.warnings + verifier.warnings
        report.gaps = verifier.gaps()
        if reason := verifier.unverified():
            report.verified, report.max_error, report.max_abs_error = False, None, None
            report.verification = reason
    report.warnings[:0] = found
