"""Choosing the inputs that calibrate a quantised model, and those held out to measure its error."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jax2tf.backends.common.interface import Sample, Samples, samples_of
from jax2tf.errors import InputError
from jax2tf.exporting.verify.cases import Cases
from jax2tf.exporting.verify.compare import difference
from jax2tf.exporting.verify.reference import Reference
from jax2tf.exporting.verify.samples import has_nan
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import random_feeds
from jax2tf.frontend.state import output_name
from jax2tf.ir.arrays import ArrayKey

# An index into all of a sample's outputs.
Rows = tuple[slice | np.ndarray, ...]
# Without examples, random inputs are added until the outputs have this many elements in all.
_ELEMENTS_FOR_AN_ESTIMATE, _MOST_RANDOM_INPUTS = 4096, 16
_MANY, _ROUNDING, _SHORT_STREAM = 16, 1e-3, 128


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs over which errors are pooled, and held to the budget."""

    description: str
    counted: Samples
    # For a model with state: all the calls to make, in order.
    sequence: Samples = ()
    # By the id of a sample of which only a part counts.
    rows: Mapping[int, Rows] = field(default_factory=dict)
    # Calls earlier in the sequence, whose error tells whether it is still growing.
    earlier: Samples = ()

    @property
    def calls(self) -> Samples:
        return self.sequence or self.counted

    def shortened(self, count: int) -> Self:
        """With at most `count` calls of each signature, unless state links them."""
        if self.earlier:  # A made-up stream, all of whose calls have JAX's answers.
            calls = self.sequence[:_SHORT_STREAM]
            return replace(self, counted=calls[len(calls) // 2 :], sequence=calls, earlier=())
        if self.sequence:
            return self
        seen, kept = collections.Counter[Entry](), []
        for sample in self.counted:
            seen[sample.entry] += 1
            kept += [sample] * (seen[sample.entry] <= count)
        return replace(self, counted=kept)


def run_in_jax(reference: Reference, label: str, inputs: Iterable[Feeds]) -> Iterator[Sample]:
    """Samples for made-up inputs, as one sequence. It ends where JAX gives no answer, or NaN."""
    entry, state = reference.entry, reference.entry.state.initial
    for number, feeds in enumerate(inputs):
        if any(feeds[name].shape != x.shape for name, x in state.items() if name in feeds):
            continue  # The state's dynamic dimensions keep their sizes throughout a sequence.
        try:
            result = reference.run_random(feeds | state)
        except Exception:  # A check, an endless loop, or the user's code at an unusual size.
            return
        if has_nan(outputs := {name: result.outputs[name] for name in entry.own_outputs}):
            return
        state = {name: result.outputs[output_name(name)] for name in entry.state.names}
        yield Sample(entry, label, feeds, outputs, fresh=not number, reached=result.reached)


def is_placeholder(examples: Sequence[Feeds]) -> bool:
    """Whether these only give shapes, as zeros do: their largest input has no varied values."""
    name = max(examples[0], key=lambda name: examples[0][name].size, default=None)
    arrays = [x[name] for x in examples if name is not None and x[name].size]
    if any(x.size > 1 for x in arrays):
        return all((x == x.flat[0]).all() for x in arrays)
    return len({x.item() for x in arrays}) < 2


def _are_placeholders(samples: Samples) -> bool:
    """As `is_placeholder`, leaving out the state, which starts as zeros in real use too."""
    names = samples[0].entry.own_inputs.trees.leaves
    return is_placeholder([{name: sample.feeds[name] for name in names} for sample in samples])


class Split:
    """Divides the samples on which JAX is `stable` between calibration and measurement.

    Only real inputs calibrate. A signature that has none is measured on random ones.
    """

    def __init__(self, cases: Cases, stable: Samples, *, needs_ranges: bool) -> None:
        self._cases = cases
        self._calibrating: list[Sample] = []
        self._held_out: list[Sample] = []
        self._rows: dict[int, Rows] = {}
        self.warnings: list[str] = []
        # By signature: its real inputs, or else its random ones.
        self.typical = {
            entry: self._typical(entry, samples_of(entry, stable))
            for entry in cases.entries
            if not isinstance(entry, ResetEntry)
        }
        lone = [own[0] for own in self.typical.values() if not self._divide(own)]
        # A lone example can be spared if others calibrate, and its own graph needs no ranges.
        self.is_independent = not lone or (bool(self._calibrating) and not needs_ranges)
        self._held_out += lone
        self._calibrating += [] if self.is_independent else lone
        self.has_examples = any(x.entry.signature.examples for x in self._calibrating)
        if not self.is_independent and needs_ranges:
            self.warnings.append(
                f"{lone[0].entry.name} has one example, which both fixes the ranges and measures "
                "the error, so new inputs may show much more; give more examples"
            )
        every = [sample for own in self.typical.values() for sample in own]
        places = {id(sample): place for place, sample in enumerate(cases.samples)}
        sequence = cases.samples if cases.entries[0].state.names else []
        sequence = sequence[: 1 + max(places.get(id(sample), 0) for sample in every)]
        self.calibration = Dataset("", self._calibrating, sequence)
        self.held_out = Dataset(self._description(), self._held_out, sequence, self._rows)
        whole = set(map(id, self._held_out)) - self._rows.keys()
        self.rest = Dataset(
            "the other examples", [x for x in every if id(x) not in whole], sequence
        )

    def _typical(self, entry: Entry, stable: list[Sample]) -> list[Sample]:
        given = [x for x in stable if x.given_by_user]
        examples = [x for x in given if x.label.startswith("example")]
        if (real := examples or given[:1]) and not _are_placeholders(real):
            keys = (tuple(map(ArrayKey, x.feeds.values())) for x in real)
            return real if entry.state.names else list(dict(zip(keys, real)).values())
        if examples and entry.own_inputs.types:
            self.warnings.append(
                f"the examples of {entry.name} hold one value throughout, so they do not "
                "calibrate; give real inputs"
            )
        if not (made_up := [x for x in stable if x.label.startswith("random")] or stable):
            raise InputError(
                f"JAX's own answers for {entry.name} change with a rounding error on random "
                "inputs, so the cost of quantising cannot be measured; give examples"
            )
        if entry.state.names or not entry.own_inputs.types:
            return made_up
        elements, sizes = max(
            (sum(y.size for y in x.expected.values()), [*entry.sizes_of(x.feeds).items()])
            for x in made_up
        )
        count = min(_ELEMENTS_FOR_AN_ESTIMATE // max(elements, 1), _MOST_RANDOM_INPUTS)
        more = (random_feeds(entry, dict(sizes), seed) for seed in range(10, 10 + count))
        return [*made_up, *run_in_jax(self._cases.references[entry], "random inputs", more)]

    def _divide(self, own: list[Sample]) -> bool:
        """Share out one signature's samples; False for a lone example that cannot be divided."""
        if not own[0].given_by_user or _are_placeholders(own):
            self._held_out += own
        elif len(own) > 1:
            is_held = _every_few(len(own))
            self._held_out += [x for x, held in zip(own, is_held) if held]
            self._calibrating += [x for x, held in zip(own, is_held) if not held]
        elif found := _divide_rows(own[0], self._cases.references[own[0].entry]):
            self._held_out += own
            self._calibrating.append(found[0])
            self._rows[id(own[0])] = found[1]
        else:
            return False
        return True

    def _description(self) -> str:
        real = [x for x in self._held_out if x.given_by_user and id(x) not in self._rows]
        use = "held out from calibration" if self.is_independent else "that also calibrated"
        parts = [f"{len(real)} example{'s' * (len(real) > 1)} {use}"] * bool(real)
        parts += ["rows of the example that were held out from calibration"] * bool(self._rows)
        parts += ["random inputs"] * any(not x.given_by_user for x in self._held_out)
        return " and ".join(parts)


def _every_few(count: int) -> np.ndarray:
    """A mask of those to hold out: every fourth, or of a few every third, and at least one."""
    step = 4 if count >= _MANY else min(3, count)
    return np.asarray(np.arange(count) % step == step - 1)


def _divide_rows(sample: Sample, reference: Reference) -> tuple[Sample, Rows] | None:
    """A copy of an example in which others replace some rows, and the index of those rows.

    The rows are those of a batch, or the end of a causal sequence: JAX has to show that replacing
    them leaves the other rows' outputs as they were.
    """
    outputs = [sample.expected[name] for name in sample.entry.own_outputs]
    axis = next((i for i, size in enumerate(outputs[0].shape) if size > 1), None)
    if axis is None or sample.entry.state.names:
        return None
    lead, before = outputs[0].shape[: axis + 1], (slice(None),) * axis
    divided = {name: x for name, x in sample.feeds.items() if x.shape[: axis + 1] == lead}
    if not divided or any(y.shape[: axis + 1] != lead for y in outputs):
        return None
    for is_held in (_every_few(lead[-1]), np.sort(_every_few(lead[-1]))):
        order = np.arange(lead[-1])
        order[is_held] = np.resize(order[~is_held], is_held.sum())
        feeds = sample.feeds | {name: x.take(order, axis) for name, x in divided.items()}
        for copy in run_in_jax(reference, sample.label, [feeds]):
            kept = (
                [y.compress(~is_held, axis) for y in ys] for ys in (copy.expected.values(), outputs)
            )
            if all(difference(*pair).relative < _ROUNDING for pair in zip(*kept)):
                return copy, (*before, is_held)
    return None
