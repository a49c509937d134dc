"""What the verification of a right export found: its largest error, and what it did not cover."""

from jax2tf.backends.common.interface import Sample, Samples, samples_of
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.compare import Difference, largest
from jax2tf.exporting.verify.samples import has_no_finite_float, labels
from jax2tf.frontend.entry import ResetEntry
from jax2tf.frontend.random_inputs import sizes_text


class Verification:
    """The error of each call that was run, over all the `runtimes`."""

    def __init__(self, cases: Cases, runtimes: list[str]) -> None:
        self.runtimes, self.warnings = runtimes, list(cases.warnings)
        self._cases = cases
        self._probes = [probe for probes in cases.probes.values() for probe in probes]
        self._calls = [*cases.samples, *(call for probe in self._probes for call in probe.calls)]
        # Both by the id of a call.
        self._errors: dict[int, Difference] = {}
        self._unstable: set[int] = set()

    def record(self, call: Sample, error: Difference | None) -> None:
        """Record a call's error on one runtime, or None if JAX itself is unstable on it."""
        if error is None:
            self._unstable.add(id(call))
        else:
            self._errors[id(call)] = largest([error, self._errors.get(id(call), error)])

    def counted(self, calls: Samples) -> list[Sample]:
        """Those of `calls` that were run, and on which JAX is stable enough to compare with."""
        return [x for x in calls if id(x) in self._errors and id(x) not in self._unstable]

    def largest_error(self) -> Difference:
        """The largest error on the samples. Probes say little of typical inputs."""
        own = [x for x in self.counted(self._cases.samples) if not isinstance(x.entry, ResetEntry)]
        return largest(self._errors[id(x)] for x in own or self.counted(self._calls))

    def summary(self) -> str:
        """A phrase that says what was run, and on which runtimes."""
        probes = [probe for probe in self._probes if self.counted(probe.calls)]
        parts = [labels(self.counted(self._cases.samples))]
        parts += dict.fromkeys(f"a probe at {sizes_text(x.sizes)}" for x in probes if x.sizes)
        if count := sum(probe.sizes is None for probe in probes):
            parts.append(f"{count} probe{'s' * (count > 1)} of its thresholds and magnitudes")
        return (
            f"on {' and '.join(self.runtimes)} against JAX, with {'; '.join(filter(None, parts))}"
        )

    def why_not_verified(self) -> str | None:
        """Why some entry cannot count as verified, if one cannot."""
        for entry in self._cases.entries:
            own = self.counted(samples_of(entry, self._calls))
            if not own and not isinstance(entry, ResetEntry):
                return (
                    f"JAX's own answers for {entry.name} change with a rounding error on every "
                    "made-up input; give examples of real inputs, or their `ranges`"
                )
            if has_no_finite_float(own):
                return (
                    f"JAX's answers for {entry.name} hold no finite number; give examples of real "
                    "inputs"
                )
        return None

    def gaps(self) -> list[str]:
        """The branches that no input reached, and the inputs on which JAX is unstable."""
        found = []
        for entry, reference in self._cases.references.items():
            own = samples_of(entry, self._calls)
            reached = {branch for sample in self.counted(own) for branch in sample.reached}
            found += [f"no input reached {x.text}" for x in reference.branches if x not in reached]
            if unstable := [x for x in own if id(x) in self._unstable]:
                found.append(
                    f"JAX's own answer for {entry.name} is unstable on {labels(unstable)}, so the "
                    "difference there does not count"
                )
        return list(dict.fromkeys(found))
