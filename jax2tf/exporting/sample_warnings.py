"""Warnings about what an export changes, and about what its samples leave unverified."""

from collections.abc import Iterator

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Backend, Sample, Samples
from jax2tf.frontend.entry import Entry


def about(backend: Backend, entry: Entry, samples: Samples) -> Iterator[str]:
    yield from _changed_dtypes(backend, entry)
    for key, name in entry.renamed_outputs.items():
        yield f"the output {key!r} of {entry.name} is named {name}, as a signature needs"
    if all(map(holds_nan, samples)):
        yield f"JAX's answers for {entry.name} hold NaN, which verifies little; give examples"
    if entry.signature.preprocess is not None and all(sample.raw is None for sample in samples):
        yield f"the preprocessing of {entry.name} was not run; give examples of its inputs"


def holds_nan(sample: Sample) -> bool:
    return any(np.isnan(x).any() for x in sample.expected.values())


def saw_no_number(samples: Samples) -> bool:
    answers = [x for sample in samples for x in sample.expected.values() if x.size]
    floats = [x for x in answers if dtypes.is_inexact(x.dtype)]
    return bool(floats) and not any(np.isfinite(x).any() for x in floats)


def _changed_dtypes(backend: Backend, entry: Entry) -> Iterator[str]:
    ports = backend.ports(entry)
    wanted = [("input", n, entry.declared_dtypes[n], x[1]) for n, x in ports.inputs.items()]
    wanted += [("output", n, entry.outputs[n][1], y[1]) for n, y in ports.outputs.items()]
    for side, name, dtype, stored in wanted:
        computed = entry.inputs[name][1] if side == "input" else dtype
        if dtype != stored:
            way_out = "; exact_dtypes=True keeps it"
            reason = way_out if dtype in backend.exact else ", which this format lacks"
            yield f"{side} {name} travels as {stored} and not as {dtype}{reason}"
        elif dtype != computed and dtypes.is_inexact(dtype):
            yield f"input {name} is {dtype}, and is rounded to {computed} as jax_enable_x64 is off"
