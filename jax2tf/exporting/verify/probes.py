"""Probes: calls with unusual values or sizes, which only verify, each with JAX's outputs."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jax2tf.backends.common.interface import Sample, Samples
from jax2tf.errors import InputError
from jax2tf.exporting.verify import compare, edge_sizes, size_limits
from jax2tf.exporting.verify.probe_inputs import InputGenerator
from jax2tf.exporting.verify.reference import EndlessLoop, FailedCheck, Reference
from jax2tf.exporting.verify.samples import as_sample, has_no_finite_float
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.random_inputs import DimSizes, sizes_text
from jax2tf.frontend.sizes import shape_at
from jax2tf.frontend.state import output_name

MIN_VALUE_PROBES = 4
_MAX_BYTES_HELD = 2**27
_MAX_SIZE_PROBES = 12  # Each costs a compilation.
_MAX_ELEMENTS = 2**27
# An output that falls below the first share of its usual scale is in the tail of a sigmoid or the
# like, unless the inputs have fallen below the second share of theirs.
_TAIL, _SMALL_INPUT = 1e-3, 0.1


class Probe(NamedTuple):
    """One or two calls, from the initial state."""

    calls: Samples
    sizes: DimSizes | None = None  # None for a probe of values.
    is_on_thresholds: bool = False
    # By output, the least scale on which its error is measured.
    min_scales: Mapping[str, float] = MappingProxyType({})


def seconds_for_probes(seconds_for_samples: float) -> float:
    """The time that the probes of values get: a second, or a quarter of what the samples took."""
    return max(1.0, seconds_for_samples / 4)


def value_probes(
    reference: Reference, generator: InputGenerator, buckets: Buckets, samples: Samples
) -> Iterator[Probe]:
    """Yield probes of thresholds and magnitudes while there is time, at shapes already compiled."""
    entry = reference.entry

    def elements(sizes: DimSizes) -> int:
        return sum(math.prod(shape_at(shape, sizes)) for shape in entry.input_shapes)

    random = [x for x in samples if not x.given_by_user] or samples
    sizes = max((entry.sizes_of(x.feeds) for x in random), key=elements)
    if buckets.pad_values:  # Avoid padding, which a mask need not hide from extreme values.
        sizes |= next(buckets.combinations(entry), {})
    deadline, held, count = time.perf_counter() + seconds_for_probes(reference.run_seconds), 0, 0
    usual_input = compare.input_scale(random[0])
    tails = {name: _TAIL * compare.scale(x) for name, x in random[0].expected.items()}
    for strategy, feeds in generator.probes(sizes):
        if count >= MIN_VALUE_PROBES and (time.perf_counter() > deadline or held > _MAX_BYTES_HELD):
            return
        if calls := _run(reference, buckets, strategy.label, [feeds]):
            is_small = compare.input_scale(calls[0]) < _SMALL_INPUT * usual_input
            yield Probe(calls, None, strategy.is_on_thresholds, {} if is_small else tails)
            held += sum(x.nbytes for x in (*feeds.values(), *calls[0].expected.values()))
            count += 1


def size_probes(
    reference: Reference,
    generator: InputGenerator,
    buckets: Buckets,
    samples: Samples,
    warn: Callable[[str], None],
) -> Iterator[Probe]:
    """Yield probes at the sizes that Python code compares a dimension with, and at 1."""
    entry = reference.entry
    if not entry.dynamic_dims:
        return

    def is_small(sizes: DimSizes) -> bool:
        return size_limits.largest_array(entry, sizes) <= _MAX_ELEMENTS

    def probe_at(sizes: DimSizes) -> Probe | None:
        # Two calls, since two paths may differ only in the state that the first leaves.
        accepted = (x for x in generator.typical(sizes, 1) if _run(reference, buckets, "", [x]))
        label = f"random inputs with {sizes_text(sizes)}"
        calls = _run(reference, buckets, label, list(itertools.islice(accepted, 2)))
        return Probe(calls, sizes) if calls else None

    tried = [entry.sizes_of(sample.feeds) for sample in samples]
    for number, sizes in enumerate(edge_sizes.compared_sizes(entry, tried, is_small)):
        if number < _MAX_SIZE_PROBES and is_small(sizes):
            tried.append(sizes)
            if probe := probe_at(sizes):
                yield probe
                continue
        warn(edge_sizes.check_by_tracing(entry, sizes))
    if ones := edge_sizes.sizes_of_one(entry, tried):
        try:
            yield from filter(None, [probe_at(ones)])
        except InputError:
            raise
        except Exception:  # JAX itself fails at this size.
            return


def _run(
    reference: Reference, buckets: Buckets, label: str, inputs: Sequence[Feeds]
) -> list[Sample]:
    """Run a sequence of calls in JAX, up to the first that it refuses or has no number for."""
    entry, calls = reference.entry, list[Sample]()
    state = entry.state.initial
    with contextlib.suppress(FailedCheck, EndlessLoop), np.errstate(all="ignore"):
        for feeds in map(buckets.without_padding, inputs):
            result = reference.run_probe(feeds | state)
            sample = as_sample(entry, label, feeds, result)._replace(fresh=not calls)
            if has_no_finite_float([sample]):
                break
            calls.append(sample)
            state = {name: result.outputs[output_name(name)] for name in entry.state.names}
    return calls
