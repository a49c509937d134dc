"""A model as file formats hold it: subgraphs of the format's own operators, on tensors.

An `Emitter` builds these from a graph. A format may edit them, and then serialises them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jax2tf.dims import Shape
from jax2tf.ir.graph import Node, Value


class QuantisationParameters(NamedTuple):
    """How a tensor's integers stand for real numbers: `(integer - zero_point) * scale`."""

    # A vector has one scale, or one per index of `axis`. A matrix has one per block of each row.
    scales: np.ndarray
    zero_point: int = 0
    axis: int = 0

    @property
    def is_blockwise(self) -> bool:
        return self.scales.ndim == 2


@dataclass(eq=False)
class Tensor:
    shape: Shape
    dtype: np.dtype
    # A constant's elements. They are cast to `dtype` only as the file is written.
    data: np.ndarray | None = None
    # The graph's value that it holds, perhaps in another layout.
    value: Value | None = None
    quantisation: QuantisationParameters | None = None
    # If empty, the tensor is named after the JAX scope of its value.
    name: str = ""


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    array = np.asarray(data, dtype)
    return Tensor(array.shape, array.dtype, array)


@dataclass(eq=False)
class Operator:
    # The format's name for it.
    opcode: str
    # None stands for an optional operand that is left out.
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Attribute] = field(default_factory=dict)
    # The graph's node that it was written for, which has the user's source line.
    node: Node | None = None
    # Whether it may fail the call, and so stays even if nothing reads its outputs.
    is_check: bool = False
    # Why an accelerator must leave it to the CPU, if it must.
    cpu_only: str = ""

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are not left out."""
        return [x for x in self.inputs if x is not None]


@dataclass(eq=False)
class Subgraph:
    """Operators in execution order: a whole signature, a branch, or a loop's condition or body."""

    name: str
    inputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def nested(self) -> Iterator[Subgraph]:
        """The subgraphs that its operators call, at any depth."""
        for operator in self.operators:
            for attribute in operator.attributes.values():
                if isinstance(attribute, Subgraph):
                    yield attribute
                    yield from attribute.nested()

    def producers(self) -> dict[Tensor, Operator]:
        return {y: operator for operator in self.operators for y in operator.outputs}

    def operands(self) -> Iterator[Tensor]:
        """Every use of a tensor by one of its operators."""
        return (x for operator in self.operators for x in operator.operands)

    def prune(self) -> None:
        """Drop the operators that no output and no check depends on."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if operator.is_check or not needed.isdisjoint(operator.outputs):
                kept.append(operator)
                needed.update(operator.operands)
        self.operators = kept[::-1]


Attribute = int | float | bool | str | bytes | tuple[int, ...] | np.dtype | Subgraph


class EntryPoint(NamedTuple):
    """A subgraph that callers run by its name."""

    subgraph: Subgraph
    # The user's names for the subgraph's inputs and outputs, in their order.
    input_names: list[str]
    output_names: list[str]


def all_subgraphs(entry_points: Iterable[EntryPoint]) -> list[Subgraph]:
    """Each subgraph of a model once, with those of the entry points first."""
    mains = [entry_point.subgraph for entry_point in entry_points]
    return list(dict.fromkeys([*mains, *(inner for main in mains for inner in main.nested())]))


def all_operators(entry_points: Iterable[EntryPoint]) -> list[Operator]:
    return [operator for subgraph in all_subgraphs(entry_points) for operator in subgraph.operators]
