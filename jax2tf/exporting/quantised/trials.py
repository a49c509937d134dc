"""Writing a model in chosen precisions, and measuring its error on the format's own runtime."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jax2tf.backends.common.interface import Runtime, Samples, Written, in_sequence
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.exporting import memory, verification
from jax2tf.exporting.quantised.budget import Budget, Errors
from jax2tf.exporting.quantised.datasets import Dataset
from jax2tf.exporting.samples import leading_to
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.result import QuantisedPorts
from jax2tf.quantise.search import Score, Trial

_CALLS_IN_A_QUICK_TRIAL = 12


@dataclass
class Trials:
    backend: QuantisingBackend
    entries: Sequence[Entry]
    samples: Samples
    planner: Planner
    ports: QuantisedPorts
    path: Path

    def write(self, precisions: Precisions, isolated: Sequence[Layer] = ()) -> Written:
        """Replace what is at `path`."""
        shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
        model = self.planner.quantise(precisions, isolated)
        model.ports = self.ports
        written = self.backend.write_as(self.entries, self.samples, self.path, model)
        memory.release()
        return written

    def measure(self, runtime: Runtime, data: Dataset, errors: Errors) -> Errors:
        """Run what was last written, and add its errors to `errors`."""

        def call(entry: Entry, feeds: Feeds) -> Feeds:
            taken, given = (self.ports.get((entry.name, x), {}) for x in ("inputs", "outputs"))
            quantised = {name: each.quantise(feeds[name]) for name, each in taken.items()}
            results = runtime.run(entry, self.backend.as_stored(entry, feeds) | quantised)
            return results | {name: each.dequantise(results[name]) for name, each in given.items()}

        counted = set(map(id, data.counted))
        for sample, got in in_sequence(data.calls, call, holds_state=self.entries[0].state.held):
            if id(sample) in counted:
                errors.add(
                    sample, verification.with_nan_accepted(leading_to(sample, data.calls), got)
                )
        return errors

    def scorer(self, runtime: Runtime, data: Dataset, budget: Budget) -> Trial:
        def trial(precisions: Precisions, isolated: Sequence[Layer] | None) -> Score:
            self.write(precisions, isolated or ())
            used = data if isolated is None else data.shortened(_CALLS_IN_A_QUICK_TRIAL)
            return budget.score(self.measure(runtime, used, Errors()))

        return trial
