"""Choosing the probes of an entry, and getting JAX's answers to them."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np

from jax2tf import dims
from jax2tf.backends.common.interface import Sample, Samples
from jax2tf.errors import InputError
from jax2tf.exporting import limits, python_paths, sample_warnings, verification
from jax2tf.exporting.answers import Answers, Endless
from jax2tf.exporting.oracle import Answer, FailedCheck
from jax2tf.exporting.probes import Draw, Probes
from jax2tf.frontend import edge_sizes
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import Assignment, random_feeds, sizes_text
from jax2tf.frontend.state import output_name

# In bytes. A larger state is compared only where a sequence ends, since each sample would hold it.
_LARGEST_STATE_KEPT = 2**20
_MOST_BYTES_HELD = 2**27
# Each costs a compilation.
_MOST_SIZES = 12
_LARGEST_ARRAY = 2**27
# The probes of values may take these seconds, or this share of what the samples took.
_SECONDS, _SHARE = 1.0, 0.25
FEWEST = 4
# An output that falls below this share of its usual size is in the tail of a sigmoid or the like,
# unless the inputs have fallen below the other.
_TAIL, _SMALL = 1e-3, 0.1


class Probe(NamedTuple):
    # From the initial state.
    calls: Samples
    # For a probe of sizes, and not of values.
    sizes: Assignment | None = None
    is_exact: bool = False
    # By output, the least scale on which it is judged.
    least_scales: Mapping[str, float] = MappingProxyType({})


def seconds_for_probes(seconds_for_samples: float) -> float:
    return max(_SECONDS, _SHARE * seconds_for_samples)


def as_sample(entry: Entry, label: str, feeds: Feeds, answer: Answer) -> Sample:
    outputs = answer.outputs
    size = sum(outputs[name].nbytes for name in entry.state_outputs)
    if entry.state.held or size > _LARGEST_STATE_KEPT:
        outputs = {name: outputs[name] for name in entry.own_outputs}
    return Sample(entry, label, feeds, dict(outputs), turns=answer.turns, reached=answer.reached)


def _elements(entry: Entry, sizes: Assignment) -> int:
    return sum(math.prod(dims.evaluate(n, sizes) for n in shape) for shape in entry.input_shapes)


class Probing:
    def __init__(
        self, probes: Probes, answers: Answers, buckets: Buckets, weights: Sequence[jax.Array]
    ) -> None:
        self._entry, self._probes, self._answers = probes.entry, probes, answers
        self._buckets, self._weights = buckets, weights
        self.warnings: list[str] = []

    def of_values(self, samples: Samples) -> Iterator[Probe]:
        """At shapes for which JAX has compiled already."""
        entry = self._entry
        made_up = [x for x in samples if not x.given_by_user] or samples
        sizes = max((entry.sizes_of(x.feeds) for x in made_up), key=lambda x: _elements(entry, x))
        if self._buckets.pad_values:  # A mask need not hide padding from extreme values.
            sizes |= next(self._buckets.combinations(entry), {})
        end, held, count = time.perf_counter() + seconds_for_probes(self._answers.seconds), 0, 0
        usual = verification.input_scale(made_up[0])
        tails = {name: _TAIL * verification.scale(x) for name, x in made_up[0].expected.items()}
        for draw in self._probes.at(sizes):
            if count >= FEWEST and (time.perf_counter() > end or held > _MOST_BYTES_HELD):
                return
            if calls := self._calls(draw.label, [draw.feeds]):
                is_small = verification.input_scale(calls[0]) < _SMALL * usual
                yield Probe(calls, None, draw.is_exact, {} if is_small else tails)
                held += sum(x.nbytes for x in (*draw.feeds.values(), *calls[0].expected.values()))
                count += 1

    def of_sizes(self, samples: Samples) -> Iterator[Probe]:
        entry = self._entry
        if not entry.dynamic_dims:
            return
        tried = [entry.sizes_of(sample.feeds) for sample in samples]

        def is_small(sizes: Assignment) -> bool:
            return limits.largest_array(entry, sizes) <= _LARGEST_ARRAY

        for number, sizes in enumerate(edge_sizes.compared_sizes(entry, tried, is_small)):
            if number < _MOST_SIZES and is_small(sizes):
                tried.append(sizes)
                if probe := self._at(sizes):
                    yield probe
                    continue
            python_paths.check_trace(entry, sizes)
            asked = edge_sizes.holding(entry, sizes)[0]
            self.warnings.append(
                f"the Python code at {asked.source} compares {asked.left} with {asked.right}, and "
                f"the export was not run where they are equal; give examples with "
                f"{sizes_text(sizes)}"
            )
        if ones := edge_sizes.with_ones(entry, tried):
            try:
                yield from filter(None, [self._at(ones)])
            except InputError:
                raise
            except Exception:  # JAX itself has no answer at this size.
                return

    def _at(self, sizes: Assignment) -> Probe | None:
        """Of two calls, since the first may leave the state in which two paths differ."""
        entry, found = self._entry, list[Feeds]()
        ordinary = (Draw("", random_feeds(entry, sizes, 1, gentle)) for gentle in (False, True))
        for draw in itertools.chain(ordinary, (x for x in self._probes.at(sizes) if x.is_mild)):
            found += [draw.feeds] * bool(self._calls("", [draw.feeds]))
            if len(found) == 2:
                break
        calls = self._calls(f"random inputs with {sizes_text(sizes)}", found)
        return Probe(calls, sizes) if calls else None

    def _calls(self, label: str, inputs: Sequence[Feeds]) -> list[Sample]:
        """As far as JAX answers them with numbers."""
        entry, calls = self._entry, list[Sample]()
        state = entry.state.initial
        with contextlib.suppress(FailedCheck, Endless), np.errstate(all="ignore"):
            for feeds in map(self._buckets.without_padding, inputs):
                answer = self._answers.to_probe(feeds | state, self._weights)
                sample = as_sample(entry, label, feeds, answer)._replace(fresh=not calls)
                if sample_warnings.saw_no_number([sample]):
                    break
                calls.append(sample)
                state = {name: answer.outputs[output_name(name)] for name in state}
        return calls
