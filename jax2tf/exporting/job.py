"""Writing an export into a workspace, and holding it against JAX."""

import dataclasses
import gc
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

from jax2tf import dims
from jax2tf.backends import Format
from jax2tf.backends.common import destination
from jax2tf.backends.common.interface import (
    Backend,
    QuantisingBackend,
    Samples,
    Written,
    samples_of,
)
from jax2tf.exporting import memory, sample_warnings, time_limits, verification
from jax2tf.exporting.quantised import Quantising
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Script, with_state
from jax2tf.exporting.tolerances import Tolerances, default_tolerances
from jax2tf.exporting.verifier import Verifier, labels
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.quantise.recipe import Recipe

_WORTH_A_COLLECTION = 2**24


class Job:
    def __init__(
        self, form: Format, backend: Backend, entries: Sequence[Entry], script: Script, folder: Path
    ) -> None:
        self.form, self.backend, self.entries = form, backend, entries
        self.script, self.cases = script, script.samples
        self._defaults = default_tolerances(entries)
        self._folders = (folder / str(number) for number in itertools.count())

    def run(self, tolerance: float | None) -> Report:
        """The report's path lies in the workspace."""
        backend, recipe = self.backend, self.backend.settings.quantize
        limit = None if tolerance is None else float(tolerance)
        limits = self._defaults
        if limit is not None and not recipe:
            limits = {entry: dict.fromkeys(entry.outputs, limit) for entry in self.entries}
        if recipe:
            assert isinstance(backend, QuantisingBackend)
            report, verifier = self._quantised(backend, recipe, limit, limits)
        else:
            report = self._report(*self._write(backend, self.entries, self.cases))
            verifier = self._verified(backend, report.path, limits)
            if verifier:
                report.tolerance, report.verification = _loosest(limits), verifier.summary()
                report.max_error, report.max_abs_error = verifier.worst()
        found = [
            x
            for e in self.entries
            for x in sample_warnings.about(backend, e, samples_of(e, self.cases))
        ]
        if verifier:
            found += self.script.warnings + verifier.warnings
            report.gaps = verifier.gaps()
            if reason := verifier.unverified():
                report.verified, report.max_error, report.max_abs_error = False, None, None
                report.verification = reason
        report.warnings = list(dict.fromkeys(found + report.warnings))
        return report

    def _report(self, path: Path, written: Written) -> Report:
        missing = self.backend.missing_runtime()
        return Report(
            path,
            self.form.name,
            destination.size_on_disk(path),
            {e.name: self._describe(e) | written.processed.get(e.name, {}) for e in self.entries},
            written.op_counts,
            verified=not missing,
            verification=missing or "",
            jit_compile=written.jit_compile,
            timings=written.timings,
            warnings=written.warnings,
            state=self._describe_state(),
            limits=written.limits,
        )

    def _quantised(
        self, backend: QuantisingBackend, recipe: Recipe, limit: float | None, limits: Tolerances
    ) -> tuple[Report, Verifier | None]:
        # First as it is, since the budget would hide a real fault.
        exact = self._variant(quantize=None)
        path, _ = self._write(exact, self.entries, self.cases)
        float_size = destination.size_on_disk(path)
        verifier = self._verified(exact, path, limits)
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        stable = verifier.counted(self.cases) if verifier else self.cases
        work = Quantising(
            backend, recipe, self.entries, self.cases, stable, limit, _loosest(limits) / 2
        )
        written, runtimes = work.write(path, self.script.time_limit)
        report = self._report(path, written)
        report.quantization = work.summary(float_size)
        for entry in self.entries:
            work.retyped(entry, report.signatures[entry.name])
        if report.verified:
            report.verification = (
                f"on {' and '.join(runtimes)} against JAX, with {labels(work.judged)}"
            )
            report.max_error, report.max_abs_error = work.tally.worst
            report.tolerance = work.budget if limit is None else limit
            report.max_error = work.tally.error() if limit is None else report.max_error
        return report, verifier

    def _variant(self, **changes: object) -> Backend:
        return self.form.load(dataclasses.replace(self.backend.settings, **changes))  # type: ignore[arg-type]

    def _describe(self, entry: Entry) -> dict[str, dict[str, str]]:
        sides = self.backend.ports(entry)._asdict().items()
        return {side: {n: dims.spec_text(*x) for n, x in ports.items()} for side, ports in sides}

    def _describe_state(self) -> dict[str, dict[str, str]]:
        state, inputs = (
            self.entries[0].state,
            self.backend.ports(self.entries[0], with_state=True)[0],
        )
        return {
            name: {"spec": dims.spec_text(*inputs[name])}
            | ({} if state.held else {"input": name, "output": output_name(name)})
            for name in state.initial
        }

    def _write(
        self, backend: Backend, entries: Sequence[Entry], cases: Samples
    ) -> tuple[Path, Written]:
        (folder := next(self._folders)).mkdir()
        written = backend.write(entries, cases, folder / "export")
        if destination.size_on_disk(folder) > _WORTH_A_COLLECTION:
            gc.collect()  # A graph's nodes and values, and so its folded weights, form cycles.
            memory.release()
        return folder / "export", written

    def _verified(self, backend: Backend, path: Path, limits: Tolerances) -> Verifier | None:
        """None if there is no runtime to verify on."""
        if backend.missing_runtime():
            return None
        verifier = Verifier(backend, self.script, limits, self._defaults, self._cause)
        verifier.run(path)
        return verifier

    def _cause(self, calls: Samples, output: str, limit: float, where: str) -> str:
        settings, sample = self.backend.settings, calls[-1]
        sizes, buckets = sample.entry.sizes_of(sample.feeds), settings.buckets.of(sample.entry)
        if padded := [name for name, listed in buckets.items() if sizes[name] not in listed]:
            return (
                f"The likely cause is that padding {' and '.join(padded)} changes the answer: mask "
                "the padding in the model, or take that dimension out of buckets."
            )
        settings.progress("Looking for the first equation that diverges")
        plain = self._variant(
            quantize=None, jit_compile=settings.jit_compile is True, progress=lambda step: None
        )

        def run(part: Entry, feeds: Feeds) -> Feeds:
            path = self._write(plain, [part], ())[0]
            with time_limits.runtimes(plain, path, self.script.time_limit) as runtimes:
                return runtimes[where].run(part, plain.as_stored(part, feeds))

        advice = (
            "This is the model before it is quantised, for which the tolerance is fixed."
            if settings.quantize
            else "If that is only rounding, raise the tolerance."
        )
        whole = with_state(calls, self.script.oracles)
        return f"{verification.first_divergence(whole, output, limit, run)} {advice}"


def _loosest(limits: Tolerances) -> float:
    own = (each for entry, each in limits.items() if not isinstance(entry, Reset))
    return max(limit for each in own for limit in each.values())
