"""Calibrating a model once, and then quantising it for any choice of its layers' precisions."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.quantise import layers, rounding
from jax2tf.quantise.calibrate import Statistics
from jax2tf.quantise.candidates import Layer, Precisions, find_layers
from jax2tf.quantise.evaluate import Observer
from jax2tf.quantise.integers import REQUANTISING, IntegerNodes
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import BITS, CALIBRATED, FULL, HALF, Recipe
from jax2tf.quantise.rescale import rescale
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser
from jax2tf.quantise.weights import Weight, find_weights

# Runs the graphs on some inputs, and shows their values to an observer.
Run = Callable[[Observer], None]
_PER_TENSOR = (HALF, "uint8")
_FEWEST_ROWS_FOR_A_MEAN = 64


class Planner:
    """Owns the lowered graphs, and rescales their weights in place."""

    def __init__(self, graphs: Mapping[str, Graph], recipe: Recipe, policy: Policy) -> None:
        self.graphs, self.policy = graphs, policy
        self._io_dtype = np.dtype(recipe.precision) if recipe.integer_io else None
        self._weights = find_weights(graphs.values())
        self._weighted_nodes = {node for weight in self._weights for node in weight.layers}
        self.layers = find_layers(graphs.values(), self._weights, recipe, policy)
        for weight in self._weights:
            weight.replace(weight.array)
        self._seen, self._is_fitted = Statistics([], []), False
        self._integers = IntegerNodes(graphs.values(), policy, self._io_dtype)
        self._matrices: dict[tuple[Weight, int], QuantisedMatrix] = {}
        self.error = functools.cache(self._error)
        self._bias_correction = functools.cache(self._mean_error)

    def first_choices(self) -> dict[Layer, str]:
        return {layer: layer.choices[0] for layer in self.layers}

    def calibrate(self, run: Run, *, is_real: bool, ports: Collection[Value]) -> None:
        """Rescale channels and fix ranges. Weights are fitted to the inputs only if `is_real`."""
        first, graphs = self.first_choices(), list(self.graphs.values())
        self._is_fitted, self._seen = is_real, Statistics(self._weights, [])
        if is_real and any(BITS[x] <= 8 and x not in _PER_TENSOR for x in first.values()):
            run(self._seen.observe)
            precisions = dict.fromkeys(self._weights, FULL)
            precisions |= {layer.weight: first[layer] for layer in first if layer.weight}
            has_floats = self._io_dtype is None
            changed = rescale(graphs, precisions, self._seen, self.policy, may_add_ops=has_floats)
            if not changed and not ports and set(first.values()).isdisjoint(CALIBRATED):
                return
        self._integers = integers = IntegerNodes(graphs, self.policy, self._io_dtype)
        nodes = self._integer_nodes(first, lambda node: True)
        ranged = {x: self._io_dtype for x in ports if self._io_dtype is not None}
        ranged |= {x: dtype for node, dtype in nodes.items() for x in integers.values_around(node)}
        self._seen = Statistics(self._weights, ranged)
        run(self._seen.observe)
        exposed = {*ports, *(y for graph in graphs for y in graph.outputs)}
        for x, dtype in ranged.items():
            integers.set_range(x, self._seen.histograms[x], dtype, is_port=x in exposed)
        for layer in self.layers:
            if not any(map(integers.has_ranges, layer.nodes)):
                reason = "no example reaches it, or its values hold masks or infinities"
                layer.rule_out(CALIBRATED, reason)
        self._add_requantising_ops()

    def _add_requantising_ops(self) -> None:
        nodes = self._integer_nodes(self.first_choices(), self._integers.has_ranges)
        self.layers += [
            Layer(f"{scope_of(node.source)} {node.op}".strip(), [node], (dtype.name, FULL))
            for node, dtype in nodes.items()
            if node.op in REQUANTISING and node not in self._weighted_nodes
        ]
        places = {n: i for i, n in enumerate(n for g in self.graphs.values() for n in g.walk())}
        self.layers.sort(key=lambda x: places[x.weight.uses[0].node if x.weight else x.nodes[0]])

    def _integer_nodes(
        self, precisions: Precisions, allowed: Callable[[Node], bool]
    ) -> dict[Node, np.dtype]:
        starts = {
            node: np.dtype(precision)
            for layer, precision in precisions.items()
            if precision in CALIBRATED and layer.weight
            for node in layer.nodes
        }
        if not starts and self._io_dtype is None:
            return {}
        barred = self._weighted_nodes - starts.keys()
        barred |= {x.nodes[0] for x, to in precisions.items() if to == FULL and not x.weight}
        return self._integers.select(starts, lambda node: node not in barred and allowed(node))

    def port_quantiser(self, port: Value) -> Quantiser | None:
        """How an input or an output is quantised; None if its values cannot be."""
        assert self._io_dtype is not None
        span = self._integers.ranges.get(port)
        return span and Quantiser.for_range(*span, self._io_dtype)

    def _matrix(self, weight: Weight, precision: str) -> QuantisedMatrix:
        if (key := (weight, BITS[precision])) not in self._matrices:
            # A table's rows are read as they are, and a transposed kernel has other patches.
            is_plain = all(x.is_layer and x.node.op != "conv2d_transpose" for x in weight.uses)
            is_fitted = self._is_fitted and (is_plain or precision == "int4")
            inputs = self._seen.inputs(weight) if is_fitted else None
            exact = _as_in_jax(weight) if BITS[precision] == 8 else None
            self._matrices[key] = exact or layers.quantise(
                weight.matrix, precision, inputs, self.policy, fit=True
            )
        return self._matrices[key]

    def _error(self, layer: Layer, precision: str) -> float:
        """The relative error of a layer's own results, if all before it were exact."""
        if precision == FULL:
            return 0.0
        squared, span, integers = 0.0, None, self._integers
        if precision in CALIBRATED and (
            node := next(filter(integers.has_ranges, layer.nodes), None)
        ):
            result = integers.fused_results(node)[-1]
            step = Quantiser.for_range(*integers.ranges[result], np.dtype(precision)).scale
            squared = (step / (self._seen.histograms[result].deviation() + step)) ** 2 / 12
            span = integers.ranges.get(node.inputs[0])
        if weight := layer.weight:
            some = layers.sampled_channels(len(weight.array), weight.groups)
            matrix = weight.matrix[some]
            if precision in _PER_TENSOR:
                rounded = layers.round_tensor(matrix, precision)
            elif BITS[precision] == BITS[layer.choices[0]]:
                rounded = self._matrix(weight, precision).dequantise(some)
            else:
                rounded = rounding.by_channel(matrix).dequantise()
            inputs = self._seen.inputs(weight)
            squared += layers.squared_error(
                matrix, rounded, precision, inputs, self.policy, weight.groups, span
            )
        return float(np.sqrt(squared))

    def _mean_error(self, weight: Weight, precision: str) -> np.ndarray | float:
        """What rounding the weights takes from the mean of each output channel."""
        if (inputs := self._seen.inputs(weight)) is None or len(inputs) < _FEWEST_ROWS_FOR_A_MEAN:
            return 0.0
        lost = weight.matrix - self._matrix(weight, precision).dequantise()
        return layers.apply(inputs.mean(0, keepdims=True), lost, weight.groups).ravel()

    def quantise(self, precisions: Precisions, isolated: Sequence[Layer] = ()) -> QuantisedGraphs:
        """The model in these precisions. Ops in `isolated` use integers whatever is around them."""
        result = QuantisedGraphs(self.graphs, ranges=self._integers.ranges)
        result.integer = self._integer_nodes(precisions, self._integers.has_ranges)
        result.integer |= {x.nodes[0]: np.dtype(precisions[x]) for x in isolated if not x.weight}
        for layer, precision in precisions.items():
            if not (weight := layer.weight) or precision == FULL:
                continue
            for use in weight.uses:
                if precision in _PER_TENSOR or not weight.has_rows:
                    result.constants[use.value] = precision
                    continue
                is_corrected = use.node.op != "conv2d_transpose" and use.node in result.integer
                result.layers[use.node] = QuantisedLayer(
                    self._matrix(weight, precision),
                    precision in self.policy.dynamic,
                    self._bias_correction(weight, precision) if is_corrected else 0.0,
                )
        return result


def _as_in_jax(weight: Weight) -> QuantisedMatrix | None:
    """The weight's own int8 values, if it was integers times a scale for each row in JAX."""
    dtype = weight.uses[0].value.first_form.dtype
    found = rounding.recover(weight.matrix, dtype) if dtypes.is_integer(dtype) else None
    if found and found.scales.shape[1] == 1 and found.values.min() > -128:
        return found._replace(bits=8)
    return None
