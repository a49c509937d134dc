"""Holding a trainable export's gradient against JAX's."""

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Backend, Runtime, Sample
from jax2tf.errors import ExportError, VerificationError, summary
from jax2tf.exporting.oracle import Oracle
from jax2tf.exporting.time_limits import TimedOut

# A rounding error can switch a ReLU or a maximum, which moves a few elements of a gradient by
# their whole size. So gradients are compared by their norms, and less strictly than outputs.
_LOOSER, _LOOSEST = 30, 0.5


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.astype(np.result_type(x.dtype, np.float32))))


def verify(backend: Backend, runtime: Runtime, sample: Sample, tolerance: float) -> str | None:
    """From the initial state. Returns a warning if there is no gradient to compare."""
    entry, rng = sample.entry, np.random.default_rng(0)
    parameters, feeds = entry.parameters, sample.feeds | entry.state.initial
    cotangents = {
        name: rng.normal(size=y.shape).astype(y.dtype)
        for name, y in sample.expected.items()
        if dtypes.is_inexact(y.dtype)
    }
    places = parameters.trained_places()
    if not (cotangents and places and runtime.gradient):
        return None
    try:
        wanted = Oracle(entry).gradient(feeds, cotangents, places)
    except Exception as error:  # Only JAX runs here, and a custom rule may raise anything.
        return f"{entry.name} cannot be trained, since JAX has no gradient for it: {summary(error)}"
    try:
        given = backend.as_stored(entry, sample.feeds if entry.state.held else feeds)
        got = runtime.gradient(entry, given, cotangents)
    except TimedOut:
        raise
    except ExportError as error:
        return f"{entry.name} cannot be trained: {error}"
    if not all(np.isfinite(x).all() for x in wanted):
        return (
            f"JAX's gradient of {entry.name} is not finite on {sample.label}, and is not verified"
        )
    # For a gradient that is zero but for rounding, as that of a key's bias is.
    floor = 1e-3 * max(map(_norm, wanted)) + 1e-12
    limit = min(_LOOSER * tolerance, _LOOSEST)
    for place, want in zip(places, wanted):
        if not (gap := _norm(got[place] - want) / (_norm(want) + floor)) <= limit:
            raise VerificationError(
                f"the gradient of {parameters.names[place]} in {entry.name} differs from JAX's by "
                f"{gap:.2g} of its norm (limit {limit:g}), on {sample.label}; export without "
                "trainable, or raise the tolerance. Nothing was exported."
            )
    return None
