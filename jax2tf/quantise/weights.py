"""The weights of lowered graphs: each once, however many layers and signatures read it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir.arrays import ArrayKey
from jax2tf.ir.graph import Graph, Node, Value

# In elements. A smaller array has little to save.
_SMALLEST_QUANTISED = 1024


class Use(NamedTuple):
    """One operand of a node."""

    node: Node
    place: int

    @property
    def value(self) -> Value:
        return self.node.inputs[self.place]

    @property
    def is_layer(self) -> bool:
        """Whether it is the weights of a matmul or a convolution."""
        return self.place == 1 and self.axis is not None

    @property
    def axis(self) -> int | None:
        """The axis of a layer's output channels or a table's rows; None for other constants."""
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
        """The constant, with `axis` first."""
        array = np.asarray(self.value.const)
        if self.node.op == "depthwise_conv2d" and self.is_layer:
            return np.moveaxis(array.reshape(*array.shape[:2], 1, -1), 3, 0)
        return np.moveaxis(array, self.axis or 0, 0)

    def write(self, array: np.ndarray) -> None:
        """Undo `read` into a new value, so that what is decided for this use concerns no other."""
        old, axis = self.value, 3 if self.node.op == "depthwise_conv2d" else self.axis
        const = np.moveaxis(array, 0, axis if self.axis and axis else 0).reshape(old.shape)
        self.node.inputs[self.place] = Value(old.shape, old.dtype, const=const, origin=old.origin)


@dataclass(eq=False)
class Weight:
    """A float constant, laid out as `Use.read` gives it, and all its uses."""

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
        """Whether it is a layer's weights or a table, and so can have a scale for each row."""
        return self.uses[0].axis is not None

    @property
    def groups(self) -> int:
        """The number of groups of a convolution, and 1 for anything else."""
        if not self.layers or self.layers[0].op == "matmul":
            return 1
        return int(self.layers[0].inputs[0].shape[-1] // self.array.shape[-1])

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


class Multiplications:
    """Multiplications by constants, which undo a rescaling of weights, to put beside nodes."""

    def __init__(self) -> None:
        self._before: defaultdict[Node, list[Node]] = defaultdict(list)
        self._after: defaultdict[Node, list[Node]] = defaultdict(list)

    def before(self, use: Use, factors: np.ndarray | float) -> None:
        """Multiply an operand: f(x) -> f(x * factors)."""
        x, node = use.value, use.node
        node.inputs[use.place] = Value(x.shape, x.dtype, uses=1)
        self._before[node].append(_multiplication(x, factors, use.value, node))

    def after(self, node: Node, factors: np.ndarray | float) -> None:
        """Multiply a result: f(x) -> f(x) * factors."""
        result = node.output
        node.outputs = [Value(result.shape, result.dtype, node, uses=1)]
        self._after[node].append(_multiplication(node.output, factors, result, node))

    def insert(self, regions: Iterable[Graph]) -> None:
        for region in regions:
            region.nodes = [n for x in region.nodes for n in (*self._before[x], x, *self._after[x])]


def _multiplication(x: Value, factors: np.ndarray | float, result: Value, beside: Node) -> Node:
    """`factors` are a scalar or run along the last axis. float32 carries any smaller float."""
    array = np.array(factors, np.float32, ndmin=x.ndim if np.ndim(factors) else 0)
    constant = Value(array.shape, array.dtype, const=array)
    result.node = Node("mul", [x, constant], {}, [result], source=beside.source)
    return result.node


def is_large(array: np.ndarray) -> bool:
    # Vectors are biases, scales and frequencies: little to save and much to lose.
    return array.size >= _SMALLEST_QUANTISED and array.squeeze().ndim > 1


def _uses(graphs: Iterable[Graph]) -> Iterator[Use]:
    for node in (node for graph in graphs for node in graph.walk()):
        for use in (Use(node, place) for place in range(len(node.inputs))):
            array = use.value.const
            is_float = array is not None and array.size and dtypes.is_float(array.dtype)
            if is_float and (use.is_layer or is_large(np.asarray(array))):
                yield use


def find_weights(graphs: Iterable[Graph]) -> list[Weight]:
    found: dict[Hashable, Weight] = {}
    for use in _uses(graphs):
        array = use.read()
        channels = use.node.inputs[0].shape[-1] if use.is_layer and array.ndim > 2 else None
        key = ArrayKey(array), use.axis is None, channels
        found.setdefault(key, Weight(array)).uses.append(use)
    return list(found.values())
