"""What a runtime can do, in the graph's own terms. Each backend declares its targets."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any  # noqa: TID251

import numpy as np
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value

Condition = Callable[[Node, "Target"], bool]
JaxFunction = Callable[..., Any]
Kernels = Mapping[str, frozenset[np.dtype]]


class Feature(enum.Enum):
    """What a kernel may do beyond what every runtime's does."""

    GROUPED_CONVOLUTION = enum.auto()
    EXPLICIT_PADDING = enum.auto()
    # Convolutions that are strided and dilated at once, and depthwise ones with unequal strides.
    ANY_STRIDES = enum.auto()
    # Pooling over three axes at once.
    POOLING_IN_3D = enum.auto()
    EXTREMES_KEEP_NAN = enum.auto()
    AVERAGES_KEEP_NAN = enum.auto()


class Arithmetic(enum.Enum):
    """What layers will compute in. Quantised values cannot hold NaN or infinity."""

    FLOAT = enum.auto()
    QUANTISED = enum.auto()
    # The inputs and outputs are quantised too.
    INTEGER_ONLY = enum.auto()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Target:
    """One runtime's kernels, dtypes and limits, and what is fast on it."""

    # For messages only.
    name: str
    # The ops that give JAX's answer there, with the dtypes for which they do.
    kernels: Kernels
    # By op, a condition that a node has to meet as well.
    limits: Mapping[str, Condition] = field(default_factory=dict)
    features: frozenset[Feature] = frozenset()
    # The dtypes that tensors can have, and for others the dtype that carries their values.
    dtypes: frozenset[np.dtype]
    carriers: Mapping[np.dtype, np.dtype]
    max_rank: int
    # Whether XLA may compile the graph, which changes how some ops treat NaN.
    compiled: bool = False
    # Whether integers may be held in floats, as on WebGL, and so be exact only up to 2^24.
    integers_in_floats: bool = False
    # Whether its plain arithmetic gives the largest float for infinity, which takes ops to undo.
    saturates: bool = False
    # Whether each op and each table takes scarce memory, so that a short graph beats a fast one.
    scarce_memory: bool = False
    # Whether a row of the outputs may be NaN throughout where a row of the inputs is not finite.
    assume_finite: bool = False
    # Whether caches hold only what a trained model writes: finite numbers, for which the scores in
    # a row of attention differ by less than 5,000.
    moderate_caches: bool = False
    arithmetic: Arithmetic = Arithmetic.FLOAT
    # The backend's own rewrites, which join the last pass.
    rewrites: Rewrites = field(default_factory=Rewrites)
    # Whether to merge matmuls with weights like these, given whether they are in a loop or branch.
    merging_pays: Callable[[Value, bool], bool] = lambda weights, in_region: True
    # Whether each iteration of a loop costs as much as many small ops do.
    slow_loops: bool = False
    # Replaces a node with a call of its StableHLO, where the runtime holds XLA.
    by_compiler: Callable[[Builder, Node], list[Value]] | None = None
    # Where the runtime cannot run a user's rule as it is: a JAX function that does the same.
    translate: Callable[[Node, Target], JaxFunction | None] | None = None
    # For messages: a format that holds what this one cannot.
    larger_format: str | None = None

    def has(self, capability: str | Feature) -> bool:
        """Whether it has the feature, or a kernel for the op on some dtype."""
        if isinstance(capability, Feature):
            return capability in self.features
        return ops.declared(capability) in self.kernels

    def supports(self, op: str, dtype: np.dtype) -> bool:
        return dtype in self.kernels.get(op, ())

    def physical(self, dtype: np.dtype) -> np.dtype:
        """The dtype of the tensors that hold values of this one."""
        return self.carriers.get(dtype, dtype)

    def has_kernel_for(self, node: Node) -> bool:
        if node.op not in self.kernels:
            return False
        if node.op in ops.TYPED:
            dtype = ops.computation_dtype(node)
            if not self.supports(node.op, self.physical(dtype) if node.op in ops.MOVES else dtype):
                return False
        conditions = _COMMON_LIMITS.get(node.op), self.limits.get(node.op)
        return all(condition(node, self) for condition in conditions if condition)


def kernels(*rows: tuple[str, Iterable[np.dtype]]) -> Kernels:
    """A table from rows of op names and their dtypes; an op may stand in several."""
    table: dict[str, frozenset[np.dtype]] = {}
    for names, kinds in rows:
        for name in map(ops.declared, names.split()):
            table[name] = table.get(name, frozenset()) | frozenset(kinds)
    return table


def _supports_both_dtypes(node: Node, target: Target) -> bool:
    return all(target.supports(node.op, value.dtype) for value in node.inputs + node.outputs)


# No runtime's kernel takes the other cases of these primitives.
_COMMON_LIMITS: Mapping[str, Condition] = {
    "pow": lambda node, _: node.inputs[0].dtype == node.inputs[1].dtype,
    "round": lambda node, _: node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN,
    "split": lambda node, _: (
        dims.is_static(*node.params["sizes"]) and min(node.params["sizes"]) > 0
    ),
    "bitcast_convert_type": _supports_both_dtypes,
}

# For runtimes that compute in float32, int32 and bool alone.
CARRIED_IN_32_BITS: Mapping[np.dtype, np.dtype] = {
    **dict.fromkeys(
        (dtypes.INTEGERS | dtypes.TINY_INTEGERS) - dtypes.SIGNED - {np.dtype("uint64")},
        dtypes.INT32,
    ),
    **dict.fromkeys(dtypes.HALVES | dtypes.FLOAT8, dtypes.FLOAT32),
}
