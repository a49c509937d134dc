"""Running an export on its samples and probes, and comparing each call with JAX."""

import collections
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax2tf.backends.common.interface import Backend, Runtime, Samples, in_sequence, samples_of
from jax2tf.errors import ExportError
from jax2tf.exporting import time_limits
from jax2tf.exporting.verify import compare, edge_sizes, explain, stability
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.gradients import verify_gradient
from jax2tf.exporting.verify.probes import MIN_VALUE_PROBES, Probe, seconds_for_probes
from jax2tf.exporting.verify.result import Verification
from jax2tf.exporting.verify.samples import calls_up_to, has_nan
from jax2tf.exporting.verify.tolerances import Tolerances
from jax2tf.exporting.workspace import Workspace
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import sizes_text


def verify(
    backend: Backend, path: Path, cases: Cases, tolerances: Tolerances, workspace: Workspace
) -> Verification:
    """Run the export at `path` on each of its runtimes, and raise at the first wrong output."""
    with time_limits.runtimes(backend, path, cases.time_limit) as runtimes:
        result = Verification(cases, list(runtimes))
        for name, runtime in runtimes.items():
            runner = _Runner(backend, name, runtime, cases, tolerances, workspace, result)
            seconds = runner.run_samples()
            if runtime.gradient:
                runner.run_gradients()
            # The last runtime is the quickest.
            min_probes = MIN_VALUE_PROBES if name == result.runtimes[-1] else 0
            for entry, probes in cases.probes.items():
                runner.run_probes(probes, seconds[entry], min_probes)
    return result


@dataclasses.dataclass
class _Runner:
    """Runs the cases on one runtime, and records their errors in `result`."""

    backend: Backend
    name: str
    runtime: Runtime
    cases: Cases
    tolerances: Tolerances
    workspace: Workspace
    result: Verification

    def run_samples(self) -> dict[Entry, list[float]]:
        """Verify the samples, and return the seconds that each entry's calls took."""
        samples, seconds = self.cases.samples, collections.defaultdict[Entry, list[float]](list)
        outputs = self._outputs(samples, seconds)
        for sample in samples:
            entry, calls = sample.entry, calls_up_to(sample, samples)
            if entry not in seconds:
                self.backend.settings.progress(f"Verifying {entry.name} on {self.name}")
            try:
                got = next(outputs)
                extras = compare.compare_outputs(*self.runtime.extras(entry, sample, got))
            except ExportError as error:
                raise explain.failure_to_run(error, calls) from error
            if self.backend.settings.assume_finite:
                got = compare.accept_nan(calls, got)
            limits = self.tolerances.on_samples[entry]
            verdict = stability.judge_sample(self._replay(calls), got, limits)
            self._check(verdict, calls, limits)
            loosest = dict.fromkeys(extras, max(limits.values()))
            self._check(verdict._replace(errors=extras), calls, loosest)
            self.result.warnings += [
                f"{count} of {got[name].size} values of '{name}' in {entry.name} differ from "
                f"JAX's on {sample.label}; JAX gives the export's values too when its inputs and "
                "weights move by a rounding error, as at a tie in argmax"
                for name, count in verdict.ties.items()
            ]
        return seconds

    def run_gradients(self) -> None:
        """Verify each entry's gradient, on its first sample on which JAX is stable."""
        for entry in (x for x in self.cases.entries if not isinstance(x, ResetEntry)):
            self.backend.settings.progress(f"Verifying the gradient of {entry.name}")
            self._reset_state()
            warning: str | None = f"the gradient of {entry.name} is not verified; give examples"
            if stable := self.result.counted(samples_of(entry, self.cases.samples)):
                tolerance = max(self.tolerances.on_samples[entry].values())
                warning = verify_gradient(self.backend, self.runtime, stable[0], tolerance)
            self.result.warnings += [warning] if warning else []

    def run_probes(self, probes: list[Probe], sample_seconds: list[float], min_probes: int) -> None:
        """Verify an entry's probes: all those of sizes, and those of values while time lasts."""
        allowed, taken = seconds_for_probes(sum(sample_seconds)), list[float]()
        for number, probe in enumerate(probes):
            is_late = sum(taken) + min(sample_seconds + taken) > allowed
            if probe.sizes is None and number >= min_probes and is_late:
                continue
            self._reset_state()
            entry = probe.calls[0].entry
            outputs, limits = (
                self._outputs(probe.calls, {entry: taken}),
                self.tolerances.on_probes[entry],
            )
            for end in range(1, len(probe.calls) + 1):
                calls = probe.calls[:end]
                try:
                    got = next(outputs)
                except ExportError as error:
                    if not self._excuse_failure(probe, calls):
                        raise explain.failure_to_run(error, calls) from error
                    if isinstance(error, time_limits.TimedOut):
                        return
                    break
                verdict = stability.judge_probe(self._replay(calls), probe, got, limits)
                self._check(verdict, calls, limits)

    def _outputs(self, calls: Samples, seconds: Mapping[Entry, list[float]]) -> Iterator[Feeds]:
        """Yield the export's outputs for each call, and append its time to `seconds`."""

        def run(entry: Entry, feeds: Feeds) -> Feeds:
            start = time.perf_counter()
            got = self.runtime.run(entry, self.backend.as_stored(entry, feeds))
            seconds[entry].append(time.perf_counter() - start)
            return got

        return (got for _, got in in_sequence(calls, run, holds_state=calls[0].entry.state.held))

    def _reset_state(self) -> None:
        if isinstance(last := self.cases.entries[-1], ResetEntry):
            self.runtime.run(last, {})

    def _replay(self, calls: Samples) -> stability.Replay:
        return stability.Replay(calls, self.cases.references)

    def _excuse_failure(self, probe: Probe, calls: Samples) -> bool:
        """If a failure on this probe is no fault of the export, record it and return True."""
        sample = calls[-1]
        if probe.sizes and edge_sizes.leaves_an_array_empty(sample.entry, probe.sizes):
            self.result.warnings.append(
                f"{sample.entry.name} fails on {self.name} with {sizes_text(probe.sizes)}, which "
                "leaves an array inside it empty"
            )
            return not edge_sizes.true_comparisons(sample.entry, probe.sizes)
        if has_nan(sample.expected) or stability.can_fail_in_jax(self._replay(probe.calls)):
            self.result.record(sample, None)
            return True
        return False

    def _check(
        self, verdict: stability.Verdict, calls: Samples, limits: Mapping[str, float]
    ) -> None:
        """Raise if an output is above its tolerance; otherwise record the call's largest error."""
        for output, error in verdict.errors.items():
            if error.relative > limits[output]:
                mismatch = explain.Mismatch(calls, output, error, limits[output], self.name)
                raise explain.mismatch_error(
                    mismatch, self.backend, self.cases, self.workspace, self.tolerances.are_fixed
                )
        worst = compare.largest(verdict.errors.values())
        self.result.record(calls[-1], worst if verdict.is_stable else None)
