"""JAX's own answers."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax2tf import dtypes
from jax2tf.errors import InputError
from jax2tf.exporting import memory
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import physical_array, trace_flat
from jax2tf.frontend.inputs import Feeds

# How checkify's and Equinox's messages stand in the error of a compiled function.
_CHECK_MESSAGE = re.compile(r"(?:_EquinoxRuntimeError|JaxRuntimeError): (?!INTERNAL)(.+)")


class FailedCheck(InputError):
    """The model's own run-time check refuses these inputs."""


class Oracle:
    """For one entry, compiled once for each set of shapes. The feeds include the state."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._compiled: dict[tuple[tuple[int, ...], ...], Callable[..., list[jax.Array]]] = {}

    def __call__(self, feeds: Feeds, weights: Sequence[ArrayLike] | None = None) -> Feeds:
        entry, shapes = self._entry, tuple(x.shape for x in feeds.values())
        arrays = [*feeds.values(), *(weights or entry.parameters.arrays)]
        try:
            with jax.default_matmul_precision("highest"), compat.raising_checks():
                if shapes not in self._compiled:
                    self._compiled[shapes] = compat.compiled(self._jaxpr(feeds))
                pairs = zip(self._compiled[shapes](*arrays), entry.jaxpr.out_avals)
                answers = [np.array(physical_array(*pair)) for pair in pairs]
        except (RuntimeError, ValueError) as error:
            if not (messages := _CHECK_MESSAGE.findall(str(error))):
                raise
            compat.forget_failed_effects()
            raise FailedCheck(messages[-1]) from None
        memory.release()
        return dict(zip(entry.outputs, answers))

    def _jaxpr(self, feeds: Feeds) -> compat.Jaxpr:
        entry = self._entry
        # Python code can take another path for a real size than for a free one, which only a trace
        # at that size shows. And an accelerator multiplies exactly only if asked while tracing.
        if not entry.free_dims and jax.default_backend() == "cpu":
            return entry.jaxpr
        return trace_flat(entry.call, [[*feeds.values()], entry.parameters.arrays])[0]

    def gradient(self, feeds: Feeds, cotangents: Feeds, places: Sequence[int]) -> list[np.ndarray]:
        """Of the weights at these places. For complex numbers, it is the conjugate of JAX's."""
        entry = self._entry

        def pulled_back(
            inputs: list[jax.Array], arrays: list[jax.Array], upstream: Feeds
        ) -> list[jax.Array]:
            def outputs(trained: list[jax.Array]) -> dict[str, jax.Array]:
                given = dict(zip(places, trained))
                results = entry.call(inputs, [given.get(i, x) for i, x in enumerate(arrays)])
                named = dict(zip(entry.outputs, jax.tree.leaves(results)))
                return {name: jax.numpy.asarray(named[name]) for name in upstream}

            return jax.vjp(outputs, [arrays[i] for i in places])[1](upstream)[0]

        upstream = {name: x.conj() for name, x in cotangents.items()}
        with jax.default_matmul_precision("highest"), compat.raising_checks():
            found = jax.jit(pulled_back)([*feeds.values()], entry.parameters.arrays, upstream)
        return [np.asarray(x).conj() for x in found]


def nearby_answers(entry: Entry, feeds: Feeds, distance: float, pairs: int) -> Iterator[Feeds]:
    """JAX's answers with every float input and weight moved by a fraction of about `distance`.

    The moves come in opposite pairs, so that one of each pair crosses any tie that lies close.
    """
    oracle = Oracle(entry)

    def moved(x: Any, step: int, rng: np.random.Generator) -> Any:
        if compat.key_impl(x) or not dtypes.is_float(x.dtype):
            return x
        size = max(distance, float(jax.numpy.finfo(x.dtype).eps))
        noise = rng.integers(-1, 2, x.shape, np.int8) * np.float32(step * size)
        return (np.asarray(x) + np.asarray(x) * noise).astype(x.dtype)

    for seed, step in itertools.product(range(pairs), (1, -1)):
        rng = np.random.default_rng(seed)
        near = {name: moved(x, step, rng) for name, x in feeds.items()}
        yield oracle(near, [moved(x, step, rng) for x in entry.parameters.arrays])
