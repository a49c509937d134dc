"""Inputs on which to compare an export with JAX, and JAX's answers to them."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.child_process import TimeLimit
from jax2tf.backends.common.interface import (
    Backend,
    Sample,
    Samples,
    in_sequence,
    samples_of,
)
from jax2tf.errors import InputError
from jax2tf.exporting import limits, memory, time_limits
from jax2tf.exporting.answers import Answers, Endless
from jax2tf.exporting.oracle import Answer, FailedCheck, Oracle
from jax2tf.exporting.probes import Probes
from jax2tf.exporting.probing import Probe, Probing, as_sample
from jax2tf.frontend import compat
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import Assignment, random_feeds, sizes_text, two_sizes
from jax2tf.frontend.sizes import constraints_hold
from jax2tf.frontend.state import output_name
from jax2tf.frontend.values import check_range

# What a signature with preprocessing was given, and the model's inputs.
Example = tuple[Feeds | None, Feeds]


def _checked_example(entry: Entry, given: object) -> Feeds:
    example, feeds = entry.own_inputs.flat_example(given), {}
    for name, (shape, dtype) in entry.own_inputs.types.items():
        value = example[name]
        array = np.asarray(jax.random.key_data(value) if compat.key_impl(value) else value)
        feeds[name] = array.astype(dtype, copy=False) if array.dtype.kind in "biufcV" else array
        lossless = dtypes.is_inexact(dtype) or np.array_equal(feeds[name], array)
        if array.ndim != len(shape) or feeds[name].dtype != dtype or not lossless:
            raise InputError(
                f"the example for {name} is {array.dtype}{list(array.shape)}, which does not fit "
                f"its spec {dtype}{list(shape)}"
            )
    return feeds


def _check_for_calibration(entry: Entry, examples: Sequence[Feeds]) -> None:
    labelled = {f"example {number}": feeds for number, feeds in enumerate(examples, 1)}
    for label, feeds in (labelled | {"the given array": entry.given_arrays}).items():
        for name, x in feeds.items():
            if dtypes.is_inexact(x.dtype) and np.isnan(x).any():
                raise InputError(
                    f"{label} for {name} of {entry.name} holds NaN, by which no error or range can "
                    "be measured; leave it out, or fill in its missing values"
                )


class Script:
    """The calls that verify an export. All is checked when it is made, and JAX runs later.

    Its samples are typical inputs, for all that is known, and also serve to calibrate, to time and
    to warm up. Its probes only verify.
    """

    def __init__(
        self, entries: Sequence[Entry], backend: Backend, time_limit: float | None = None
    ) -> None:
        self._entries = [entry for entry in entries if not isinstance(entry, Reset)]
        self.reset = next((entry for entry in entries if isinstance(entry, Reset)), None)
        self._buckets, self._state = backend.buckets, entries[0].state
        self._is_run, self._seconds = not backend.missing_runtime(), time_limit
        self._answers = {entry: Answers(entry) for entry in entries}
        self.oracles = {entry: answers.oracle for entry, answers in self._answers.items()}
        self._draws = {entry: Probes(entry) for entry in self._entries}
        self._weights: list[jax.Array] = []
        self._examples: dict[Entry, list[Example]] = {}
        self._sizes: dict[Entry, list[Assignment]] = {}
        for entry in self._entries:
            prepared = (backend.prepared(entry, example) for example in entry.signature.examples)
            self._examples[entry] = [(raw, _checked_example(entry, x)) for raw, x in prepared]
            if backend.settings.quantize:
                _check_for_calibration(entry, [feeds for _, feeds in self._examples[entry]])
            self._sizes[entry] = _sizes_to_try(entry, backend.buckets)
            given = [entry.sizes_of(feeds) for _, feeds in self._examples[entry]]
            if not self._sizes[entry] and not given:
                raise InputError(
                    "found no sizes of the dynamic dimensions that meet the constraints; check "
                    "them, or give example inputs that do"
                )
            for sizes in {str(sizes): sizes for sizes in given + self._sizes[entry]}.values():
                limits.check_sizes(entry, sizes, compiled=backend.is_compiled)
            for name, array in entry.given_arrays.items():
                check_range(f"the input {name}", array)
        self.samples: list[Sample] = []
        self.probes: dict[Entry, list[Probe]] = {}
        self.warnings: list[str] = []
        self._values: Feeds = {}
        self._is_fresh = True
        self._refusals: dict[Entry, FailedCheck | Endless] = {}

    @property
    def time_limit(self) -> TimeLimit:
        if self._seconds is not None:
            return TimeLimit(float(self._seconds))
        arrays = [*self._entries[0].parameters.arrays, *self._entries[0].jaxpr.consts]
        size = sum(x.nbytes for x in arrays if isinstance(x, np.ndarray | jax.Array) and x.ndim)
        return time_limits.default_limit(self._answers.values(), size)

    def run(self) -> list[Sample]:
        """With state, examples are one sequence; then signatures take turns on made-up ones."""
        # Once, since JAX would copy NumPy's arrays at every call.
        arrays = self._entries[0].parameters.arrays
        self._weights = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arrays]
        self._restart()
        if not self._state.initial:
            for entry in self._entries:
                self._add_examples(entry)
                for turn in range(len(self._sizes[entry])):
                    self._add_made_up(entry, turn)
        else:
            for entry in self._entries:
                self._add_examples(entry)
            for turns in (range(1), range(3))[bool(self.samples) :]:
                self._restart()
                for turn, entry in itertools.product(turns, self._entries):
                    self._add_made_up(entry, turn)
            self._restart()
        for entry in self._entries:
            if not (own := samples_of(entry, self.samples)):
                refusal = self._refusals[entry]
                what = "fail a check of" if isinstance(refusal, FailedCheck) else "do not suit"
                raise InputError(
                    f"made-up inputs {what} {entry.name} ({refusal}), so nothing could be "
                    "verified; give examples of real inputs, or their `ranges`"
                )
            if self._is_run:
                self._add_probes(entry, own)
        self._weights = []
        return self.samples

    def _add_probes(self, entry: Entry, samples: Samples) -> None:
        probing = Probing(self._draws[entry], self._answers[entry], self._buckets, self._weights)
        self.probes[entry] = [*probing.of_values(samples), *probing.of_sizes(samples)]
        self.warnings += probing.warnings

    def _restart(self) -> None:
        if self.samples and not self._is_fresh:
            if self.reset:
                self._add(
                    self.reset, "", {}, self.oracles[self.reset].run(self._values, self._weights)
                )
            else:
                self.samples[-1].expected.update(
                    {output_name(name): x for name, x in self._values.items()}
                )
        self._values, self._is_fresh = self._state.initial, True

    def _add(
        self,
        entry: Entry,
        label: str,
        feeds: Feeds,
        answer: Answer,
        raw: Feeds | None = None,
        given_by_user: bool = False,
    ) -> None:
        self._values = {name: answer.outputs[output_name(name)] for name in self._values}
        sample = as_sample(entry, label, feeds, answer)
        self.samples.append(
            sample._replace(raw=raw, given_by_user=given_by_user, fresh=self._is_fresh)
        )
        self._is_fresh = False
        memory.release()

    def _add_examples(self, entry: Entry) -> None:
        for number, (raw, feeds) in enumerate(self._examples[entry], 1):
            try:
                answer = self._answers[entry].to_real(feeds | self._values, self._weights)
            except FailedCheck as error:
                raise InputError(
                    f"example {number} fails a check of {entry.name}: {error}"
                ) from None
            self._add(entry, f"example {number}", feeds, answer, raw=raw, given_by_user=True)

    def _add_made_up(self, entry: Entry, turn: int) -> None:
        if not (choices := self._sizes[entry]):
            return
        sizes, arrays = choices[turn % len(choices)], {} if turn else entry.given_arrays
        given = {name: x.astype(entry.inputs[name][1]) for name, x in arrays.items()}
        is_given = bool(given) and len(given) == len(entry.own_inputs.types)
        best = None
        for number, feeds in enumerate(self._candidates(entry, sizes, turn)):
            feeds = self._buckets.without_padding(feeds) | given
            try:
                best = feeds, self._answers[entry].to_made_up(feeds | self._values, self._weights)
            except (FailedCheck, Endless) as error:
                self._refusals[entry] = error
            # Probes stand in only for inputs that JAX does not answer at all.
            has_nan = best and any(np.isnan(x).any() for x in best[1].outputs.values())
            if is_given or (best and (number or not has_nan)):
                break
        where = sizes_text(sizes)
        label = ("the given arrays" if given else "random inputs") + f" with {where}" * bool(where)
        if best:
            self._add(entry, label, *best, given_by_user=is_given)

    def _candidates(self, entry: Entry, sizes: Assignment, turn: int) -> Iterator[Feeds]:
        yield from (random_feeds(entry, sizes, turn, gentle) for gentle in (False, True))
        yield from (draw.feeds for draw in self._draws[entry].at(sizes) if draw.is_mild)


def _sizes_to_try(entry: Entry, buckets: Buckets) -> list[Assignment]:
    if not (choices := two_sizes(entry)) or not entry.dynamic_dims:
        return choices
    padded = [choices[0] | sizes for sizes in buckets.needing_padding(entry)]
    constraints = compat.constraints_of(entry.dynamic_dims[0])
    return choices + [sizes for sizes in padded if constraints_hold(constraints, sizes)]


def leading_to(sample: Sample, samples: Samples) -> Samples:
    """The sample, after those that made the state which it starts from."""
    if not sample.entry.state.initial:
        return [sample]
    end = next(i for i, other in enumerate(samples) if other is sample)
    return samples[max(i for i in range(end + 1) if samples[i].fresh) : end + 1]


def with_state(calls: Samples, oracles: Mapping[Entry, Oracle]) -> Sample:
    """The last, with JAX's state among its feeds, which is found by running the others again."""
    last: Feeds = {}

    def run(entry: Entry, feeds: Feeds) -> Feeds:
        last.clear()
        last.update(feeds)
        return oracles[entry](feeds)

    collections.deque(in_sequence(calls, run), maxlen=0)
    return calls[-1]._replace(feeds=last)
