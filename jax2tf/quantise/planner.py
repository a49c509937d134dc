"""Calibrating a model once, and then quantising it for any choice of its layers' precisions."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.quantise import data_free, layers, rounding
from jax2tf.quantise.calibrate import Statistics
from jax2tf.quantise.candidates import Layer, Precisions, find_layers, hidden_layers
from jax2tf.quantise.evaluate import Observer
from jax2tf.quantise.integer_only import IntegerOnly, Port
from jax2tf.quantise.integers import REQUANTISING, IntegerNodes
from jax2tf.quantise.masks import Masks
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import BITS, CALIBRATED, FINE, FULL, HALF, Recipe
from jax2tf.quantise.rescale import rescale
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser
from jax2tf.quantise.weights import Weight, find_weights

# Runs the graphs on some inputs, and shows their values to an observer.
Run = Callable[[Observer], None]
_PER_TENSOR = (HALF, "uint8")
_FEWEST_ROWS_FOR_A_MEAN = 64
_NO_RANGE = "no real example calibrates it, or its values hold masks or infinities"
# A value whose usual size changes by more than these factors on a probe has no fixed range.
_MOST_GROWTH, _MOST_SHRINKING = 1.5, 3


class CalibrationData(NamedTuple):
    # Runs the real inputs that calibrate. None if there are none.
    run: Run | None
    # Whether the user gave them as examples. An array in the place of a spec may be made up.
    is_trusted: bool
    # Whether others are held out, so that fitting the weights to these cannot hide an error.
    may_fit: bool
    # Inputs unlike the examples, by their description.
    probes: Mapping[str, Run]
    # For hardware without floats: one that runs a graph of one input and one output, and one that
    # runs the calibrating inputs in another order, for ranges of the state that they did not show.
    evaluate: Callable[[Graph, np.ndarray], np.ndarray] | None = None
    shuffled: Run | None = None


class Planner:
    """Owns the lowered graphs, and rescales their weights in place."""

    def __init__(self, graphs: Mapping[str, Graph], recipe: Recipe, policy: Policy) -> None:
        self.graphs, self.policy = graphs, policy
        self.io_dtype = np.dtype(recipe.precision) if recipe.integer_io else None
        self._weights = find_weights(graphs.values())
        self._weighted_nodes = {node for weight in self._weights for node in weight.layers}
        self.layers = find_layers(graphs.values(), self._weights, recipe, policy)
        for weight in self._weights:
            weight.replace(weight.array)
        self._seen, self._may_fit = Statistics([], []), False
        # The probes on which some values left the range that the examples showed.
        self.outgrown: set[str] = set()
        self.warnings: list[str] = []
        self.ports: Sequence[Port] = ()
        self._integers = IntegerNodes(graphs.values(), policy)
        self._matrices: dict[tuple[Weight, int], QuantisedMatrix] = {}
        self.error = functools.cache(self._error)
        self._bias_correction = functools.cache(self._mean_error)

    def first_choices(self) -> dict[Layer, str]:
        return {layer: layer.choices[0] for layer in self.layers}

    def calibrate(self, data: CalibrationData, ports: Sequence[Port]) -> None:
        """Equalise channels, sample the layers' inputs, and fix the ranges of integer values."""
        graphs, first = list(self.graphs.values()), self.first_choices()
        data_free.rule_out_uneven_stacks(self.layers)
        hidden = {x for graph in graphs for x in hidden_layers(graph, self._weighted_nodes)}
        has_floats = self.io_dtype is None  # Without them, an extra op would have no kernel.
        if has_floats:
            # Even real examples may leave a raw feature silent.
            chosen = [
                x for x in self.layers if not (data.is_trusted and hidden.issuperset(x.nodes))
            ]
            data_free.equalise_inputs(graphs, chosen, hidden, only_extreme=data.is_trusted)
        self._may_fit, self._seen = data.may_fit, Statistics(self._weights, [])
        masks, self.ports = Masks([] if has_floats else graphs), ports

        def observe(value: Value, x: np.ndarray) -> None:
            self._seen.observe(value, x)
            masks.observe(value, x)

        if data.run:
            data.run(observe)
            masks.shrink()
        is_stale = False
        if any(BITS[x] <= 8 and x not in _PER_TENSOR for x in first.values()):
            precisions = dict.fromkeys(self._weights, FULL)
            precisions |= {layer.weight: layer.choices[0] for layer in first if layer.weight}
            is_stale = rescale(graphs, precisions, self._seen, self.policy, may_add_ops=has_floats)
        unseen = [x for x in self.layers if x.weight and self._seen.inputs(x.weight) is None]
        data_free.rule_out_offsets(graphs, unseen, hidden)
        if has_floats and data.is_trusted:
            data_free.equalise_inputs(graphs, unseen, hidden)
        data_free.rule_out_sparse(unseen, hidden, self.policy.dynamic)
        self._integers = (
            IntegerNodes(graphs, self.policy)
            if has_floats
            else IntegerOnly(graphs, self.policy, ports, self.layers)
        )
        needs_ranges = not has_floats or not set(first.values()).isdisjoint(CALIBRATED)
        if data.run and (is_stale or needs_ranges):
            self._fix_ranges(data.run, data.shuffled, data.probes)
        self._rule_out_integers(_NO_RANGE)
        if isinstance(integers := self._integers, IntegerOnly) and self.io_dtype is not None:
            assert data.evaluate is not None
            integers.settle_ranges(self._seen.histograms, data.evaluate)
            self.layers += integers.layers(self.io_dtype)
        else:
            self._add_requantising_ops()
        places = {n: i for i, n in enumerate(n for g in graphs for n in g.walk())}
        self.layers.sort(
            key=lambda x: (
                min((places[n] for n in x.nodes[:1]), default=0)
                if not x.weight
                else places[x.weight.uses[0].node]
            )
        )

    def _fix_ranges(self, run: Run, shuffled: Run | None, probes: Mapping[str, Run]) -> None:
        if isinstance(integers := self._integers, IntegerOnly):
            ranged = integers.ranged_values()
        else:
            nodes = self._integer_nodes(self.first_choices(), lambda node: True)
            ranged = [x for node in nodes for x in integers.values_around(node)]
        self._seen = Statistics(self._weights, ranged)
        run(self._seen.observe)
        exposed = {y for graph in self.graphs.values() for y in graph.outputs}
        exposed |= {port.value for port in self.ports}
        states = {port.value: port.state for port in self.ports if port.state}
        further = Statistics([], ranged if shuffled else [])
        if shuffled:
            shuffled(further.observe)
        for x, histogram in (*self._seen.histograms.items(), *further.histograms.items()):
            integers.set_range(x, histogram, is_port=x in exposed)
        self._rule_out_integers(_NO_RANGE)
        for description, run_probe in probes.items() if ranged else ():
            run_probe((probed := Statistics([], integers.ranges)).observe)
            for x, histogram in probed.histograms.items():
                usual = self._seen.histograms[x].root_mean_square() + 1e-30
                growth = histogram.root_mean_square() / usual
                if self.io_dtype is not None and growth > _MOST_GROWTH:
                    # The hardware has no floats, so the range has to cover the probe too.
                    integers.set_range(x, histogram, is_port=x in exposed)
                    if x in states and x.node:
                        self.warnings.append(
                            f"{states[x]} grows to {max(-histogram.low, histogram.high):.2g} on "
                            f"{description}, and little beyond that it is clipped. If it never "
                            "stops growing, reset it in time, let it decay, or keep it in int32"
                        )
                elif self.io_dtype is None and (
                    growth > _MOST_GROWTH or 0 < growth < 1 / _MOST_SHRINKING
                ):
                    del integers.ranges[x]
                else:
                    continue
                self.outgrown.add(description)
            self._rule_out_integers(f"its values leave the examples' range on {description}")

    def _rule_out_integers(self, reason: str) -> None:
        """Take static quantisation from the layers whose values have no range."""
        for layer in self.layers:
            if not any(map(self._integers.has_ranges, layer.nodes)):
                layer.rule_out(CALIBRATED, reason)

    def _add_requantising_ops(self) -> None:
        nodes = self._integer_nodes(self.first_choices(), self._integers.has_ranges)
        self.layers += [
            Layer(f"{scope_of(node.source)} {node.op}".strip(), [node], (dtype.name, FULL))
            for node, dtype in nodes.items()
            if node.op in REQUANTISING and node not in self._weighted_nodes
        ]

    def _integer_nodes(
        self, precisions: Precisions, allowed: Callable[[Node], bool]
    ) -> dict[Node, np.dtype]:
        starts = {
            node: CALIBRATED[precision]
            for layer, precision in precisions.items()
            if precision in CALIBRATED and layer.weight
            for node in layer.nodes
        }
        if not starts:
            return {}
        barred = self._weighted_nodes - starts.keys()
        barred |= {x.nodes[0] for x, to in precisions.items() if to == FULL and not x.weight}
        return self._integers.select(starts, lambda node: node not in barred and allowed(node))

    def _matrix(self, weight: Weight, precision: str) -> QuantisedMatrix:
        precision = "int16" if precision == FINE else precision
        if (key := (weight, BITS[precision])) not in self._matrices:
            # A table's rows are read as they are, and a transposed kernel has other patches.
            is_plain = all(x.is_layer and x.node.op != "conv2d_transpose" for x in weight.uses)
            inputs = self._seen.inputs(weight) if is_plain or precision == "int4" else None
            exact = _as_in_jax(weight) if BITS[precision] == 8 else None
            self._matrices[key] = exact or layers.quantise(
                weight.matrix, precision, inputs, self.policy, fit=self._may_fit
            )
        return self._matrices[key]

    def _error(self, layer: Layer, precision: str) -> float:
        """The relative error of a layer's own results, if all before it were exact."""
        if precision == FULL:
            return 0.0
        squared, span, integers = 0.0, None, self._integers
        if precision in CALIBRATED:
            dtype, result = CALIBRATED[precision], next(iter(layer.carried), None)
            if not result and (node := next(filter(integers.has_ranges, layer.nodes), None)):
                result = integers.fused_results(node)[-1]
                span = integers.ranges.get(node.inputs[0], {}).get(dtype)
            if result:
                step = Quantiser.for_range(*integers.ranges[result][dtype], dtype).scale
                squared = (step / (self._seen.histograms[result].deviation() + step)) ** 2 / 12
        if weight := layer.weight:
            some = layers.sampled_channels(len(weight.array), weight.groups)
            matrix = weight.matrix[some]
            if precision == FINE:
                rounded = matrix
            elif precision in _PER_TENSOR:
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

    def quantise(
        self, precisions: Precisions, isolated: Sequence[Layer] = (), ports: Collection[Port] = ()
    ) -> QuantisedGraphs:
        """The model in these precisions. Ops in `isolated` use integers whatever is around them.

        Of the inputs and outputs other than state, only those in `ports` are quantised.
        """
        if isinstance(self._integers, IntegerOnly) and self.io_dtype is not None:
            result = self._integers.plan(self.graphs, precisions, ports, self.io_dtype)
        else:
            result = QuantisedGraphs(self.graphs, ranges=self._integers.ranges)
            result.integer = self._integer_nodes(precisions, self._integers.has_ranges)
            alone = (x for x in isolated if not x.weight)
            result.integer |= {x.nodes[0]: np.dtype(precisions[x]) for x in alone}
        for layer, precision in precisions.items():
            if not (weight := layer.weight) or precision == FULL:
                continue
            for use in weight.uses:
                if precision in _PER_TENSOR or not weight.has_rows:
                    result.constants[use.value] = precision
                    continue
                is_corrected = use.node.op != "conv2d_transpose" and use.node in result.integer
                is_corrected &= precision != FINE
                result.layers[use.node] = QuantisedLayer(
                    self._matrix(weight, precision),
                    precision in self.policy.dynamic,
                    self._bias_correction(weight, precision) if is_corrected else 0.0,
                    weight.matrix if precision == FINE else None,
                )
        return result


def _as_in_jax(weight: Weight) -> QuantisedMatrix | None:
    """The weight's own int8 values, if it was integers times a scale for each row in JAX."""
    dtype = weight.uses[0].value.first_form.dtype
    found = rounding.recover(weight.matrix, dtype) if dtypes.is_integer(dtype) else None
    if found and found.scales.shape[1] == 1 and found.values.min() > -128:
        return found._replace(bits=8)
    return None
