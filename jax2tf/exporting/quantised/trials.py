"""Writing a model in chosen precisions, and measuring its error on the format's own runtime."""

import collections
import math
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax2tf.backends.common.interface import Runtime, Sample, Samples, Written, in_sequence
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import ExportError
from jax2tf.exporting import memory, time_limits
from jax2tf.exporting.quantised.budget import Budget
from jax2tf.exporting.quantised.datasets import Dataset, Split
from jax2tf.exporting.quantised.errors import Errors, OutputKey
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.compare import accept_nan
from jax2tf.exporting.verify.samples import calls_up_to, has_nan
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.integer_only import Port
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import FULL, Recipe
from jax2tf.quantise.result import QuantisedPorts
from jax2tf.quantise.search import Score, Solution, search, squared_sensitivities

_CALLS_IN_A_QUICK_TRIAL, _DATASETS_IN_A_QUICK_TRIAL = 12, 2
# An error that grew by more than this over the second half of a stream is taken to grow on as it
# did, and has to stay within the budget for a stream four times as long.
_STILL_GROWING, _MOST_GROWTH = 1.25, 2.0
# Half of its square.
_MOST_OF_AN_ERROR = 0.7


class Measurement(NamedTuple):
    errors: Errors
    score: Score


Measurements = dict[Dataset, Measurement]


@dataclass
class Outcome:
    solution: Solution
    written: Written
    # Of every layer's first choice, and of the solution. Empty if there was no runtime.
    first: Measurements = field(default_factory=dict)
    last: Measurements = field(default_factory=dict)
    runtimes: Sequence[str] = ()


def _worst_score(measurements: Iterable[Measurement]) -> Score:
    return Score(*map(max, zip(*(each.score for each in measurements))))


@dataclass
class Trials:
    """Writes the model to `path`, again and again, and runs it there."""

    backend: QuantisingBackend
    recipe: Recipe
    cases: Cases
    planner: Planner
    logits: Collection[OutputKey]
    budget: Budget
    path: Path
    # The quantised inputs and outputs of what was last written.
    ports: QuantisedPorts = field(default_factory=dict)

    def meet_budget(self, split: Split, probes: Sequence[Dataset]) -> Outcome:
        """Leave at `path` the narrowest model found within the budget, or raise."""
        examples, progress = [split.held_out, split.rest], self.backend.settings.progress
        self.write(self.planner.first_choices())
        with time_limits.runtimes(self.backend, self.path, self.cases.time_limit) as runtimes:
            quickest = [*runtimes.values()][-1]
            progress("Measuring the error")
            first = self._measure(quickest, examples) | self._screen(quickest, probes)
            solution, last = self._search(quickest, first, split)
            written, measured = self.write(solution.precisions), list(last.values())
            real = {id(sample) for data in examples for sample in data.calls}
            for where, runtime in runtimes.items():
                progress(f"Verifying the quantised model on {where}")
                if runtime is not quickest:
                    measured += self._measure(runtime, examples).values()
                # The made-up sizes do not count, but have to run.
                others = [x for x in self.cases.samples if id(x) not in real]
                collections.deque(self._run(runtime, others), maxlen=0)
        hardest = max(last, key=lambda data: last[data].score.excess)
        score = _worst_score(measured)
        if self.recipe.integer_io and not self.budget.is_met(score):
            raise self._integer_refusal(score, hardest, solution.precisions)
        self.budget.check(score, hardest.description, solution, self.recipe)
        return Outcome(solution, written, first, last, list(runtimes))

    def _integer_refusal(self, score: Score, data: Dataset, widest: Precisions) -> ExportError:
        """Find what breaks the budget in integers: the scale of an input or output, or layers."""
        floats, quick = dict.fromkeys(widest, FULL), [data]
        own = [port for port in self.planner.ports if not port.state]
        with time_limits.runtimes(self.backend, self.path, self.cases.time_limit) as runtimes:

            def trial(
                precisions: Precisions, isolated: Sequence[Layer] | None, ports: Sequence[Port] = ()
            ) -> Score:
                self.write(precisions, isolated or (), ports)
                return _worst_score(self._measure([*runtimes.values()][-1], quick).values())

            if (
                own
                and trial(floats, (), own).error > _MOST_OF_AN_ERROR * trial(widest, (), own).error
            ):
                effects = {port: trial(floats, (), [port]).error for port in own}
                return self.budget.refusal_of_ports(score, data.description, effects, self.recipe)
            progress = self.backend.settings.progress
            squared = squared_sensitivities(self.planner, trial, widest, floats, 0, progress)
        solution = Solution(widest, {layer: math.sqrt(x) for layer, x in squared.items()})
        return self.budget.refusal_of_layers(score, data.description, solution)

    def write(
        self,
        precisions: Precisions,
        isolated: Sequence[Layer] = (),
        ports: Sequence[Port] | None = None,
    ) -> Written:
        """Replace what is at `path`. `ports` limits the inputs and outputs that are quantised."""
        shutil.rmtree(self.path) if self.path.is_dir() else self.path.unlink(missing_ok=True)
        every = self.planner.ports
        model = self.planner.quantise(precisions, isolated, every if ports is None else ports)
        held = {port.name for port in every if port.state and port.is_held}
        self.ports = {
            side: {name: quantiser for name, quantiser in own.items() if name not in held}
            for side, own in model.ports.items()
        }
        written = self.backend.write_as(self.cases.entries, self.cases.samples, self.path, model)
        memory.release()
        return written

    def _run(self, runtime: Runtime, calls: Samples) -> Iterator[tuple[Sample, Feeds]]:
        """Run what was last written from its initial state. Its results come as floats."""

        def call(entry: Entry, feeds: Feeds) -> Feeds:
            taken, given = (self.ports.get((entry.name, x), {}) for x in ("inputs", "outputs"))
            quantised = {name: each.quantise(feeds[name]) for name, each in taken.items()}
            results = runtime.run(entry, self.backend.as_stored(entry, feeds) | quantised)
            return results | {name: each.dequantise(results[name]) for name, each in given.items()}

        if is_held := (reset := self.cases.entries[-1]).state.held:
            runtime.run(reset, {})
        return in_sequence(calls, call, holds_state=is_held)

    def _measure(self, runtime: Runtime, datasets: Sequence[Dataset]) -> Measurements:
        """The errors of what was last written. Datasets with the same sequence share one run."""
        found: Measurements = {}
        for calls in {id(data.calls): data.calls for data in datasets}.values():
            sharing = [data for data in datasets if data.calls is calls]
            late, early = ({data: Errors(self.logits) for data in sharing} for _ in range(2))
            pools = {id(x): (data, late[data]) for data in sharing for x in data.counted}
            pools |= {id(x): (data, early[data]) for data in sharing for x in data.earlier}
            for sample, got in self._run(runtime, calls):
                if id(sample) in pools:
                    data, errors = pools[id(sample)]
                    got = accept_nan(calls_up_to(sample, calls), got) if has_nan(got) else got
                    rows, names = data.rows.get(id(sample), ()), sample.entry.own_outputs
                    pair = (
                        {n: np.asarray(x[n][rows]) for n in names} for x in (got, sample.expected)
                    )
                    errors.add(sample.entry.name, *pair)
            for data in sharing:
                growth = float(late[data].worst()) / float(early[data].worst() or math.inf)
                factor = min(growth, _MOST_GROWTH) ** 2 if growth > _STILL_GROWING else 1
                found[data] = Measurement(late[data], self.budget.score(late[data], factor))
        return found

    def _screen(self, runtime: Runtime, probes: Sequence[Dataset]) -> Measurements:
        """Measure what was last written on each probe that the float32 model passes.

        It does not where the model is chaotic, or where the runtime cannot run the probe at all.
        """

        def attempt(probe: Dataset) -> Measurement:
            try:
                return self._measure(runtime, [probe])[probe]
            except ExportError:
                return Measurement(Errors(), Score(math.inf, math.inf))

        found = {probe: attempt(probe) for probe in probes}
        if failed := [probe for probe in probes if found[probe].score.excess > 1]:
            self.write(dict.fromkeys(self.planner.layers, FULL))
            for probe in failed:
                if attempt(probe).score.excess > 1:
                    del found[probe]
        return found

    def _search(
        self, runtime: Runtime, first: Measurements, split: Split
    ) -> tuple[Solution, Measurements]:
        """Find precisions that meet the budget on the datasets in `first`, and measure them."""
        failing = [data for data in first if first[data].score.excess > 1]
        # The other examples would tell the same as those held out.
        failing = [x for x in failing if x is not split.rest or split.held_out not in failing]
        failing.sort(key=lambda data: -first[data].score.excess)
        quick = [x.shortened(_CALLS_IN_A_QUICK_TRIAL) for x in failing[:_DATASETS_IN_A_QUICK_TRIAL]]
        last = dict(first)

        def trial(precisions: Precisions, isolated: Sequence[Layer] | None) -> Score:
            self.write(precisions, isolated or ())
            if isolated is not None:
                return _worst_score(self._measure(runtime, quick).values())
            # A long stream is run only once all else has passed.
            last.update(short := self._measure(runtime, [x for x in first if not x.earlier]))
            if (score := _worst_score(short.values())).excess > 1:
                return score
            last.update(self._measure(runtime, [x for x in first if x.earlier]))
            return _worst_score(last.values())

        progress = self.backend.settings.progress
        return search(self.planner, _worst_score(first.values()), trial, progress), last
