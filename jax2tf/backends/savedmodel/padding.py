"""Padding a model's inputs to their buckets, and cutting its outputs back."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from jax2tf import dims
from jax2tf.backends.tensorflow.context import ON_TENSORS, DimValues, FlatFunction, Tensor
from jax2tf.backends.tensorflow.sizes import run_checked
from jax2tf.dims import Shape
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry


def in_buckets(entry: Entry, buckets: Buckets, body: FlatFunction) -> FlatFunction:
    """Wrap a body so that it sees only the buckets' sizes."""
    if not (listed := buckets.of(entry)):
        return body
    names, shapes = list(entry.inputs), entry.input_shapes

    def padded(name: str, x: Tensor, wanted: Mapping[str, Tensor]) -> Tensor:
        static = x.shape
        for axis, dimension in enumerate(map(str, entry.inputs[name][0])):
            if dimension in listed and buckets.repeats_rows(entry, dimension):
                x = tf.gather(x, tf.minimum(tf.range(wanted[dimension]), tf.shape(x)[0] - 1))
            elif dimension in listed:
                edges = [[0, 0] for _ in static]
                edges[axis][1] = wanted[dimension] - tf.shape(x)[axis]
                value = np.array(buckets.pad_values[name]).astype(x.dtype.as_numpy_dtype)
                x = tf.raw_ops.PadV2(input=x, paddings=edges, constant_values=value)
        x.set_shape(static)
        return x

    def cut(y: Tensor, shape: Shape, sizes: DimValues) -> Tensor:
        is_padded = [not listed.keys().isdisjoint(dims.variables([n])) for n in shape]
        if not any(is_padded):
            return y
        kept = [dims.evaluate(n, sizes, ON_TENSORS) if p else -1 for n, p in zip(shape, is_padded)]
        part = tf.slice(y, [0] * len(shape), kept)
        part.set_shape(y.shape)
        return part

    def run(inputs: Sequence[Tensor], sizes: DimValues) -> list[Tensor]:
        wanted = {name: _bucket(sizes[name], choices) for name, choices in listed.items()}
        results = body(*(padded(name, x, wanted) for name, x in zip(names, inputs)))
        return [cut(y, shape, sizes) for y, (shape, _) in zip(results, entry.outputs.values())]

    # The check comes first, since inputs that disagree on a size could agree once they are padded.
    return lambda *inputs: run_checked(names, shapes, inputs, run)


def _bucket(size: int | Tensor, choices: Sequence[int]) -> Tensor:
    """The smallest bucket that holds `size`, or else `size` itself."""
    candidates = tf.stack([*choices, tf.maximum(size, choices[-1])])
    return tf.reduce_min(tf.where(candidates >= size, candidates, candidates[-1]))
