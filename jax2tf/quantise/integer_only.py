"""Static quantisation for hardware without floats: every op, the state and loops use integers."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jax2tf import dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import look_through, unbroadcast
from jax2tf.quantise import curves
from jax2tf.quantise.calibrate import Histogram
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.integers import IntegerNodes
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import CALIBRATED, INT8, INT16
from jax2tf.quantise.result import QuantisedGraphs
from jax2tf.quantise.rounding import Quantiser

# Their result has the scale of their one operand.
_KEEP_SCALE = {"max_pool", "avg_pool", "largest", "smallest", "relu6", "cast", "pad_edges"}
_KEEP_SCALE |= {"reshape", "transpose", "broadcast", "slice", "slice_at", "split", "rev", "take"}
# Their operands are brought to the scale of their result, which for the former holds any of them.
_JOINING, _EXTREMES = {"concatenate", "select", "update_slice"}, {"maximum", "minimum"}
# Ranges this alike are made equal, since rounding twice would cost more than the coarser steps.
_ALIKE = 0.6
# Beyond these arguments the results are within a step of their limits, in int8 and in int16.
_SATURATION = {"logistic": {INT8: 6.5, INT16: 12.0}, "tanh": {INT8: 3.3, INT16: 6.0}}
_LOWEST_RESULTS = {"softmax": 0, "logistic": 0, "tanh": -1}


class Port(NamedTuple):
    """A float input or output of a signature."""

    signature: str
    side: str
    name: str
    value: Value
    # The part of the state that it holds, if any, and whether the export holds that.
    state: str
    is_held: bool


class _Carried(NamedTuple):
    """What goes from call to call, round a loop, or out of a branch, on one scale."""

    name: str
    nodes: Sequence[Node]
    holders: Sequence[Value]
    sources: Sequence[Value]


def _is_float(x: Value) -> bool:
    return dtypes.is_float(x.dtype)


def _is_live(x: Value) -> bool:
    """Whether it is a computed float. A filled array is written on whatever scale is wanted."""
    return _is_float(x) and unbroadcast(x).const is None


class IntegerOnly(IntegerNodes):
    def __init__(
        self,
        graphs: Iterable[Graph],
        policy: Policy,
        ports: Sequence[Port],
        layers: Sequence[Layer],
    ) -> None:
        """`layers` are those with weights, which have their precisions already."""
        super().__init__(graphs, policy)
        self._ports, self._weighted = ports, {node for layer in layers for node in layer.nodes}
        self._functions: dict[Node, curves.Function] = {}
        for region in (region for graph in self._graphs for region in graph.regions()):
            self._functions |= curves.find_functions(region, self._has_kernel)
        self._curves: dict[Node, curves.Curve] = {}
        exact = self._between_integers()
        self._nodes = [x for g in self._graphs for x in self._integer_nodes(g) if x not in exact]
        self._carried = list(self._find_carried())
        self._groups = DisjointSet()

    def _has_kernel(self, node: Node) -> bool:
        if node.op == "div":
            return node.inputs[1].const is not None
        if node.op == "cast":
            return _is_float(node.output)
        return node.op in self._policy.integer_only_ops

    def _integer_nodes(self, region: Graph) -> list[Node]:
        """The nodes on floats that can use integers, without those inside functions."""
        found, needed = list[Node](), set(region.outputs)
        for node in reversed(region.nodes):
            if not node.effect and needed.isdisjoint(node.outputs):
                continue
            function = self._functions.get(node)
            needed.update([function.argument] if function else node.operands())
            found += [x for inner in node.regions for x in self._integer_nodes(inner)][::-1]
            constants = (x.const for x in node.inputs if x.const is not None and _is_float(x))
            has_kernel = self._has_kernel(node) and any(map(_is_live, node.inputs + node.outputs))
            if function or (has_kernel and not any(np.isnan(x).any() for x in constants)):
                found.append(node)
        return found[::-1]

    def _between_integers(self) -> set[Node]:
        """The nodes that lead from integers through floats to integers, and so must be exact."""
        nodes = [node for graph in self._graphs for node in graph.walk()]
        derived: set[Value] = set()
        for node in nodes:
            if node not in self._weighted and derived >= {x for x in node.inputs if _is_live(x)}:
                derived.update(y for y in node.outputs if _is_float(y) and not node.regions)
        found, wanted = set(), set[Value]()
        inner = {node for function in self._functions.values() for node in function.nodes}
        for node in reversed(nodes):
            is_cast = node.op in ("cast", "bitcast_convert_type") and not _is_float(node.output)
            if (is_cast and node not in inner) or not wanted.isdisjoint(node.outputs):
                found.add(node)
                wanted |= derived.intersection(node.inputs)
        return found

    def _find_carried(self) -> Iterator[_Carried]:
        for name in dict.fromkeys(port.state for port in self._ports if port.state):
            held, given = (
                [port.value for port in self._ports if (port.state, port.side) == (name, side)]
                for side in ("inputs", "outputs")
            )
            yield _Carried(name, [x.node for x in given if x.node], held, given)
        for node in (node for graph in self._graphs for node in graph.walk() if node.regions):
            name = f"{scope_of(node.source)} result of {node.op}".strip()
            for place, y in enumerate(node.outputs):
                if node.op == "while":
                    held = [y, *(region.inputs[place] for region in node.regions)]
                    given = [node.inputs[place], node.regions[1].outputs[place]]
                else:
                    held, given = [y], [region.outputs[place] for region in node.regions]
                if _is_float(y):
                    yield _Carried(name, [node], held, given)

    def _operands(self, node: Node) -> list[Value]:
        function = self._functions.get(node)
        return [function.argument] if function else list(filter(_is_live, node.inputs))

    def values_around(self, node: Node) -> list[Value]:
        results = [*node.outputs, *self.fused_results(node)]
        return [*self._operands(node), *filter(_is_float, results)]

    def ranged_values(self) -> list[Value]:
        """All that needs a range."""
        values = [x for node in self._nodes for x in self.values_around(node)]
        values += [x for each in self._carried for x in (*each.holders, *each.sources)]
        return [x for x in (*values, *(port.value for port in self._ports)) if x.const is None]

    # ---- Ranges ----

    def _spans(self, x: Value) -> Mapping[np.dtype, tuple[float, float]] | None:
        if (array := unbroadcast(x).const) is not None and np.isfinite(array).all():
            span = float(array.min(initial=0)), float(array.max(initial=0))
            return dict.fromkeys((INT8, INT16), span)
        return self.ranges.get(self._first(x))

    def _first(self, x: Value) -> Value:
        """The value that holds the range of all those that share one with `x`."""
        self._groups.add(x)
        first: Value = self._groups[x]
        return first

    def _cover(self, x: Value, other: Value) -> None:
        """Widen the range of `x`, and of all that shares it, to hold that of `other`."""
        if self._spans(x) and (spans := self._spans(other)):
            self.widen(self._first(x), spans)

    def _share(self, x: Value, other: Value) -> None:
        """Give two values one range, if either has any."""
        known = list(filter(None, map(self._spans, (x, other))))
        self._groups.merge(self._first(x), self._first(other))
        for spans in known:
            self.widen(self._first(x), spans)

    def _share_if_alike(self, x: Value, other: Value) -> None:
        if _is_live(other) and (a := self._spans(x)) and (b := self._spans(other)):
            lows, highs = np.transpose([a[INT8], b[INT8]])
            if min(highs - lows) >= _ALIKE * (max(highs) - min(lows)):
                self._share(x, other)

    def settle_ranges(
        self,
        histograms: Mapping[Value, Histogram],
        evaluate: Callable[[Graph, np.ndarray], np.ndarray],
    ) -> None:
        """Fit the curves, and give values that are only moved one range, which keeps them exact."""
        for node in filter(self.has_ranges, self._nodes):
            x = node.inputs[0]
            # An input keeps its range.
            if node.op in _SATURATION and x.uses == 1 and x.node and node not in self._functions:
                for dtype, limit in _SATURATION[node.op].items():
                    spans = self.ranges[x]
                    spans[dtype] = max(spans[dtype][0], -limit), min(spans[dtype][1], limit)
        for node, function in self._functions.items():
            if self.has_ranges(node):
                domain = self.ranges[function.argument][INT16]
                curve = curves.fit(function, domain, histograms[node.output], evaluate)
                self._curves[node] = curve
                self.ranges[node.output][INT16] = 1.05 * curve.ys.min(), 1.05 * curve.ys.max()
        for _, _, (first, *others), sources in self._carried:
            for x in others:
                self._share(first, x)
            self._join(first, sources)
        for node in filter(self.has_ranges, self._nodes):
            operands = [x for x in node.inputs if _is_float(x)]
            if node in self._functions or not operands:
                continue
            if node.op in _KEEP_SCALE and _is_live(operands[0]):
                for y in node.outputs:
                    self._share(operands[0], y)
                self._join(node.output, operands[1:])
            elif node.op in _JOINING | _EXTREMES:
                self._join(node.output, operands, must_cover=node.op in _JOINING)
        for port in self._ports:
            self._settle_port(port)
        firsts = {x: self._groups[x] for x in self._groups}
        self.ranges |= {x: self.ranges[y] for x, y in firsts.items() if y in self.ranges}

    def _join(self, result: Value, parts: Sequence[Value], *, must_cover: bool = True) -> None:
        for x in parts if must_cover else ():
            self._cover(result, x)
        for x in parts:
            self._share_if_alike(result, x)

    def _settle_port(self, port: Port) -> None:
        if not (spans := self._spans(x := port.value)) or not _is_live(x):
            return
        own = self.ranges[self._first(x)]
        if port.state and not port.is_held:  # So that a buffer of zero bytes is a state of zeros.
            size = max(-spans[INT8][0], spans[INT8][1], 1e-8)
            own[INT8] = -size * 128 / 127, size
        elif (kernel := look_through(x, "reshape").made_by(*_LOWEST_RESULTS)) and all(
            each.made_by(kernel.op, "reshape") for each in self._groups.subset(x)
        ):
            # The kernel's own scale holds any result, and is worth its coarser steps for most.
            low, top = _LOWEST_RESULTS[kernel.op], 1 - 2**-15
            if spans[INT8][1] > _ALIKE:
                own[INT8], own[INT16] = (low, 1 - (1 - low) / 256), (low * top, top)

    def _quantiser(self, x: Value, dtype: np.dtype) -> Quantiser | None:
        spans = self._spans(x)
        return Quantiser.for_range(*spans[dtype], dtype) if spans else None

    # ---- Precisions ----

    def layers(self, asked: np.dtype) -> list[Layer]:
        """The ops that round their results anew, and what is carried. Each may be int16."""
        usual, precise = tuple(dict.fromkeys([asked.name, "int16"])), self._around_functions()
        found = [
            Layer(name, nodes, usual, carried=holders)
            for name, nodes, holders, _ in self._carried
            if holders[0] in self.ranges
        ]
        for node in self._nodes:
            if node not in self._weighted and self.has_ranges(node) and self._requantises(node):
                op = "function" if node in self._functions else node.op
                name, choices = f"{scope_of(node.source)} {op}".strip(), usual
                if node in precise or (op == "cast" and node.inputs[0].dtype.kind != "b"):
                    choices = ("int16",)
                elif op == "take" and (table := node.inputs[0]).const is not None:
                    name, choices = " + ".join(table.first_form.names) or name, ("int8", "int16")
                found.append(Layer(name, [node], choices))
        return found

    def _requantises(self, node: Node) -> bool:
        operands = self._operands(node)
        if node in self._functions or not operands:
            return True
        if node.op in _JOINING | _EXTREMES:
            return any(self._spans(x) is not self._spans(node.output) for x in operands)
        if node.op == "bias_add":
            return operands[0].uses > 1 or operands[0].node not in self._weighted
        return _is_float(node.output) and node.op not in _KEEP_SCALE and node.op != "relu"

    def _around_functions(self) -> set[Node]:
        """Functions, and the ops from the squares before them to the products after them.

        A variance spans more than int8 can hold, even where the examples do not show that.
        """
        found, feeding = set(self._functions), {x.argument for x in self._functions.values()}
        for node in reversed(self._nodes):
            if node not in self._weighted and not feeding.isdisjoint(node.outputs):
                found.add(node)
                is_square = node.op == "square" or (node.op == "mul" and len({*node.inputs}) == 1)
                feeding.update([] if is_square else self._operands(node))
        factors = {node.output for node in self._functions}
        for node in self._nodes:
            if (node.op == "mul" or node.op in ops.MOVES) and not factors.isdisjoint(node.inputs):
                found.add(node)
                is_scaled = len(self._operands(node)) == 1
                factors.update(node.outputs if is_scaled else [])
        return found

    def plan(
        self,
        graphs: Mapping[str, Graph],
        precisions: Precisions,
        ports: Collection[Port],
        io_dtype: np.dtype,
    ) -> QuantisedGraphs:
        """What computes on integers: these layers, and the moves that follow them."""
        chosen = {layer: CALIBRATED.get(precision) for layer, precision in precisions.items()}
        own = {
            node: to for layer, to in chosen.items() if not layer.carried for node in layer.nodes
        }
        carried = {x: to for layer, to in chosen.items() if to is not None for x in layer.carried}
        given = carried | {x.value: io_dtype for x in ports if x.side == "inputs" and not x.state}
        result = QuantisedGraphs(graphs, ranges=self.ranges, is_integer_only=True)
        for node in filter(self.has_ranges, self._nodes):
            found = [given[x] for x in self._operands(node) if x in given]
            if node in own:
                if (dtype := own[node]) is None:
                    continue
                found = [dtype, *(found if node.op in _JOINING else ())]
            if found:
                result.integer[node] = max(found, key=lambda dtype: dtype.itemsize)
                given |= dict.fromkeys(node.outputs, result.integer[node])
        result.curves = {n.output: x for n, x in self._curves.items() if n in result.integer}
        result.carried = {x: q for x, to in carried.items() if (q := self._quantiser(x, to))}
        states = {x.state: result.carried.get(x.value) for x in self._ports if x.side == "inputs"}
        by_side: dict[tuple[str, str], dict[str, Quantiser]] = {}
        result.ports = by_side
        for port in (x for x in self._ports if x.state or x in ports):
            quantiser = states[port.state] if port.state else self._quantiser(port.value, io_dtype)
            if quantiser:
                by_side.setdefault((port.signature, port.side), {})[port.name] = quantiser
        return result
