"""Replaces operators of a subgraph by equal ones, mostly with further axes of size 1."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jax2tf.backends.common.subgraph import Attribute, Operator, Subgraph, Tensor, constant
from jax2tf.backends.tflite.opcodes import fits_constant_reshape, static_sizes
from jax2tf.dims import Shape
from jax2tf.ir.graph import Node


def like(x: Tensor, shape: Shape | None = None) -> Tensor:
    """A new computed tensor of the dtype and scales of `x`, and by default of its shape."""
    return Tensor(x.shape if shape is None else shape, x.dtype, None, x.value, x.quantisation)


class SubgraphEditor:
    """Collects a subgraph's new operators, and answers questions about its old ones."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph, self.producers = subgraph, subgraph.producers()
        self.readers: defaultdict[Tensor, list[Operator]] = defaultdict(list)
        for operator in subgraph.operators:
            for x in operator.operands:
                self.readers[x].append(operator)
        self.operators: list[Operator] = []
        self._node: Node | None = None
        self._computed: dict[Tensor, Tensor] = {}

    def rewrite(self, replace: Callable[[Operator], bool]) -> None:
        """Offer each operator to `replace`, which returns whether it added others in its place."""
        for operator in self.subgraph.operators:
            self._node = operator.node
            if not replace(operator):
                self.operators.append(operator)
        self.subgraph.operators = self.operators
        # `with_axes` can leave the expansion of a narrow constant unread.
        read = {*self.subgraph.operands(), *self.subgraph.outputs}
        self.subgraph.operators = [
            x for x in self.operators if x.opcode != "DEQUANTIZE" or x.outputs[0] in read
        ]

    def add(
        self, opcode: str, inputs: Sequence[Tensor], result: Tensor, **attributes: Attribute
    ) -> Tensor:
        self.operators.append(Operator(opcode, [*inputs], [result], attributes, self._node))
        return result

    def reshape(self, x: Tensor, result: Tensor) -> Tensor:
        sizes = [constant(static_sizes(result.shape), np.int32)] if result.shape else []
        return self.add("RESHAPE", [x, *sizes], result)

    def stored_constant(self, x: Tensor) -> Tensor | None:
        """The constant that `x` is, or is dequantised from."""
        producer = self.producers.get(x)
        source = producer.operands[0] if producer and producer.opcode == "DEQUANTIZE" else x
        return source if source.data is not None else None

    def as_computed(self, x: Tensor) -> Tensor:
        """A constant as the result of an operator, which the CPU runs once."""
        if x not in self._computed:
            self._computed[x] = self.reshape(x, like(x))
            self.operators[-1].cpu_only = "the delegate would misread this constant"
        return self._computed[x]

    def with_axes(self, x: Tensor, before: int, after: int = 0) -> Tensor:
        """`x` with that many more leading and trailing axes of size 1."""
        shape = (*[1] * before, *x.shape, *[1] * after)
        if x.data is not None:
            quantisation = x.quantisation
            if quantisation and quantisation.scales.size > 1:
                quantisation = quantisation._replace(axis=quantisation.axis + before)
            return Tensor(shape, x.dtype, x.data.reshape(shape), x.value, quantisation)
        if stored := self.stored_constant(x):
            return self.add("DEQUANTIZE", [self.with_axes(stored, before, after)], like(x, shape))
        if fits_constant_reshape(shape):
            return self.reshape(x, like(x, shape))
        for axis in [0] * before + [-1] * after:
            grown = like(x, (1, *x.shape) if axis == 0 else (*x.shape, 1))
            x = self.add("EXPAND_DIMS", [x, constant(axis, np.int32)], grown)
        return x

    def run_with_axes(
        self, operator: Operator, inputs: Sequence[Tensor], before: int, after: int = 0
    ) -> bool:
        """Add the operator on inputs that have more axes, and take those off its result."""
        (result,) = operator.outputs
        shape = (*[1] * before, *result.shape, *[1] * after)
        lifted = like(result, shape)
        self.operators.append(dataclasses.replace(operator, inputs=[*inputs], outputs=[lifted]))
        if fits_constant_reshape(result.shape):
            self.reshape(lifted, result)
        else:
            axes = (*range(before), *range(len(shape) - after, len(shape)))
            self.add("SQUEEZE", [lifted], result, squeezeDims=axes)
        return True

    def readers_past_reshapes(self, x: Tensor) -> Iterator[Operator]:
        for reader in self.readers[x]:
            is_view = reader.opcode == "RESHAPE"
            yield from self.readers_past_reshapes(reader.outputs[0]) if is_view else [reader]
