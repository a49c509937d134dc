"""All the calls on which an export is verified, with JAX's outputs for them."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jax2tf.backends.common.interface import Backend, Sample, samples_of
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.exporting.verify.probes import Probe, size_probes, value_probes
from jax2tf.exporting.verify.reference import Reference, iteration_limit, weights_on_device
from jax2tf.exporting.verify.samples import InputPlan, make_samples
from jax2tf.frontend.entry import Entry

# The default time limit on a call of a runtime: a minute, plus multiples of what JAX took to
# compile and to run, plus some seconds for each iteration of a loop and each byte of weights.
_MIN_SECONDS, _COMPILE_FACTOR, _RUN_FACTOR = 60.0, 10, 300
_SECONDS_PER_ITERATION, _SECONDS_PER_BYTE = 2e-4, 1e-7


@dataclasses.dataclass(frozen=True)
class Cases:
    """What `make_cases` returns."""

    entries: Sequence[Entry]
    references: Mapping[Entry, Reference]
    samples: list[Sample]  # In the order in which they have to run.
    probes: dict[Entry, list[Probe]]
    warnings: list[str]  # About sizes that could not be probed.
    time_limit: TimeLimit  # On each call of a runtime.


def make_cases(
    entries: Sequence[Entry],
    plans: Mapping[Entry, InputPlan],
    backend: Backend,
    time_limit: float | None = None,
) -> Cases:
    """Run JAX on the planned inputs and, if the export can be run here, on probes."""
    references = {entry: Reference(entry) for entry in entries}
    probes: dict[Entry, list[Probe]] = {}
    warnings: list[str] = []
    with weights_on_device(list(references.values())):
        samples = make_samples(plans, references, backend.buckets)
        for entry in () if backend.missing_runtime() else plans:
            own = samples_of(entry, samples)
            args = references[entry], plans[entry].generator, backend.buckets, own
            probes[entry] = [*value_probes(*args), *size_probes(*args, warnings.append)]
    if time_limit is None:
        limit = _default_time_limit(list(references.values()))
    else:
        limit = TimeLimit(float(time_limit))
    return Cases(entries, references, samples, probes, warnings, limit)


def _default_time_limit(references: Sequence[Reference]) -> TimeLimit:
    entry = references[0].entry
    arrays = [*entry.parameters.arrays, *entry.jaxpr.consts]
    size = sum(x.nbytes for x in arrays if isinstance(x, np.ndarray | jax.Array) and x.ndim)
    compiling = max(x.compile_seconds for x in references)
    running = max(
        _RUN_FACTOR * x.run_seconds + _SECONDS_PER_ITERATION * iteration_limit(x.iterations)
        for x in references
    )
    return TimeLimit(_MIN_SECONDS + _COMPILE_FACTOR * compiling + _SECONDS_PER_BYTE * size, running)
