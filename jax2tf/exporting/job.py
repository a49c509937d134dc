"""Writing an export into a workspace, and holding it against JAX."""

import dataclasses
import gc
import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jax2tf import dims
from jax2tf.backends import Format, destination
from jax2tf.backends.interface import (
    Backend,
    QuantisingBackend,
    Runtime,
    Sample,
    Samples,
    Written,
    in_sequence,
    samples_of,
)
from jax2tf.errors import VerificationError
from jax2tf.exporting import doubts, gradients, memory, verification
from jax2tf.exporting.quantised import Quantising
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import with_state
from jax2tf.exporting.verification import Error
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.passes.quantise.recipe import Recipe

_WORTH_A_COLLECTION = 2**24
_MOST_EXAMPLES_NAMED = 3


class Job:
    def __init__(
        self, form: Format, backend: Backend, entries: Sequence[Entry], cases: Samples, folder: Path
    ) -> None:
        self.form, self.backend, self.entries, self.cases = form, backend, entries, cases
        self._folders = (folder / str(number) for number in itertools.count())
        self._warnings = [
            text for e in entries for text in doubts.about(backend, e, samples_of(e, cases))
        ]

    def run(self, tolerance: float | None) -> Report:
        """The report's path lies in the workspace."""
        backend, recipe = self.backend, self.backend.settings.quantize
        limit = None if tolerance is None else float(tolerance)
        default = verification.default_tolerance(self.entries)
        if recipe:
            assert isinstance(backend, QuantisingBackend)
            report = self._quantised(backend, recipe, limit, default)
        else:
            report = self._report(*self._write(backend, self.entries, self.cases))
            if report.verified:
                report.tolerance = default if limit is None else limit
                error, report.verification = self._verify(backend, report.path, report.tolerance)
                report.max_error, report.max_abs_error = error
        for entry in self.entries:
            if report.verified and doubts.saw_no_number(samples_of(entry, self.cases)):
                report.verified, report.max_error, report.max_abs_error = False, None, None
                report.verification = (
                    f"JAX's answers for {entry.name} hold no finite number; give examples of real "
                    "inputs"
                )
        report.warnings = list(dict.fromkeys(self._warnings + report.warnings))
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
        self, backend: QuantisingBackend, recipe: Recipe, limit: float | None, default: float
    ) -> Report:
        # First as it is, since the budget would hide a real fault.
        exact = self._variant(quantize=None)
        path, _ = self._write(exact, self.entries, self.cases)
        float_size = destination.size_on_disk(path)
        if not backend.missing_runtime():
            self._verify(exact, path, max(default, limit or 0))
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        work = Quantising(backend, recipe, self.entries, self.cases, limit, default / 2)
        written, runtimes = work.write(path)
        report = self._report(path, written)
        report.quantization = work.summary(float_size)
        for entry in self.entries:
            work.retyped(entry, report.signatures[entry.name])
        if report.verified:
            report.verification = (
                f"on {' and '.join(runtimes)} against JAX, with {_labels(work.judged)}"
            )
            report.max_error, report.max_abs_error = work.tally.worst
            report.tolerance = work.budget if limit is None else limit
            report.max_error = work.tally.error() if limit is None else report.max_error
        return report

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

    def _verify(self, backend: Backend, path: Path, limit: float) -> tuple[Error, str]:
        worst = Error()
        with backend.runtimes(path) as runtimes:
            for where, runtime in runtimes.items():
                for sample, got in self._results(runtime, where):
                    for output, error in self._errors(runtime, sample, got, limit):
                        worst = worst.merged(error)
                        if error.relative > limit:
                            text = verification.mismatch(sample, output, error, limit, where)
                            cause = self._cause(backend, sample, limit, where)
                            raise VerificationError(f"On {text} {cause} Nothing was exported.")
                if backend.settings.trainable:
                    self._verify_gradients(runtime, limit)
        return worst, f"on {' and '.join(runtimes)} against JAX, with {_labels(self.cases)}"

    def _results(self, runtime: Runtime, where: str) -> Iterator[tuple[Sample, Feeds]]:
        backend, begun = self.backend, set()

        def run(entry: Entry, feeds: Feeds) -> Feeds:
            if entry not in begun:
                begun.add(entry)
                backend.settings.progress(f"Verifying {entry.name} on {where}")
            return runtime.run(entry, backend.as_stored(entry, feeds))

        return in_sequence(self.cases, run, holds_state=self.entries[0].state.held)

    def _verify_gradients(self, runtime: Runtime, limit: float) -> None:
        resets = [entry for entry in self.entries if isinstance(entry, Reset)]
        for entry in (entry for entry in self.entries if entry not in resets):
            self.backend.settings.progress(f"Verifying the gradient of {entry.name}")
            for reset in resets:
                runtime.run(reset, {})
            sample = samples_of(entry, self.cases)[0]
            self._warnings += filter(None, [gradients.verify(self.backend, runtime, sample, limit)])

    def _errors(
        self, runtime: Runtime, sample: Sample, got: Feeds, limit: float
    ) -> list[tuple[str, Error]]:
        entry, errors = sample.entry, verification.compare(got, sample.expected)
        if limit and any(error.relative > limit for error in errors.values()):
            whole = with_state(sample, self.cases)
            expected, ties = verification.with_ties_resolved(whole, got, limit)
            errors = verification.compare(got, expected)
            self._warnings += [
                f"{count} of {got[name].size} values of '{name}' in {entry.name} differ from JAX's "
                f"on {sample.label}; JAX gives the export's values too when its inputs and weights "
                "move by a rounding error, as at a tie in argmax"
                for name, count in ties.items()
            ]
        return [*errors.items(), *verification.compare(*runtime.extras(entry, sample, got)).items()]

    def _cause(self, backend: Backend, sample: Sample, limit: float, where: str) -> str:
        settings = backend.settings
        if padded := settings.buckets.of(sample.entry):
            return (
                f"The likely cause is that padding {' and '.join(padded)} changes the answer: mask "
                "the padding in the model, or take that dimension out of buckets."
            )
        settings.progress("Looking for the first equation that diverges")
        plain = self._variant(
            quantize=None, jit_compile=settings.jit_compile is True, progress=lambda step: None
        )

        def run(probe: Entry, feeds: Feeds) -> Feeds:
            with plain.runtimes(self._write(plain, [probe], ())[0]) as runtimes:
                return runtimes[where].run(probe, plain.as_stored(probe, feeds))

        advice = "If that is only rounding, raise the tolerance"
        if settings.assume_finite:
            advice += "; if NaN or infinity is involved, set assume_finite=False"
        whole = with_state(sample, self.cases)
        return f"{verification.first_divergence(whole, limit, run)} {advice}."


def _labels(samples: Samples) -> str:
    labels = list(dict.fromkeys(sample.label for sample in samples if sample.label))
    examples = [label for label in labels if label.startswith("example")]
    if len(examples) > _MOST_EXAMPLES_NAMED:
        labels = [f"{len(examples)} examples", *(x for x in labels if x not in examples)]
    return "; ".join(labels)
