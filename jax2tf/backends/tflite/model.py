"""A model as LiteRT's format has it: subgraphs of builtin operators on tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax2tf.dims import Shape
from jax2tf.ir.graph import Node, Value

# The dtype of a variable's handle.
RESOURCE = np.dtype(object)
INT4 = np.dtype(ml_dtypes.int4)


class Encoding(NamedTuple):
    """A number is `(code - zero) * scale`, with one scale, or one for each place along `axis`.

    A matrix of scales has one for each block of each row.
    """

    scales: np.ndarray
    zero: int = 0
    axis: int = 0


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype
    data: np.ndarray | None = None
    # What it holds of our graph, perhaps in another layout.
    value: Value | None = None
    encoding: Encoding | None = None
    name: str = ""


@dataclass(eq=False)
class Operator:
    # As the schema names the builtin, and the fields of its options.
    code: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Option]
    node: Node | None = None
    # Why a GPU delegate must leave it to the CPU, if it must.
    declined: str = ""


@dataclass(eq=False)
class Subgraph:
    name: str
    inputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def nested(self) -> Iterator[Subgraph]:
        """The branches, conditions and bodies within it, at any depth."""
        for operator in self.operators:
            for option in operator.options.values():
                if isinstance(option, Subgraph):
                    yield option
                    yield from option.nested()

    def prune(self) -> None:
        needed: set[Tensor | None] = set(self.outputs)
        kept = []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(operator.inputs)
        self.operators = kept[::-1]


# A name stands for a member of the schema's enum for that field.
Option = int | float | bool | str | bytes | tuple[int, ...] | np.dtype | Subgraph


class Signature(NamedTuple):
    """Its key is the subgraph's name; the names go with the subgraph's tensors, in order."""

    subgraph: Subgraph
    inputs: list[str]
    outputs: list[str]
    # The sizes of the dynamic dimensions until the caller resizes the inputs.
    first_sizes: dict[str, int]


def constant(data: object, dtype: type | np.dtype | None = None) -> Tensor:
    array = np.asarray(data, dtype)
    return Tensor(array.shape, array.dtype, array)
