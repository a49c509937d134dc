"""Writing an export into a workspace, and holding it against JAX."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.errors import VerificationError
from jax2tf.exporting import functions, verification, writers
from jax2tf.exporting.entry import Entry, Feeds
from jax2tf.exporting.plan import Settings
from jax2tf.exporting.report import Report
from jax2tf.exporting.samples import Sample
from jax2tf.exporting.verification import Error
from jax2tf.formats import destination


class Job:
    def __init__(
        self,
        entries: Sequence[Entry],
        cases: Mapping[str, list[Sample]],
        settings: Settings,
        folder: Path,
    ) -> None:
        self.entries, self.cases, self.settings, self.folder = entries, cases, settings, folder
        self._numbers = itertools.count()
        self._warnings = [text for entry in entries for text in _doubts(entry, cases[entry.name])]

    def run(self, tolerance: float | None) -> Report:
        """The report's path lies in the workspace."""
        settings, limit = self.settings, None if tolerance is None else float(tolerance)
        strict = verification.default_tolerance(self.entries) if limit is None else limit
        missing = writers.missing_runtime(settings.to)
        if settings.quantize and limit is None and not missing:
            # Quantisation may move the answers by any amount, and would hide a real fault.
            exact = dataclasses.replace(settings, quantize=None)
            self._verify(self._write(self.entries, exact), exact, strict)
        else:
            limit = strict
        written = self._write(self.entries, settings)
        report = Report(
            written.path,
            settings.to,
            destination.size_on_disk(written.path),
            {
                e.name: e.describe(settings.target.physical) | written.processed.get(e.name, {})
                for e in self.entries
            },
            written.op_counts,
            verified=not missing,
            verification=missing or "",
            jit_compile=written.jit_compile,
            timings=written.timings,
        )
        if not missing:
            error, report.verification = self._verify(written, settings, limit)
            report.max_error, report.max_abs_error, report.tolerance = *error, limit
        report.warnings = list(dict.fromkeys(self._warnings + written.warnings))
        return report

    def _write(self, entries: Sequence[Entry], settings: Settings) -> writers.Written:
        cases = self.cases if entries is self.entries else {}
        return writers.write(entries, cases, settings, self.folder / str(next(self._numbers)))

    def _verify(
        self, written: writers.Written, settings: Settings, limit: float | None
    ) -> tuple[Error, str]:
        worst = Error()
        with writers.runtimes(written.path, settings, self.entries) as runtimes:
            for (where, runtime), entry in itertools.product(runtimes.items(), self.entries):
                settings.progress(f"Verifying {entry.name} on {where}")
                for sample in self.cases[entry.name]:
                    for output, error in self._errors(runtime, entry, sample, limit):
                        worst = worst.merged(error)
                        if limit is not None and error.relative > limit:
                            text = verification.mismatch(entry, sample, output, error, limit, where)
                            cause = self._cause(entry, sample, settings, limit, where)
                            raise VerificationError(f"On {text} {cause} Nothing was exported.")
        labels = dict.fromkeys(sample.label for case in self.cases.values() for sample in case)
        return worst, f"on {' and '.join(runtimes)} against JAX, with {'; '.join(labels)}"

    def _errors(
        self, runtime: writers.Runtime, entry: Entry, sample: Sample, limit: float | None
    ) -> list[tuple[str, Error]]:
        got = runtime.model(entry.name, sample.feeds)
        errors = verification.compare(got, sample.expected)
        if limit and any(error.relative > limit for error in errors.values()):
            expected, ties = verification.with_ties_resolved(entry, sample, got, limit)
            errors = verification.compare(got, expected)
            self._warnings += [
                f"{count} of {got[name].size} values of '{name}' in {entry.name} differ from JAX's "
                f"on {sample.label}; JAX gives the export's values too when its inputs and weights "
                "move by a rounding error, as at a tie in argmax"
                for name, count in ties.items()
            ]
        return [*errors.items(), *_processing_errors(runtime, entry, sample, got).items()]

    def _cause(
        self, entry: Entry, sample: Sample, settings: Settings, limit: float, where: str
    ) -> str:
        if settings.quantize:
            return "Raise the tolerance, or quantize less."
        settings.progress("Looking for the first equation that diverges")
        plain = Settings(
            "savedmodel" if settings.to == "serving" else settings.to,
            jit_compile=settings.jit_compile is True,
            trainable=settings.trainable,
            assume_finite=settings.assume_finite,
        )

        def run(probe: Entry, feeds: Feeds) -> Feeds:
            with writers.runtimes(self._write([probe], plain).path, plain, [probe]) as runtimes:
                return runtimes[where].model(probe.name, feeds)

        advice = "If that is only rounding, raise the tolerance"
        if settings.assume_finite:
            advice += "; if NaN or infinity is involved, set assume_finite=False"
        return f"{verification.first_divergence(entry, sample, limit, run)} {advice}."


def _processing_errors(
    runtime: writers.Runtime, entry: Entry, sample: Sample, model_outputs: Feeds
) -> dict[str, Error]:
    """The whole signature, against the user's own functions around the verified model."""
    signature = entry.signature
    given = sample.feeds if signature.preprocess is None else sample.raw
    processed = signature.preprocess is not None or signature.postprocess is not None
    if not processed or given is None or runtime.signature is None:
        return {}
    outputs = {name: tf.constant(array) for name, array in model_outputs.items()}
    expected = {name: x.numpy() for name, x in functions.postprocessed(entry, outputs).items()}
    return verification.compare(runtime.signature(entry.name, given), expected)


def _doubts(entry: Entry, samples: Sequence[Sample]) -> list[str]:
    """Warnings about the entry, and about what its samples leave unverified."""
    found = list(entry.warnings)
    if all(any(np.isnan(x).any() for x in sample.expected.values()) for sample in samples):
        found.append(
            f"JAX's answers for {entry.name} hold NaN, which verifies little; give examples"
        )
    if entry.signature.preprocess is not None and all(sample.raw is None for sample in samples):
        found.append(f"the preprocessing of {entry.name} was not run; give examples of its inputs")
    return found
