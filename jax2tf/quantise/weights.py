"""The weights of lowered graphs: each once, however many layers and signatures read it."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir import arrays
from jax2tf.ir.graph import Graph, Node, Value

# In elements. A smaller array has little to save.
_SMALLEST_NARROWED = 1024


class Use(NamedTuple):
    node: Node
    place: int

    @property
    def value(self) -> Value:
        return self.node.inputs[self.place]

    @property
    def is_layer(self) -> bool:
        return self.place == 1 and self.axis is not None

    @property
    def axis(self) -> int | None:
        """That of the result's channels, or of a table's rows; None for any other constant."""
        op, params = self.node.op, self.node.params
        if self.place == 0:
            is_table = op == "take_rows" or (op == "take" and params["axis"] == 0)
            return 0 if is_table and self.value.ndim > 1 else None
        if self.node.inputs[0].const is not None:
            return None
        if op == "matmul" and self.value.ndim == 2 and not params["transpose_a"]:
            return int(not params["transpose_b"])
        return {"conv2d": 3, "conv2d_transpose": 2, "depthwise_conv2d": 2}.get(op)

    def read(self) -> np.ndarray:
        """With that axis first."""
        array = np.asarray(self.value.const)
        if self.node.op == "depthwise_conv2d" and self.is_layer:
            return np.moveaxis(array.reshape(*array.shape[:2], 1, -1), 3, 0)
        return np.moveaxis(array, self.axis or 0, 0)

    def write(self, array: np.ndarray) -> None:
        """The use gets a value of its own, so that what is decided for it concerns no other."""
        old, axis = self.value, 3 if self.node.op == "depthwise_conv2d" else self.axis
        const = np.moveaxis(array, 0, axis if self.axis and axis else 0).reshape(old.shape)
        self.node.inputs[self.place] = Value(old.shape, old.dtype, const=const, origin=old.origin)


@dataclass(eq=False)
class Weight:
    array: np.ndarray
    uses: list[Use] = field(default_factory=list)

    @property
    def matrix(self) -> np.ndarray:
        return self.array.reshape(len(self.array), -1).astype(np.float32, copy=False)

    @property
    def layers(self) -> list[Node]:
        return [use.node for use in self.uses if use.is_layer]

    @property
    def has_rows(self) -> bool:
        return self.uses[0].axis is not None

    @property
    def groups(self) -> int:
        """Into which a convolution splits its channels."""
        if not self.layers or self.layers[0].op == "matmul":
            return 1
        return self.layers[0].inputs[0].shape[-1] // self.array.shape[-1]

    @property
    def names(self) -> list[str]:
        origins = filter(None, (use.value.origin for use in self.uses))
        return list(dict.fromkeys(name for origin in origins for name in origin.names))

    @property
    def label(self) -> str:
        node = self.uses[0].node
        shape = dims.spec_text(self.uses[0].value.shape, self.array.dtype)
        return " + ".join(self.names) or f"{scope_of(node.source)} {shape} of {node.op}".strip()

    def replace(self, array: np.ndarray) -> None:
        self.array = array
        for use in self.uses:
            use.write(array)


def is_large(array: np.ndarray) -> bool:
    # Vectors are biases, scales and frequencies: little to save and much to lose.
    return array.size >= _SMALLEST_NARROWED and array.squeeze().ndim > 1


def _uses(graphs: Iterable[Graph]) -> Iterator[Use]:
    for node in (node for graph in graphs for node in graph.walk()):
        for use in (Use(node, place) for place in range(len(node.inputs))):
            array = use.value.const
            is_float = array is not None and array.size and dtypes.is_float(array.dtype)
            if is_float and (use.is_layer or is_large(np.asarray(array))):
                yield use


def find_weights(graphs: Iterable[Graph]) -> list[Weight]:
    found = arrays.Distinct[Weight](lambda weight: weight.array)
    for use in _uses(graphs):
        array = use.read()
        channels = use.node.inputs[0].shape[-1] if use.is_layer and array.ndim > 2 else None
        kind = array.shape, use.axis is None, channels
        place = found.place(array, functools.partial(Weight, array), kind=kind)
        found.items[place].uses.append(use)
    return found.items
