"""Copies that keep LiteRT's memory planner from overwriting a tensor that is still needed.

A view shares its operand's buffer, and some kernels write their result over an operand. Before it
allows that, the planner counts the readers of that operand and of the buffer's first tensor, but
not of the tensors between them (`IdentifyInPlaceTensors` in its `arena_planner.cc`). So here `c`
is written over `a`:

    a = ADD(first, 1);  b = RESHAPE(a);  c = ADD(b, 1);  d = MUL(a, c)
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import (
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    all_subgraphs,
    constant,
)

_VIEWS = frozenset({"RESHAPE", "BITCAST", "SQUEEZE", "EXPAND_DIMS"})
# How many of its first operands each may overwrite.
_IN_PLACE = {"ADD": 2, "SUB": 2, "MUL": 2, "DIV": 2, "SOFTMAX": 1, "DYNAMIC_UPDATE_SLICE": 1}
_RANKS_OF_GPU_TRANSPOSE = range(2, 5)


def copy_shared_operands(entry_points: Iterable[EntryPoint]) -> None:
    """Insert the copies into every subgraph. No operator may be added after this."""
    for subgraph in all_subgraphs(entry_points):
        _AliasAnalysis(subgraph).add_copies()


class _AliasAnalysis:
    """Follows the planner's sharing of buffers in one subgraph."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.producers = subgraph.producers()
        self.readers = Counter(subgraph.operands())

    def add_copies(self) -> None:
        copies: dict[Operator, list[Operator]] = {}
        for operator in self.subgraph.operators:
            for place in self._overwritten(operator):
                if reads := self._reads_of_shared(operator, place):
                    reader, x = next((r for r in reads if _delegates_transpose(r[1])), reads[0])
                    copies.setdefault(reader, []).append(copy := _copy(x))
                    reader.inputs[reader.inputs.index(x)] = copy.outputs[0]
                    self.readers[copy.outputs[0]] = 1
        self.subgraph.operators = [
            each
            for operator in self.subgraph.operators
            for each in (*copies.get(operator, ()), operator)
        ]

    def _overwritten(self, operator: Operator) -> list[int]:
        """The places of the operands that may give the result its buffer. No scalar does."""
        if operator.opcode not in _IN_PLACE or operator.outputs[0] in self.subgraph.outputs:
            return []
        return [
            place
            for place, x in enumerate(operator.inputs[: _IN_PLACE[operator.opcode]])
            if x and self.readers[x] == 1 and _may_fill(x, operator.outputs[0])
        ]

    def _reads_of_shared(self, operator: Operator, place: int) -> list[tuple[Operator, Tensor]]:
        """The reads from an overwritten operand back to a tensor whose other readers are missed."""
        reads, x = [], operator.inputs[place]
        while x and x not in self.subgraph.outputs and (producer := self.producers.get(x)):
            reads.append((operator, x))
            if self.readers[x] > 1:
                return reads if self._shares_a_buffer(producer) else []
            if producer.opcode not in _VIEWS:
                break
            operator, x = producer, producer.inputs[0]
        return []

    def _shares_a_buffer(self, producer: Operator) -> bool:
        places = [0] if producer.opcode in _VIEWS else self._overwritten(producer)
        operands = (producer.inputs[place] for place in places)
        return any(x and x.data is None and x not in self.subgraph.inputs for x in operands)


def _may_fill(x: Tensor, result: Tensor) -> bool:
    """Whether `x` can be as large as the result. A dynamic dimension may be 1."""
    shape = (1,) * (len(result.shape) - len(x.shape)) + tuple(x.shape)
    is_broadcast = any(dims.is_static(n) and n != m for m, n in zip(shape, result.shape))
    return not is_broadcast and any(n != 1 for n in result.shape)


def _delegates_transpose(x: Tensor) -> bool:
    is_real = x.dtype == dtypes.FLOAT32 or x.quantisation is not None
    return is_real and len(x.shape) in _RANKS_OF_GPU_TRANSPOSE


def _copy(x: Tensor) -> Operator:
    """An identity TRANSPOSE, which stays inside a delegate, or else a CONCATENATION of one."""
    result = dataclasses.replace(x, name="")
    if _delegates_transpose(x):
        return Operator("TRANSPOSE", [x, constant(range(len(x.shape)), np.int32)], [result])
    return Operator("CONCATENATION", [x], [result])
