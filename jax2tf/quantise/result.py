"""What quantisation hands to a backend: float graphs, and how to quantise their parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.quantise.curves import Curve
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser

# By a signature's name and "inputs" or "outputs", then by name.
QuantisedPorts = Mapping[tuple[str, str], Mapping[str, Quantiser]]


class QuantisedLayer(NamedTuple):
    weights: QuantisedMatrix
    # Whether its input is quantised to int8 at run time, by its own range.
    is_dynamic: bool = False
    # For an integer layer: what to add to its bias, so that the mean of its results stays.
    bias_correction: np.ndarray | float = 0.0
    # The float weights, if a second layer is to add what rounding took from them.
    exact: np.ndarray | None = None


@dataclass
class QuantisedGraphs:
    # By signature, its lowered graph.
    graphs: Mapping[str, Graph]
    # The matmuls, convolutions and lookups whose weights are quantised.
    layers: dict[Node, QuantisedLayer] = field(default_factory=dict)
    # The precision of other constants that are stored in fewer bits, and expanded before any use.
    constants: dict[Value, str] = field(default_factory=dict)
    # The nodes that compute on quantised values with fixed scales, and the dtype of those.
    integer: dict[Node, np.dtype] = field(default_factory=dict)
    # The calibrated range of each value that such a node reads or gives, in int8 and in int16.
    ranges: Mapping[Value, Mapping[np.dtype, tuple[float, float]]] = field(default_factory=dict)
    # Whether it is meant for hardware without floats.
    is_integer_only: bool = False
    # The values that are computed as a curve, in place of the nodes that lead to them.
    curves: Mapping[Value, Curve] = field(default_factory=dict)
    # The results of loops and branches that are quantised.
    carried: Mapping[Value, Quantiser] = field(default_factory=dict)
    # The inputs and outputs that are quantised, including any state.
    ports: QuantisedPorts = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
