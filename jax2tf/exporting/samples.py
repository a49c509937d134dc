"""Inputs on which to compare an export with JAX, and JAX's answers to them."""

import collections
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.interface import Backend, Sample, Samples, Settings, in_sequence
from jax2tf.errors import InputError
from jax2tf.exporting import limits
from jax2tf.exporting.oracle import FailedCheck, Oracle
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.made_up import Assignment, random_feeds, two_sizes
from jax2tf.frontend.sizes import constraints_hold
from jax2tf.frontend.state import output_name
from jax2tf.frontend.values import check_range

# What a signature with preprocessing was given, and the model's inputs.
Example = tuple[Feeds | None, Feeds]
# In bytes. A larger state is compared only where a sequence ends, since each sample would hold it.
_LARGEST_STATE_KEPT = 2**20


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
    """The calls that verify an export. All is checked when it is made, and JAX runs later."""

    def __init__(self, entries: Sequence[Entry], backend: Backend) -> None:
        self._entries = [entry for entry in entries if not isinstance(entry, Reset)]
        self._reset = next((entry for entry in entries if isinstance(entry, Reset)), None)
        self._settings, self._state = backend.settings, entries[0].state
        self._oracles = {entry: Oracle(entry) for entry in entries}
        self._weights: list[jax.Array] = []
        self._examples: dict[Entry, list[Example]] = {}
        self._sizes: dict[Entry, list[Assignment]] = {}
        for entry in self._entries:
            prepared = (backend.prepared(entry, example) for example in entry.signature.examples)
            self._examples[entry] = [(raw, _checked_example(entry, x)) for raw, x in prepared]
            if backend.settings.quantize:
                _check_for_calibration(entry, [feeds for _, feeds in self._examples[entry]])
            self._sizes[entry] = _sizes_to_try(entry, backend.settings)
            given = [entry.sizes_of(feeds) for _, feeds in self._examples[entry]]
            if not self._sizes[entry] and not given:
                raise InputError(
                    "found no sizes of the free dimensions that meet the constraints; check them, "
                    "or give example inputs that do"
                )
            for sizes in {str(sizes): sizes for sizes in given + self._sizes[entry]}.values():
                limits.check_sizes(entry, sizes, compiled=backend.settings.jit_compile is True)
            for name, array in entry.given_arrays.items():
                check_range(f"the input {name}", array)
        self._samples: list[Sample] = []
        self._values: Feeds = {}
        self._is_fresh = True
        self._refusals: dict[Entry, FailedCheck] = {}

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
            for turns in (range(1), range(3))[bool(self._samples) :]:
                self._restart()
                for turn, entry in itertools.product(turns, self._entries):
                    self._add_made_up(entry, turn)
            self._restart()
        self._weights = []
        verified = {sample.entry for sample in self._samples}
        for entry in (entry for entry in self._entries if entry not in verified):
            raise InputError(
                f"made-up inputs fail a check of {entry.name} ({self._refusals[entry]}), so "
                "nothing could be verified; give examples that pass it"
            )
        return self._samples

    def _restart(self) -> None:
        if self._samples and not self._is_fresh:
            if self._reset:
                self._add(
                    self._reset, "", {}, self._oracles[self._reset](self._values, self._weights)
                )
            else:
                self._samples[-1].expected.update(
                    {output_name(name): x for name, x in self._values.items()}
                )
        self._values, self._is_fresh = self._state.initial, True

    def _add(
        self,
        entry: Entry,
        label: str,
        feeds: Feeds,
        answers: Feeds,
        raw: Feeds | None = None,
        given_by_user: bool = False,
    ) -> None:
        self._values = {name: answers[output_name(name)] for name in self._values}
        size = sum(x.nbytes for x in self._values.values())
        if self._state.held or size > _LARGEST_STATE_KEPT:
            answers = {name: answers[name] for name in entry.own_outputs}
        self._samples.append(
            Sample(entry, label, feeds, answers, raw, given_by_user, self._is_fresh)
        )
        self._is_fresh = False

    def _add_examples(self, entry: Entry) -> None:
        for number, (raw, feeds) in enumerate(self._examples[entry], 1):
            try:
                answers = self._oracles[entry](feeds | self._values, self._weights)
            except FailedCheck as error:
                raise InputError(
                    f"example {number} fails a check of {entry.name}: {error}"
                ) from None
            self._add(entry, f"example {number}", feeds, answers, raw=raw, given_by_user=True)

    def _add_made_up(self, entry: Entry, turn: int) -> None:
        if not (choices := self._sizes[entry]):
            return
        sizes, arrays = choices[turn % len(choices)], {} if turn else entry.given_arrays
        given = {name: x.astype(entry.inputs[name][1]) for name, x in arrays.items()}
        best = None
        for gentle in (False, True):
            feeds = random_feeds(entry, sizes, turn, gentle)
            feeds = self._settings.buckets.without_padding(feeds) | given
            try:
                best = feeds, self._oracles[entry](feeds | self._values, self._weights)
            except FailedCheck as error:
                self._refusals[entry] = error
                continue
            if not any(np.isnan(x).any() for x in best[1].values()):
                break
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        label = ("the given arrays" if given else "random inputs") + f" with {where}" * bool(where)
        if best:
            self._add(entry, label, *best, given_by_user=bool(given) and len(given) == len(feeds))


def _sizes_to_try(entry: Entry, settings: Settings) -> list[Assignment]:
    if not (choices := two_sizes(entry)) or not entry.free_dims:
        return choices
    padded = [choices[0] | sizes for sizes in settings.buckets.needing_padding(entry)]
    constraints = compat.constraints_of(entry.free_dims[0])
    return choices + [sizes for sizes in padded if constraints_hold(constraints, sizes)]


def with_state(sample: Sample, samples: Samples) -> Sample:
    """With JAX's state among its feeds, which is found by running the samples before it again."""
    if not sample.entry.state.initial:
        return sample
    end = next(i for i, other in enumerate(samples) if other is sample)
    start = max(i for i in range(end + 1) if samples[i].fresh)
    oracles = {other.entry: Oracle(other.entry) for other in samples}
    last: Feeds = {}

    def run(entry: Entry, feeds: Feeds) -> Feeds:
        last.clear()
        last.update(feeds)
        return oracles[entry](feeds)

    collections.deque(in_sequence(samples[start : end + 1], run), maxlen=0)
    return sample._replace(feeds=last)
