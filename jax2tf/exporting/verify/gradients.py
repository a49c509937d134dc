"""Comparing a trainable export's gradient with JAX's."""

from collections.abc import Sequence

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Backend, Runtime, Sample
from jax2tf.errors import ExportError, VerificationError, summary
from jax2tf.exporting.time_limits import TimedOut
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.trees import Tree

# A rounding error can switch a ReLU or a maximum, which moves a few elements of a gradient by
# their whole size. So gradients are compared by their norms, and less strictly than outputs.
_TOLERANCE_FACTOR, _MAX_TOLERANCE = 30, 0.5


def _norm(x: np.ndarray) -> float:
    return float(np.linalg.norm(x.astype(np.result_type(x.dtype, np.float32))))


def verify_gradient(
    backend: Backend, runtime: Runtime, sample: Sample, tolerance: float
) -> str | None:
    """Raise if the gradient on `sample`, from the initial state, is not JAX's.

    Returns a warning if there is no gradient to compare.
    """
    entry, rng = sample.entry, np.random.default_rng(0)
    parameters, feeds = entry.parameters, sample.feeds | entry.state.initial
    cotangents = {
        name: rng.normal(size=y.shape).astype(y.dtype)
        for name, y in sample.expected.items()
        if dtypes.is_inexact(y.dtype)
    }
    indices = parameters.trained_indices()
    if not (cotangents and indices and runtime.gradient):
        return None
    try:
        wanted = _jax_gradient(entry, feeds, cotangents, indices)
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
    limit = min(_TOLERANCE_FACTOR * tolerance, _MAX_TOLERANCE)
    for index, want in zip(indices, wanted):
        if not (distance := _norm(got[index] - want) / (_norm(want) + floor)) <= limit:
            raise VerificationError(
                f"the gradient of {parameters.names[index]} in {entry.name} differs from JAX's by "
                f"{distance:.2g} of its norm (limit {limit:g}), on {sample.label}; export without "
                "trainable, or raise the tolerance. Nothing was exported."
            )
    return None


def _jax_gradient(
    entry: Entry, feeds: Feeds, cotangents: Feeds, indices: Sequence[int]
) -> list[np.ndarray]:
    """The gradients of the weights with these indices; for complex ones, JAX's conjugated."""

    def gradients(inputs: list[jax.Array], arrays: list[jax.Array], upstream: Feeds) -> Tree:
        def outputs(trained: list[jax.Array]) -> dict[str, jax.Array]:
            given = dict(zip(indices, trained))
            results = entry.call(inputs, [given.get(i, x) for i, x in enumerate(arrays)])
            named = dict(zip(entry.outputs, jax.tree.leaves(results)))
            return {name: jax.numpy.asarray(named[name]) for name in upstream}

        return jax.vjp(outputs, [arrays[i] for i in indices])[1](upstream)[0]

    upstream = {name: x.conj() for name, x in cotangents.items()}
    with jax.default_matmul_precision("highest"), compat.raising_checks():
        found = jax.jit(gradients)(entry.in_order(feeds), entry.parameters.arrays, upstream)
    return [np.asarray(x).conj() for x in found]
