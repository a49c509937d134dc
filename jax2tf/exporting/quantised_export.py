"""Writing the quantised export, once the same model has been verified in floats."""

import shutil
from collections.abc import Sequence

from jax2tf.backends.common.interface import Backend
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.exporting import reporting
from jax2tf.exporting.quantised import Quantising
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Script
from jax2tf.exporting.verifier import Verifier, labels
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry


def write_quantised(
    in_floats: Report,
    backend: Backend,
    entries: Sequence[Entry],
    script: Script,
    verifier: Verifier | None,
    workspace: Workspace,
    tolerance: float | None,
    float_tolerance: float,
) -> Report:
    """Deletes the export in floats, writes the quantised one, and returns the report of that."""
    recipe = backend.settings.quantize
    assert recipe and isinstance(backend, QuantisingBackend)
    shutil.rmtree(in_floats.path.parent)
    stable = verifier.counted(script.samples) if verifier else script.samples
    work = Quantising(
        backend, recipe, entries, script.samples, stable, tolerance, float_tolerance / 2
    )
    written, runtimes = work.write(path := workspace.new_path(), script.time_limit)
    report = reporting.describe(in_floats.to, backend, entries, path, written)
    report.quantization = work.summary(in_floats.size_bytes)
    for entry in entries:
        work.retyped(entry, report.signatures[entry.name])
    if report.verified:
        report.verification = f"on {' and '.join(runtimes)} against JAX, with {labels(work.judged)}"
        report.max_error, report.max_abs_error = work.tally.worst
        report.tolerance = work.budget if tolerance is None else tolerance
        report.max_error = work.tally.error() if tolerance is None else report.max_error
    return report
