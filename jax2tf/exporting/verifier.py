"""Running a float export on its samples and probes, and holding each answer against JAX's."""

import collections
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

from jax2tf.backends.common.interface import Backend, Runtime, Sample, Samples, in_sequence
from jax2tf.errors import ExportError, VerificationError
from jax2tf.exporting import (
    evidence,
    gradients,
    probing,
    python_paths,
    sample_warnings,
    time_limits,
    verification,
)
from jax2tf.exporting.judge import Judge, Verdict
from jax2tf.exporting.probing import Probe
from jax2tf.exporting.samples import Script, leading_to
from jax2tf.exporting.tolerances import Tolerances, at_least
from jax2tf.exporting.verification import Error
from jax2tf.frontend import edge_sizes
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import sizes_text

_MOST_EXAMPLES_NAMED = 3
# From the calls up to a sample, an output's name, its tolerance and a runtime's name.
Cause = Callable[[Samples, str, float, str], str]


def labels(samples: Samples) -> str:
    found = list(dict.fromkeys(sample.label for sample in samples if sample.label))
    examples = [label for label in found if label.startswith("example")]
    if len(examples) > _MOST_EXAMPLES_NAMED:
        found = [f"{len(examples)} examples", *(x for x in found if x not in examples)]
    return "; ".join(found)


class Verifier:
    def __init__(
        self,
        backend: Backend,
        script: Script,
        tolerances: Tolerances,
        defaults: Tolerances,
        cause: Cause,
    ) -> None:
        self._backend, self._script, self._cause = backend, script, cause
        self._judge = Judge(script.oracles, tolerances)
        # A tolerance below the default is a wish about typical inputs.
        self._judge_of_probes = Judge(script.oracles, at_least(tolerances, defaults))
        self.warnings: list[str] = []
        self._runtimes: list[str] = []
        # By the identity of each sample that was run: its worst error, or None if JAX is unstable.
        self._errors: dict[int, Error | None] = {}

    def run(self, path: Path) -> None:
        """Raises at the first answer that is wrong."""
        with time_limits.runtimes(self._backend, path, self._script.time_limit) as runtimes:
            self._runtimes = list(runtimes)
            for where, runtime in runtimes.items():
                seconds = self._run_samples(runtime, where)
                if runtime.gradient:
                    self._verify_gradients(runtime)
                # The last runtime is the quickest.
                fewest = probing.FEWEST if where == self._runtimes[-1] else 0
                for entry, probes in self._script.probes.items():
                    self._run_probes(probes, runtime, where, seconds[entry], fewest)

    def _results(
        self, samples: Samples, runtime: Runtime, seconds: Mapping[Entry, list[float]]
    ) -> Iterator[tuple[Sample, Feeds]]:
        def run(entry: Entry, feeds: Feeds) -> Feeds:
            start = time.perf_counter()
            got = runtime.run(entry, self._backend.as_stored(entry, feeds))
            seconds[entry].append(time.perf_counter() - start)
            return got

        return in_sequence(samples, run, holds_state=samples[0].entry.state.held)

    def _run_samples(self, runtime: Runtime, where: str) -> dict[Entry, list[float]]:
        """Returns how long each call took."""
        samples, seconds = self._script.samples, collections.defaultdict[Entry, list[float]](list)
        results, settings = self._results(samples, runtime, seconds), self._backend.settings
        for sample in samples:
            if sample.entry not in seconds:
                settings.progress(f"Verifying {sample.entry.name} on {where}")
            calls = leading_to(sample, samples)
            try:
                got = next(results)[1]
                extras = verification.compare(*runtime.extras(sample.entry, sample, got))
            except ExportError as error:
                self._could_not_run(error, calls)
            if settings.assume_finite:
                got = verification.with_nan_accepted(calls, got)
            verdict = self._judge.of_sample(calls, got)
            self._take(verdict, calls, where)
            self._take(verdict._replace(errors=extras), calls, where, is_extra=True)
            self.warnings += [
                f"{count} of {got[name].size} values of '{name}' in {sample.entry.name} differ "
                f"from JAX's on {sample.label}; JAX gives the export's values too when its inputs "
                "and weights move by a rounding error, as at a tie in argmax"
                for name, count in verdict.ties.items()
            ]
        return seconds

    def _run_probes(
        self, probes: list[Probe], runtime: Runtime, where: str, usual: list[float], fewest: int
    ) -> None:
        """Those of values are run while there is time for them."""
        allowed, taken = probing.seconds_for_probes(sum(usual)), list[float]()
        for number, probe in enumerate(probes):
            expected = sum(taken) + min(usual + taken)
            if probe.sizes is None and number >= fewest and expected > allowed:
                continue
            self._reset(runtime)
            results = self._results(probe.calls, runtime, {probe.calls[0].entry: taken})
            for end in range(1, len(probe.calls) + 1):
                calls = probe.calls[:end]
                try:
                    got = next(results)[1]
                except ExportError as error:
                    self._excuse(error, probe, calls, where)
                    if isinstance(error, time_limits.TimedOut):
                        return
                    break
                self._take(self._judge_of_probes.of_probe(probe, calls, got), calls, where)

    def _reset(self, runtime: Runtime) -> None:
        if self._script.reset:
            runtime.run(self._script.reset, {})

    def _excuse(self, error: ExportError, probe: Probe, calls: Samples, where: str) -> None:
        """Raises, unless failing on this probe is no fault."""
        entry, sizes = calls[-1].entry, probe.sizes
        if sizes and edge_sizes.leaves_an_array_empty(entry, sizes):
            if edge_sizes.holding(entry, sizes):
                self._could_not_run(error, calls)
            self.warnings.append(
                f"{entry.name} fails on {where} with {sizes_text(sizes)}, which leaves an array "
                "inside it empty"
            )
        elif sample_warnings.holds_nan(calls[-1]) or self._judge_of_probes.is_fragile(probe):
            self._errors[id(calls[-1])] = None
        else:
            self._could_not_run(error, calls)

    def _could_not_run(self, error: ExportError, calls: Samples) -> NoReturn:
        sample = calls[-1]
        path = python_paths.explanation(sample.entry, sample.entry.sizes_of(sample.feeds))
        text = f"{str(error).rstrip('.')}. That was on {sample.label or sample.entry.name}."
        kind = VerificationError if path or isinstance(error, VerificationError) else ExportError
        raise kind(_ending(f"{text} {path or ''}", calls, bool(path))) from error

    def _take(self, verdict: Verdict, calls: Samples, where: str, is_extra: bool = False) -> None:
        sample = calls[-1]
        limits, worst = verdict.tolerances, Error()
        for output, error in verdict.errors.items():
            if error.relative > (limit := max(limits.values()) if is_extra else limits[output]):
                text = verification.mismatch(sample, output, error, limit, where)
                path = python_paths.explanation(sample.entry, sample.entry.sizes_of(sample.feeds))
                cause = path or self._cause(calls, output, limit, where)
                raise VerificationError(_ending(f"On {text} {cause}", calls, bool(path)))
            worst = worst.merged(error)
        before = self._errors.get(id(sample), Error())
        self._errors[id(sample)] = worst.merged(before) if before and verdict.is_stable else None

    def _verify_gradients(self, runtime: Runtime) -> None:
        for entry in (entry for entry in self._script.oracles if not isinstance(entry, Reset)):
            self._backend.settings.progress(f"Verifying the gradient of {entry.name}")
            self._reset(runtime)
            if not (stable := [x for x in self.counted(self._script.samples) if x.entry is entry]):
                self.warnings.append(f"the gradient of {entry.name} is not verified; give examples")
                continue
            limit = max(self._judge.tolerances[entry].values())
            self.warnings += filter(
                None, [gradients.verify(self._backend, runtime, stable[0], limit)]
            )

    def counted(self, samples: Samples) -> list[Sample]:
        """Those that were run, and on which JAX's answer is certain enough to compare with."""
        return [sample for sample in samples if self._errors.get(id(sample))]

    def _probes(self) -> list[Probe]:
        return [probe for probes in self._script.probes.values() for probe in probes]

    def _all(self) -> list[Sample]:
        return [*self._script.samples, *(call for x in self._probes() for call in x.calls)]

    def worst(self) -> Error:
        """Of the samples. Probes are held to the same limit, and say little of typical inputs."""
        own = [x for x in self.counted(self._script.samples) if not isinstance(x.entry, Reset)]
        errors = (self._errors[id(x)] for x in own or self.counted(self._all()))
        return Error(*map(max, zip(Error(), *filter(None, errors))))

    def summary(self) -> str:
        probes = [probe for probe in self._probes() if self.counted(probe.calls)]
        sizes = list(dict.fromkeys(sizes_text(x.sizes) for x in probes if x.sizes))
        count = sum(probe.sizes is None for probe in probes)
        parts = [
            labels(self.counted(self._script.samples)),
            *(f"a probe at {text}" for text in sizes),
            f"{count} probe{'s' * (count > 1)} of its thresholds and magnitudes" * bool(count),
        ]
        return (
            f"on {' and '.join(self._runtimes)} against JAX, with {'; '.join(filter(None, parts))}"
        )

    def unverified(self) -> str | None:
        """Why some entry cannot count as verified."""
        for entry in self._script.oracles:
            own = [sample for sample in self.counted(self._all()) if sample.entry is entry]
            if not own and not isinstance(entry, Reset):
                return (
                    f"JAX's own answers for {entry.name} change with a rounding error on every "
                    "made-up input; give examples of real inputs, or their `ranges`"
                )
            if sample_warnings.saw_no_number(own):
                return (
                    f"JAX's answers for {entry.name} hold no finite number; give examples of real "
                    "inputs"
                )
        return None

    def gaps(self) -> list[str]:
        found = []
        for entry, oracle in self._script.oracles.items():
            own = [sample for sample in self._all() if sample.entry is entry]
            reached = {branch for sample in self.counted(own) for branch in sample.reached}
            found += [f"no input reached {x.text}" for x in oracle.branches if x not in reached]
            if unstable := [x for x in own if self._errors.get(id(x), Error()) is None]:
                found.append(
                    f"JAX's own answer for {entry.name} is unstable on {labels(unstable)}, so the "
                    "difference there does not count"
                )
        return list(dict.fromkeys(found))


def _ending(text: str, calls: Samples, is_explained: bool) -> str:
    is_made_up = not (is_explained or calls[-1].given_by_user) and calls[-1].feeds
    advice = "If real inputs are never like this one, give their `ranges`." if is_made_up else ""
    return " ".join(
        filter(None, [text.strip(), advice, evidence.saved(calls), "Nothing was exported."])
    )
