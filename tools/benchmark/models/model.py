"""A model to measure, with its inputs."""

import dataclasses
from collections.abc import Callable

import numpy as np

import jax2tf

VOCABULARY = 8000


def random_input(shape, dtype, batch):
    """Token ids for int32, and otherwise normal values."""
    rng, size = np.random.default_rng(batch), (batch, *shape)
    values = rng.integers(VOCABULARY, size=size) if dtype == "int32" else rng.normal(size=size)
    return values.astype(dtype)


@dataclasses.dataclass
class Model:
    """`fn(params, x)`, where `x` is a batch of arrays of this shape and dtype.

    `by_hand` is the same function written in TensorFlow ops, where there is one.
    """

    fn: Callable
    params: object
    shape: tuple[int, ...]
    dtype: str = "float32"
    by_hand: Callable | None = None

    def input(self, batch):
        return random_input(self.shape, self.dtype, batch)

    def export(self, path, batch="b", **options):
        spec = f"{self.dtype}[{','.join(map(str, (batch, *self.shape)))}]"
        return jax2tf.export(self.fn, self.params, path, inputs={"x": spec}, **options)
