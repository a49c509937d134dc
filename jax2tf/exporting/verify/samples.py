"""Samples: the user's examples and random inputs, each with JAX's outputs.

They are typical inputs, as far as is known, so they also serve to calibrate, time and warm up.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Backend, Sample, Samples, samples_of
from jax2tf.errors import InputError, listing, summary
from jax2tf.exporting import memory
from jax2tf.exporting.verify import size_limits
from jax2tf.exporting.verify.probe_inputs import InputGenerator
from jax2tf.exporting.verify.reference import EndlessLoop, FailedCheck, JaxRun, Reference
from jax2tf.frontend import compat
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.overflow import check_range
from jax2tf.frontend.random_inputs import DimSizes, sizes_fitting, sizes_text, two_sizes
from jax2tf.frontend.sizes import shape_at
from jax2tf.frontend.state import output_name
from jax2tf.frontend.trees import Tree

# A larger state is compared only where a sequence ends, since each sample would hold a copy.
_MAX_STATE_BYTES_KEPT = 2**20
_MAX_EXAMPLES_NAMED = 3


class InputPlan(NamedTuple):
    """The inputs for the samples of one entry, checked but not yet run."""

    # Each example before preprocessing (None without any), and as the model takes it.
    examples: list[tuple[Feeds | None, Feeds]]
    sizes: list[DimSizes]  # For the random inputs.
    generator: InputGenerator


def plan_inputs(entries: Sequence[Entry], backend: Backend) -> dict[Entry, InputPlan]:
    """Check the examples and choose sizes. JAX does not run, so bad input is refused quickly."""
    return {entry: _plan(entry, backend) for entry in entries if not isinstance(entry, ResetEntry)}


def _plan(entry: Entry, backend: Backend) -> InputPlan:
    prepared = (backend.prepared(entry, example) for example in entry.signature.examples)
    examples = [(raw, _checked_example(entry, x)) for raw, x in prepared]
    if backend.settings.quantize:
        _refuse_nan(entry, [feeds for _, feeds in examples])
    if sizes := two_sizes(entry):
        padded = (sizes[0] | each for each in backend.buckets.needing_padding(entry))
        sizes += list(filter(entry.meets_constraints, padded))
    given = [entry.sizes_of(_with_start(entry, feeds, sizes)) for _, feeds in examples]
    if not sizes and not given:
        raise InputError(
            "found no sizes of the dynamic dimensions that meet the constraints; check them, or "
            "give example inputs that do"
        )
    for each in {str(each): each for each in given + sizes}.values():
        size_limits.check_sizes(entry, each, compiled=backend.is_compiled)
    for name, array in entry.given_arrays.items():
        check_range(f"the input {name}", array)
    return InputPlan(examples, sizes, InputGenerator(entry))


def _checked_example(entry: Entry, given: object) -> Feeds:
    example, feeds = _flat_example(entry, given), {}
    for name, (shape, dtype) in entry.own_inputs.types.items():
        if name not in example:
            continue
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


def _flat_example(entry: Entry, given: object) -> Mapping[str, Tree]:
    """An example by flat name. It may have a "state", for the parts that are given as specs."""
    own, state = entry.own_inputs, entry.state
    has_state = state.specs and "state" not in own.trees.arguments
    if not (has_state and isinstance(given, Mapping) and "state" in given):
        return own.flat_example(given)
    try:
        parts = state.trees.flat({"state": given["state"]})
    except ValueError as error:
        raise InputError(
            f"an example's state is nested otherwise than the specs: {summary(error):.300}"
        ) from None
    return {**own.flat_example({n: x for n, x in given.items() if n != "state"}), **parts}


def _with_start(entry: Entry, feeds: Feeds, preferred: Sequence[DimSizes]) -> Feeds:
    """Complete real inputs with zeros for the parts of the state that are given as specs."""
    missing = {name: entry.inputs[name] for name in entry.state.specs if name not in feeds}
    if not missing:
        return feeds
    if (sizes := sizes_fitting(entry, feeds, preferred)) is None:
        shapes = (
            f"{n} is {list(x.shape)} for {list(entry.inputs[n][0])}" for n, x in feeds.items()
        )
        raise InputError(
            f"an example does not fit the specs or constraints of {entry.name}: {listing(shapes)}"
        )
    return feeds | {n: np.zeros(shape_at(x, sizes), dtype) for n, (x, dtype) in missing.items()}


def _refuse_nan(entry: Entry, examples: Sequence[Feeds]) -> None:
    labelled = {f"example {number}": feeds for number, feeds in enumerate(examples, 1)}
    for label, feeds in (labelled | {"the given array": entry.given_arrays}).items():
        for name, x in feeds.items():
            if dtypes.is_inexact(x.dtype) and np.isnan(x).any():
                raise InputError(
                    f"{label} for {name} of {entry.name} holds NaN, by which no error or range can "
                    "be measured; leave it out, or fill in its missing values"
                )


def make_samples(
    plans: Mapping[Entry, InputPlan], references: Mapping[Entry, Reference], buckets: Buckets
) -> list[Sample]:
    """Run JAX on each entry's examples and on random inputs.

    With state, the examples are one sequence of calls. In a second one, the entries take turns on
    random inputs, three times; without examples, they first do so once. State with dynamic
    dimensions gets three turns at each of two sizes.
    """
    recorder = _Recorder(plans, references, buckets)
    for entry, plan in plans.items():
        recorder.add_examples(entry)
        for number in range(0 if entry.state.names else len(plan.sizes)):
            recorder.add_random(entry, number)
    if (state := next(iter(plans)).state).names:
        sequences = [range(3)] if recorder.samples else [range(1), range(3)]
        for numbers in [range(3), range(3, 6)] if state.specs else sequences:
            recorder.reset_state()
            for number, entry in itertools.product(numbers, plans):
                recorder.add_random(entry, number)
        recorder.reset_state()
    for entry in plans:
        if not samples_of(entry, recorder.samples):
            error = recorder.errors[entry]
            what = "fail a check of" if isinstance(error, FailedCheck) else "do not suit"
            raise InputError(
                f"made-up inputs {what} {entry.name} ({error}), so nothing could be verified; "
                "give examples of real inputs, or their `ranges`"
            )
    return recorder.samples


class _Recorder:
    """Makes calls in JAX, passing the state from each to the next, and records them as samples."""

    def __init__(
        self,
        plans: Mapping[Entry, InputPlan],
        references: Mapping[Entry, Reference],
        buckets: Buckets,
    ) -> None:
        self._plans, self._references, self._buckets = plans, references, buckets
        self._state = self._initial_state = next(iter(plans)).state.initial
        # The values with which this sequence started, for the state that is given as specs.
        self._start: Feeds = {}
        self._is_fresh = True
        self.samples: list[Sample] = []
        # By entry, why JAX last refused a generated input.
        self.errors: dict[Entry, FailedCheck | EndlessLoop] = {}

    def add_examples(self, entry: Entry) -> None:
        plan = self._plans[entry]
        for number, (raw, feeds) in enumerate(plan.examples, 1):
            if feeds.keys() & self._start.keys():
                self.reset_state()
            self._reset_unless_fitting(entry, feeds, plan.sizes)
            label, feeds = f"example {number}", _with_start(entry, feeds | self._start, plan.sizes)
            try:
                result = self._references[entry].run_example(feeds | self._state)
            except FailedCheck as error:
                raise InputError(f"{label} fails a check of {entry.name}: {error}") from None
            self._add(as_sample(entry, label, feeds, result), result, raw, given_by_user=True)

    def add_random(self, entry: Entry, number: int) -> None:
        """Add the entry's random sample with this number. The first has the arrays in `inputs`."""
        plan = self._plans[entry]
        if not plan.sizes:
            return
        sizes, arrays = plan.sizes[number % len(plan.sizes)], {} if number else entry.given_arrays
        given = {name: x.astype(entry.inputs[name][1]) for name, x in arrays.items()}
        all_given = bool(given) and len(given) == len(entry.own_inputs.trees.leaves)
        sizes = self._reset_unless_fitting(entry, {}, [sizes, *plan.sizes]) or sizes
        start = self._start or (_with_start(entry, given, [sizes]) if all_given else {})
        found = None
        for attempt, feeds in enumerate(plan.generator.typical(sizes, seed=number)):
            feeds = self._buckets.without_padding(feeds) | given | start
            try:
                found = feeds, self._references[entry].run_random(feeds | self._state)
            except (FailedCheck, EndlessLoop) as error:
                self.errors[entry] = error
            # NaN earns one more attempt. Further ones are only for inputs that JAX refuses.
            if all_given or (found and (attempt or not has_nan(found[1].outputs))):
                break
        if found:
            label = "the given arrays" if given else "random inputs"
            label += f" with {sizes_text(sizes)}" if sizes else ""
            self._add(as_sample(entry, label, *found), found[1], given_by_user=all_given)

    def reset_state(self) -> None:
        """End a sequence: call the entry that resets held state, or expect the final state."""
        if not self._is_fresh:
            if reset := next((x for x in self._references if isinstance(x, ResetEntry)), None):
                result = self._references[reset].run(self._state)
                self._add(as_sample(reset, "", {}, result), result)
            else:
                final = {output_name(name): x for name, x in self._state.items()}
                self.samples[-1].expected.update(final)
        self._state, self._start, self._is_fresh = self._initial_state, {}, True

    def _reset_unless_fitting(
        self, entry: Entry, feeds: Feeds, preferred: Sequence[DimSizes]
    ) -> DimSizes | None:
        """Return sizes that fit `feeds` and the state's dynamic dimensions, or end the sequence."""
        if not self._start:
            return None
        if (sizes := sizes_fitting(entry, feeds | self._start, preferred)) is None:
            self.reset_state()
        return sizes

    def _add(
        self, sample: Sample, result: JaxRun, raw: Feeds | None = None, given_by_user: bool = False
    ) -> None:
        sample = sample._replace(raw=raw, given_by_user=given_by_user, fresh=self._is_fresh)
        self.samples.append(sample)
        state = sample.entry.state
        self._state = {name: result.outputs[output_name(name)] for name in state.names}
        self._start = {name: sample.feeds[name] for name in state.specs}
        self._is_fresh = False
        memory.release()


def as_sample(entry: Entry, label: str, feeds: Feeds, result: JaxRun) -> Sample:
    """A sample that expects JAX's outputs, and its new state if that is small and an output."""
    outputs = dict(result.outputs)
    state_bytes = sum(outputs[name].nbytes for name in entry.state_outputs)
    if entry.state.held or state_bytes > _MAX_STATE_BYTES_KEPT:
        outputs = {name: outputs[name] for name in entry.own_outputs}
    return Sample(
        entry, label, feeds, outputs, iterations=result.iterations, reached=result.reached
    )


def calls_up_to(sample: Sample, samples: Samples) -> Samples:
    """The calls since the state was last reset, ending with `sample`."""
    if not sample.entry.state.names:
        return [sample]
    end = next(i for i, other in enumerate(samples) if other is sample)
    return samples[max(i for i in range(end + 1) if samples[i].fresh) : end + 1]


def labels(samples: Samples) -> str:
    """The samples' labels as one phrase, with many examples counted instead of named."""
    found = list(dict.fromkeys(sample.label for sample in samples if sample.label))
    examples = [label for label in found if label.startswith("example")]
    if len(examples) > _MAX_EXAMPLES_NAMED:
        found = [f"{len(examples)} examples", *(x for x in found if x not in examples)]
    return "; ".join(found)


def has_nan(outputs: Feeds) -> bool:
    return any(np.isnan(x).any() for x in outputs.values())


def has_no_finite_float(samples: Samples) -> bool:
    """Whether JAX's outputs have floats, and all of them are NaN or infinite."""
    outputs = [x for sample in samples for x in sample.expected.values() if x.size]
    floats = [x for x in outputs if dtypes.is_inexact(x.dtype)]
    return bool(floats) and not any(np.isfinite(x).any() for x in floats)
