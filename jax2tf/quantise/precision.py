"""What was decided, as a backend reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.quantise.rounding import Grid, QuantisedMatrix


class Layer(NamedTuple):
    weights: QuantisedMatrix
    # Whether the data is rounded to int8 at run time, by its own range.
    is_dynamic: bool = False
    # For a layer on codes: what to add to its bias, so that the mean of its results stays.
    shift: np.ndarray | float = 0.0


@dataclass
class Precision:
    # By signature, its lowered graph.
    graphs: Mapping[str, Graph]
    # The products and lookups whose weights are codes, with a row for each of their channels.
    layers: dict[Node, Layer] = field(default_factory=dict)
    # The precision of other constants that are stored narrow, and expanded before any use.
    constants: dict[Value, str] = field(default_factory=dict)
    # The nodes that compute on codes, with the dtype of those.
    integer: dict[Node, np.dtype] = field(default_factory=dict)
    # The range that the codes of a value span.
    ranges: Mapping[Value, tuple[float, float]] = field(default_factory=dict)
    # By signature and "inputs" or "outputs", those that travel as codes.
    ports: Mapping[tuple[str, str], Mapping[str, Grid]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
