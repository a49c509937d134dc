"""The parts of a model that can be narrowed, and a `Precision` for any choice of their levels."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jax2tf import dtypes
from jax2tf.frontend.source import scope_of
from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.quantise import integers, layers, rounding
from jax2tf.quantise.calibrate import Calibration
from jax2tf.quantise.evaluate import Watch
from jax2tf.quantise.precision import Layer, Precision
from jax2tf.quantise.recipe import (
    BITS,
    CALIBRATED,
    FULL,
    HALF,
    LADDERS,
    WEIGHTS_ONLY,
    Recipe,
    chosen_for,
)
from jax2tf.quantise.rescale import rescale
from jax2tf.quantise.rounding import Grid, QuantisedMatrix
from jax2tf.quantise.weights import Weight, find_weights, is_large

_ROOM_IF_RESCALED = 1.6


@dataclass(eq=False)
class Part:
    """A weight with the layers that read it, or an op between them that rounds."""

    name: str
    source: str
    # Its levels, from the first choice to the widest.
    ladder: tuple[str, ...]
    # Why its first choice is not the recipe's precision.
    reason: str = ""
    size: int = 0
    weight: Weight | None = None
    node: Node | None = None


Levels = Mapping[Part, str]


def _is_whole(array: np.ndarray) -> bool:
    return np.array_equal(array, np.rint(array))


def _ladder(weight: Weight, asked: str) -> tuple[tuple[str, ...], str]:
    """Without the levels that this weight cannot have, and why it lacks the first."""
    array, lacks = weight.array, {}
    is_dense = array.ndim == 2 and weight.has_rows
    if not is_dense or array.shape[1] % rounding.BLOCK:
        lacks["int4"] = f"int4 needs a dense layer with a multiple of {rounding.BLOCK} inputs"
    if not weight.layers:
        lacks |= dict.fromkeys([*CALIBRATED, "dynamic"], "")
    if not weight.has_rows and all(use.node.op not in ("matmul", "conv3d") for use in weight.uses):
        lacks[WEIGHTS_ONLY] = "it is a constant and no layer's weight"
    if not rounding.fits_float16(array):
        lacks |= dict.fromkeys([HALF, "int4"], "it holds numbers beyond float16's range")
    if not weight.layers and (HALF in lacks or (_is_whole(array[:1]) and _is_whole(array))):
        is_exact = HALF not in lacks and np.array_equal(array, array.astype(np.float16))
        barred = BITS.keys() - {HALF} if is_exact else BITS.keys()
        lacks |= dict.fromkeys(barred, "it is a mask, or a table of whole numbers")
    if not np.isfinite([array.min(), array.max()]).all():
        lacks |= dict.fromkeys(BITS, "it holds numbers that are not finite")
    if not is_large(array):
        lacks |= dict.fromkeys(BITS.keys() - set(CALIBRATED), "")
    ladder = tuple(level for level in LADDERS[asked] if level == FULL or level not in lacks)
    skipped = LADDERS[asked][: LADDERS[asked].index(ladder[0])]
    return ladder, next(filter(None, map(lacks.get, skipped)), "")


def _last_layers(graph: Graph, every: Collection[Node]) -> set[Node]:
    """The dense layers that follow others, and that no other follows."""
    later: set[Value] = set()
    earlier: set[Value] = set()
    for node in reversed(graph.nodes):
        inside = Graph([], [node], [])
        if any(n in every for n in inside.walk()) or not later.isdisjoint(node.outputs):
            later.update(inside.operands())
    last = set()
    for node in graph.nodes:
        inside = Graph([], [node], [])
        follows = not earlier.isdisjoint(inside.operands())
        if follows or any(n in every for n in inside.walk()):
            earlier.update(node.outputs)
        if follows and node in every and node.op == "matmul" and node.output not in later:
            last.add(node)
    return last


class Plan:
    def __init__(
        self,
        graphs: Mapping[str, Graph],
        recipe: Recipe,
        followers: Mapping[np.dtype, Collection[str]],
    ) -> None:
        """`followers` are the ops, beside layers, that the runtime has for each dtype of codes."""
        self.graphs, self._recipe, self._followers = graphs, recipe, followers
        self._everywhere = np.dtype(recipe.precision) if recipe.integer_io else None
        self._weights = find_weights(graphs.values())
        self._layers = {node for weight in self._weights for node in weight.layers}
        last = {node for graph in graphs.values() for node in _last_layers(graph, self._layers)}
        self.parts = [self._part(weight, last) for weight in self._weights]
        self.parts = [part for part in self.parts if part.ladder != (FULL,) or part.reason]
        for weight in self._weights:
            weight.replace(weight.array)
        self._seen, self._is_fitted = Calibration([], []), False
        self._ranges: dict[Value, tuple[float, float]] = {}
        self._users: dict[Value, Node] = {}
        self._codes: dict[tuple[Weight, int], QuantisedMatrix] = {}
        self.error, self._shift = functools.cache(self._error), functools.cache(self._mean_error)

    def _part(self, weight: Weight, last: Collection[Node]) -> Part:
        named = chosen_for(self._recipe, weight.names)
        ladder, reason = _ladder(weight, named or self._recipe.precision)
        is_last = all(node in last for node in weight.layers)
        if named:
            ladder, reason = ladder[:1], reason or "the recipe says so"
        elif ladder[:2] == ("int8", "dynamic") and is_last and self._everywhere is None:
            ladder, reason = ladder[1:], "it gives the output, which 256 values would blur"
        source = str((weight.layers or [weight.uses[0].node])[0].source)
        return Part(weight.label, source, ladder, reason, weight.array.size, weight)

    def calibrate(
        self, run: Callable[[Watch], None], *, is_real: bool, ports: Collection[Value]
    ) -> None:
        """`run` shows the graphs' values. Only if they are real are the weights fitted to them."""
        first = {part: part.ladder[0] for part in self.parts}
        by_weight = dict.fromkeys(self._weights, FULL) | {
            p.weight: first[p] for p in first if p.weight
        }
        self._is_fitted = is_real
        self._seen = Calibration(self._weights, [])
        if is_real and any(BITS[level] <= 8 and level != "uint8" for level in first.values()):
            run(self._seen.watch)
            graphs = list(self.graphs.values())
            changed = rescale(graphs, by_weight, self._seen, may_add_ops=self._everywhere is None)
            if not changed and not ports and not set(first.values()) & set(CALIBRATED):
                return
        for graph in self.graphs.values():
            self._users |= integers.sole_users(prune(graph))
        nodes = self._on_codes(first, lambda node: True)
        ranged = {x for node in nodes for x in self._values_around(node)}
        self._seen = Calibration(self._weights, ranged | set(ports))
        run(self._seen.watch)
        self._fix_ranges(nodes, ports)

    def _values_around(self, node: Node) -> list[Value]:
        return [
            *integers.live_floats(node),
            *node.outputs,
            *integers.fused_results(node, self._users),
        ]

    def _fix_ranges(self, nodes: Mapping[Node, np.dtype], ports: Collection[Value]) -> None:
        kinds = {x: dtype for node, dtype in nodes.items() for x in self._values_around(node)}
        results = {y for graph in self.graphs.values() for y in graph.outputs}
        for value, spread in self._seen.spreads.items():
            if spread.is_ordinary:
                levels = 256 ** np.dtype(kinds.get(value, self._everywhere)).itemsize
                # One pixel matters little, and one token or one logit may decide all.
                may_clip = value.ndim == 4 and value not in ports and value not in results
                low, high = spread.range(levels, may_clip=may_clip)
                # Once channels are evened out, any of them may be the next to pass the examples.
                room = _ROOM_IF_RESCALED if value.ndim == 2 and value.made_by("mul") else 1
                self._ranges[value] = room * low, room * high
        for part in self.parts:
            own = part.weight.layers if part.weight else []
            if part.ladder[0] in CALIBRATED and not any(map(self._has_ranges, own)):
                part.ladder = part.ladder[1:] or (FULL,)
                part.reason = "no example reaches it, or its values hold masks or infinities"
        first = {part: part.ladder[0] for part in self.parts}
        for node, dtype in self._on_codes(first, self._has_ranges).items():
            if node.op in integers.ROUNDING and node not in self._layers:
                name = f"{scope_of(node.source)} {node.op}".strip()
                self.parts.append(Part(name, str(node.source), (dtype.name, FULL), node=node))
        places = {n: i for i, n in enumerate(n for g in self.graphs.values() for n in g.walk())}
        self.parts.sort(key=lambda p: places[p.weight.uses[0].node if p.weight else p.node])  # type: ignore[index]

    def _has_ranges(self, node: Node) -> bool:
        return all(x in self._ranges for x in self._values_around(node))

    def _on_codes(self, levels: Levels, allowed: Callable[[Node], bool]) -> dict[Node, np.dtype]:
        starts = {
            node: np.dtype(level)
            for part, level in levels.items()
            if level in CALIBRATED
            for node in (part.weight.layers if part.weight else ())
        }
        barred = {part.node for part, level in levels.items() if level == FULL} | self._layers - {
            *starts
        }
        found: dict[Node, np.dtype] = {}
        for graph in self.graphs.values() if starts or self._everywhere is not None else ():
            found |= integers.on_codes(
                graph,
                starts,
                self._followers,
                lambda n: n not in barred and allowed(n),
                self._everywhere,
            )
        return found

    def grid(self, value: Value) -> Grid | None:
        """For an input or an output that travels as codes."""
        assert self._everywhere is not None
        span = self._ranges.get(value)
        return span and Grid.spanning(*span, self._everywhere)

    def _coded(self, weight: Weight, level: str) -> QuantisedMatrix:
        if (key := (weight, BITS[level])) not in self._codes:
            origin = weight.uses[0].value.origin
            found = None
            if origin and dtypes.is_integer(origin.dtype):
                found = rounding.recovered(weight.matrix, origin.dtype)
            if (
                found
                and BITS[level] == 8
                and found.scales.shape[1] == 1
                and found.codes.min() > -128
            ):
                self._codes[key] = found._replace(bits=8)
            else:
                # A table's rows are read as they are, and a transposed kernel has other patches.
                is_plain = all(x.is_layer and x.node.op != "conv2d_transpose" for x in weight.uses)
                fits = self._is_fitted and (is_plain or level == "int4")
                rows = self._seen.rows(weight) if fits else None
                self._codes[key] = layers.coded(weight.matrix, level, rows)
        return self._codes[key]

    def _error(self, part: Part, level: str) -> float:
        """In its own results, over their standard deviation, if all before it were exact."""
        if level == FULL:
            return 0.0
        squared, span = 0.0, None
        nodes = part.weight.layers if part.weight else [part.node]
        node = next((n for n in nodes if n and self._has_ranges(n)), None)
        if level in CALIBRATED and node:
            result = integers.fused_results(node, self._users)[-1]
            step = Grid.spanning(*self._ranges[result], np.dtype(level)).scale
            squared = (step / (self._seen.spreads[result].deviation() + step)) ** 2 / 12
            span = self._ranges.get(node.inputs[0])
        if weight := part.weight:
            some = layers.some_channels(len(weight.array), weight.groups)
            matrix = weight.matrix[some]
            if level in (HALF, "uint8"):
                rounded = layers.as_floats(matrix, level)
            elif BITS[level] == BITS[part.ladder[0]]:
                rounded = self._coded(weight, level).numbers(some)
            else:
                rounded = rounding.by_channel(matrix).numbers()
            rows = self._seen.rows(weight)
            squared += layers.squared_error(matrix, rounded, level, rows, weight.groups, span)
        return squared**0.5

    def _mean_error(self, weight: Weight, level: str) -> np.ndarray | float:
        if (rows := self._seen.rows(weight)) is None or len(rows) < 64:
            return 0.0
        mean = rows.mean(0, keepdims=True)
        missed = weight.matrix - self._coded(weight, level).numbers()
        return layers.product(mean, missed, weight.groups)[0]

    def precision(self, levels: Levels, alone: Sequence[Part] = ()) -> Precision:
        """The parts in `alone` round even where the layers around them do not."""
        decided = Precision(self.graphs, ranges=self._ranges)
        decided.integer = self._on_codes(levels, self._has_ranges)
        decided.integer |= {part.node: np.dtype(levels[part]) for part in alone if part.node}
        for part, level in levels.items():
            for use in part.weight.uses if part.weight and level != FULL else ():
                assert part.weight is not None
                if level in (HALF, "uint8") or not part.weight.has_rows:
                    decided.constants[use.value] = level
                    continue
                coded = self._coded(part.weight, level)
                is_exact = use.node.op != "conv2d_transpose" and use.node in decided.integer
                shift = self._shift(part.weight, level) if is_exact else 0.0
                decided.layers[use.node] = Layer(coded, level in ("dynamic", "int4"), shift)
        return decided
