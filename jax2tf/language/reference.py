"""Running the step in JAX, and measuring how far other logits are from its own."""

from collections.abc import Sequence

import jax
import numpy as np

from jax2tf.exporting import memory
from jax2tf.exporting.verify.compare import Difference, difference
from jax2tf.language.step import Leaves, Step


class Reference:
    """Compiles the step once for each number of tokens. It never changes a cache in place."""

    def __init__(self, step: Step) -> None:
        self.step, self._compiled = step, jax.jit(step.__call__)
        self._weights: Leaves | None = None
        self._rng = np.random.default_rng(0)

    def read(
        self, cache: Leaves, tokens: Sequence[int], start: int, block: int = 1
    ) -> tuple[np.ndarray, Leaves]:
        """Read `block` tokens a call, and the rest singly. Returns the last call's logits[T,V]."""
        self._weights = self._weights or jax.device_put(self.step.parameters.arrays)
        done = 0
        while done < len(tokens):
            count = block if done + block <= len(tokens) else 1
            ids = np.array([tokens[done : done + count]], np.int32)
            with jax.default_matmul_precision("highest"):
                logits, cache = self._compiled(self._weights, cache, ids, np.int32(start + done))
            logits.block_until_ready()  # Each call that waits in the queue holds a cache.
            done += count
        return np.asarray(logits)[0], cache

    def random_tokens(self, count: int) -> list[int]:
        return [int(x) for x in self._rng.integers(self.step.vocab_size, size=count)]

    def release(self) -> None:
        """Free the copy of the weights until the next call, to leave room for a runtime's."""
        self._weights = None
        memory.release()


def logit_error(got: np.ndarray, want: np.ndarray) -> Difference:
    """As for any output, but from each row's median: an offset would hide errors that matter."""
    middle = np.median(np.where(np.isfinite(want), want, 0), -1, keepdims=True)
    return difference(got - middle, want - middle)
