"""Keeping images channels-first from one layer to the next.

The graph's images are channels-last, so each layer's rule transposes its operand and its result.
This emitter writes the ops between layers on what lies before the transpose, until the next layer's
transpose cancels it. Transposes that nothing reads are then dropped with the other dead operators.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dims
from jax2tf.backends.common.subgraph import Tensor
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.dims import Shape
from jax2tf.ir import ops
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.ranges import range_of
from jax2tf.passes.layout import params_before_transpose

_Order = tuple[int, ...]
_IMAGE_LAYERS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization"}
# By op, how many of its operands have the layout of its result; None for all of them.
_IN_ANY_LAYOUT: dict[str, int | None] = {
    **dict.fromkeys([*ops.ELEMENTWISE, *ops.REDUCTIONS, "bias_add", "broadcast", "concatenate"]),
    **dict.fromkeys(("slice", "split", "pad_edges", "rev", "take"), 1),
    **dict.fromkeys(("cumsum", "arg_extreme", "resample"), 1),
}


class _Transposed(NamedTuple):
    source: Tensor
    order: _Order


class ChannelsFirstEmitter(OnnxEmitter):
    @functools.cached_property
    def _transposed(self) -> dict[Tensor, _Transposed]:
        """What each tensor that is a transpose was made from."""
        return {}

    @functools.cached_property
    def _transposes(self) -> dict[_Transposed, Tensor]:
        return {}

    @functools.cached_property
    def _images(self) -> set[Tensor]:
        """The channels-first tensors: results of layers, and what was computed from those."""
        return set()

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """transpose(transpose(x)) -> transpose(x), or a reshape if it moves only unit axes."""
        if earlier := self._transposed.get(x):
            x, order = earlier.source, [earlier.order[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        if x.data is not None:
            return super().transpose(x, order)
        if (producer := self.producers.get(x)) and producer.opcode in _IMAGE_LAYERS:
            self._images.add(x)
        if (key := _Transposed(x, tuple(order))) not in self._transposes:
            moved = [axis for axis in order if x.shape[axis] != 1]
            if moved != sorted(moved):
                y = super().transpose(x, order)
            elif (y := self._reshape(x, _permuted(x.shape, order))) is x or y in self._images:
                return y
            self._transposes[key], self._transposed[y] = y, key
        return self._transposes[key]

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """reshape(transpose(x)) -> transpose(reshape(x)), where the merged axes are neighbours."""
        if x.shape == shape or not (earlier := self._transposed.get(x)):
            return self._reshape(x, shape)
        is_image = earlier.source in self._images
        keeps_axes = [n for n in x.shape if n != 1] == [n for n in shape if n != 1]
        if not (is_image or keeps_axes) or not (stored := _stored_order(x, earlier.order, shape)):
            return self._reshape(x, shape)
        source = self._reshape(earlier.source, _permuted(shape, stored))
        self._images.update([source] if is_image else [])
        return self.transpose(source, _inverse(stored))

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """reshape(reshape(x)) -> reshape(x)."""
        if x.shape != shape and (earlier := self.producers.get(x)) and earlier.opcode == "Reshape":
            x = earlier.operands[0]
        return super().reshape(x, shape)

    def _call_rule(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        data = operands[: _IN_ANY_LAYOUT.get(node.op, 0)]
        keeps_rank = node.op != "take" or node.inputs[1].ndim == 1
        for earlier in map(self._transposed.get, data if keeps_rank else ()):
            if earlier and earlier.source in self._images:
                with self.attributed_to(node):
                    return self._before_transpose(node, operands, len(data), earlier.order)
        return super()._call_rule(node, operands)

    def _before_transpose(
        self, node: Node, operands: Sequence[Tensor], count: int, order: _Order
    ) -> list[Tensor]:
        """op(transpose(x), y) -> transpose(op(x, transpose(y))), for the first `count` operands."""
        sources = [self._untransposed(x, order) for x in operands[:count]] + [*operands[count:]]
        params = params_before_transpose(node, order)
        if node.output.ndim < len(order):
            reduced = params["axes"] if "axes" in params else [params["axis"]]
            kept = [axis for axis in order if axis not in reduced]
            order = tuple(map(sorted(kept).index, kept))
        inputs = [_laid_out(value, x.shape, x.data) for value, x in zip(node.inputs, sources)]
        outputs = [_laid_out(y, _permuted(y.shape, _inverse(order))) for y in node.outputs]
        moved = dataclasses.replace(node, inputs=inputs, params=params, outputs=outputs)
        first = len(self.subgraph.operators)
        results = super()._call_rule(moved, sources)

        # Quantisation finds operators by the graph's own nodes, and tensors by its values.
        for operator in self.subgraph.operators[first:]:
            operator.node = node if operator.node is moved else operator.node
        for y, stand_in, value in zip(results, outputs, node.outputs):
            y.value = value if y.value in (None, stand_in) else y.value
        self._images.update(results)
        return [self.transpose(y, order) for y in results]

    def _untransposed(self, x: Tensor, order: _Order) -> Tensor:
        if not x.shape:
            return x
        aligned = self.reshape(x, (1,) * (len(order) - len(x.shape)) + x.shape)
        return transpose_value(self, aligned, _inverse(order))


def transpose_value(ctx: OnnxEmitter, x: Tensor, order: Sequence[int]) -> Tensor:
    """The graph's value that `x` holds, in another layout."""
    y = ctx.transpose(x, order)
    y.value = y.value or x.value
    return y


def _laid_out(value: Value, shape: Shape, const: np.ndarray | None = None) -> Value:
    return dataclasses.replace(value, shape=shape, const=const, range=range_of(value))


def _permuted(shape: Shape, order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def _inverse(order: Sequence[int]) -> _Order:
    return tuple(np.argsort(order).tolist())


def _stored_order(x: Tensor, order: _Order, shape: Shape) -> list[int] | None:
    """The axes of a reshape of `x`, in the order in which the source of that transpose holds them.

    None if the reshape merges axes that are not neighbours there.
    """
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    place = {axis: i for i, axis in enumerate(sorted(old, key=order.__getitem__))}
    # The old axes and the new fall into groups, which end where their sizes so far are equal.
    ends = {math.prod(x.shape[: axis + 1]): i + 1 for i, axis in enumerate(old)}
    places, start, last = [], 0, -1
    for axis, size in enumerate(shape):
        # An axis of size 1 stays behind the one before it, as `jnp.repeat` needs.
        places.append(last := last if size == 1 or start == len(old) else place[old[start]])
        if size != 1 and (end := ends.get(math.prod(shape[: axis + 1]), 0)) > start:
            if [place[axis] for axis in old[start:end]] != list(range(last, last + end - start)):
                return None
            start = end
    if start < len(old) or dims.is_empty(shape):
        return None
    return sorted(range(len(shape)), key=places.__getitem__)
