"""Running an export on stored test cases. JAX is not imported."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common import timeouts
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.reader import Reader, SignaturePorts
from jax2tf.backends.common.stored_cases import Call, Expected
from jax2tf.errors import ExportError
from jax2tf.exporting.verify.compare import element_errors


class Measured(NamedTuple):
    """The error of one output, in the call at `place`."""

    runtime: str
    place: int
    output: str
    error: float


def as_called(
    signatures: Mapping[str, SignaturePorts], calls: Sequence[Call]
) -> Mapping[str, SignaturePorts]:
    """A lone signature under the calls' name for it, which not all formats and tools keep."""
    names = {call.signature for call in calls}
    return (
        dict(zip(names, signatures.values())) if len(names) == len(signatures) == 1 else signatures
    )


def measure(
    reader: Reader,
    signatures: Mapping[str, SignaturePorts],
    calls: Sequence[Call],
    limit: timeouts.TimeLimit,
) -> Iterator[Measured]:
    """Makes the calls on each of the export's runtimes."""
    with reader.runtimes() as runtimes, timeouts.limited(limit):
        for where, run in runtimes.items():
            got: Arrays = {}
            for place, call in enumerate(calls):
                inputs, outputs = signatures[call.signature]
                real = call.inputs | {name: got[output] for name, output in call.carried.items()}
                try:
                    got = run(call.signature, {n: inputs[n].stored(x) for n, x in real.items()})
                except timeouts.OutOfTime as late:
                    raise ExportError(
                        f"{where} gave no answer for {call.signature} in {late.seconds:,.4g} s. If "
                        "this machine is only slow, allow more with time_limit"
                    ) from None
                got = {name: port.real(got[name]) for name, port in outputs.items()}
                for name, expected in call.expected.items():
                    yield Measured(where, place, name, _error(got[name], expected))


def _error(got: np.ndarray, expected: Expected) -> float:
    want, kind, _, unit = expected
    if got.shape != want.shape:
        return math.inf
    if not want.size:
        return 0.0
    relative, gaps = element_errors(got, want, unit)
    if kind == "element":
        return float(relative.max())
    if not dtypes.is_inexact(want.dtype):
        return float(np.mean(gaps > 0))
    if kind == "logits" and np.isfinite(gaps).all():
        gaps = np.where(got < want, -gaps, gaps)
        gaps -= gaps.mean(-1, keepdims=True)
    return math.sqrt(np.mean(np.square(gaps / unit)))
